"""Files written by released commits still load, verify and resume. See fixtures/write_fixtures.py."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fixtures import write_fixtures as fixtures

import caabench
from caabench.models.loading import load_model
from caabench.registry.attacks import ATTACKS

pytestmark = pytest.mark.usefixtures("device")
RELEASES = ["6733137", "809f710"]


def copy_fixtures(release):
    """Copy the files into the working directory. Return the values that `release` computed."""
    shutil.copytree(fixtures.DIRECTORY / release, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*.*")}


@pytest.mark.parametrize(
    ("release", "run"), [*((r, "run") for r in RELEASES), ("809f710", "run-with-filter")]
)
def test_run_directory_reports_its_accuracies_and_verifies(cli, release, run):
    expected = copy_fixtures(release)[run]
    reported = cli("report", run, "--format", "json").json
    assert reported["clean_accuracy"] == expected["clean_accuracy"]
    for actual_row, expected_row in zip(reported["results"], expected["results"], strict=True):
        for key, value in expected_row.items():
            assert actual_row[key] == pytest.approx(value), key
    options = {"filter": "training-filter"} if run == "run-with-filter" else {}
    verification = caabench.verify(run, *fixtures.load_inputs(40), **options)
    assert verification.breaks > 20 and not verification.failures


@pytest.mark.parametrize("release", RELEASES)
def test_run_directory_is_extended_and_keeps_its_outcomes(release):
    expected, inputs = copy_fixtures(release), fixtures.load_inputs(40)
    stored = read_files(Path("run"))
    report = caabench.evaluate(*inputs, out="run", **fixtures.RUN_OPTIONS)
    fresh = caabench.evaluate(*inputs, **fixtures.RUN_OPTIONS)
    assert report.outcomes.robust.tolist()[:40] == expected["robust_after_resume"][:40]  # `random`
    columns = ["attack", "image", "robust", "prediction", "forward_passes"]
    assert report.outcomes[columns][40:].values.tolist() == fresh.outcomes[columns][40:].values.tolist()
    reused_path = Path("outcomes/saturation+linf.random.0.0.parquet")
    assert ("run" / reused_path).read_bytes() == stored[reused_path]
    (archive,) = Path("run/superseded").iterdir()
    assert read_files(archive) == stored
    assert caabench.verify("run", *inputs)


@pytest.mark.parametrize("release", RELEASES)
def test_baseline_of_an_older_revision_is_rejected_with_advice(cli, release):
    copy_fixtures(release)
    checks = cli("check", "run", "--baseline", "baseline.json", "--format", "json").json["checks"]
    assert [(check["lost"], check["gained"]) for check in checks] == [(0, 0), (0, 0)]
    caabench.evaluate(*fixtures.load_inputs(40), limit=24, out="same", **fixtures.RUN_OPTIONS)
    result = cli("check", "same", "--baseline", "baseline.json")
    result.assert_rejected("another revision of the attack strong")
    result.assert_rejected("--save-baseline")


@pytest.mark.parametrize("release", RELEASES)
def test_baseline_detects_a_regression_in_a_new_run(cli, release, monkeypatch):
    copy_fixtures(release)
    monkeypatch.setitem(ATTACKS, "strong", replace(ATTACKS["strong"], revision=1))
    model, data = fixtures.load_inputs(40)
    model[-1].bias.data[0] += 30
    caabench.evaluate(model, data, limit=24, out="worse", normalize="none", **fixtures.RUN_OPTIONS)
    assert cli("check", "worse", "--baseline", "baseline.json").status == 1


@pytest.mark.parametrize("release", RELEASES)
def test_leaderboard_ranks_its_accuracies(cli, release):
    (_, strong) = copy_fixtures(release)["run"]["results"]
    figures = cli("rank", "leaderboard.csv", "--format", "json").json["rankings"][0]["figures"]
    assert figures[-1]["accuracy"] == pytest.approx(strong["robust_accuracy"], abs=1e-6)


@pytest.mark.parametrize("release", RELEASES)
def test_model_file_reproduces_its_logits(release):
    expected, (_, (images, _)) = copy_fixtures(release), fixtures.load_inputs(2)
    model = load_model("model.safetensors")
    logits = model.normalization.wrap(model.network, images.device)(images)
    torch.testing.assert_close(logits, torch.tensor(expected["model_logits"]))
    assert model.benchmark == "demo"


@pytest.mark.parametrize("name", ["kde.safetensors", "per-class.safetensors", "training-filter"])
def test_filter_file_reproduces_its_scores(name):
    expected, (model, (images, _)) = copy_fixtures("809f710")[name], fixtures.load_inputs(2)
    loaded = caabench.load_filter(name, model)
    assert loaded.threshold == expected["threshold"]
    torch.testing.assert_close(loaded.scorer(images), torch.tensor(expected["scores"]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["fast", "gat-fs"])
def test_training_directory_resumes_to_the_losses_of_its_release(recipe):
    expected = copy_fixtures("809f710")[f"losses_{recipe}"]
    options = {"recipe": recipe, "out": f"training-{recipe}", **fixtures.TRAINING_OPTIONS}
    checkpoint_path = f"training-{recipe}/checkpoint.pt"
    released = torch.load(checkpoint_path)
    first, second = caabench.train_gat(*fixtures.load_inputs(40), **options).metrics[1:]
    assert first["loss"] == expected[0]  # stored, not computed again
    assert second["loss"] == pytest.approx(expected[1], rel=0.02)
    rewritten = torch.load(checkpoint_path)
    assert list(rewritten) == list(released) == ["tally", "network", "optimizers", "objective"]
    assert list(rewritten["tally"]) == list(released["tally"])
    assert list(rewritten["tally"]["rows"][-1]) == list(released["tally"]["rows"][-1])


def test_filter_training_directory_resumes():
    copy_fixtures("809f710")
    stored_rows = torch.load("training-filter/checkpoint.pt")["tally"]["rows"]
    trained = caabench.train_filter(
        fixtures.load_inputs(140)[1], out="training-filter", **fixtures.FILTER_OPTIONS
    )
    assert trained.metrics[1] == stored_rows[1]
    assert [row["epoch"] for row in trained.metrics] == [0, 1, 2]
