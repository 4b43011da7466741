"""Evaluation on several processes, with --devices and under torchrun."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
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
from caabench.runtime.distributed.environment import ProcessRank
from caabench.runtime.distributed.message_channel import MessageChannel

pytestmark = pytest.mark.usefixtures("device")


def test_multiple_devices_resume_a_single_process_run(evaluate, cli, expected_outcomes):
    evaluate(*ARGUMENTS, "--limit", 7)
    threads = torch.get_num_threads()
    assert evaluate(*ARGUMENTS, "--devices", "cpu, cpu").status == 0
    assert read_stored_flags() == get_robust_flags(expected_outcomes)
    assert torch.get_num_threads() == threads


def test_worker_exit_stops_the_run(evaluate):
    result = evaluate(*ARGUMENTS, "--limit", 4, "--devices", "cpu,cpu", model="dies_as_a_follower")
    assert result.status == 3 and "process 1, on cpu" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--devices", "0,99"), "cannot be used"),
        (("--devices", "gpu0,gpu1"), "gpu0"),
        (("--devices", ","), "1 to 64"),
        (("--devices", "cpu,cpu", "--device", "cpu"), "--device"),
    ],
)
def test_invalid_devices_are_rejected(evaluate, arguments, cause):
    evaluate(*arguments).assert_rejected(cause)


@pytest.mark.slow
def test_torchrun_balances_work_and_rejects_mismatched_ranks(evaluate, cli, expected_outcomes, torchrun):
    evaluate(*ARGUMENTS, "--limit", 7)
    launch = [*torchrun, Path(__file__).with_name("torchrun_evaluation_job.py")]
    variables = SINGLE_THREAD_ENVIRONMENT | {
        "ARGUMENTS": json.dumps(build_arguments("small_cnn", "--format=json"))
    }
    import_paths = [str(Path(toys.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables["PYTHONPATH"] = os.pathsep.join(import_paths)
    result = subprocess.run(launch, env=variables, check=True, stdout=subprocess.PIPE, timeout=200)
    assert json.loads(result.stdout)["images"] == 40  # and so it was printed once
    assert read_stored_flags() == get_robust_flags(expected_outcomes)
    assert cli("verify", "run").status == 0
    main, worker = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert main["images"] <= 14 and main["images"] + worker["images"] == 40
    assert main["single process"] == 4
    for recorded in (main, worker):
        assert recorded["robust"] == expected_outcomes.robust.tolist()
        assert "process 1: it has another model" in recorded["other model"]
        assert "other options" in recorded["other seed"]
        assert recorded["rank sums"] == [3, 3]
        assert "missing.py" in recorded["no model"]
        assert "is a file" in recorded["no directory"]


def test_worker_oom_error_is_not_handled_as_local(monkeypatch):
    store = torch.distributed.HashStore()
    MessageChannel(store, ProcessRank(1, 2)).send(MemoryError("process 1: out of memory"))
    monkeypatch.setattr("caabench.evaluation.coordinator._SYNC_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("caabench.evaluation.execution.read_process_rank", lambda: ProcessRank(0, 2))
    monkeypatch.setattr(
        "caabench.evaluation.execution.open_torchrun_channel",
        lambda: MessageChannel(store, ProcessRank(0, 2)),
    )
    with pytest.raises(ChildProcessError, match="process 1: out of memory"):
        caabench.evaluate(toys.small_cnn(), toys.data(8), distributed=True, **OPTIONS)
