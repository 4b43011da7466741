"""Formats runs as tables, JSON and CSV."""

from collections.abc import Sequence
from typing import Any

from caabench.analysis.curves import build_curves, is_curve_report, serialize_curves
from caabench.analysis.report import AccuracyEstimate, AttackSummary, OrderTest, Report
from caabench.reports.curve_table import build_curve_tables
from caabench.reports.filter_table import build_filter_table
from caabench.reports.table import Table
from caabench.storage.csv_files import to_csv
from caabench.storage.schema import omit_keys


def build_run_tables(report: Report) -> list[Table]:
    """Return the tables that `evaluate` or `curve` prints for one run."""
    return build_curve_tables([report]) if is_curve_report(report) else [build_run_table(report)]


def build_run_table(report: Report) -> Table:
    """Return the table of one run: a row per suite and a column per attack, or the filter table."""
    table = (
        build_filter_table([report], [report.manifest.model.name])
        if report.manifest.filter
        else _build_unfiltered_table(report)
    )
    table.notes += _describe_convergence(report)
    table.notes += map(_format_order_test, report.order_tests)
    if report.is_partial:
        table.title[0] = f"PARTIAL: {table.title[0]}"
    return table


def _build_unfiltered_table(report: Report) -> Table:
    manifest = report.manifest
    attacks = list(dict.fromkeys(result.attack for result in report.results))
    cells = {(r.suite, r.attack): _format_result(r, report.images) for r in report.results}
    rows = [
        [suite, _format_estimate(worst), *(cells.get((suite, attack), "") for attack in attacks)]
        for suite, worst in report.worst_case.items()
    ]
    seeds = f", mean ± sd of {len(manifest.seeds)} seeds" if len(manifest.seeds) > 1 else ""
    return Table(
        title=[
            f"Robust accuracy of {manifest.model.name} on {manifest.data.name}",
            f"{report.images:,} images, clean accuracy {report.clean_accuracy:.1%}, "
            f"{manifest.bounds_text}{seeds}",
        ],
        header=["suite", "worst case", *attacks],
        rows=rows,
        notes=[
            "Report the worst case: it counts an image as broken if any attack broke it.",
            "In brackets, the 95% interval. Passes are forward + backward for each image.",
            *report.notes,
        ],
    )


def format_runs_csv(reports: Sequence[Report]) -> str:
    """Return CSV text with a row for each run, suite and attack, or for each point of each curve."""
    rows = []
    for report in reports:
        run = _serialize_report(report)
        run_columns = {name: run[name] for name in ("clean_accuracy", "images", "epsilon", "model", "data")}
        if any(other.manifest.noise_component != "linf" for other in reports):
            run_columns["norm"] = run["norm"]
        if any(other.manifest.custom_intervals for other in reports):
            run_columns["intervals"] = report.manifest.intervals_text
        if any(other.manifest.data.image_size != report.manifest.data.image_size for other in reports):
            run_columns["image_size"] = "x".join(map(str, report.manifest.data.image_size))
        if any(other.manifest.data.channel_count != 3 for other in reports):
            run_columns["channels"] = run["channels"]
        if any(other.is_partial for other in reports):
            run_columns["partial"] = report.is_partial
        if report.manifest.filter:
            run_columns |= {
                "filter": run["filter"],
                **{f"clean_{name}": run[name] for name in ("hd_accuracy", "ld_rate")},
            }
        results = run.get("results") or [
            {"suite": curve["suite"]} | point | omit_keys(curve, "median_intervals", "component_usage")
            for curve in run["curves"]
            for point in curve["points"]
        ]
        rows += [
            {k: v for k, v in result.items() if not isinstance(v, list)} | run_columns for result in results
        ]
    header = list(dict.fromkeys(name for row in rows for name in row))
    return to_csv([header, *(list(map(row.get, header)) for row in rows)])


def runs_to_dict(reports: Sequence[Report], as_list: bool) -> dict[str, Any]:
    """Return the JSON document of the first run, or of all of them under "runs" if `as_list`.

    A curve report that follows the other report of its directory adds `curves` to that one's document.
    """
    documents: list[dict[str, Any]] = []
    for document in map(_serialize_report, reports):
        previous = documents[-1] if documents else {}
        if "curves" in document and "results" in previous and previous["run"] == document["run"]:
            previous["curves"] = document["curves"]
            previous["notes"] = list(dict.fromkeys(previous["notes"] + document["notes"]))
        else:
            documents.append(document)
    return {"schema": 1, "runs": documents} if as_list else documents[0]


def _serialize_report(report: Report) -> dict[str, Any]:
    return serialize_curves(report, build_curves(report)) if is_curve_report(report) else report.to_dict()


def _format_estimate(estimate: AccuracyEstimate, deviation: str = "") -> str:
    interval = f"({100 * estimate.robust_accuracy_low:.1f}–{100 * estimate.robust_accuracy_high:.1f})"
    success_rate = "n/a" if estimate.attack_success_rate is None else f"{estimate.attack_success_rate:.1%}"
    return f"{estimate.robust_accuracy:.1%}{deviation}\n{interval}\nASR {success_rate}"


def _format_result(result: AttackSummary, images: int) -> str:
    deviation = "" if result.robust_accuracy_sd is None else f" ± {100 * result.robust_accuracy_sd:.1f}"
    attempt_count = images * len(result.robust_accuracy_by_seed)
    passes = (
        f"{result.forward_passes / attempt_count:.0f}+{result.backward_passes / attempt_count:.0f} passes"
    )
    return f"{_format_estimate(result, deviation)}\n{passes}\n{result.seconds:.1f} s"


def _describe_convergence(report: Report) -> list[str]:
    gaps = {
        result.suite: 100 * result.estimated_gap
        for result in report.results
        if result.estimated_gap is not None and result.robust_accuracy
    }
    if not gaps:
        return []
    estimates = ", ".join(f"{gap:.1f} points on {suite}" for suite, gap in gaps.items())
    advice = " Try a higher --effort." if max(gaps.values()) >= 1 else ""
    return [f"Convergence: a far longer search would lower strong by about {estimates}.{advice}"]


def _format_order_test(test: OrderTest) -> str:
    statistics = (
        "the same for every seed" if test.t is None else f"paired t = {test.t:.2f}, p = {test.p_value:.2g}"
    )
    return f"{test.suite}: random less scheduled is {100 * test.mean_difference:.1f} points; {statistics}."
