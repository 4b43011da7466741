"""Compares runs in a table per attack, with a row per model and a column per suite."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import filterfalse

from caabench.analysis.curves import is_curve_report
from caabench.analysis.leaderboard_rows import build_leaderboard_rows
from caabench.analysis.report import AccuracyEstimate, AttackSummary, Report
from caabench.errors import InputError
from caabench.reports.curve_table import build_area_table, build_curve_tables
from caabench.reports.filter_table import WORST_CASE, build_filter_table, compute_filter_rows
from caabench.reports.run_table import format_runs_csv
from caabench.reports.table import Table
from caabench.storage.component_record import find_component_conflict
from caabench.storage.csv_files import to_csv
from caabench.storage.leaderboard_row import format_epsilon

METRIC_NAMES = {"ra": "Robust accuracy", "asr": "Attack success rate"}
# These columns let `rank` apply the same comparability checks to the CSV file as to the run directories.
_DATA_COLUMNS = ("data_fingerprint", "image_size", "image_indices", "image_channels")


def get_run_names(reports: Sequence[Report]) -> list[str]:
    """Return each run's model name, with its directory name or position appended where names collide."""
    names = [report.behind_filter.manifest.model.name for report in reports]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} [{r.directory.name if r.directory else n}]"
        for n, (name, r) in enumerate(zip(names, reports, strict=True), 1)
    ]


def group_comparable_runs(reports: Sequence[Report]) -> list[dict[str, Report]]:
    """Partition `reports` into groups that may share a table. Each group is keyed by run name."""
    groups: list[dict[str, Report]] = []
    for name, report in zip(get_run_names(reports), reports, strict=True):
        group = next((group for group in groups if not _find_conflict(group, report)), None)
        if group is None:
            groups.append(group := {})
        group[name] = report
    return groups


def build_comparison_tables(
    reports: Sequence[Report], metric: str, *, is_summary: bool = False
) -> list[Table]:
    """Return, for each group of comparable runs, the filter table, the worst case and a table per attack.

    The tables of the curve reports follow. `is_summary` omits the per-attack and per-curve tables.
    """
    attack_reports, curve_reports = _partition_reports(reports)
    groups = group_comparable_runs(attack_reports)
    all_tables = []
    for index, group in enumerate(groups):
        tables = _build_group_tables(list(group.values()), list(group), metric)
        if is_summary:
            tables = tables[: 1 + any(report.manifest.filter for report in group.values())]
        first_report = next(iter(group.values()))
        tables[0].notes += [f"Not comparable with {_find_conflict(g, first_report)}." for g in groups[:index]]
        for table in tables if len(groups) > 1 else ():
            table.title[0] += f" (group {index + 1} of {len(groups)})"
        all_tables += tables
    if not is_summary:
        all_tables += build_curve_tables(curve_reports)
    if len(curve_reports) > 1:
        all_tables.append(build_area_table(curve_reports, get_run_names(curve_reports)))
    return all_tables


def _partition_reports(reports: Sequence[Report]) -> tuple[list[Report], list[Report]]:
    """Return the reports of `evaluate`, and those of `curve`."""
    return list(filterfalse(is_curve_report, reports)), list(filter(is_curve_report, reports))


def build_summary_tables(reports: Sequence[Report], metric: str) -> list[Table]:
    """Return the comparison tables without the per-attack ones."""
    return build_comparison_tables(reports, metric, is_summary=True)


def _find_conflict(group: dict[str, Report], report: Report) -> str | None:
    """Return why `report` cannot share a table with `group`, or None.

    Bounds and attacks may differ, since the table has a column for each.
    """
    row = build_leaderboard_rows(report)[0]
    revisions = {spec.attack: spec.revision for spec in report.manifest.attack_specs}
    for name, member in group.items():
        if conflict := build_leaderboard_rows(member)[0].find_data_conflict(row):
            return f"{name}: other {conflict}"
        if conflict := find_component_conflict(member.manifest.components, report.manifest.components):
            return f"{name}: {conflict}, or another interval for it"
        for spec in member.manifest.attack_specs:
            if revisions.get(spec.attack, spec.revision) != spec.revision:
                return f"{name}: other revisions of {spec.attack}"
    return None


def _build_group_tables(reports: Sequence[Report], names: Sequence[str], metric: str) -> list[Table]:
    estimates = [dict(_iter_estimates(report)) for report in reports]
    conditions = [
        {"image size": build_leaderboard_rows(r)[0].image_size} | get_conditions(r) for r in reports
    ]
    # Conditions that all runs share go in the title; the others get a column.
    varying = [name for name in conditions[0] if len({values[name] for values in conditions}) > 1]
    common_conditions = "; ".join(
        f"{name} {value}" for name, value in conditions[0].items() if name not in varying and value
    )
    title_suffix = " of the bare model" if any(report.manifest.filter for report in reports) else ""
    tables = []
    for attack in dict.fromkeys(attack for values in estimates for _, attack in values):
        suites = list(
            dict.fromkeys(suite for values in estimates for suite, other in values if other == attack)
        )
        condition_columns = [name for name in varying if name != "attacks" or attack == WORST_CASE]
        rows = [
            [
                name,
                *(run_conditions[column] for column in condition_columns),
                f"{100 * report.clean_accuracy:.1f}",
            ]
            + [format_estimate(values.get((suite, attack)), metric) for suite in suites]
            for name, report, values, run_conditions in zip(
                names, reports, estimates, conditions, strict=True
            )
            if any((suite, attack) in values for suite in suites)
        ]
        title = [
            f"{METRIC_NAMES[metric]} (%){title_suffix}, {attack}",
            common_conditions if attack == WORST_CASE else common_conditions.partition("; attacks")[0],
        ]
        tables.append(Table(title, ["model", *condition_columns, "clean accuracy", *suites], rows))
    tables[0].notes += [f"{n}: {note}" for n, r in zip(names, reports, strict=True) for note in r.notes]
    if filtered := [report for report in reports if report.manifest.filter]:
        tables.insert(0, build_filter_table(filtered, get_run_names(filtered)))
    return tables


def format_comparison_csv(reports: Sequence[Report], metric: str) -> str:
    """Return the CSV of the attacks if every run has some, or else that of the curves."""
    attack_reports, curve_reports = _partition_reports(reports)
    directories = {report.directory for report in reports}
    if {report.directory for report in attack_reports} == directories:
        return _format_attacks_csv(attack_reports, metric)
    if {report.directory for report in curve_reports} == directories:
        return format_runs_csv(curve_reports)
    raise InputError(
        "runs of `evaluate` and of `curve` have different CSV columns. Report them separately, or use "
        "--format json"
    )


def _format_attacks_csv(reports: Sequence[Report], metric: str) -> str:
    """Return CSV text with a row per run and a column per suite and attack."""
    estimates = [dict(_iter_estimates(report)) for report in reports]
    columns = list(dict.fromkeys(key for values in estimates for key in values))
    suffix = " %" if metric == "ra" else " ASR %"
    filter_columns = [_get_filter_columns(report) for report in reports]
    filter_header = list(dict.fromkeys(name for values in filter_columns for name in values))
    header = [
        "model",
        *get_conditions(reports[0]),
        "clean %",
        *(" ".join(key) + suffix for key in columns),
        *filter_header,
        *_DATA_COLUMNS,
    ]
    rows = [
        [name, *get_conditions(report).values(), round(100 * report.clean_accuracy, 4)]
        + [_get_percent(values.get(key), metric) for key in columns]
        + [filter_values.get(column) for column in filter_header]
        + [getattr(build_leaderboard_rows(report)[0], column) for column in _DATA_COLUMNS]
        for name, report, values, filter_values in zip(
            get_run_names(reports), reports, estimates, filter_columns, strict=True
        )
    ]
    return to_csv([header, *rows])


def _get_filter_columns(report: Report) -> dict[str, float]:
    rows = compute_filter_rows(report).items() if report.manifest.filter else ()
    return {
        " ".join(filter(None, (*key, name, "%"))): round(100 * rate, 4)
        for key, row in rows
        for name, rate in (("HD-Acc", row.hd_accuracy), ("LD Rate", row.ld_rate))
        if rate is not None
    }


def _iter_estimates(report: Report) -> Iterator[tuple[tuple[str, str], AccuracyEstimate]]:
    """Yield ((suite, attack label), estimate), starting with the worst cases."""
    yield from (((suite, WORST_CASE), estimate) for suite, estimate in report.worst_case.items())
    for result, row in zip(report.results, build_leaderboard_rows(report)[1:], strict=True):
        yield (result.suite, f"{result.attack} ({row.variant})" if row.variant else result.attack), result


def get_conditions(report: Report) -> dict[str, str]:
    row, manifest = build_leaderboard_rows(report)[0], report.manifest
    attacks = dict.fromkeys(attack for (_, attack), _ in _iter_estimates(report) if attack != WORST_CASE)
    return {
        "dataset": row.dataset,
        "images": row.images,
        "epsilon": format_epsilon(manifest.intervals[manifest.noise_component][1]) + manifest.epsilon_suffix,
        "intervals": manifest.intervals_text,
        "attacks": ", ".join(attacks),
    }


def _get_percent(estimate: AccuracyEstimate | None, metric: str) -> float | None:
    if estimate is None:
        return None
    fraction = estimate.robust_accuracy if metric == "ra" else estimate.attack_success_rate
    return None if fraction is None else round(100 * fraction, 4)


def format_estimate(estimate: AccuracyEstimate | None, metric: str) -> str:
    if (percent := _get_percent(estimate, metric)) is None:
        return "" if estimate is None else "n/a"
    deviation = (
        estimate.robust_accuracy_sd if isinstance(estimate, AttackSummary) and metric == "ra" else None
    )
    return f"{percent:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")
