"""Runs `evaluate` or `curve` for each model, filter and epsilon, and prints the results."""

import signal
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any

from typer import Exit

from caabench.analysis.curves import is_curve_report
from caabench.analysis.report import Report
from caabench.cli.console import StopSignal, print_message, print_results, show_progress
from caabench.cli.parameters import Format, parse_interval_options
from caabench.errors import InputError
from caabench.evaluation.execution import execute_run
from caabench.evaluation.interruption import Interrupted
from caabench.evaluation.options import EvaluationOptions, select_option_arguments
from caabench.registry.plugins import load_plugins
from caabench.reports.comparison import build_summary_tables
from caabench.reports.run_table import build_run_tables, format_runs_csv, runs_to_dict
from caabench.runtime.distributed.environment import read_process_rank
from caabench.storage.manifest import AttackSpec
from caabench.threats.intervals import parse_number

_NEAR_ZERO_ACCURACY = 0.02


def run_jobs(
    plan: Callable[[EvaluationOptions, str, str | None], list[AttackSpec]], arguments: Mapping[str, Any]
) -> None:
    """Run the attack specs of `plan` for each job. `arguments` are the command function's parameters."""
    load_plugins(arguments["plugin"])
    models, filters, data, out = (arguments[name] for name in ("models", "filters", "data", "out"))
    distinct_epsilons = list(
        {parse_number(text, "epsilon"): text for text in arguments["epsilons"] or ()}.values()
    )
    jobs = list(dict.fromkeys(product(models, filters or (None,), distinct_epsilons or (None,))))
    has_multiple_jobs = len(jobs) > 1
    if len(set(models)) > 1 and arguments["weights"] is not None:
        raise InputError("--weights requires a single --model")
    common_options = select_option_arguments(arguments)
    common_options["intervals"] = parse_interval_options(arguments["interval"])
    execute_job = partial(
        execute_run,
        out=None if has_multiple_jobs else out,
        runs_dir=out or "runs",
        devices=arguments["devices"],
        distributed=True,
    )
    # Planned first, so that an invalid option is rejected before any job runs.
    job_options = [EvaluationOptions(**common_options, filter=job[1], epsilon=job[2]) for job in jobs]
    job_specs = [plan(options, job[0], data) for job, options in zip(jobs, job_options, strict=True)]
    reports, skipped_jobs, stop_signal = [], [], StopSignal()
    is_main = read_process_rank().is_main
    for (model, filter, epsilon), options, specs in zip(jobs, job_options, job_specs, strict=True):
        try:
            with stop_signal.handle_sigterm(), show_progress() as progress:
                reports.append(execute_job(model, data, options, specs, progress=progress))
            message = f"Outcomes and witnesses are in {reports[-1].directory}"
        except InputError as error:
            if not has_multiple_jobs:
                raise
            # An invalid job must not abort the remaining jobs.
            job_name = model + (f" with {filter}" if filter else "")
            job_name += f" at epsilon {epsilon}" if len(distinct_epsilons) > 1 else ""
            skipped_jobs.append(f"{job_name}: {error}")
            message = f"Skipped {skipped_jobs[-1]}"
        except KeyboardInterrupt as error:
            reports += [error.report] if isinstance(error, Interrupted) and error.report else []
            stop_signal.number = stop_signal.number or signal.SIGINT
            message = "Stopped. Run the same command to resume."
        if is_main:
            print_message(message)
        if stop_signal.number:
            break
    if reports and is_main:
        _print_reports(reports, arguments["output"], has_multiple_jobs, is_stopped=bool(stop_signal.number))
    if stop_signal.number:
        raise Exit(128 + stop_signal.number)
    if skipped_jobs and is_main:  # if another rank raised, torchrun would kill rank 0 while it prints
        job_noun = "runs" if filters or len(distinct_epsilons) > 1 else "models"
        raise InputError(
            f"{len(skipped_jobs)} of {len(jobs)} {job_noun} were skipped, the first being {skipped_jobs[0]}"
        )


def _print_reports(
    reports: list[Report], output: Format, has_multiple_jobs: bool, *, is_stopped: bool
) -> None:
    tables = [table for report in reports for table in build_run_tables(report)]
    if has_multiple_jobs and not is_stopped:
        tables += build_summary_tables(reports, "ra")
    print_results(
        output, tables, partial(runs_to_dict, reports, has_multiple_jobs), partial(format_runs_csv, reports)
    )
    if suites := dict.fromkeys(suite for report in reports for suite in _find_near_zero_suites(report)):
        print_message(
            "A figure near 0% cannot tell models apart. To see how much perturbation a model withstands, run "
            f"`caabench curve --suite {','.join(suites)}` with the same model and data."
        )


def _find_near_zero_suites(report: Report) -> list[str]:
    """Return the suites on which the attacks, and not the clean errors, leave almost no image robust."""
    system = report.behind_filter
    if is_curve_report(report) or system.clean_accuracy <= _NEAR_ZERO_ACCURACY:
        return []
    return [
        suite for suite, worst in system.worst_case.items() if worst.robust_accuracy <= _NEAR_ZERO_ACCURACY
    ]
