"""Executes planned attacks in one or several processes, and stores or resumes their outcomes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from caabench.analysis.report import Report
from caabench.analysis.run_reports import build_partial_report
from caabench.data.loading import DataInput
from caabench.errors import InputError
from caabench.evaluation.coordinator import Coordinator, run_coordinator, run_worker
from caabench.evaluation.extensions import Extensions
from caabench.evaluation.interruption import Interrupted
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.runner import Runner
from caabench.evaluation.staleness import RunComparison
from caabench.inputs.loading import load_inputs
from caabench.models.loading import ModelInput
from caabench.runtime.distributed.environment import get_local_device, read_process_rank
from caabench.runtime.distributed.launch import Devices, parse_devices, spawn_workers
from caabench.runtime.distributed.message_channel import MessageChannel, open_torchrun_channel
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress, SilentProgress
from caabench.storage.manifest import AttackSpec
from caabench.storage.outcomes import SUMMARY_COLUMNS, to_frame
from caabench.storage.run_directory import RunDirectory

_Device = str | torch.device | None
_RunnerFactory = Callable[[_Device, Progress], AbstractContextManager[Runner]]


def execute_run(
    model: ModelInput,
    data: DataInput | None,
    options: EvaluationOptions,
    attack_specs: list[AttackSpec],
    *,
    out: PathLike | None,
    runs_dir: PathLike | None,
    devices: Devices | None,
    distributed: bool,
    progress: Progress | None,
    keeps_noise: bool = False,
) -> Report:
    """Complete `attack_specs`. With `keeps_noise`, the report's outcomes include the column `noise`.

    `caabench.evaluate` documents the other parameters.
    """
    open_runner = partial(_open_runner, model, data, options, attack_specs)
    run_main = partial(_run_main_process, open_runner, out, runs_dir, keeps_noise, progress or Progress())
    device = options.device
    uses_torchrun = distributed and read_process_rank().count > 1
    if devices is not None:
        if uses_torchrun or device is not None:
            raise InputError("--devices cannot be combined with --device or torchrun")
        device, *worker_devices = parse_devices(devices)
        if worker_devices:
            open_spawned = partial(_open_spawned_runner, Extensions.collect(attack_specs), open_runner)
            with spawn_workers(
                [device, *worker_devices], partial(_run_worker_process, open_spawned)
            ) as channel:
                return run_coordinator(channel, partial(run_main, channel, device))
    if not uses_torchrun:
        return run_main(None, device)
    channel, device = open_torchrun_channel(), get_local_device(device)
    if channel.process.is_main:
        return run_coordinator(channel, partial(run_main, channel, device))
    return _run_worker_process(open_runner, channel, device)


@contextmanager
def _open_runner(
    model: ModelInput,
    data: DataInput | None,
    options: EvaluationOptions,
    attack_specs: list[AttackSpec],
    device: _Device,
    progress: Progress,
) -> Iterator[Runner]:
    with load_inputs(model, data, replace(options, device=device)) as inputs:
        yield Runner(inputs, options, attack_specs, progress)


@contextmanager
def _open_spawned_runner(
    extensions: Extensions, open_runner: _RunnerFactory, device: _Device, progress: Progress
) -> Iterator[Runner]:
    extensions.register()
    with open_runner(device, progress) as runner:
        yield runner


def _run_worker_process(open_runner: _RunnerFactory, channel: MessageChannel, device: _Device) -> Report:
    return run_worker(channel, open_runner(device, SilentProgress()))


def _run_main_process(
    open_runner: _RunnerFactory,
    out: PathLike | None,
    runs_dir: PathLike | None,
    keeps_noise: bool,
    progress: Progress,
    channel: MessageChannel | None,
    device: _Device,
) -> Report:
    """Load the inputs, open the run directory if one is requested, and complete the run."""
    with open_runner(device, progress) as runner:

        def find_change(directory: RunDirectory) -> str | None:
            return RunComparison(runner.inputs, directory).find_change(runner.image_ids)

        if out is not None:
            directory = RunDirectory(Path(out).expanduser())
        elif runs_dir is not None:
            directory = RunDirectory.find_for_manifest(
                Path(runs_dir).expanduser(), runner.manifest, find_change
            )
        else:
            return _complete_run(runner, channel, None, keeps_noise)
        with directory.open_for_writing(
            runner.manifest, find_change, lambda: runner.output_probes, progress.message
        ):
            return _complete_run(runner, channel, directory, keeps_noise)


def _complete_run(
    runner: Runner, channel: MessageChannel | None, directory: RunDirectory | None, keeps_noise: bool
) -> Report:
    """Compute and store the outcomes that are not in `directory`, and build the report."""
    manifest, path = runner.manifest, directory.path if directory else None
    columns = [*SUMMARY_COLUMNS, "noise"] if keeps_noise else SUMMARY_COLUMNS
    tables = list(directory.read_tables(columns)) if directory else []

    def store_outcomes(table: pa.Table) -> None:
        if directory:
            directory.add(table)
        tables.append(table.select(columns))

    try:
        Coordinator(runner, store_outcomes, channel).compute_missing_outcomes(to_frame(tables))
    except KeyboardInterrupt:
        raise Interrupted(build_partial_report(manifest, to_frame(tables, columns), path)) from None
    outcomes = to_frame(tables, columns)
    if manifest.get_complete_specs(outcomes) != manifest.attack_specs:
        raise InputError(
            f"{path or 'the run'} has outcomes missing or stored twice, so its metrics would be wrong"
        )
    return issue_warnings(
        Report(manifest, _sort_outcomes(outcomes, manifest.attack_specs), path), runner.progress
    )


def issue_warnings(report: Report, progress: Progress) -> Report:
    """Warn about the notes of `report`, except the manifest's, which the runner has already issued."""
    for note in report.notes:
        if note not in report.manifest.notes:
            progress.warn(note)
    return report


def _sort_outcomes(outcomes: pd.DataFrame, attack_specs: list[AttackSpec]) -> pd.DataFrame:
    """Sort by seed, attack spec and image, so that distributing or resuming a run keeps the row order."""
    keys = pd.MultiIndex.from_frame(outcomes[["suite", "attack"]])
    spec_indices = pd.MultiIndex.from_tuples([spec.key for spec in attack_specs]).get_indexer(keys)
    return outcomes.iloc[np.lexsort((outcomes.image, spec_indices, outcomes.seed))]
