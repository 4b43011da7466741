"""`compute_curve`, `caabench curve`, and the commands that read their runs, on a model with known scales."""

import csv
import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys

import caabench
from caabench.analysis.run_reports import read_reports
from caabench.storage.run_directory import RunDirectory

MODEL = toys.BrighterThanHalf()
# An image of level v crosses the boundary at 0.5 at brightness scale (0.5 - v) / 0.2.
SCALES = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.9, 1.1, 1.6, 2.2])
IMAGES = torch.tensor([0.6, *(0.5 - 0.2 * SCALES[1:])]).float().view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
DATA = IMAGES, [0] * len(IMAGES)
OPTIONS = {"suite": "brightness", "precision": "float32", "normalize": "none"}
EXPECTED_SCALES = np.where(SCALES > 2, np.inf, SCALES)
EXPECTED_ACCURACIES = [0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0.2, 0.1, 0.1]
EXPECTED_AREA = np.minimum(SCALES, 2).mean() / 2


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return caabench.compute_curve(MODEL, DATA, max_scale=2, out=tmp_path_factory.mktemp("run"), **OPTIONS)


@pytest.fixture
def run(result):
    return Path(shutil.copytree(result.directory, "run"))


@pytest.fixture
def run_command(cli):
    np.savez("levels.npz", images=IMAGES.numpy(), labels=DATA[1])
    inputs = ("--model", f"{toys.__file__}:BrighterThanHalf", "--data=levels.npz", "--normalize=none")
    return lambda command, *arguments: cli(command, *inputs, "--precision=float32", *arguments)


def rewrite_witness_rows(edit_row, attack="curve"):
    (path,) = Path("run/outcomes").glob(f"*.{attack}.*")
    table = pq.read_table(path)
    rows = [row | edit_row(row) if row["components"] else row for row in table.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    stored = json.loads(Path("run/run.json").read_text())
    stored["index"]["outcome_digests"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    Path("run/run.json").write_text(json.dumps(stored))


def test_result_has_the_analytic_scales_and_their_witnesses(result):
    assert result.minimal_scales == pytest.approx(EXPECTED_SCALES, abs=0.005)
    assert (result.area, result.median_scale) == pytest.approx((EXPECTED_AREA, 0.5), abs=0.005)
    assert result.to_frame().to_dict("list") == {
        "suite": ["brightness"] * 9,
        "scale": [index / 4 for index in range(9)],
        "robust_accuracy": EXPECTED_ACCURACIES,
    }
    expected = [[("brightness", pytest.approx(0.2 * scale))] for scale in result.minimal_scales[1:-1]]
    assert result.witnesses == [None, *expected, None]


@pytest.mark.parametrize("out", [None, "run"])
def test_noise_is_decoded_at_max_scale_and_counts_for_a_larger_suite(out):
    options = OPTIONS | {"suite": "linf,contrast+linf", "epsilon": 0.025, "max_scale": 2, "effort": "quick"}
    for _ in range(2 if out else 1):  # the second call reads the witnesses from the directory
        result = caabench.compute_curve(MODEL, (IMAGES[1:3], [0, 0]), out=out, **options)
    with pytest.raises(caabench.InputError, match=r"result\['linf'\]"):
        _ = result.minimal_scales
    assert result["linf"].minimal_scales == pytest.approx([0.8, 1.6], abs=0.02)
    assert all(result["contrast+linf"].minimal_scales <= result["linf"].minimal_scales)
    for suite in result.curves:
        selected = result[suite]
        for image, witness, scale in zip(
            IMAGES[1:3], selected.witnesses, selected.minimal_scales, strict=True
        ):
            assert MODEL(toys.replay(image, witness)[None]).argmax() == 1
            assert dict(witness)["linf"].abs().max() <= 0.025 * scale + 1e-7


def test_filter_counts_only_accepted_images_and_witnesses():
    """The filter rejects a mean pixel of at least 0.47: every witness, and the first two images."""
    scorer = toys.WrappedModel(lambda _, images: images.mean((1, 2, 3)))
    result = caabench.compute_curve(MODEL, DATA, filter=caabench.Filter(scorer, 0.47), limit=4, **OPTIONS)
    assert result.minimal_scales.tolist() == [0, 0, math.inf, math.inf]
    assert result.witnesses == [None] * 4
    assert result.notes == []
    (curve,) = result.to_dict()["curves"]
    assert (curve["metric"], curve["median_scale"], curve["points"][-1]["hd_accuracy"]) == ("hd", None, 0.5)


def test_command_prints_json_csv_and_tables(run_command, cli):
    arguments = ("curve", "--suite=brightness", "--max-scale=2", "--out=run")
    document = run_command(*arguments, "--format=json").json
    (curve,) = document["curves"]
    assert [point["robust_accuracy"] for point in curve["points"]] == EXPECTED_ACCURACIES
    assert curve["area_low"] < EXPECTED_AREA < curve["area_high"]
    assert curve["median_intervals"] == {"brightness": pytest.approx([-0.1, 0.1], abs=0.001)}
    assert (curve["forward_passes"] > 0, curve["backward_passes"]) == (True, 0)
    assert cli("report", "run", "--format=json").json["curves"] == [curve]
    rows = list(csv.DictReader(cli("report", "run", "--format=csv").out.splitlines()))
    assert [float(row["robust_accuracy"]) for row in rows] == EXPECTED_ACCURACIES
    table = run_command(*arguments, "--format=markdown").out
    assert "| 0.75 | 40.0% |" in table
    assert "the median scale is brightness ±0.1." in table
    assert cli("report", "run", "--format=markdown").out == table


def test_several_runs_get_an_area_table_that_names_their_differences(run_command):
    result = run_command("curve", "--suite=brightness", "--epsilon=1/255", "--epsilon=2/255", "--limit=3")
    assert result.out.count("Robust accuracy by scale") == 2
    assert "the runs differ in bounds" in result.out.partition("Area under the curve")[2]


def test_interrupted_command_prints_the_finished_suite(run_command, cli, monkeypatch):
    add_table = RunDirectory.add

    def add_first_table(directory, table):
        if directory.list_outcome_files():
            raise KeyboardInterrupt
        add_table(directory, table)

    monkeypatch.setattr(RunDirectory, "add", add_first_table)
    result = run_command("curve", "--suite=brightness,contrast", "--limit=3", "--out=run")
    assert result.status == 130
    assert "PARTIAL: Robust accuracy by scale" in result.out
    assert "It lacks contrast curve" in result.out
    cli("report", "run").assert_rejected("The same `caabench curve` command resumes it")


def test_evaluate_and_curve_share_a_directory(run, result):
    evaluation = caabench.evaluate(MODEL, DATA, attack="fixed", limit=9, out=run, **OPTIONS)
    attack_report, curve_report = read_reports(RunDirectory(run))
    assert attack_report.worst_case == evaluation.worst_case
    assert evaluation.worst_case["brightness"].robust_accuracy == 2 / 9
    assert (attack_report.notes, curve_report.notes) == ([], [])
    assert caabench.CurveResult(curve_report).minimal_scales.tolist() == result.minimal_scales.tolist()
    assert caabench.verify(run, MODEL, DATA).failures == []


def test_report_notes_the_curve_witnesses_that_a_weak_attack_missed(run):
    caabench.evaluate(MODEL, DATA, attack="fixed", out=run, **OPTIONS)
    rewrite_witness_rows(lambda row: {"robust": True, "components": None}, attack="fixed")
    attack_report, _ = read_reports(RunDirectory(run))
    assert attack_report.worst_case["brightness"].robust_accuracy == 0.9
    (note,) = attack_report.notes
    assert "break 6 of the images" in note


@pytest.mark.parametrize(
    ("edit_row", "cause"),
    [
        (lambda row: {"scale": row["scale"] * 0.99}, "leaves its interval at the recorded scale"),
        (lambda row: {"scale": row["scale"] * 1.01}, "smaller than the recorded scale"),
        (lambda row: {"scale": 3.0}, "outside 0 to 2"),
        (lambda row: {"scale": None}, "the column scale"),
        (
            lambda row: {"scale": 1.95, "values": [0.39]},
            "7 of 8 sampled images with a recorded minimal scale",
        ),
        (
            lambda row: {"robust": True, "prediction": 0} | dict.fromkeys(("components", "values", "scale")),
            "8 of 9 sampled images that are recorded as robust",
        ),
    ],
)
def test_verify_detects_wrong_scales_and_enlarged_or_deleted_witnesses(run, edit_row, cause):
    rewrite_witness_rows(edit_row)
    assert cause in caabench.verify(run, MODEL, DATA).failures[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--max-scale=4",), "the contrast interval"),
        (("--suite=saturation", "--max-scale=4"), "the saturation interval"),
        (("--suite=linf", "--epsilon=0.5", "--max-scale=3"), "the linf interval"),
        (("--max-scale=nan",), "max scale must be a number"),
    ],
)
def test_invalid_max_scale_is_refused_before_the_model_is_loaded(cli, options, cause):
    cli("curve", "--model=missing.py:build", *options).assert_rejected(cause)


def test_curve_is_not_an_attack(cli):
    cli("evaluate", "--model=demo", "--attack=strong,curve").assert_rejected("`caabench curve`")
    with pytest.raises(caabench.InputError, match="compute_curve"):
        caabench.attack(MODEL, *DATA, attack="curve")


@pytest.mark.parametrize(("limit", "is_suggested"), [(1, False), (7, True), (8, False)])
def test_evaluate_suggests_curve_where_the_attacks_leave_no_robust_image(run_command, limit, is_suggested):
    result = run_command("evaluate", "--suite=brightness", "--attack=fixed", f"--limit={limit}")
    assert result.status == 0
    assert ("caabench curve --suite brightness" in result.err) == is_suggested
