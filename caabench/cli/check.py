"""The `caabench check` command."""

from pathlib import Path
from typing import Annotated

from typer import CallbackParam, Exit, Option

from caabench.cli import parameters as shared
from caabench.errors import InputError


def _write_summaries(junit: Path | None, xml: str, markdown: Path | None, summary: str) -> None:
    from caabench.runtime.files import write_text

    for path, text in ((junit, xml), (markdown, summary)):
        if path is not None:
            write_text(path, text)


def _write_error(junit: Path | None, markdown: Path | None, run_name: str, message: str) -> None:
    from caabench.reports.check_table import format_junit_xml
    from caabench.reports.table import escape_markdown

    summary = escape_markdown(f"Not checked: {message}") + "\n"
    _write_summaries(junit, format_junit_xml(run_name, [], message), markdown, summary)


def _invalidate_summary(param: CallbackParam, path: Path | None) -> Path | None:
    """Overwrite an earlier summary first, so that it is not stale after an invalid option or a crash."""
    if path is not None and path.is_file() and not path.is_symlink():  # /dev/stdout is a symlink
        junit, markdown = (path, None) if param.name == "junit" else (None, path)
        _write_error(junit, markdown, "check", "caabench check stopped before its checks finished")
    return path


def check(
    run: shared.Run,
    baseline: Annotated[Path | None, Option(metavar="B", help="A run directory, or a baseline file.")] = None,
    floors: Annotated[
        list[str] | None,
        Option("--min", metavar="SUITE=FLOOR", help="Such as full=0.10 or clean=80%. May be repeated."),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            help="A larger drop fails if it is significant. Default: 1, or half a baseline under 2%. "
            "For an area, at most 5% of the baseline's.",
        ),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            help="A larger drop fails whatever p is. Default: 3, or --tolerance if that is larger. "
            "For an area, at most 15% of the baseline's.",
        ),
    ] = None,
    alpha: Annotated[float, Option(metavar="P", help="The significance level.")] = 0.05,
    metric: shared.MetricOption = None,
    area: Annotated[
        bool,
        Option("--area", help="Check the areas of the curves. Implied if RUN or B has only curves."),
    ] = False,
    save_baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Save the run as a baseline file, if every check passes.")
    ] = None,
    junit: Annotated[
        Path | None,
        Option(metavar="FILE", is_eager=True, callback=_invalidate_summary, help="Write JUnit XML."),
    ] = None,
    markdown: Annotated[
        Path | None,
        Option(metavar="FILE", is_eager=True, callback=_invalidate_summary, help="Write a Markdown summary."),
    ] = None,
    output: shared.OutputFormat = shared.Format.table,
) -> None:
    """Gate a model in CI: exit 1 on a regression, and 2 if the runs cannot be compared."""
    from caabench.analysis.regression import (
        RegressionRule,
        build_baseline,
        check_baseline,
        check_floors,
        encode_checks,
        load_check_inputs,
        validate_attack_strength,
    )
    from caabench.cli.console import print_message, print_results
    from caabench.reports.check_table import build_check_table, format_junit_xml
    from caabench.storage.baseline_file import write_baseline_file
    from caabench.storage.csv_files import to_csv

    try:
        if not (baseline or shared.split_commas(floors) or save_baseline):
            raise InputError("give --baseline, --min or --save-baseline")
        rule = RegressionRule(tolerance, max_drop, alpha)
        report, reference, scope_notes = load_check_inputs(run, baseline, metric, area)
        if metric == "hd" and not report.is_behind_filter:
            raise InputError(f"{run} has no filter, so it has no HD-Acc")
        checks = check_baseline(report, reference, rule) if reference else []
        checks += check_floors(
            report, shared.parse_pairs(shared.split_commas(floors), "--min", "SUITE=FLOOR")
        )
        validate_attack_strength(report, reference, checks)
        model, passed = report.manifest.model.name, all(check.passed for check in checks)
        table = build_check_table(model, checks, rule)
        table.notes += scope_notes
        table.notes += ["Every accuracy here is an HD-Acc."] * report.is_behind_filter + report.notes
        # Save the baseline before the summaries, which must not report a pass if saving fails.
        if passed and save_baseline is not None:
            write_baseline_file(save_baseline, build_baseline(report))
            print_message(f"Saved the baseline {save_baseline}")
        _write_summaries(junit, format_junit_xml(model, checks), markdown, table.to_markdown())
    except Exception as error:
        _write_error(junit, markdown, run.name, str(error))
        raise
    if rows := encode_checks(checks):
        print_results(
            output,
            [table],
            lambda: {"schema": 1, "passed": passed, "checks": rows, "notes": table.notes},
            lambda: to_csv([list(rows[0]), *(list(row.values()) for row in rows)]),
        )
    else:
        for note in scope_notes:
            print_message(note)
    if not passed:
        raise Exit(1)
