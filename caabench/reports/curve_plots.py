"""Plots of curves and of their component usage. A plot function returns None if it has no data."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from caabench.analysis.curves import ComponentUsage, Curve
from caabench.reports.plots import MAX_CLASSES, add_legend, create_figure, format_label
from caabench.storage.manifest import ModelRecord

_LINE_STYLES = ("-", "--", ":", "-.")
_COLOR_COUNT = 10
_MAX_ROW_LABEL_LENGTH = 24


def plot_curves(curves: Mapping[str, Curve], y_label: str, style_order: list[str]) -> Figure:
    """Plot accuracy against scale. A curve's color and line style follow its index in `style_order`."""
    figure, axes = create_figure("scale of the threat model", y_label, 3.4 + 0.1 * len(curves))
    lines = []
    for name, curve in curves.items():
        breaks = np.sort(curve.minimal_scales[np.isfinite(curve.minimal_scales)])
        scales = np.unique([0, *breaks, curve.max_scale])
        percents = 100 * (1 - np.searchsorted(breaks, scales, "right") / len(curve.minimal_scales))
        cycle, color = divmod(style_order.index(name), _COLOR_COUNT)
        line_style = _LINE_STYLES[cycle % len(_LINE_STYLES)]
        lines += axes.step(scales, percents, where="post", color=f"C{color}", linestyle=line_style)
    # The axis ends soon after the last curve reaches 0, which may be at a small fraction of `max_scale`.
    limit = max(min(1.05 * curve.minimal_scales.max(), curve.max_scale) for curve in curves.values())
    axes.set_xlim(0, limit or None)
    axes.set_ylim(bottom=0)
    add_legend(figure, lines, list(curves))
    return figure


def plot_component_usage(usages: Mapping[str, ComponentUsage]) -> Figure | None:
    """Plot a heat map of how often the smallest witnesses of each of `usages` need each component."""
    usages = {name: usage for name, usage in usages.items() if usage.witness_count}
    components = list(dict.fromkeys(name for usage in usages.values() for name in usage.shares))
    if len(components) < 2:
        return None
    percentages = 100 * np.array(
        [[usage.shares.get(name) for name in components] for usage in usages.values()], float
    )
    figure, axes = create_figure(
        "% of the smallest witnesses (count in brackets)", "", 1.2 + 0.22 * len(usages)
    )
    axes.grid(visible=False)
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=160, aspect="auto")
    for (row, column), percentage in np.ndenumerate(percentages):
        if not np.isnan(percentage):
            axes.text(column, row, f"{percentage:.0f}", ha="center", va="center")
    axes.set_xticks(range(len(components)), components, rotation=30)
    labels = [f"{format_label(n, _MAX_ROW_LABEL_LENGTH)} ({u.witness_count:,})" for n, u in usages.items()]
    axes.set_yticks(range(len(usages)), labels)
    return figure


def plot_usage_by_class(curve: Curve, model: ModelRecord) -> Figure | None:
    """Plot the component usage of the classes with the most witnesses."""
    usages = curve.usage_by_label
    labels = sorted(sorted(usages, key=lambda label: -usages[label].witness_count)[:MAX_CLASSES])
    # The index keeps classes with equal names apart, such as ImageNet's two cranes.
    return plot_component_usage(
        {
            f"{label} {model.get_class_name(label)}" if model.class_names else f"class {label}": usages[label]
            for label in labels
        }
    )
