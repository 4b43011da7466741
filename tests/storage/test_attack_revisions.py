"""Extending a run directory after the revision of an attack has changed."""

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from synthetic_runs import write_run

from caabench.analysis.run_reports import read_report
from caabench.errors import InputError
from caabench.storage.run_directory import RunDirectory


class Killed(BaseException):
    pass


def read_broken_images(path):
    """Return the broken images by suite, attack and revision, from a finished run."""
    manifest, _, outcomes = RunDirectory(Path(path)).read_finished_run()
    broken = outcomes[~outcomes.robust].groupby(["suite", "attack"]).image.agg(sorted)
    return {(*spec.key, spec.revision): broken[spec.key] for spec in manifest.all_attack_specs}


def write_old_run():
    write_run("run", range(4), [0], attack="fixed")
    write_run("run", range(4), [1], suites="semantic")
    write_run("run", range(4), [2])
    return read_broken_images("run")


def test_newer_stored_revision_is_refused():
    write_run("run", range(4), [0], revision=3)
    with pytest.raises(InputError, match=r"another revision of the attack strong \(3, against 2\)"):
        write_run("run", range(4), [1], revision=2)
    assert read_broken_images("run") == {("full", "strong", 3): [0]}


def test_older_revision_in_another_form_is_refused():
    write_run("run", range(4), [0])
    directory = RunDirectory(Path("run"))
    stored = directory.read_manifest()
    specs = [replace(spec, revision=2, departure="another form") for spec in stored.attack_specs]
    with (
        pytest.raises(InputError, match="another form of strong"),
        directory.open_for_writing(replace(stored, attack_specs=specs), lambda _: None, dict),
    ):
        pass
    assert not Path("run/superseded").exists()


def test_kill_at_any_file_operation_loses_and_mixes_nothing(monkeypatch):
    old_outcomes = write_old_run()
    for kill_index in count():
        name, operation_indices = f"run-{kill_index}", count()
        shutil.copytree("run", name)

        def kill_before(operation, kill_index=kill_index, operation_indices=operation_indices):
            def run_operation(path, *arguments, **keywords):
                if path.exists() and next(operation_indices) == kill_index:
                    raise Killed
                return operation(path, *arguments, **keywords)

            return run_operation

        is_killed = False
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", kill_before(Path.replace))
            patch.setattr(Path, "unlink", kill_before(Path.unlink))
            try:
                write_run(name, range(4), [3], revision=2)
            except Killed:
                is_killed = True
        if is_killed:
            write_run(name, range(4), [3], revision=2)
        assert read_broken_images(name) == {("full", "fixed", 1): [0], ("full", "strong", 2): [3]}
        assert len(read_report(RunDirectory(Path(name))).manifest.attack_specs) == 2
        (archive,) = Path(name, "superseded").iterdir()
        assert read_broken_images(archive) == old_outcomes
        if not is_killed:
            break
    assert kill_index == 9  # four copies, two deletions, run.json twice, and one outcome file
