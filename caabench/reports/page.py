"""Builds a self-contained HTML page from reports."""

import io
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

import caabench
from caabench.analysis.curves import Curve, build_curves, is_curve_report
from caabench.analysis.leaderboard_rows import build_metric_rows
from caabench.analysis.ranking import build_ranking
from caabench.analysis.ranking_partitions import partition_by_components
from caabench.analysis.report import Report
from caabench.errors import InputError
from caabench.reports import curve_plots, plots
from caabench.reports.comparison import build_summary_tables, get_run_names, group_comparable_runs
from caabench.reports.curve_table import build_curve_tables
from caabench.reports.illustrations import Illustrations
from caabench.reports.rank_table import build_ranking_tables
from caabench.reports.run_table import build_run_table
from caabench.reports.table import Table
from caabench.storage.leaderboard_row import AUTOATTACK, LeaderboardRow

_MAX_ORDERS = 8
_MAX_THUMBNAIL_SIZE = 224


@dataclass
class Section:
    title: str
    tables: list[Table]
    figures: dict[str, Figure]
    """Keyed by caption."""
    illustrations: Illustrations = field(default_factory=Illustrations)
    class_names: list[str] | None = None


def build_sections(
    reports: Sequence[Report], illustrations: Sequence[Illustrations], metric: str
) -> list[Section]:
    """Return an overview and a section for each report: first of the ordinary runs, then of the curves."""
    sections = []
    rows = (row for report in reports for row in build_metric_rows(report, None))
    autoattack_rows = [row for row in rows if row.attack == AUTOATTACK]
    for is_curve, build_section in ((False, _build_run_section), (True, _build_curve_section)):
        indices = [index for index, report in enumerate(reports) if is_curve_report(report) == is_curve]
        if members := [reports[index] for index in indices]:
            sections.append(_build_overview(members, metric, autoattack_rows if is_curve else []))
            sections += map(
                build_section, get_run_names(members), members, (illustrations[i] for i in indices)
            )
    return sections


def _build_overview(reports: Sequence[Report], metric: str, other_rows: list[LeaderboardRow]) -> Section:
    """Compare runs of one kind. `other_rows` join their ranking where they are comparable."""
    names, is_curve = get_run_names(reports), is_curve_report(reports[0])
    tables = build_summary_tables(reports, metric)
    figures = _plot_curve_overview(reports, names) if is_curve else _plot_overview(reports)
    rows = [row for report in reports for row in build_metric_rows(report, None)] if len(reports) > 1 else []
    for part in partition_by_components(rows) if rows else ():
        extra_names = ", ".join(max(row.extra_components for row in part))
        title = f"Ranks with {extra_names}" if extra_names else "Ranks"
        try:
            ranking = build_ranking(title, part, others=other_rows)
            tables += build_ranking_tables(ranking)[: 2 if any(c.models for c in ranking.correlations) else 1]
            figures[title] = plots.plot_ranks(ranking, names)
        except InputError as error:
            tables[0].notes.append(f"No ranking: {error}.")
    return Section("Curves" if is_curve else "Overview", tables, _drop_empty_figures(figures))


def render_html(sections: Sequence[Section]) -> str:
    """Render `sections` with page.html, embedding every image as a data URI."""
    environment = Environment(
        loader=PackageLoader("caabench.reports", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"svg": plots.encode_svg_uri, "png": _encode_png_uri}
    return environment.get_template("page.html").render(sections=sections, version=caabench.__version__)


def _group_for_plots(reports: Sequence[Report]) -> dict[str, dict[str, Report]]:
    """Return the groups of comparable runs with equal `intervals`, which legends omit, by caption suffix."""
    groups: dict[tuple[int, str], dict[str, Report]] = {}
    for index, comparable in enumerate(group_comparable_runs(reports)):
        for name, report in comparable.items():
            groups.setdefault((index, str(report.manifest.intervals)), {})[name] = report
    return {
        f" {number} ({next(iter(group.values())).manifest.bounds_text})" if len(groups) > 1 else "": group
        for number, group in enumerate(groups.values(), 1)
    }


def _plot_curve_overview(reports: Sequence[Report], names: list[str]) -> dict[str, Figure | None]:
    figures: dict[str, Figure | None] = {}
    for suffix, group in _group_for_plots(reports).items():
        curves_by_suite: dict[str, dict[str, Curve]] = {}
        for name, report in group.items():
            for curve in build_curves(report):
                curves_by_suite.setdefault(curve.suite, {})[name] = curve
        for suite, curves in curves_by_suite.items():
            y_label = _get_accuracy_label([group[name] for name in curves])
            figures[f"Curves on {suite}{suffix}"] = curve_plots.plot_curves(curves, y_label, names)
            figures[f"Components needed on {suite}{suffix}"] = curve_plots.plot_component_usage(
                {name: curve.usage for name, curve in curves.items()}
            )
    return figures


def _get_accuracy_label(reports: Sequence[Report]) -> str:
    metrics = {"HD-Acc" if report.manifest.filter else "robust accuracy" for report in reports}
    return f"{' or '.join(sorted(metrics, reverse=True))} (%)"


def _build_curve_section(name: str, report: Report, illustrations: Illustrations) -> Section:
    curves = {curve.suite: curve for curve in build_curves(report)}
    largest = max(curves.values(), key=lambda curve: len(curve.components))
    figures = {
        "The curve of each suite": curve_plots.plot_curves(curves, _get_accuracy_label([report]), [*curves]),
        f"Components needed on {largest.suite}, by class": curve_plots.plot_usage_by_class(
            largest, report.manifest.model
        ),
    }
    tables = build_curve_tables([report])
    return Section(f"{name} curves", tables, _drop_empty_figures(figures), illustrations, report.class_names)


def _plot_overview(reports: Sequence[Report]) -> dict[str, Figure | None]:
    figures: dict[str, Figure | None] = {}
    for suffix, group in _group_for_plots(reports).items():
        members = list(group.values())
        labels = [f"bare: {name}" if report.manifest.filter else name for name, report in group.items()]
        figures[f"Robust accuracy{suffix}"] = plots.plot_accuracy_intervals(members, labels)
        figures[f"Attack success against the number of components{suffix}"] = (
            plots.plot_success_by_components(members, labels)
        )
    return figures


def _build_run_section(name: str, report: Report, illustrations: Illustrations) -> Section:
    suite = max(report.manifest.attack_specs, key=lambda spec: len(spec.components)).suite
    figures = {
        "Robust accuracy against passes": plots.plot_accuracy_by_passes(report, suite),
        "Accuracy for each class": plots.plot_accuracy_by_class(report, suite),
        "Which components did the breaking": plots.plot_components_by_position(report, suite),
        "The loss along each component": plots.plot_loss_curves(illustrations.curves),
    }
    if report.manifest.filter:
        figures["ROC curves of the filter"] = plots.plot_roc_curves(report)
        figures["The filter's scores"] = plots.plot_score_histograms(report)
        figures["What the filter finds most unnatural"] = plots.plot_highest_scoring_images(
            illustrations.highest_scoring
        )
    orders = plots.count_witness_orders(report, suite)
    rows = [
        [" → ".join(order), f"{n:,}", f"{n / orders.total():.1%}"]
        for order, n in orders.most_common(_MAX_ORDERS)
    ]
    order_tables = (
        [Table([f"The commonest orders on {suite}"], ["order", "witnesses", "share"], rows)]
        if len(rows) > 1
        else []
    )
    tables = [build_run_table(report), *order_tables]
    return Section(name, tables, _drop_empty_figures(figures), illustrations, report.class_names)


def _drop_empty_figures(figures: dict[str, Figure | None]) -> dict[str, Figure]:
    return {caption: figure for caption, figure in figures.items() if figure is not None}


def _encode_png_uri(pixels: NDArray[np.uint8]) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_MAX_THUMBNAIL_SIZE,) * 2)
    image.save(buffer, "png")
    return "data:image/png;base64," + b64encode(buffer.getvalue()).decode()
