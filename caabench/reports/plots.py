"""Plots of runs. A plot function returns None if the runs have no data for it."""

import io
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import permutations
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from caabench.analysis.ranking import Ranking
from caabench.analysis.report import Report
from caabench.analysis.statistics import compute_auc, compute_roc_curve
from caabench.reports.illustrations import ImagePair, LossCurves
from caabench.reports.rank_table import get_model_names
from caabench.reports.table import escape_control_characters
from caabench.storage.leaderboard_row import AUTOATTACK

_STYLE: Any = {
    "text.parse_math": False,  # dollar signs in model names are literal
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.hashsalt": "caabench",
}
MAX_CLASSES = 20
_MAX_LABEL_LENGTH, _MAX_CLASS_NAME_LENGTH = 32, 18
Scores = NDArray[np.float64]


def use_style() -> AbstractContextManager[None]:
    """Return the Matplotlib style context in which figures must be both created and rendered."""
    return mpl.rc_context(_STYLE)


def render_figure(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=160)
    return buffer.getvalue()


def encode_svg_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + b64encode(render_figure(figure, "svg")).decode()


def plot_accuracy_intervals(reports: Sequence[Report], names: Sequence[str]) -> Figure:
    """Plot each run's worst-case accuracy per suite, with its 95% interval."""
    suites = list(dict.fromkeys(suite for report in reports for suite in report.worst_case))
    figure, axes = create_figure(
        "worst-case robust accuracy (%), with its 95% interval",
        "",
        1.0 + 0.08 * len(suites) * (len(reports) + 0.5),
    )
    bars = []
    for index, report in enumerate(reports):
        estimates = report.worst_case.values()
        y_positions = np.array([suites.index(estimate.suite) for estimate in estimates]) + 0.8 * (
            (index + 0.5) / len(reports) - 0.5
        )
        center, low, high = (
            100
            * np.array(
                [
                    (estimate.robust_accuracy, estimate.robust_accuracy_low, estimate.robust_accuracy_high)
                    for estimate in estimates
                ]
            ).T
        )
        bars.append(
            axes.barh(
                y_positions, center, 0.75 / len(reports), xerr=[center - low, high - center], ecolor="#444"
            )
        )
    axes.set_yticks(range(len(suites)), suites)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    add_legend(figure, bars, names)
    return figure


def plot_ranks(ranking: Ranking, names: Sequence[str]) -> Figure | None:
    """Plot each model's rank across the columns, in the color of its index in `names`."""
    columns = [c for c in (AUTOATTACK, *ranking.suites) if any(c in ranks for ranks in ranking.model_ranks)]
    if len(ranking.models) < 2 or len(columns) < 2:
        return None
    figure, axes = create_figure("", f"rank; suites under {ranking.attack}")
    lines = [
        axes.plot([ranks[c].rank if c in ranks else np.nan for c in columns], "o-", alpha=0.8)[0]
        for ranks in ranking.model_ranks
    ]
    if set(get_model_names(ranking)) <= set(names):
        for line, name in zip(lines, get_model_names(ranking), strict=True):
            line.set_color(f"C{names.index(name)}")
    axes.set_xticks(range(len(columns)), columns, rotation=20)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    add_legend(figure, lines, get_model_names(ranking))
    return figure


def plot_success_by_components(reports: Sequence[Report], names: Sequence[str]) -> Figure | None:
    """Plot the worst-case attack success rate against the component count, connecting nested suites."""
    figure, axes = create_figure("components in the suite (lines join nested suites)", "worst-case ASR (%)")
    markers, legend_names = [], []
    for index, (report, name) in enumerate(zip(reports, names, strict=True)):
        # Suites with the same components have the same worst case.
        success_rates = {
            frozenset(spec.components): 100 * (report.worst_case[spec.suite].attack_success_rate or 0)
            for spec in report.manifest.attack_specs
        }
        sizes = [len(components) for components in success_rates]
        if report.clean_accuracy and len(set(sizes)) > 1:
            for subset, superset in permutations(success_rates, 2):
                if subset < superset and not any(subset < other < superset for other in success_rates):
                    rates = [success_rates[subset], success_rates[superset]]
                    axes.plot([len(subset), len(superset)], rates, color=f"C{index}", linewidth=1, alpha=0.6)
            markers += axes.plot(sizes, list(success_rates.values()), "o", color=f"C{index}", alpha=0.6)
            legend_names.append(name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, markers, legend_names)
    return figure if markers else None


def plot_accuracy_by_passes(report: Report, suite: str, axes: Axes | None = None) -> Figure | None:
    """Plot robust accuracy against the per-image budget of forward and backward passes.

    If `axes` is given, draw into it and return None.
    """
    # AutoAttack does not attribute passes to images.
    outcomes = report.outcomes[(report.outcomes.suite == suite) & (report.outcomes.attack != AUTOATTACK)]
    if outcomes.empty:
        return None
    figure = None
    if axes is None:
        figure, axes = create_figure("", "")
    for attack, rows in outcomes.groupby("attack", sort=False):
        passes = rows.forward_passes + rows.backward_passes
        success_passes = np.sort(passes[rows.components.notna()])
        accuracies = report.clean_accuracy - np.arange(len(success_passes) + 1) / len(rows)
        axes.step(
            [1, *success_passes, max(passes.max(), 1)],
            100 * np.append(accuracies, accuracies[-1]),
            where="post",
            label=attack,
        )
    axes.set(
        xscale="log",
        xlabel="forward + backward passes allowed an image",
        ylabel=f"robust accuracy on {suite} (%)",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def plot_accuracy_by_class(report: Report, suite: str) -> Figure:
    """Plot clean and worst-case accuracy for the classes with the largest accuracy drop."""
    percentages = report.by_image.assign(clean=report.is_correct, robust=report.robust_in_worst_case[suite])
    percentages = 100 * percentages.groupby("label")[["clean", "robust"]].mean()
    label = "class" if len(percentages) <= MAX_CLASSES else f"the {MAX_CLASSES} classes that lose the most"
    percentages = percentages.loc[
        (percentages.clean - percentages.robust).nlargest(MAX_CLASSES).index
    ].sort_index()
    figure, axes = create_figure(label, "accuracy (%)")
    positions = range(len(percentages))
    bars = [
        axes.bar(positions, percentages.clean, color="#c6d4e1"),
        axes.bar(positions, percentages.robust, color="C0"),
    ]
    names = [
        format_label(report.manifest.model.get_class_name(index), _MAX_CLASS_NAME_LENGTH)
        for index in percentages.index
    ]
    axes.set_xticks(positions, names, rotation=90 if max(map(len, names)) * len(names) > 40 else 0)
    axes.grid(axis="x", visible=False)
    add_legend(figure, bars, ["clean", f"worst case on {suite}"])
    return figure


def count_witness_orders(report: Report, suite: str) -> Counter[tuple[str, ...]]:
    """Count the witnesses of `suite` by their component order."""
    outcomes = report.outcomes
    return Counter(map(tuple, outcomes.components[outcomes.suite == suite].dropna()))


def plot_components_by_position(report: Report, suite: str) -> Figure | None:
    """Plot a heat map of how often each component occurs at each position of a witness."""
    orders = count_witness_orders(report, suite)
    components = next(spec.components for spec in report.manifest.attack_specs if spec.suite == suite)
    if not orders or len(components) < 2:
        return None
    percentages = np.zeros((len(components),) * 2)
    for order, count in orders.items():
        percentages[[components.index(name) for name in order], range(len(order))] += (
            100 * count / orders.total()
        )
    figure, axes = create_figure(f"position in the chain (% of witnesses on {suite})", "")
    axes.grid(visible=False)
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=1.6 * percentages.max(), aspect="auto")
    for (row, column), percentage in np.ndenumerate(percentages):
        axes.text(column, row, f"{percentage:.0f}", ha="center", va="center")
    axes.set_xticks(range(len(components)), [str(n + 1) for n in range(len(components))])
    axes.set_yticks(range(len(components)), components)
    return figure


def plot_loss_curves(curves: Sequence[LossCurves]) -> Figure | None:
    if not curves:
        return None
    figure = Figure((5.6, 3.7))
    for index, curve in enumerate(curves, 1):
        axes = figure.add_subplot(2, -(-len(curves) // 2), index)
        axes.plot(curve.values, curve.losses.T, linewidth=1)
        axes.set_xlabel(curve.component)
    figure.supylabel("cross-entropy, a line for each image", fontsize="medium")
    return figure


def plot_training_curves(rows: Sequence[Mapping[str, float]], rates: Sequence[str]) -> Figure:
    """Plot the training loss and the validation metrics named in `rates` against time."""
    figure = Figure((9, 3.7))
    minutes = [row["minutes"] for row in rows]
    left = figure.add_subplot(1, 2, 1, xlabel="minutes", ylabel="training loss")
    left.plot(minutes, [row["loss"] for row in rows], ".-", color="dimgrey")
    right = figure.add_subplot(1, 2, 2, xlabel="minutes", ylabel="on held-out images (%)", sharex=left)
    for name in rates:
        right.plot(minutes, [100 * row[name] for row in rows], ".-", label=name.replace("_", " "))
    right.legend(fontsize="small")
    left.grid()
    right.grid()
    return figure


def create_figure(x_label: str, y_label: str, height: float = 3.7) -> tuple[Figure, Axes]:
    figure = Figure((5.6, max(height, 3.7)))
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid()
    return figure, axes


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # Matplotlib omits labels that start with an underscore; the leading space prevents that.
    labels = [" " + format_label(name, _MAX_LABEL_LENGTH) for name in names]
    if handles:
        figure.legend(handles, labels, loc="outside upper center", ncols=2, fontsize="small")


def format_label(text: str, max_length: int) -> str:
    return escape_control_characters(text if len(text) <= max_length else text[: max_length - 1] + "…")


def plot_roc_curves(report: Report) -> Figure:
    """Plot a ROC curve per suite and attack, and mark the threshold's clean rejection rate."""
    figure, axes = create_figure("clean images rejected (%)", "final images rejected (%)", 4.5)
    clean, adversarial = _get_margins(report)
    axes.set_prop_cycle(color=mpl.color_sequences["tab20"])
    lines = [
        axes.plot(*(100 * np.array(compute_roc_curve(clean, scores))))[0] for scores in adversarial.values()
    ]
    axes.axvline(100 * report.clean_ld_rate, color="black", linestyle=":")
    add_legend(
        figure,
        lines,
        [f"{name}, AUC {compute_auc(clean, scores):.2f}" for name, scores in adversarial.items()],
    )
    return figure


def plot_score_histograms(report: Report) -> Figure:
    """Plot the distribution of score minus threshold for clean and for attacked images."""
    figure, axes = create_figure("score minus threshold (rejected at 0 and above)", "images (%)", 4.5)
    clean, adversarial = _get_margins(report)
    edges = np.histogram_bin_edges(np.concatenate([clean, *adversarial.values()]), 40)

    def compute_percentages(scores: Scores) -> Scores:
        return np.asarray(100 * np.histogram(scores, edges)[0] / len(scores))

    steps = [axes.stairs(compute_percentages(clean), edges, fill=True, color="lightgrey")]
    axes.set_prop_cycle(color=mpl.color_sequences["tab20"])
    steps += [axes.stairs(compute_percentages(scores), edges) for scores in adversarial.values()]
    axes.axvline(0, color="black", linestyle=":")
    add_legend(figure, steps, ["clean", *adversarial])
    return figure


def plot_highest_scoring_images(pairs: Sequence[ImagePair]) -> Figure | None:
    """Plot the images that maximize the filter score, above their clean images and the differences."""
    if not pairs:
        return None
    figure = Figure((5.6, 3.2))
    grid = figure.subplots(3, len(pairs), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, pair in zip(grid.T, pairs, strict=True):
        for axes, pixels in zip(column, (pair.adversarial, pair.clean, pair.difference), strict=True):
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    for axes, name in zip(grid[:, 0], ("unnatural", "clean", "difference"), strict=True):
        axes.set_ylabel(name)
    return figure


def _get_margins(report: Report) -> tuple[Scores, dict[str, Scores]]:
    """Return score minus threshold for the clean images, and for the final images of each attack."""
    by_spec = report.outcomes.groupby(["suite", "attack"]).final_excess
    adversarial = {
        " ".join(spec.key): by_spec.get_group(spec.key).to_numpy() for spec in report.manifest.attack_specs
    }
    return report.outcomes.drop_duplicates("image").clean_excess.to_numpy(), adversarial
