"""Distributing a run over processes. Each claims the next chunk when idle; only rank 0 stores outcomes."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import pandas as pd
import pyarrow as pa
from torch import Tensor

from caabench.analysis.report import Report
from caabench.data.dataset import Dataset
from caabench.errors import InputError
from caabench.evaluation.assignments import Assignment, build_assignments
from caabench.evaluation.output_probe import measure_probes
from caabench.evaluation.runner import Runner
from caabench.evaluation.staleness import find_changed_network
from caabench.runtime.distributed.environment import wait_until
from caabench.runtime.distributed.message_channel import MessageChannel

_SYNC_INTERVAL_SECONDS = 0.5
_WORKER_TIMEOUT_MINUTES = 30  # the default timeout of torch's collectives
_SHUTDOWN_TIMEOUT_SECONDS = 10
_PLAN_KEY, _RESULT_KEY, _CLAIM_COUNTER, _EXIT_COUNTER = "plan", "result", "claimed", "exited"
_FINISHED_MESSAGE = "finished"


class Coordinator:
    """Runs on rank 0: publishes the assignments, processes its own part, and collects all outcomes."""

    def __init__(
        self, runner: Runner, on_outcomes: Callable[[pa.Table], None], channel: MessageChannel | None = None
    ) -> None:
        """`on_outcomes` receives each outcome table. Without `channel`, this process does all the work."""
        self._runner, self._on_outcomes, self._channel = runner, on_outcomes, channel
        self._worker_count = channel.process.count if channel else 1
        self._work_by_rank, self._total_work = [0.0] * self._worker_count, 0.0
        self._running_peer_count, self._status = self._worker_count - 1, ("", 1.0)
        self._last_poll_time = self._last_message_time = time.monotonic()

    def compute_missing_outcomes(self, stored: pd.DataFrame) -> None:
        """Compute the requested outcomes that are not in `stored`."""
        runner, channel = self._runner, self._channel
        assignments = build_assignments(
            runner.manifest, runner.image_ids, stored, runner.chunk_size, self._worker_count
        )
        self._total_work = sum(map(runner.estimate_work, assignments))
        if channel:
            channel.publish(_PLAN_KEY, (runner.manifest, runner.output_probes, assignments, self._total_work))
        claimed = _claim_assignments(assignments, runner.inputs.dataset, channel)
        for table in runner.run(claimed, self._total_work / self._worker_count, self._record_progress):
            self._on_outcomes(table)
        wait_until(lambda: not self._running_peer_count or self._synchronize(0))

    def _record_progress(self, completed_work: float, label: str, estimate: float) -> None:
        self._work_by_rank[0], self._status = completed_work, (label, estimate)
        self._synchronize(_SYNC_INTERVAL_SECONDS)

    def _synchronize(self, min_interval_seconds: float) -> bool:
        """Poll if `min_interval_seconds` elapsed; report progress. Return whether all peers finished."""
        is_due = time.monotonic() > self._last_poll_time + min_interval_seconds
        if self._channel and self._running_peer_count and is_due:
            self._poll_channel(self._channel)
        if self._status[0]:
            self._runner.progress.update(min(sum(self._work_by_rank) / self._total_work, 1), *self._status)
        return not self._running_peer_count

    def _poll_channel(self, channel: MessageChannel) -> None:
        self._last_poll_time = time.monotonic()
        try:
            for rank, message in channel.receive():
                self._handle_message(rank, message)
        except (RuntimeError, MemoryError) as error:
            # This runs inside an attack, which would treat these types as its own OOM error and retry.
            raise ChildProcessError(str(error) or "out of memory") from error
        channel.check_alive()
        if self._last_poll_time > self._last_message_time + 60 * _WORKER_TIMEOUT_MINUTES:
            raise TimeoutError(f"no worker process has sent a message for {_WORKER_TIMEOUT_MINUTES} minutes")

    def _handle_message(self, rank: int, message: Any) -> None:
        self._last_message_time = self._last_poll_time
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, pa.Table):
            self._on_outcomes(message)
        elif message == _FINISHED_MESSAGE:
            self._running_peer_count -= 1
        else:
            self._work_by_rank[rank] = message


def run_coordinator(channel: MessageChannel, evaluate: Callable[[], Report]) -> Report:
    """Call `evaluate` on rank 0, and publish its report or exception to the workers."""
    try:
        report = evaluate()
    except BaseException as error:
        with suppress(RuntimeError):  # the store may have terminated with the job
            _publish_result(channel, _to_picklable_error(error, 0), wait=isinstance(error, InputError))
        raise
    _publish_result(channel, report, wait=True)
    return report


def run_worker(channel: MessageChannel, runner_context: AbstractContextManager[Runner]) -> Report:
    """Process assignments on a rank above 0. Return the coordinator's report, or raise its exception."""
    try:
        with runner_context as runner:
            _process_assignments(channel, runner)
        channel.send(_FINISHED_MESSAGE)
    except Exception as error:
        channel.send(_to_picklable_error(error, channel.process.rank))
    except KeyboardInterrupt as error:  # the signal may have reached only this node
        with suppress(RuntimeError):
            channel.send(_to_picklable_error(error, channel.process.rank))
        raise
    wait_until(lambda: channel.has_key(_RESULT_KEY))
    result = channel.read(_RESULT_KEY)
    channel.fetch_and_increment(_EXIT_COUNTER)
    if isinstance(result, Report):
        return result
    raise result


def _process_assignments(channel: MessageChannel, runner: Runner) -> None:
    wait_until(lambda: channel.has_key(_PLAN_KEY) or channel.has_key(_RESULT_KEY))
    _check_coordinator_running(channel)
    manifest, probes, assignments, total_work = channel.read(_PLAN_KEY)
    last_send_time, local_manifest = time.monotonic(), runner.manifest

    def send_progress(completed_work: float, label: str, estimate: float) -> None:
        nonlocal last_send_time
        if time.monotonic() > last_send_time + _SYNC_INTERVAL_SECONDS:
            last_send_time = time.monotonic()
            _check_coordinator_running(channel)
            channel.send(completed_work)

    is_same_request = (manifest.attack_specs, manifest.seeds) == (
        local_manifest.attack_specs,
        local_manifest.seeds,
    )
    conflict = local_manifest.find_conflict(manifest) or (None if is_same_request else "other options")
    if conflict is None:
        local_probes = measure_probes(
            runner.inputs, probes["model"].image_ids, local_manifest.intervals["linf"][1]
        )
        # A run records one backend, so a randomised model must draw the same numbers in every process.
        conflict = find_changed_network(probes, local_probes, is_same_backend=True)
    if conflict:
        raise InputError(f"it has {conflict}, unlike process 0")
    claimed = _claim_assignments(assignments, runner.inputs.dataset, channel)
    for table in runner.run(claimed, total_work / channel.process.count, send_progress):
        channel.send(table)


def _claim_assignments(
    assignments: list[Assignment], dataset: Dataset, channel: MessageChannel | None
) -> Iterator[tuple[Assignment, Tensor]]:
    """Yield the assignments that this process claims, with their (N, 3, H, W) images.

    Images are prefetched only without `channel`: with one, prefetching would claim assignments that idle
    workers could process.
    """
    if channel:
        while (index := channel.fetch_and_increment(_CLAIM_COUNTER)) < len(assignments):
            yield assignments[index], dataset.load(assignments[index].image_ids)
    elif assignments:
        yield from zip(assignments, dataset.stream([item.image_ids for item in assignments]), strict=True)


def _check_coordinator_running(channel: MessageChannel) -> None:
    if channel.has_key(_RESULT_KEY):
        raise InterruptedError("process 0 has stopped")


def _publish_result(channel: MessageChannel, result: Report | BaseException, *, wait: bool) -> None:
    channel.publish(_RESULT_KEY, result)
    if wait:  # this process may host the store, so the workers must read the result before it exits
        wait_until(
            lambda: channel.read_counter(_EXIT_COUNTER) >= channel.process.count - 1,
            _SHUTDOWN_TIMEOUT_SECONDS,
        )


def _to_picklable_error(error: BaseException, rank: int) -> BaseException:
    """Convert `error` to a type that every process can unpickle, with `rank` in its message."""
    for error_type in (KeyboardInterrupt, InputError, MemoryError, OSError):
        if isinstance(error, error_type):
            return error_type(f"process {rank}: {error}" if rank else str(error))
    return RuntimeError(f"process {rank} failed:\n{''.join(traceback.format_exception(error))}")
