"""Altered, incomplete and forged run directories."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys

import caabench
from caabench.analysis.run_reports import read_report
from caabench.engine.search_model import SearchModel
from caabench.registry.attacks import ATTACKS
from caabench.storage.run_directory import RunDirectory

OPTIONS = {"suite": "brightness", "attack": "fixed", "steps": 2, "precision": "float32", "normalize": "none"}
# Brightness adds at most 0.2, so exactly the 20 images above 0.3 can cross the boundary at 0.5.
LEVELS = torch.cat([torch.linspace(0.22, 0.28, 10), torch.linspace(0.4, 0.48, 20)])
DATA = LEVELS.view(-1, 1, 1, 1).expand(-1, 3, 4, 4), [0] * 30
MODEL = toys.BrighterThanHalf()


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    return caabench.evaluate(MODEL, DATA, out=tmp_path_factory.mktemp("run"), **OPTIONS).directory


@pytest.fixture
def run(original_run):
    return Path(shutil.copytree(original_run, "run"))


def verify_run():
    return caabench.verify("run", MODEL, DATA)


def rewrite_rows(edit_rows, digests="recomputed"):
    (path,) = Path("run/outcomes").iterdir()
    table = pq.read_table(path)
    pq.write_table(pa.Table.from_pylist(edit_rows(table.to_pylist()), table.schema), path)
    stored = json.loads(Path("run/run.json").read_text())
    if digests == "recomputed":
        stored["index"]["outcome_digests"][path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    elif digests == "removed":
        del stored["index"]
        stored["format"] = 2
    Path("run/run.json").write_text(json.dumps(stored))


def remove_witnesses(rows):
    return [row | {"robust": True, "prediction": 0, "components": None, "values": None} for row in rows]


def test_unaltered_run_verifies_with_another_batch_size(run):
    result = caabench.verify(run, MODEL, DATA, batch_size=7)
    assert (result.breaks, result.confirmed_breaks, result.failures) == (20, 20, [])
    assert result.notes == ["0 of 10 sampled robust outcomes break when attacked again."]


def test_every_reader_refuses_an_altered_file(run, cli):
    rewrite_rows(remove_witnesses, digests="stale")
    assert "SHA-256" in verify_run().failures[0]
    for command in (("report", run), ("rank", run), ("check", run, "--min", "clean=0")):
        cli(*command).assert_rejected("was altered")
    with pytest.raises(caabench.InputError, match="was altered"):
        caabench.evaluate(MODEL, DATA, out=run, **OPTIONS)


@pytest.mark.parametrize("digests", ["recomputed", "removed"])
@pytest.mark.parametrize(
    ("edit_rows", "cause"),
    [
        (remove_witnesses, "20 of 30 sampled images"),
        (lambda rows: rows[:10], "lacks rows"),
        (lambda rows: rows[:-1] + rows[:1], "stored twice"),
        (lambda rows: [row | {"robust": row["robust"] or None} for row in rows], "robust is null"),
        (lambda rows: [rows[0] | {"clean_prediction": 1, "robust": False}, *rows[1:]], "clean prediction"),
    ],
)
def test_forgery_with_consistent_digests_fails(run, edit_rows, cause, digests):
    rewrite_rows(edit_rows, digests)
    assert cause in verify_run().failures[0]


@pytest.mark.parametrize(("flip_count", "is_accepted"), [(3, True), (4, False)])
def test_isolated_flips_are_attributed_to_chance(run, flip_count, is_accepted):
    """For Binomial(30, 0.005), P(X >= 3) = 4.6e-4 and P(X >= 4) = 1.5e-5."""
    rewrite_rows(lambda rows: rows[:-flip_count] + remove_witnesses(rows[-flip_count:]))
    assert bool(verify_run()) == is_accepted


def test_costly_attack_is_repeated_on_the_images_that_a_cheap_one_breaks(run, monkeypatch):
    monkeypatch.setitem(ATTACKS, "fixed", replace(ATTACKS["fixed"], typical_passes=lambda *_: 1e6))
    rewrite_rows(remove_witnesses)
    assert "20 of 30 sampled images" in verify_run().failures[0]


def test_deleted_file_of_an_earlier_command_is_found_and_can_be_recomputed(run, cli):
    caabench.evaluate(MODEL, DATA, out=run, **OPTIONS | {"suite": "contrast", "limit": 2})
    next(run.glob("outcomes/brightness.*")).unlink()
    assert "was deleted" in verify_run().failures[0]
    cli("rank", run).assert_rejected("was deleted")
    caabench.evaluate(MODEL, DATA, out=run, **OPTIONS)
    assert verify_run()


def test_directory_verifies_and_resumes_after_each_write(run, monkeypatch):
    """Files appear only by renaming, so these snapshots are all the states that a kill can leave."""
    snapshots, rename = [], Path.replace

    def rename_and_snapshot(source, target):
        rename(source, target)
        snapshots.append(Path(shutil.copytree(run, f"snapshot-{len(snapshots)}")))

    options = OPTIONS | {"repeats": 2}
    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", rename_and_snapshot)
        caabench.evaluate(MODEL, DATA, out=run, **options)
    assert len(snapshots) == 3
    for snapshot in snapshots:
        assert caabench.verify(snapshot, MODEL, DATA)
        caabench.evaluate(MODEL, DATA, out=snapshot, **options)
        assert read_report(RunDirectory(snapshot)).results[0].robust_accuracy_by_seed == [1 / 3, 1 / 3]


def test_run_without_a_surrogate_is_not_failed_by_a_stronger_attack(monkeypatch):
    model = toys.WrappedModel(lambda model, images: model(images).detach(), MODEL)
    data = torch.full((12, 3, 4, 4), 0.5 - 7 / 255), [0] * 12  # only near-uniform noise breaks these
    with monkeypatch.context() as patched:
        patched.setitem(ATTACKS, "strong", replace(ATTACKS["strong"], run=lambda engine, settings: None))
        patched.setattr(SearchModel, "surrogate_name", None, raising=False)
        caabench.evaluate(model, data, suite="linf", attack="strong", normalize="none", out="run")
    monkeypatch.setattr(SearchModel, "surrogate_name", "straight-through", raising=False)
    result = caabench.verify("run", model, data)
    assert result and "`random` is repeated" in result.notes[0]
