import csv
import io
import json
from pathlib import Path

import pytest
import toys
from evaluation_helpers import (
    QUICK,
)
from scipy import stats

import caabench
from caabench.runtime.progress import Progress
from caabench.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("device")


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_json_output_matches_the_api_report(evaluate):
    run = evaluate("--suite", "3c", "--format", "json").json
    assert (run["schema"], run["images"], run["clean_accuracy"]) == (1, 40, 1)
    assert [result["attack"] for result in run["results"]] == ["random", "scheduled", "strong"]
    frame = caabench.evaluate(toys.small_cnn(), toys.data(40), suite="3c").to_frame()
    for key in ("suite", "robust_accuracy", "attack_success_rate", "forward_passes", "backward_passes"):
        assert frame[key].tolist() == [result[key] for result in run["results"]]
    assert Path(run["run"]).parent.name == "runs"


def test_every_format_shows_the_robust_accuracy(evaluate):
    accuracy = evaluate(*QUICK, "--format", "json").json["results"][0]["robust_accuracy"]
    assert 0 < accuracy < 1
    (row,) = csv.DictReader(io.StringIO(evaluate(*QUICK, "--format", "csv").out))
    assert float(row["robust_accuracy"]) == accuracy
    for output, percent in (("table", "%"), ("markdown", "%"), ("latex", r"\%")):
        assert f"{100 * accuracy:.1f}{percent}" in evaluate(*QUICK, "--format", output).out


def test_witness_for_a_component_subset_counts_in_the_worst_case():
    suites = "rotation,linf,saturation+rotation"
    report = caabench.evaluate(toys.small_cnn(), toys.data(80), suite=suites, attack="random", steps=1)
    rotation, noise, both = (
        set(report.outcomes.query(f"suite == '{s}' and ~robust").image) for s in suites.split(",")
    )
    assert rotation - both
    assert noise - rotation - both
    assert report.worst_case["saturation+rotation"].robust_accuracy == (80 - len(rotation | both)) / 80
    assert report.worst_case["rotation"].robust_accuracy == (80 - len(rotation)) / 80


def test_repeats_give_the_paired_t_test_and_the_interval_is_wilsons():
    options = {"suite": "saturation+rotation", "attack": "random,scheduled", "steps": 1}
    report = caabench.evaluate(toys.small_cnn(), toys.data(40), repeats=4, **options)
    expected = stats.ttest_rel(*(result.robust_accuracy_by_seed for result in report.results))
    assert (report.order_tests[0].t, report.order_tests[0].p_value) == pytest.approx(tuple(expected))
    worst = report.worst_case["saturation+rotation"]
    interval = stats.binomtest(round(40 * worst.robust_accuracy), 40).proportion_ci(method="wilson")
    assert (worst.robust_accuracy_low, worst.robust_accuracy_high) == pytest.approx(tuple(interval))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--epsilon", "8"), "8/255"),
        (("--suite", "semantik"), "Did you mean semantic"),
        (("--attack", "schedule"), "Did you mean scheduled"),
        (("--suite", "hue", "--attack", "autoattack"), "only on the suite linf"),
        (("--attack", "strong", "--steps", "3"), "--steps applies only to"),
        (("--effort", "lots"), "quick, standard, thorough"),
        (("--limit", "0"), "limit"),
        (("--offset", "40"), "past the 40 images"),
        (("--device", "abacus"), "abacus"),
        (("--interval", "hue"), "NAME=LOW:HIGH"),
        (("--attack", "grid", "--grid-points", "100"), "limit is 1,000,000"),
        (("--colour",), "--colour"),
    ],
)
def test_invalid_options_are_rejected_before_a_directory_is_created(evaluate, arguments, cause):
    evaluate(*arguments).assert_rejected(cause)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("change", "model", "cause"),
    [
        (("--epsilon", "2/255"), "small_cnn", "another epsilon"),
        (("--steps", "3"), "small_cnn", "another --steps"),
        (("--interval", "rotation=-5:5"), "small_cnn", "another rotation interval"),
        ((), "other_cnn", "another model"),
    ],
)
def test_run_directory_rejects_a_different_run(evaluate, change, model, cause):
    evaluate(*QUICK, "--out", "run")
    before = read_files("run")
    evaluate(
        *(QUICK[:4] if "--epsilon" in change else QUICK), "--out", "run", *change, model=model
    ).assert_rejected(cause)
    assert read_files("run") == before


def test_unrelated_directory_is_not_modified(evaluate):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    evaluate(*QUICK, "--out", "mine").assert_rejected("not a run directory")
    assert list(read_files("mine")) == [Path("mine/notes.txt")]


def test_a_larger_run_computes_only_what_is_missing(evaluate):
    exact = (*QUICK, "--precision", "float32", "--format", "json")
    evaluate(*exact, "--out", "grown", "--limit", 15)
    first = read_files("grown/outcomes")
    grown, fresh = (evaluate(*exact, "--out", out).json["results"][0] for out in ("grown", "fresh"))
    assert first.items() <= read_files("grown/outcomes").items()
    assert len(RunDirectory(Path("grown")).read_outcomes()) == 40
    assert grown | {"seconds": 0} == fresh | {"seconds": 0}


def test_an_interrupted_run_is_partial_until_the_same_command_finishes_it(evaluate, cli, monkeypatch):
    def interrupt(self, progress_fraction, label, estimate):
        if label.startswith("linf"):
            raise KeyboardInterrupt

    arguments = ("--suite", "hue,linf", "--attack", "fixed", "--out", "run")
    with monkeypatch.context() as patched:
        patched.setattr("caabench.cli.console._ConsoleProgress.update", interrupt)
        assert evaluate(*arguments).status == 130
    for command in (("rank", "run"), ("report", "run"), ("check", "run", "--min", "hue=0")):
        cli(*command).assert_rejected("partial run")
    evaluate(*arguments)
    assert cli("check", "run", "--min", "linf=0").status == 0


def test_progress_is_monotonic_and_ends_at_the_robust_accuracy():
    class Recorder(Progress):
        def update(self, progress_fraction, label, estimate):
            updates.append((progress_fraction, estimate))

    updates = []
    report = caabench.evaluate(toys.small_cnn(), toys.data(20), suite="3c", progress=Recorder())
    fractions = [progress_fraction for progress_fraction, _ in updates]
    assert fractions == pytest.approx(sorted(fractions))
    assert updates[-1] == pytest.approx((1, report.results[-1].robust_accuracy))


@pytest.mark.parametrize(("flops", "compiled"), [(1e6, 1), (5e14, 0)])
def test_only_a_long_run_compiles(monkeypatch, flops, compiled):
    options = {"suite": "linf", "attack": "fixed", "epsilon": "1/255", "steps": 100, "batch_size": 16}
    monkeypatch.setattr("caabench.evaluation.runner._CHUNK_PIXELS", 1)
    monkeypatch.setattr("caabench.evaluation.forecast._MIN_FLOPS_TO_COMPILE", {"cpu": flops})
    calls = []
    monkeypatch.setattr("torch.compile", lambda module, **options: calls.append(module) or module)
    report = caabench.evaluate(toys.small_cnn(), toys.data(200), device="cpu", **options)
    assert (len(calls), report.images) == (compiled, 200)


def test_several_models_fill_one_table(evaluate):
    second = f"{toys.__file__}:other_cnn"
    runs = evaluate(*QUICK, "--model", second, "--out", "both", "--format", "json").json["runs"]
    assert [run["model"] for run in runs] == ["small_cnn", "other_cnn"]
    assert len(list(Path("both").glob("*/run.json"))) == 2
    partial_result = evaluate(*QUICK, "--model", second, "--out", "both", model="misspelt")
    assert (
        partial_result.status,
        "other_cnn" in partial_result.out,
        "1 of 2 models" in partial_result.err,
    ) == (2, True, True)


@pytest.mark.parametrize("output_format", ["table", "csv", "markdown", "latex"])
def test_a_table_says_when_the_threat_model_is_not_the_papers(evaluate, output_format):
    result = evaluate(
        "--suite", "rotation", "--limit", 2, "--interval", "rotation=-1:1", "--format", output_format
    )
    assert "rotation=-1:1" in result.out.replace("{", "").replace("}", "")


def test_newer_run_format_is_rejected(evaluate, cli):
    evaluate(*QUICK, "--out", "run")
    manifest = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(manifest | {"format": 99}))
    cli("report", "run").assert_rejected("newer caabench")


def test_the_demo_is_labelled_and_informative(cli):
    run = cli("evaluate", "--model", "demo", "--limit", 20, "--attack", "random", "--format", "json").json
    assert "synthetic" in run["data"]
    assert 0 < run["results"][0]["robust_accuracy"] < run["clean_accuracy"]
