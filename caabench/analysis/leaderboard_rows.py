"""Converts a report to leaderboard rows."""

import zlib
from dataclasses import replace

from caabench.analysis.curves import Curve, build_curves, is_curve_report
from caabench.analysis.report import Report
from caabench.registry.components import PAPER_COMPONENTS, get_noise_component, sort_components
from caabench.storage.image_sets import encode_image_set
from caabench.storage.leaderboard_row import (
    AUTOATTACK,
    CLEAN,
    HD_ACC,
    MASKED,
    MEASURED,
    NOT_STANDARD,
    LeaderboardRow,
    format_epsilon,
)
from caabench.storage.manifest import AttackSpec, Manifest


def _compute_response_checksum(manifest: Manifest) -> int:
    """Hash `manifest.model.response` and the image size, to distinguish networks with equal weights.

    The outputs are rounded coarsely, so that the checksum is hardware-independent.
    """
    largest = max(map(abs, manifest.model.response)) or 1
    rounded = [round(100 * output / largest) for output in manifest.model.response]
    return zlib.crc32(str([rounded, manifest.data.image_size]).encode()) % 2**16


def build_metric_rows(report: Report, metric: str | None) -> list[LeaderboardRow]:
    """Build rows for `metric`. With a filter: HD-Acc under filter-aware attacks, and RA under AutoAttack."""
    if report.manifest.filter and metric == "ra" and is_curve_report(report):
        return []  # the search behind a filter gives no curve of the bare model
    if report.manifest.filter is None or metric == "ra":
        return build_leaderboard_rows(report)
    clean_row, *attack_rows = (
        replace(row, caveat=HD_ACC) for row in build_leaderboard_rows(report.behind_filter)
    )
    return [clean_row] + [
        row
        if spec.is_filter_aware
        else replace(row, percent=unfiltered_row.percent, caveat=unfiltered_row.caveat)
        for row, unfiltered_row, spec in zip(
            attack_rows, build_leaderboard_rows(report)[1:], report.manifest.attack_specs, strict=True
        )
        if spec.is_filter_aware or spec.attack == AUTOATTACK
    ]


def build_leaderboard_rows(report: Report) -> list[LeaderboardRow]:
    manifest = report.manifest
    # The demo data uses its full name, which states that it is synthetic.
    dataset = name if (name := manifest.data.benchmark) and name != "demo" else manifest.data.name
    model_option = str(manifest.model.source.get("model"))
    image_indices = encode_image_set(manifest.image_ranges)

    keys_with_rejections = {
        (result.suite, result.attack) for result in report.results if result.rejected_results
    }

    def get_caveat(spec: AttackSpec) -> str:
        if spec.departure or spec.key in keys_with_rejections:
            return NOT_STANDARD
        return MASKED if manifest.masks_gradients and not spec.is_curve and spec.attack != "strong" else ""

    def build_row(accuracy: float, spec: AttackSpec | None) -> LeaderboardRow:
        settings = [f"{name}={value}".lower() for name, value in spec.settings.items()] if spec else []
        components = spec.components if spec else []
        return LeaderboardRow(
            dataset=dataset,
            model=manifest.model.name,
            id=model_option if model_option.startswith(f"{manifest.data.benchmark}/") else "",
            suite=spec.suite if spec else CLEAN,
            attack=spec.attack.lower() if spec else "",
            percent=_to_percent(accuracy),
            epsilon=format_epsilon(manifest.intervals[get_noise_component(components)][1]),
            intervals=_describe_intervals(manifest, components),
            source=MEASURED,
            images=str(report.images),
            settings=" ".join(settings),
            caveat=get_caveat(spec) if spec else "",
            revision=str(spec.revision) if spec else "",
            precision=manifest.precision,
            seeds=" ".join(map(str, manifest.seeds)),
            version=manifest.environment["caabench"],
            model_fingerprint=f"{manifest.model.fingerprint[:12]}-{_compute_response_checksum(manifest):04x}",
            data_fingerprint=manifest.data.fingerprint[:16],
            image_size="x".join(map(str, manifest.data.image_size)),
            image_indices=image_indices,
            image_channels=str(manifest.data.channel_count),
        )

    def build_area_row(curve: Curve, spec: AttackSpec) -> LeaderboardRow:
        return replace(
            build_row(curve.area, spec),
            area_interval=tuple(map(_to_percent, curve.area_interval)),
            curve_percents=tuple(_to_percent(curve.get_robust_accuracy(scale)) for scale in curve.scales),
        )

    attack_rows = (
        map(build_area_row, build_curves(report), manifest.attack_specs)
        if is_curve_report(report)
        else map(build_row, (result.robust_accuracy for result in report.results), manifest.attack_specs)
    )
    return [build_row(report.clean_accuracy, None), *attack_rows]


def _describe_intervals(manifest: Manifest, components: list[str]) -> str:
    """Return the custom intervals that concern a suite, and the checksums of its registered components."""
    return " ".join(
        manifest.format_interval(name) + (f"#{record.checksum}" if record else "")
        for name in sort_components([*PAPER_COMPONENTS, *components])
        if (record := manifest.components.get(name)) or name in manifest.custom_intervals
    )


def _to_percent(fraction: float) -> float:
    return round(100 * fraction, 4)
