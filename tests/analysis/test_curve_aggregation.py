"""Curves from chosen outcome rows."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import create_template_manifest

from caabench.analysis.curves import build_curves, serialize_curves
from caabench.analysis.report import Report
from caabench.analysis.statistics import compute_mean_interval
from caabench.registry.suites import SUITES
from caabench.reports.curve_table import build_curve_tables, describe_scale
from caabench.storage.manifest import AttackSpec
from caabench.storage.outcomes import SCHEMA, to_frame


def build_report(witnesses):
    """`witnesses` maps (suite, seed) to a (components, scale) pair or None per image. Image i has label i."""
    rows = [
        {"suite": suite, "attack": "curve", "seed": seed, "image": index, "robust": witness is None}
        | {"label": index, "clean_prediction": index, "forward_passes": 2, "backward_passes": 1}
        | dict(zip(("components", "scale"), witness or (None, None), strict=True))
        for (suite, seed), by_image in witnesses.items()
        for index, witness in enumerate(by_image)
    ]
    manifest = replace(
        create_template_manifest(),
        attack_specs=[
            AttackSpec(suite, "curve", list(SUITES[suite]), 1, {"effort": "standard", "max_scale": 2.0})
            for suite in dict.fromkeys(suite for suite, _ in witnesses)
        ],
        seeds=sorted({seed for _, seed in witnesses}),
        image_ranges=[[0, rows[-1]["image"] + 1]],
    )
    return Report(manifest, to_frame([pa.Table.from_pylist(rows, SCHEMA)]))


def test_smallest_witness_of_any_seed_and_any_suite_counts_if_its_components_fit():
    report = build_report(
        {
            ("hue", 0): [(["hue"], 0.5), None, None],
            ("hue", 1): [(["hue"], 0.25), None, None],
            ("3a", 0): [(["hue", "linf"], 0.3), (["hue"], 1.5), None],
            ("3a", 1): [None, (["linf", "hue"], 1.25), None],
        }
    )
    hue, composite = build_curves(report)
    assert hue.minimal_scales.tolist() == [0.25, 1.5, math.inf]
    assert composite.minimal_scales.tolist() == [0.25, 1.25, math.inf]
    assert [composite.get_robust_accuracy(scale) for scale in (0.24, 0.25, 2)] == [1, 2 / 3, 1 / 3]
    assert composite.usage.shares == {"hue": 1, "saturation": 0, "linf": 0.5}
    assert [usage.shares["linf"] for usage in composite.usage_by_label.values()] == [0, 1, None]
    assert (composite.forward_passes, composite.backward_passes) == (12, 6)
    assert report.worst_case["3a"].robust_accuracy == 2 / 3  # scales above 1 are outside the threat model
    assert describe_scale(composite, 0.125) == "hue ±0.393 rad, saturation 1 ± 0.0375, epsilon 1/255"


@settings(max_examples=10)
@given(st.lists(st.none() | st.floats(0.001, 2), min_size=1, max_size=8))
def test_area_is_the_mean_of_the_curve(scales):
    (curve,) = build_curves(build_report({("hue", 0): [scale and (["hue"], scale) for scale in scales]}))
    accuracies = [curve.get_robust_accuracy(scale) for scale in np.linspace(0, 2, 201)]
    assert accuracies == sorted(accuracies, reverse=True)
    assert curve.area == pytest.approx(np.mean(accuracies), abs=0.01)
    assert 0 <= curve.area_interval[0] <= curve.area <= curve.area_interval[1] <= 1


def test_mean_interval_is_students_and_has_width_for_constant_values():
    values = np.random.default_rng(0).random(20)
    assert compute_mean_interval(values) == pytest.approx(
        scipy.stats.ttest_1samp(values, 0).confidence_interval()
    )
    assert compute_mean_interval(np.ones(20)) == pytest.approx((0.8389, 1), abs=1e-4)


def test_usage_table_has_twenty_named_classes_and_json_has_all():
    report = build_report({("3a", 0): [(["linf"], 0.5)] * 25})
    names = [f"class {label}" for label in range(25)]
    report.manifest = replace(report.manifest, model=replace(report.manifest.model, class_names=names))
    _, table = build_curve_tables([report])
    assert table.rows[:2] == [["all classes", "25", "0%", "0%", "100%"], ["class 0", "1", "0%", "0%", "100%"]]
    assert len(table.rows) == 21
    (curve,) = serialize_curves(report, build_curves(report))["curves"]
    assert [usage["class"] for usage in curve["component_usage_by_class"]] == names
