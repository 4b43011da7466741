"""Formats curves as tables: the accuracy by scale, the component usage, and the areas of several runs."""

import math
from collections.abc import Sequence

from caabench.analysis.curves import ComponentUsage, Curve, build_curves
from caabench.analysis.report import Report
from caabench.registry.components import ComponentSpec
from caabench.reports.table import Table

_MAX_CLASS_ROWS = 20
_UNITS = {"hue": " rad", "rotation": "°"}


def build_curve_tables(reports: Sequence[Report]) -> list[Table]:
    """Return for each run its accuracy table, and the usage table of each composite suite with witnesses."""
    all_tables = []
    for report in reports:
        curves = build_curves(report)
        tables = [_build_accuracy_table(report, curves)]
        tables += [
            _build_usage_table(report, curve)
            for curve in curves
            if len(curve.components) > 1 and curve.usage.witness_count
        ]
        for table in tables if report.is_partial else ():
            table.title[0] = f"PARTIAL: {table.title[0]}"
        all_tables += tables
    return all_tables


def build_area_table(reports: Sequence[Report], names: Sequence[str]) -> Table:
    """Return a row for each run and a column for each suite. Conditions that differ get columns too."""
    curves = [{curve.suite: curve for curve in build_curves(report)} for report in reports]
    suites = list(dict.fromkeys(suite for by_suite in curves for suite in by_suite))
    conditions = [_get_conditions(report) for report in reports]
    varying = [name for name in conditions[0] if len({values[name] for values in conditions}) > 1]
    rows = [
        [name, *(values[column] for column in varying), f"{report.behind_filter.clean_accuracy:.1%}"]
        + [
            f"{_format_area(curve)}\nmedian scale {_format_median(curve)}" if curve else ""
            for curve in map(by_suite.get, suites)
        ]
        for name, report, values, by_suite in zip(names, reports, conditions, curves, strict=True)
    ]
    image_sets = {(r.manifest.data.fingerprint, r.manifest.image_ids.tobytes()) for r in reports}
    differences = dict.fromkeys([*varying, *(["images"] if len(image_sets) > 1 else [])])
    notes = ["In brackets, the 95% interval."]
    if differences:
        notes.append(f"The areas are not directly comparable: the runs differ in {', '.join(differences)}.")
    if any(report.manifest.filter for report in reports):
        notes.append("The figures of a model with a filter are HD-Acc.")
    common = "; ".join(f"{name} {value}" for name, value in conditions[0].items() if name not in varying)
    return Table(
        ["Area under the curve", common], ["model", *varying, "clean accuracy", *suites], rows, notes
    )


def describe_scale(curve: Curve, scale: float) -> str:
    """Describe the threat model at `scale` in the user's units, as in "hue ±0.4 rad, epsilon 1/255"."""
    return ", ".join(
        _describe_interval(curve.component_specs[name], *ends)
        for name, ends in curve.get_intervals(scale).items()
    )


def _describe_interval(spec: ComponentSpec, low: float, high: float) -> str:
    name, unit = spec.name, _UNITS.get(spec.name, "")
    if spec.is_per_pixel:
        return f"epsilon {255 * high:.3g}/255" if name == "linf" else f"epsilon {high:.3g} (ℓ2)"
    if low == -high:
        return f"{name} ±{high:.3g}{unit}"
    if math.isclose(spec.identity - low, high - spec.identity):
        return f"{name} {spec.identity:g} ± {high - spec.identity:.3g}{unit}"
    return f"{name} {low:.4g} to {high:.4g}{unit}"


def _build_accuracy_table(report: Report, curves: Sequence[Curve]) -> Table:
    manifest, system = report.manifest, report.behind_filter
    metric, clean_metric = ("HD-Acc", "HD-Acc") if manifest.filter else ("Robust accuracy", "accuracy")
    attempt_count = report.images * len(manifest.seeds)
    rows = [
        [f"{scale:g}", *(f"{curve.get_robust_accuracy(scale):.1%}" for curve in curves)]
        for scale in curves[0].scales
    ]
    rows += [
        ["area", *(f"{curve.area:.1%}" for curve in curves)],
        ["95% interval", *map(_format_area_interval, curves)],
        ["median scale", *map(_format_median, curves)],
        [
            "passes",
            *(
                f"{c.forward_passes / attempt_count:.0f}+{c.backward_passes / attempt_count:.0f}"
                for c in curves
            ),
        ],
        ["seconds", *(f"{curve.seconds:.1f}" for curve in curves)],
    ]
    seeds = f", smallest witness of {len(manifest.seeds)} seeds" if len(manifest.seeds) > 1 else ""
    return Table(
        title=[
            f"{metric} by scale of {system.manifest.model.name} on {manifest.data.name}",
            f"{report.images:,} images, clean {clean_metric} {system.clean_accuracy:.1%}, "
            f"{manifest.bounds_text} at scale 1{seeds}",
        ],
        header=["scale", *(curve.suite for curve in curves)],
        rows=rows,
        notes=[
            *map(_describe_median, curves),
            f"The area is the mean over the scales from 0 to {curves[0].max_scale:g}. "
            "Passes are forward + backward for each image.",
            *report.notes,
        ],
    )


def _build_usage_table(report: Report, curve: Curve) -> Table:
    def format_row(name: str, usage: ComponentUsage) -> list[str]:
        return [name, f"{usage.witness_count:,}", *(f"{share:.0%}" for share in usage.shares.values())]

    model = report.behind_filter.manifest.model
    by_label = {label: usage for label, usage in curve.usage_by_label.items() if usage.witness_count}
    labels = sorted(by_label, key=lambda label: -by_label[label].witness_count)[:_MAX_CLASS_ROWS]
    truncation_note = (
        f"These are the {len(labels)} of {len(by_label):,} classes with the most witnesses. "
        "--format json has all."
    )
    return Table(
        title=[f"Share of the smallest witnesses that need each component: {model.name}, {curve.suite}"],
        header=["class", "witnesses", *curve.components],
        rows=[
            format_row("all classes", curve.usage),
            *(format_row(model.get_class_name(label), by_label[label]) for label in sorted(labels)),
        ],
        notes=[truncation_note] if len(labels) < len(by_label) else [],
    )


def _get_conditions(report: Report) -> dict[str, str]:
    manifest, spec = report.manifest, report.manifest.attack_specs[0]
    return {
        "dataset": manifest.data.name,
        "image size": "×".join(map(str, [manifest.data.channel_count, *manifest.data.image_size])),
        "images": f"{report.images:,}",
        "bounds": " ".join(
            [manifest.bounds_text, *(f"{n}#{r.checksum}" for n, r in manifest.components.items())]
        ),
        "max scale": f"{spec.max_scale:g}",
        "effort": spec.settings["effort"],
        "seeds": str(len(manifest.seeds)),
        "search revision": str(spec.revision),
    }


def _describe_median(curve: Curve) -> str:
    if math.isinf(curve.median_scale):
        return (
            f"{curve.suite}: at least half of the images have no witness. A larger --max-scale may find them."
        )
    if not curve.median_scale:
        return f"{curve.suite}: most images fail with no perturbation, so the median scale is 0."
    return f"{curve.suite}: the median scale is {describe_scale(curve, curve.median_scale)}."


def _format_area(curve: Curve) -> str:
    return f"{curve.area:.1%} ({_format_area_interval(curve)})"


def _format_area_interval(curve: Curve) -> str:
    return "–".join(f"{100 * end:.1f}" for end in curve.area_interval)


def _format_median(curve: Curve) -> str:
    return f"> {curve.max_scale:g}" if math.isinf(curve.median_scale) else f"{curve.median_scale:.3g}"
