"""`caabench check` on the areas of curves."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from synthetic_runs import write_curve_run, write_run

import caabench
from caabench.analysis.paired_changes import compare_results
from caabench.analysis.regression import RegressionRule, build_baseline, check_baseline
from caabench.analysis.report import Report
from caabench.analysis.run_reports import read_report
from caabench.storage.run_directory import RunDirectory

SCALES = np.linspace(0.001, 0.015, 60)  # an area of 0.8 points, which is below the tolerance for an RA
SIGNS = np.resize([1, -1], 60)


def check_area(cli, *arguments):
    result = cli("check", *arguments, "--format", "json")
    return result.status, result.json["checks"][-1]


def test_default_limits_are_relative_to_a_small_area():
    before = read_report(RunDirectory(Path(write_curve_run("before", SCALES))))
    baseline, default_rule = build_baseline(before), RegressionRule(None, None, 0.05)
    sparse_drop = np.where(np.arange(60) < 54, SCALES, 1e-6)  # 18% of the area, on 6 images
    for scales, rule, is_passed in (
        (SCALES * 0.96, default_rule, True),  # significant, but within 5% of the area
        (SCALES * 0.94, default_rule, False),
        (SCALES * 0.94, RegressionRule(0.05, None, 0.05), True),
        (SCALES * (0.9 + 0.85 * SIGNS), default_rule, True),  # not significant, and within 15% of the area
        (sparse_drop, RegressionRule(None, None, 0.01), False),
        (sparse_drop, RegressionRule(None, 100, 0.01), True),
        (SCALES * 2, default_rule, True),
    ):
        _, check = check_baseline(
            Report(before.manifest, before.outcomes.assign(scale=scales)), baseline, rule
        )
        assert (check.passed, check.is_area) == (is_passed, True)
        assert (check.accuracy, check.reference) == pytest.approx((scales.mean(), 0.008))


def test_baseline_file_stores_minimal_scales_capped_at_max_scale(cli):
    write_curve_run("before", [0.5, 1, 1.5, np.inf], max_scale=2.0)
    assert cli("check", "before", "--save-baseline", "b.json").status == 0
    stored = json.loads(Path("b.json").read_text())
    assert (stored["caabench_baseline"], list(stored["verdicts"])) == (3, ["clean"])
    assert stored["curves"] == {"full": {"area": 0.625, "image_areas": "AACAPgAAAD8AAEA/AACAPw=="}}

    status, check = check_area(
        cli, write_curve_run("same", [0.5, 1, 1.5, 2], max_scale=2.0), "--baseline", "b.json"
    )
    assert (status, check["lost"], check["gained"], check["p_value"], check["is_area"]) == (0, 0, 0, 1, True)
    write_curve_run("worse", [0.5, 1, 1.5, 1], max_scale=2.0)
    assert cli("check", "worse", "--baseline", "b.json", "--junit", "junit.xml").status == 1
    failure = ElementTree.parse("junit.xml").find(".//testcase[@name='full area regression']/failure")
    assert failure.get("message").startswith("50.00% against 62.50%. 1 lost, 0 gained")

    stored["curves"]["full"]["area"] = 0.5
    Path("b.json").write_text(json.dumps(stored))
    cli("check", "same", "--baseline", "b.json").assert_rejected("damaged", "`image_areas`")


def test_floor_applies_to_the_area(cli):
    write_curve_run("run", [0.02, 0.12], masks_gradients=True)
    assert [cli("check", "run", "--min", f"full={floor}").status for floor in ("0.07", "7.01%")] == [0, 1]


def test_incomparable_curves_are_rejected(cli):
    write_curve_run("curve", SCALES)
    write_run("accuracy", range(60))
    for run, baseline, cause in (
        (write_curve_run("wider", SCALES, max_scale=2.0), "curve", "another --max-scale"),
        (write_curve_run("shifted", SCALES, offset=1), "curve", "other images"),
        ("accuracy", "curve", "no finished curve"),
        ("curve", "accuracy", "no finished curve"),
    ):
        cli("check", run, "--baseline", baseline).assert_rejected(cause)
    assert cli("check", "accuracy", "--save-baseline", "b.json").status == 0
    cli("check", "curve", "--baseline", "b.json").assert_rejected("has no curve")


def test_area_option_selects_the_curves_of_a_run_with_both_kinds(cli):
    write_run(write_curve_run("run", SCALES), range(60))
    result = cli("check", "run", "--min", "full=0.5")
    assert result.status == 0
    assert "--area" in result.out
    assert cli("check", "run", "--min", "full=0.5", "--area").status == 1
    assert cli("check", "run", "--baseline", write_curve_run("better", 2 * SCALES)).status == 1


@given(st.integers(0, 2**32), st.integers(2, 200))
def test_area_test_is_the_paired_t_test_bounded_by_the_sign_test(seed, count):
    before, after = np.random.default_rng(seed).random((2, count), np.float32)
    change = compare_results(before, after)
    expected = stats.ttest_rel(before.astype(float), after.astype(float), alternative="greater").pvalue
    assert change.compute_p_value() == pytest.approx(max(expected, 0.5**count))
    if change.drops.mean() > 0 and expected > 0.05:
        normal_estimate = (stats.norm.isf(0.05) * change.drops.std(ddof=1) / change.drops.mean()) ** 2
        assert change.estimate_required_images(0.05) == pytest.approx(normal_estimate, rel=1e-6, abs=4)


def test_curve_behind_a_filter_is_checked_and_ranked_as_hd_accuracy(cli):
    """The filter rejects the bright image and every witness of the dark one, so the area is one half."""
    data = torch.tensor([0.4, 0.6]).view(2, 1, 1, 1).expand(2, 3, 8, 8), torch.tensor([0, 1])
    detector = caabench.Filter(toys.WrappedModel(lambda _, images: images.mean((1, 2, 3))), 0.47)
    caabench.compute_curve(toys.BrighterThanHalf(), data, suite="brightness", filter=detector, out="run")
    status, check = check_area(cli, "run", "--baseline", "run")
    assert (status, check["accuracy"]) == (0, 0.5)
    figure = cli("rank", "run", "--format", "json").json["rankings"][0]["figures"][-1]
    assert (figure["area"], figure["caveat"]) == (0.5, "hd-acc")
    cli("check", "run", "--min", "clean=0", "--metric", "ra").assert_rejected("--metric ra does not apply")
    cli("rank", "run", "--metric", "ra").assert_rejected("--metric ra does not apply")
