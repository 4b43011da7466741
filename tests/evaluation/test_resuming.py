"""Interrupting and resuming an evaluation."""

import csv
import errno
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from evaluation_helpers import (
    ARGUMENTS,
    OPTIONS,
    SINGLE_THREAD_ENVIRONMENT,
    build_arguments,
    get_robust_flags,
    read_stored_flags,
)
from evaluation_helpers import expected_outcomes as expected_outcomes
from evaluation_helpers import small_chunks as small_chunks

import caabench
from caabench.evaluation.runner import Runner
from caabench.runtime.files import lock_directory
from caabench.runtime.progress import Progress

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.slow
def test_run_resumes_to_the_same_outcomes_after_sigkill_and_sigterm(evaluate, cli, expected_outcomes):
    def run_until_signal(signal_number, file_count):
        Path("stop").write_text(f"{signal_number} {file_count}")
        code = (
            "from caabench import cli; from caabench.evaluation import runner; "
            "runner._CHUNK_BATCH_PASSES = 1500; cli.main()"  # two chunks of 20 images
        )
        program = [sys.executable, "-c", code, *build_arguments("stopping_cnn")]
        return subprocess.run(
            program, env=SINGLE_THREAD_ENVIRONMENT, capture_output=True, encoding="utf-8", timeout=200
        )

    assert run_until_signal(signal.SIGKILL, 1).returncode == -signal.SIGKILL
    assert len(read_stored_flags()) == 20
    terminated = run_until_signal(signal.SIGTERM, 2)
    assert terminated.returncode == 143
    assert terminated.stdout.startswith("PARTIAL") and "20 of 40 images" in terminated.stdout
    cli("rank", "run").assert_rejected("partial run")
    assert evaluate(*ARGUMENTS, model="stopping_cnn").status == 0
    assert read_stored_flags() == get_robust_flags(expected_outcomes)
    assert cli("verify", "run").status == 0


@pytest.mark.parametrize("output", ["table", "markdown", "latex", "json", "csv"])
def test_ctrl_c_prints_the_finished_images_as_partial(evaluate, expected_outcomes, output, request):
    # A job that a shell starts in the background inherits SIG_IGN.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    Path("stop").write_text(f"{signal.SIGINT} 3")  # `random` has 20 images by then, and `strong` 10
    result = evaluate(*ARGUMENTS, "--format", output, model="stopping_cnn")
    assert result.status == 130
    if output == "json":
        printed, completed_outcomes = json.loads(result.out), expected_outcomes[expected_outcomes.image < 10]
        assert (printed["partial"], printed["images"]) == (True, 10)
        assert [r["robust_accuracy"] for r in printed["results"]] == completed_outcomes.groupby(
            "attack"
        ).robust.mean().tolist()
    elif output == "csv":
        assert {row["partial"] for row in csv.DictReader(io.StringIO(result.out))} == {"True"}
    else:
        assert "PARTIAL" in result.out and "10 of 40 images" in result.out


@pytest.mark.parametrize(("label", "note"), [("random", None), ("strong", "lacks saturation+linf strong")])
def test_interrupted_exception_contains_a_partial_report(label, note):
    class InterruptingProgress(Progress):
        def update(self, progress_fraction, task_label, estimate):
            if task_label.endswith(label):
                raise KeyboardInterrupt

    with pytest.raises(caabench.Interrupted) as exception_info:
        caabench.evaluate(
            toys.small_cnn(), toys.data(8), progress=InterruptingProgress(), repeats=2, **OPTIONS
        )
    report = exception_info.value.report
    assert (report is None) == (note is None)
    if note:
        assert report.is_partial and note in report.notes[0] and "1 of 2 seeds" in report.notes[0]


def test_run_resumes_after_a_full_disk(evaluate, monkeypatch, expected_outcomes):
    def fsync(descriptor):
        if len(list(Path("run").glob("outcomes/*.parquet"))) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr("os.fsync", fsync)
        disk_full_result = evaluate(*ARGUMENTS)
    assert (
        disk_full_result.status == 3
        and "No space left on device" in disk_full_result.err
        and "resumes" in disk_full_result.err
    )
    assert len(read_stored_flags()) == 30 and not list(Path("run").rglob("*.partial"))
    assert evaluate(*ARGUMENTS).status == 0
    assert read_stored_flags() == get_robust_flags(expected_outcomes)


def test_locked_run_directory_is_rejected(evaluate):
    with lock_directory(Path("run"), lambda: None):
        evaluate(*ARGUMENTS).assert_rejected("another command is writing")
    assert not Path("run/run.json").exists()


def test_finished_images_are_not_classified_again(evaluate, monkeypatch):
    evaluate(*ARGUMENTS, "--limit", 7)
    recorded, original_load_chunk = [], Runner._load_chunk
    monkeypatch.setattr(
        Runner,
        "_load_chunk",
        lambda self, assignment, images: (
            recorded.extend(assignment.image_ids) or original_load_chunk(self, assignment, images)
        ),
    )
    evaluate(*ARGUMENTS, "--limit", 9)
    assert recorded == [7, 8]


def test_outcomes_that_are_stored_twice_are_refused(evaluate):
    evaluate(*ARGUMENTS, "--limit", 4)
    Path("run/outcomes/copy.parquet").write_bytes(next(Path("run/outcomes").iterdir()).read_bytes())
    evaluate(*ARGUMENTS, "--limit", 4).assert_rejected("twice")
