"""Tables of runs with a filter, laid out as the discriminator paper's Table 1 (one run) or 2 (several)."""

from collections.abc import Sequence
from dataclasses import dataclass

from caabench.analysis.report import Report, suggest_strong_attack
from caabench.reports.table import Table

CLEAN, WORST_CASE, GAP = ("clean", ""), "worst case", "accuracy gap"


@dataclass(frozen=True)
class FilterRow:
    accuracy: float
    hd_accuracy: float | None
    ld_rate: float | None = None
    remark: str = ""


def compute_filter_rows(report: Report) -> dict[tuple[str, str], FilterRow]:
    """Return the metrics by (suite, attack), with the clean, worst-case and accuracy-gap rows."""
    filtered_report = report.behind_filter
    rows = {CLEAN: FilterRow(report.clean_accuracy, filtered_report.clean_accuracy, report.clean_ld_rate)}
    for suite, worst in report.worst_case.items():
        for spec, unfiltered, filtered in zip(
            report.manifest.attack_specs, report.results, filtered_report.results, strict=True
        ):
            if spec.suite == suite:
                remark = "knows the filter" if spec.is_filter_aware else "ignores it"
                if filtered.robust_accuracy_sd is not None:
                    remark += f"; HD-Acc ± {100 * filtered.robust_accuracy_sd:.1f} over the seeds"
                rates = unfiltered.robust_accuracy, filtered.robust_accuracy, report.ld_rates[spec.key]
                rows[spec.key] = FilterRow(*rates, remark)
        if hd_worst := report.hd_worst_case.get(suite):
            interval = (
                f"HD-Acc {100 * hd_worst.robust_accuracy_low:.1f}–{100 * hd_worst.robust_accuracy_high:.1f}"
            )
            rows[suite, WORST_CASE] = FilterRow(
                worst.robust_accuracy, hd_worst.robust_accuracy, remark=interval
            )
        else:
            rows[suite, WORST_CASE] = FilterRow(worst.robust_accuracy, None)
        hd_gap = filtered_report.clean_accuracy - hd_worst.robust_accuracy if hd_worst else None
        rows[suite, GAP] = FilterRow(report.clean_accuracy - worst.robust_accuracy, hd_gap)
    return rows


def build_filter_table(reports: Sequence[Report], names: Sequence[str]) -> Table:
    """Return the HD-Acc and LD Rate table of `reports`, which must all have a filter."""
    rows_by_report = [compute_filter_rows(report) for report in reports]
    filters = [report.manifest.filter.name for report in reports if report.manifest.filter]
    if len(reports) == 1:
        title, header = f"{names[0]} behind the filter {filters[0]}", ["RA", "HD-Acc", "LD Rate", ""]
        cells = {
            key: [
                *map(_format_percent, (metrics.accuracy, metrics.hd_accuracy, metrics.ld_rate)),
                metrics.remark,
            ]
            for key, metrics in rows_by_report[0].items()
        }
    else:
        models = {(report.manifest.model.name, report.manifest.model.fingerprint) for report in reports}
        has_column_per_filter = len(models) == 1 and len(set(filters)) == len(filters)
        title = (
            f"{reports[0].manifest.model.name} behind each filter"
            if has_column_per_filter
            else "Behind their filters"
        )
        header = [
            f"{rate} {name}"
            for rate in ("HD-Acc", "LD Rate")
            for name in (filters if has_column_per_filter else names)
        ]
        keys = list(dict.fromkeys(key for report_rows in rows_by_report for key in report_rows))
        suites = [suite for suite, _ in keys]
        keys.sort(key=lambda key: (suites.index(key[0]), key[1] == GAP, key[1] == WORST_CASE))
        cells = {
            key: [
                _format_percent(getattr(report_rows.get(key), rate, None))
                for rate in ("hd_accuracy", "ld_rate")
                for report_rows in rows_by_report
            ]
            for key in keys
        }
    conditions = dict.fromkeys(
        f"{r.images:,} images of {r.manifest.data.name}, {r.manifest.bounds_text}" for r in reports
    )
    return Table(
        [title, "; ".join(conditions)],
        ["suite and attack", *header],
        [[" ".join(key).strip(), *row] for key, row in cells.items()],
        list(dict.fromkeys(_build_notes(reports))),
    )


def _build_notes(reports: Sequence[Report]) -> list[str]:
    notes = [
        "Report the worst-case HD-Acc: images that are correct and accepted when clean, and for which no "
        "visited point was both accepted and misclassified.",
        "LD Rate is the fraction of final images that the filter rejects. RA is the bare model's.",
    ]
    for report in reports:
        if untested_suites := report.suites_without_hd:
            notes.append(
                f"No attack on {', '.join(untested_suites)} knew about the filter, so there is no worst-case "
                f"HD-Acc. {suggest_strong_attack(','.join(untested_suites))}."
            )
        notes += report.notes
    return notes


def _format_percent(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.1%}"
