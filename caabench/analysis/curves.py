"""Aggregates the outcomes of `caabench curve` into robust accuracy as a function of the threat's scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from caabench.analysis.report import Report
from caabench.analysis.statistics import compute_mean_interval
from caabench.registry.components import ComponentSpec
from caabench.registry.settings import CURVE_INTERVAL_COUNT
from caabench.runtime.arrays import IntArray
from caabench.storage.manifest import AttackSpec

_SCALE_TOLERANCE = 1e-9  # stored scales are rounded to 9 decimals


@dataclass(frozen=True)
class ComponentUsage:
    """How often the smallest witnesses of a set of images need each component."""

    witness_count: int
    shares: dict[str, float | None]
    """By component, the fraction of the witnesses that contain it. None if `witness_count` is 0."""


@dataclass(frozen=True, eq=False)
class Curve:
    """The minimal scales of one suite. Arrays have shape (images,), sorted by image index."""

    suite: str
    components: list[str]
    intervals: dict[str, list[float]]
    """The interval of each component at scale 1."""
    component_specs: dict[str, ComponentSpec]
    max_scale: float
    image_ids: IntArray
    labels: IntArray
    minimal_scales: NDArray[np.float64]
    """0 if the clean image is misclassified or rejected, and inf if it has no witness up to `max_scale`."""
    witness_rows: pd.DataFrame
    """The outcome row of each broken image's smallest witness, sorted by image index.

    A row may come from any seed, and from another suite.
    """
    forward_passes: int
    backward_passes: int
    seconds: float

    @property
    def scales(self) -> list[float]:
        """The scales at which the curve is reported, from 0 to `max_scale`."""
        return [self.max_scale * index / CURVE_INTERVAL_COUNT for index in range(CURVE_INTERVAL_COUNT + 1)]

    @property
    def points(self) -> list[dict[str, float]]:
        return [{"scale": scale, "robust_accuracy": self.get_robust_accuracy(scale)} for scale in self.scales]

    @property
    def image_areas(self) -> NDArray[np.float64]:
        """The fraction of the scales from 0 to `max_scale` at which each image is robust."""
        return np.minimum(self.minimal_scales / self.max_scale, 1.0)

    @property
    def area(self) -> float:
        """The mean robust accuracy over the scales from 0 to `max_scale`."""
        return float(self.image_areas.mean())

    @property
    def area_interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `area`."""
        return compute_mean_interval(self.image_areas)

    @property
    def median_scale(self) -> float:
        """The median of `minimal_scales`. It is inf if at least half of the images have no witness."""
        return float(np.median(self.minimal_scales))

    @cached_property
    def usage(self) -> ComponentUsage:
        return self._count_usage(self.witness_rows)

    @cached_property
    def usage_by_label(self) -> dict[int, ComponentUsage]:
        """The usage for each label in `labels`, in ascending order."""
        groups = dict(iter(self.witness_rows.groupby("label")))
        return {
            label: self._count_usage(groups.get(label, self.witness_rows[:0]))
            for label in np.unique(self.labels).tolist()
        }

    def get_robust_accuracy(self, scale: float) -> float:
        """Return the fraction of images whose minimal scale is above `scale`, at most `max_scale`."""
        if not 0 <= scale <= self.max_scale + _SCALE_TOLERANCE:
            raise ValueError(f"scale {scale:g} is outside the searched range, 0 to {self.max_scale:g}")
        return float((self.minimal_scales > scale + _SCALE_TOLERANCE).mean())

    def get_intervals(self, scale: float) -> dict[str, tuple[float, float]]:
        """Return the interval of each component at `scale`."""
        return {
            name: self.component_specs[name].scale_interval(interval, scale)
            for name, interval in self.intervals.items()
        }

    def _count_usage(self, rows: pd.DataFrame) -> ComponentUsage:
        counts = rows.components.explode().value_counts()
        shares = {
            name: int(counts.get(name, 0)) / len(rows) if len(rows) else None for name in self.components
        }
        return ComponentUsage(len(rows), shares)


def is_curve_report(report: Report) -> bool:
    """Return whether `report` is of `caabench curve`. No report mixes curves with other attacks."""
    return report.manifest.attack_specs[0].is_curve


def build_curves(report: Report) -> list[Curve]:
    """Build the curve of each suite of a curve report. With a filter, its accuracies are HD-Acc."""
    system = report.behind_filter
    witness_rows = system.outcomes.dropna(subset="components").sort_values(["image", "scale"], kind="stable")
    return [
        _build_curve(system, spec, witness_rows) for spec in system.manifest.attack_specs if spec.is_curve
    ]


def serialize_curves(report: Report, curves: Sequence[Curve]) -> dict[str, Any]:
    """Return the JSON document of `curves`, which belong to `report`."""
    return report.build_document(
        max_scale=curves[0].max_scale, curves=[_serialize_curve(report, curve) for curve in curves]
    )


def _serialize_curve(report: Report, curve: Curve) -> dict[str, Any]:
    (area_low, area_high), has_median = curve.area_interval, math.isfinite(curve.median_scale)
    has_filter = report.manifest.filter is not None
    return {
        "suite": curve.suite,
        "metric": "hd" if has_filter else "ra",
        "images": report.images,
        "max_scale": curve.max_scale,
        "area": curve.area,
        "area_low": area_low,
        "area_high": area_high,
        "median_scale": curve.median_scale if has_median else None,
        "median_intervals": (
            {name: list(ends) for name, ends in curve.get_intervals(curve.median_scale).items()}
            if has_median
            else None
        ),
        "forward_passes": curve.forward_passes,
        "backward_passes": curve.backward_passes,
        "seconds": curve.seconds,
        "points": [
            point | {"hd_accuracy": point["robust_accuracy"]} if has_filter else point
            for point in curve.points
        ],
        "witnesses": curve.usage.witness_count,
        "component_usage": curve.usage.shares,
        "component_usage_by_class": [
            {
                "label": label,
                "class": report.manifest.model.get_class_name(label),
                "witnesses": usage.witness_count,
                "component_usage": usage.shares,
            }
            for label, usage in curve.usage_by_label.items()
        ],
    }


def _build_curve(report: Report, spec: AttackSpec, witness_rows: pd.DataFrame) -> Curve:
    is_within_suite = np.array(list(map(set(spec.components).issuperset, witness_rows.components)), bool)
    smallest = witness_rows[is_within_suite].drop_duplicates("image").reset_index(drop=True)
    image_ids = report.by_image.image.to_numpy()
    scales = smallest.set_index("image").scale.reindex(image_ids, fill_value=np.inf).to_numpy()
    rows = report.outcomes[report.outcomes.suite == spec.suite]
    return Curve(
        spec.suite,
        spec.components,
        {name: report.manifest.intervals[name] for name in spec.components},
        {name: report.manifest.get_component_spec(name) for name in spec.components},
        spec.max_scale,
        image_ids,
        report.by_image.label.to_numpy(),
        np.where(report.is_correct, scales, 0.0),
        smallest,
        int(rows.forward_passes.sum()),
        int(rows.backward_passes.sum()),
        float(rows.seconds.sum()),
    )
