"""Checks a report for a regression against a baseline, and against minimum accuracies or areas."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from caabench.analysis.curves import build_curves, is_curve_report
from caabench.analysis.paired_changes import ImageResults, compare_results
from caabench.analysis.report import Report, suggest_strong_attack
from caabench.analysis.run_reports import read_curve_report, read_report, read_reports
from caabench.analysis.statistics import adjust_p_values_holm
from caabench.errors import InputError, resolve_name
from caabench.storage.baseline_file import Baseline, read_baseline_file
from caabench.storage.component_record import find_component_conflict
from caabench.storage.leaderboard_row import CLEAN
from caabench.storage.manifest import Manifest
from caabench.storage.run_directory import RunDirectory
from caabench.storage.schema import Schema, omit_keys

DEFAULT_TOLERANCE, DEFAULT_MAX_DROP = 1.0, 3.0
AREA_TOLERANCE_SHARE, AREA_MAX_DROP_SHARE = 0.05, 0.15
"""Shares of the baseline's area that cap the default limits, since a whole area may be below 1 point."""


@dataclass(frozen=True)
class RegressionRule:
    """The options of `check`, with drops in percentage points. None selects the default."""

    tolerance: float | None
    max_drop: float | None
    alpha: float

    def __post_init__(self) -> None:
        for option, points in (("--tolerance", self.tolerance), ("--max-drop", self.max_drop)):
            if points is not None and not 0 <= points <= 100:
                raise InputError(f"{option} must be from 0 to 100 points, not {points:g}")
        if not 0 < self.alpha <= 1:
            raise InputError(f"--alpha must be above 0 and at most 1, not {self.alpha:g}")

    def get_tolerance(self, baseline_percent: float, is_area: bool) -> float:
        """Return `tolerance`. The default is at most a share of `baseline_percent`, to detect a drop to 0."""
        share = AREA_TOLERANCE_SHARE if is_area else 0.5
        return min(DEFAULT_TOLERANCE, share * baseline_percent) if self.tolerance is None else self.tolerance

    def get_max_drop(self, baseline_percent: float = 100, is_area: bool = False) -> float:
        """Return the maximum drop. The default is at least an explicit `tolerance`."""
        default = min(DEFAULT_MAX_DROP, AREA_MAX_DROP_SHARE * baseline_percent if is_area else 100)
        return max(default, self.tolerance or 0) if self.max_drop is None else self.max_drop

    def is_regression(
        self, drop: float, baseline_percent: float, p_value: float, is_area: bool = False
    ) -> bool:
        drop -= 1e-9  # a drop equal to a limit passes, despite rounding
        return drop > self.get_max_drop(baseline_percent, is_area) or (
            p_value <= self.alpha and drop > self.get_tolerance(baseline_percent, is_area)
        )


@dataclass(frozen=True)
class CheckResult:
    suite: str
    kind: str
    """Either "regression" or "floor"."""
    passed: bool
    accuracy: float
    """The run's accuracy, or its area if `is_area`."""
    reference: float
    lost: int | None = None
    """The number of images whose result is worse than in the baseline; `gained` is the reverse."""
    gained: int | None = None
    p_value: float | None = None
    can_fail: bool = True
    """False where the baseline has so few robust images that losing them all would pass."""
    required_images: int | None = None
    """For a drop that is not significant, the image count at which it would become significant."""
    is_area: bool = False


_CHECK_SCHEMA = Schema(
    CheckResult,
    suite="suite",
    kind="kind",
    passed="passed",
    accuracy="accuracy",
    reference="reference",
    lost="lost",
    gained="gained",
    p_value="p_value",
    can_fail="can_fail",
    required_images="required_images",
    is_area="is_area",
)
"""The keys of `--format json` and the columns of `--format csv`."""


def encode_checks(checks: Sequence[CheckResult]) -> list[dict[str, Any]]:
    """Return the rows of the JSON and CSV output. Only the checks of a curve run have `is_area`."""
    omitted_keys = () if any(check.is_area for check in checks) else ("is_area",)
    return [omit_keys(_CHECK_SCHEMA.encode(check), *omitted_keys) for check in checks]


def build_baseline(report: Report) -> Baseline:
    manifest = report.manifest
    components = {name for spec in manifest.attack_specs for name in spec.components}
    curves = build_curves(report) if is_curve_report(report) else []
    return Baseline(
        model_name=manifest.model.name,
        dataset_name=manifest.data.name,
        image_count=report.images,
        images_fingerprint=_compute_images_fingerprint(manifest, manifest.data.channel_count),
        intervals={name: interval for name, interval in manifest.intervals.items() if name in components},
        seed_count=len(manifest.seeds),
        attack_specs=manifest.attack_specs,
        correct_masks={CLEAN: report.is_correct, **({} if curves else report.robust_in_worst_case)},
        metric="hd" if report.is_behind_filter else "ra",
        image_areas={curve.suite: curve.image_areas.astype(np.float32) for curve in curves},
        # A baseline is committed, so it has no path of this machine.
        components={
            name: replace(record, plugin=None)
            for name, record in manifest.components.items()
            if name in components
        },
    )


def _compute_images_fingerprint(manifest: Manifest, channel_count: int) -> str:
    identity = f"{manifest.data.fingerprint} {manifest.image_ranges} {manifest.data.source.get('image_size')}"
    suffix = " one channel" if channel_count == 1 else ""  # released baselines are all of RGB images
    return hashlib.sha256((identity + suffix).encode()).hexdigest()


def load_check_inputs(
    run: Path, baseline_path: Path | None, metric: str | None, requires_area: bool
) -> tuple[Report, Baseline | None, list[str]]:
    """Return the report to check, its baseline, and a note on the results of `run` that are not checked.

    Curves are selected by `requires_area`, or where the run or the baseline has nothing else.
    """
    reports = read_reports(RunDirectory(run))
    is_area = requires_area or is_curve_report(reports[0])
    baseline = _load_baseline(baseline_path, metric, is_area) if baseline_path else None
    if baseline and baseline.image_areas:
        is_area = True
    elif baseline and is_area:
        raise InputError(f"the baseline {baseline_path} has no curve, so no area can be compared with it")
    report = reports[-1 if is_area else 0]
    if is_area and not is_curve_report(report):
        raise InputError(f"{run} has no finished curve, so it has no area. Run `caabench curve` on its model")
    note = (
        "Only the curves of the run are checked, not its other attacks."
        if is_area
        else "The curves of the run are not checked. Check them with --area."
    )
    return _select_metric(report, metric), baseline, [note] if len(reports) > 1 else []


def _load_baseline(path: Path, metric: str | None, is_area: bool) -> Baseline:
    if not path.is_dir():
        return read_baseline_file(path)
    report = (read_curve_report if is_area else read_report)(RunDirectory(path))
    return build_baseline(_select_metric(report, metric))


def _select_metric(report: Report, metric: str | None) -> Report:
    if metric == "ra" and report.manifest.filter and is_curve_report(report):
        raise InputError(
            f"the curves of {report.directory} are of HD-Acc behind a filter, so --metric ra does not apply"
        )
    return report.select_metric(metric)


def _restrict_to_baseline(report: Report, baseline: Baseline) -> Baseline:
    """Reduce `report` to the attacks and seed count of `baseline`, so that extra ones cause no regression."""
    if conflict := _find_conflict(report, baseline):
        raise InputError(f"the run cannot be compared with the baseline: it has {conflict}")
    seeds = report.manifest.seeds[: baseline.seed_count]
    return build_baseline(
        Report(replace(report.manifest, attack_specs=baseline.attack_specs, seeds=seeds), report.outcomes)
    )


def _find_conflict(report: Report, baseline: Baseline) -> str | None:
    current, specs_by_key = build_baseline(report), {spec.key: spec for spec in report.manifest.attack_specs}
    channel_count = report.manifest.data.channel_count
    other_count = 3 if channel_count == 1 else 1
    if _compute_images_fingerprint(report.manifest, other_count) == baseline.images_fingerprint:
        return f"another channel count ({channel_count}, against {other_count})"
    if current.images_fingerprint != baseline.images_fingerprint:
        return (
            f"other images ({current.image_count:,} of {current.dataset_name}, "
            f"against {baseline.image_count:,} of {baseline.dataset_name})"
        )
    if current.metric != baseline.metric and baseline.image_areas:
        return f"{'a' if report.is_behind_filter else 'no'} filter, unlike the curves of the baseline"
    if current.metric != baseline.metric:
        return (
            "a filter, and the baseline is of robust accuracy. Give --metric ra"
            if report.is_behind_filter
            else "robust accuracy, and the baseline is of HD-Acc"
        )
    if current.seed_count < baseline.seed_count:
        return f"fewer seeds than the baseline's {baseline.seed_count}"
    for spec in baseline.attack_specs:
        if spec.key not in specs_by_key:
            return f"no result for {spec.suite} {spec.attack}"
        if conflict := specs_by_key[spec.key].find_conflict(spec):
            revision = specs_by_key[spec.key].revision
            if revision > spec.revision:
                return (
                    f"{conflict}. To write a new baseline, evaluate the accepted model again and run "
                    "`caabench check ITS_RUN --save-baseline FILE`"
                )
            return conflict + (
                ". Evaluate again with the latest caabench" if revision < spec.revision else ""
            )
    return report.manifest.find_interval_conflict(baseline.intervals) or find_component_conflict(
        current.components, baseline.components
    )


def _get_image_results(baseline: Baseline) -> dict[str, ImageResults]:
    return {**baseline.correct_masks, **baseline.image_areas}


def check_baseline(report: Report, baseline: Baseline, rule: RegressionRule) -> list[CheckResult]:
    before, after = map(_get_image_results, (baseline, _restrict_to_baseline(report, baseline)))
    changes = {suite: compare_results(before[suite], after[suite]) for suite in before}
    p_values = adjust_p_values_holm([change.compute_p_value() for change in changes.values()])
    checks = []
    for (suite, change), p_value in zip(changes.items(), p_values, strict=True):
        accuracy, reference = (float(results[suite].mean(dtype=float)) for results in (after, before))
        drop, percent, is_area = (
            100 * float(change.drops.mean()),
            100 * reference,
            suite in baseline.image_areas,
        )
        is_regression = rule.is_regression(drop, percent, p_value, is_area)
        total_loss = compare_results(before[suite], np.zeros_like(before[suite]))
        # Holm's adjustment multiplies a p-value by at most the number of comparisons.
        total_loss_p_value = min(len(before) * total_loss.compute_p_value(), 1)
        can_fail = is_regression or rule.is_regression(percent, percent, total_loss_p_value, is_area)
        # Two searches always give slightly different areas, so a drop within the tolerance needs no advice.
        is_relevant = drop > (rule.get_tolerance(percent, is_area) if is_area and not is_regression else 0)
        required_images = (
            change.estimate_required_images(rule.alpha / len(before))
            if is_relevant and p_value > rule.alpha
            else None
        )
        checks.append(
            CheckResult(
                suite,
                "regression",
                not is_regression,
                accuracy,
                reference,
                change.lost,
                change.gained,
                p_value,
                can_fail,
                required_images,
                is_area,
            )
        )
    return checks


def validate_attack_strength(
    report: Report, baseline: Baseline | None, checks: Sequence[CheckResult]
) -> None:
    """Raise InputError if all `checks` pass without `strong` on a filtered or gradient-masking model.

    Failed checks are valid, since a measured robust accuracy is an upper bound.
    """
    if is_curve_report(report):
        return  # its search runs `strong`
    if not (report.manifest.masks_gradients or report.is_behind_filter) or not all(c.passed for c in checks):
        return
    cause = "is behind a filter" if report.is_behind_filter else "masks its gradients"
    for check in checks:
        specs, advice = report.manifest.attack_specs, suggest_strong_attack(check.suite)
        if baseline and check.kind == "regression":
            specs, advice = baseline.attack_specs, f"{advice}, for both the run and the baseline"
        if check.suite != CLEAN and all(spec.key != (check.suite, "strong") for spec in specs):
            raise InputError(
                f"the model {cause}, so its accuracy on {check.suite} without the attack strong "
                f"may be far too high to pass the {check.kind} check. {advice}"
            )


def check_floors(report: Report, floors: Mapping[str, str]) -> list[CheckResult]:
    """Check each suite against its floor: a fraction such as 0.1, or a percentage such as 10%."""
    current = build_baseline(report)
    results = _get_image_results(current)
    checks = []
    for name, text in floors.items():
        suite, floor = resolve_name(name, results, "suite of this run"), _parse_floor(name, text)
        accuracy, is_area = float(results[suite].mean(dtype=float)), suite in current.image_areas
        rounding = floor * 1e-7 if is_area else 1e-12  # areas are in float32
        checks.append(
            CheckResult(suite, "floor", accuracy >= floor - rounding, accuracy, floor, is_area=is_area)
        )
    return checks


def _parse_floor(name: str, text: str) -> float:
    try:
        floor = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        floor = -1
    if not 0 <= floor <= 1:
        raise InputError(f"the floor for {name} must be a fraction such as 0.10, or 10%, not {text!r}")
    return floor
