"""Aggregates per-image outcomes into the metrics of a run."""

import hashlib
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import pandas as pd

from caabench.analysis.convergence import can_estimate_gap, estimate_gap
from caabench.analysis.statistics import compute_wilson_interval, run_paired_t_test
from caabench.errors import InputError
from caabench.runtime.arrays import BoolArray
from caabench.storage.manifest import AttackSpec, Manifest


@dataclass(frozen=True)
class AccuracyEstimate:
    """The robust accuracy on one suite, with its 95% Wilson interval. Rates are fractions in [0, 1]."""

    suite: str
    robust_accuracy: float
    robust_accuracy_low: float
    robust_accuracy_high: float
    attack_success_rate: float | None
    """None if no clean image is classified correctly."""


@dataclass(frozen=True)
class AttackSummary(AccuracyEstimate):
    """One attack on one suite. Rates are means over the seeds; passes and seconds are totals."""

    attack: str
    robust_accuracy_sd: float | None
    robust_accuracy_by_seed: list[float]
    forward_passes: int
    backward_passes: int
    seconds: float
    estimated_gap: float | None = None
    """For `strong`, unless quick: how much lower a far longer search would make `robust_accuracy`."""
    rejected_results: int = 0
    """For a registered attack: its results outside the threat model, which do not count."""


@dataclass(frozen=True)
class OrderTest:
    """The paired t-test, over seeds, of `random` against `scheduled` order."""

    suite: str
    mean_difference: float
    t: float | None
    p_value: float | None


def suggest_strong_attack(suites: str) -> str:
    """Return the advice to run the `strong` attack on the comma-separated `suites`."""
    return f"Evaluate with --suite {suites} --attack strong too"


class Report:
    """The metrics of one evaluation, as returned by `caabench.evaluate`. Rates are fractions in [0, 1].

    Args:
        manifest: The run's configuration, which selects the images, seeds and attacks to report on.
        outcomes: Per-image outcomes. Rows that `manifest` does not select are ignored.
        directory: The run directory, if the run was saved.
        is_partial: Whether the run was interrupted.

    Attributes:
        outcomes: A DataFrame with a row for each image, suite, attack and seed.
        by_image: A DataFrame with each image's index, label and clean prediction, sorted by index.
        images: The number of images.
        clean_accuracy: The fraction of clean images that the model classifies correctly.
    """

    def __init__(
        self,
        manifest: Manifest,
        outcomes: pd.DataFrame,
        directory: Path | None = None,
        *,
        is_partial: bool = False,
    ) -> None:
        self.manifest, self.directory, self.is_partial = manifest, directory, is_partial
        self.is_behind_filter = False
        self.outcomes: pd.DataFrame = manifest.select_outcomes(outcomes).reset_index(drop=True)
        self.by_image: pd.DataFrame = self.outcomes.drop_duplicates("image").sort_values("image")[
            ["image", "label", "clean_prediction"]
        ]
        self.images = len(self.by_image)
        self.is_correct: BoolArray = (self.by_image.clean_prediction == self.by_image.label).to_numpy()
        self.clean_accuracy = float(self.is_correct.mean())

    @property
    def notes(self) -> list[str]:
        """Warnings and caveats that qualify the metrics."""
        departure_notes = (
            f"This {spec.attack} is not standard: {spec.departure}."
            for spec in self.manifest.attack_specs
            if spec.departure
        )
        strong_suites = {
            spec.suite for spec in self.manifest.attack_specs if spec.attack == "strong" or spec.is_curve
        }
        weak_attack_notes = (
            f"The HD-Acc on {suite} may be far too high. {suggest_strong_attack(suite)}."
            for suite in self.hd_worst_case
            if suite not in strong_suites
        )
        gradient_free_notes = dict.fromkeys(
            f"{name} has no gradient, so {spec.attack} follows finite differences and its figure on "
            f"{spec.suite} may be too high. {suggest_strong_attack(spec.suite)}."
            for spec in self.manifest.attack_specs
            for name, record in self.manifest.components.items()
            if not record.has_gradient and name in spec.components
            if spec.attack != "grid" and spec.suite not in strong_suites
        )
        rejected = self.outcomes.dropna(subset="violation").sort_values("image")
        violation_notes = (
            f"{attack} on {suite}: {len(rows):,} of its results {'is' if len(rows) == 1 else 'are'} outside "
            "the threat model and not counted, so its robust accuracy may be too high. "
            f"Image {rows.image.iloc[0]}: {rows.violation.iloc[0]}."
            for (suite, attack), rows in rejected.groupby(["suite", "attack"])
        )
        return [
            *self.manifest.notes,
            *departure_notes,
            *weak_attack_notes,
            *gradient_free_notes,
            *violation_notes,
        ]

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class by label, if the model or the data has names."""
        return self.manifest.model.class_names

    @cached_property
    def results(self) -> list[AttackSummary]:
        """A summary of each suite and attack, in the manifest's order."""
        groups = self.outcomes.groupby(["suite", "attack"])
        return [
            self._summarize_attack(spec, groups.get_group(spec.key)) for spec in self.manifest.attack_specs
        ]

    @cached_property
    def robust_in_worst_case(self) -> dict[str, BoolArray]:
        """By suite, a mask of shape (images,) of the correctly classified images that have no witness.

        A witness (a stored adversarial perturbation) from any attack, seed or suite counts if its
        components are a subset of the suite's, unless its scale exceeds 1.
        """
        adversarial = self.outcomes[~(self.outcomes.scale > 1)].dropna(subset="components")
        image_ids_by_components: dict[frozenset[str], list[int]] = defaultdict(list)
        for used, image in zip(adversarial.components, adversarial.image, strict=True):
            image_ids_by_components[frozenset(used)].append(image)
        robust = {}
        for suite, allowed in {
            spec.suite: set(spec.components) for spec in self.manifest.attack_specs
        }.items():
            adversarial_ids = [
                image
                for used, images in image_ids_by_components.items()
                if used <= allowed
                for image in images
            ]
            robust[suite] = self.is_correct & ~self.by_image.image.isin(adversarial_ids).to_numpy()
        return robust

    @cached_property
    def worst_case(self) -> dict[str, AccuracyEstimate]:
        """By suite name, the accuracy on the images for which no attack found an adversarial example."""
        return {
            suite: self._build_estimate(suite, float(robust.mean()))
            for suite, robust in self.robust_in_worst_case.items()
        }

    @cached_property
    def order_tests(self) -> list[OrderTest]:
        """A test for each composite suite that ran in random and scheduled order with several seeds."""
        by_seed = {(result.suite, result.attack): result.robust_accuracy_by_seed for result in self.results}
        tests = []
        for spec in self.manifest.attack_specs:
            random, scheduled = by_seed.get((spec.suite, "random"), []), by_seed[spec.key]
            if spec.attack == "scheduled" and len(random) > 1 and len(spec.components) > 1:
                t, p_value = run_paired_t_test(random, scheduled) or (None, None)
                tests.append(OrderTest(spec.suite, fmean(random) - fmean(scheduled), t, p_value))
        return tests

    @cached_property
    def behind_filter(self) -> "Report":
        """The report of the model and its filter as one system, in which every accuracy is an HD-Acc.

        A clean image or a witness counts only if the filter accepts it. Without a filter, this is `self`.
        """
        if (detector := self.manifest.filter) is None:
            return self
        rows, model = self.outcomes, self.manifest.model
        is_accepted = rows.clean_excess < 0
        has_evaded = is_accepted & (rows.witness_excess < 0)
        outcomes = rows.assign(
            clean_prediction=rows.clean_prediction.where(is_accepted, -1),
            robust=is_accepted & (rows.clean_prediction == rows.label) & ~has_evaded,
            components=rows.components.where(has_evaded, None),
        )
        fingerprint = hashlib.sha256(
            f"{model.fingerprint} {detector.fingerprint} {detector.threshold}".encode()
        ).hexdigest()
        system = replace(model, name=f"{model.name} + {detector.name}", fingerprint=fingerprint)
        report = Report(
            replace(self.manifest, model=system, filter=None),
            outcomes,
            self.directory,
            is_partial=self.is_partial,
        )
        report.is_behind_filter = True
        return report

    @cached_property
    def hd_worst_case(self) -> dict[str, AccuracyEstimate]:
        """By suite name, the worst-case HD-Acc. Empty for a run without a filter.

        Suites without a filter-aware attack are omitted, since their HD-Acc would be overestimated.
        """
        filter_aware_suites = {spec.suite for spec in self.manifest.attack_specs if spec.is_filter_aware}
        return {
            suite: estimate
            for suite, estimate in self.behind_filter.worst_case.items()
            if suite in filter_aware_suites
        }

    @property
    def suites_without_hd(self) -> list[str]:
        """The suites that have no filter-aware attack."""
        return [suite for suite in self.worst_case if suite not in self.hd_worst_case]

    @cached_property
    def ld_rates(self) -> dict[tuple[str, str], float]:
        """By (suite, attack), the fraction of the attack's final images that the filter rejects."""
        outcomes = self.outcomes.assign(is_rejected=self.outcomes.final_excess >= 0)
        return dict(outcomes.groupby(["suite", "attack"]).is_rejected.mean().items())

    @property
    def clean_ld_rate(self) -> float:
        """The fraction of clean images that the filter rejects."""
        return float((self.outcomes.drop_duplicates("image").clean_excess >= 0).mean())

    def select_metric(self, metric: str | None) -> "Report":
        """Select the report that `check` and `rank` use.

        Args:
            metric: "ra" for the model alone; "hd" or None for the model with its filter, if it has one.

        Returns:
            `self` or `behind_filter`.

        Raises:
            InputError: HD-Acc is selected, but a suite has no filter-aware attack.
        """
        if self.manifest.filter is None or metric == "ra":
            return self
        if suites := self.suites_without_hd:
            raise InputError(
                f"no attack on {suites[0]} of {self.directory or 'the run'} knew about the filter, so its "
                f"HD-Acc would be overestimated. {suggest_strong_attack(suites[0])}, or pass --metric ra"
            )
        return self.behind_filter

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the results.

        Returns:
            A row for each suite and attack, with the keys of `to_dict()["results"]` as columns.
        """
        return pd.DataFrame(self._build_result_rows())

    def to_dict(self) -> dict[str, Any]:
        """Serialize the report.

        Returns:
            The JSON-compatible document that `caabench evaluate --format json` prints.
        """
        worst_case = [asdict(estimate) for estimate in self.worst_case.values()]
        if self.manifest.filter:
            clean_hd_accuracy = self.behind_filter.clean_accuracy
            for estimate in worst_case:
                hd_estimate = self.hd_worst_case.get(estimate["suite"])
                estimate["hd_accuracy"] = hd_estimate and hd_estimate.robust_accuracy
                estimate["accuracy_gap"] = self.clean_accuracy - estimate["robust_accuracy"]
                estimate["hd_accuracy_gap"] = hd_estimate and clean_hd_accuracy - hd_estimate.robust_accuracy
        return self.build_document(
            worst_case=worst_case,
            results=self._build_result_rows(),
            order_tests=[asdict(test) for test in self.order_tests],
        )

    def build_document(self, **figures: Any) -> dict[str, Any]:
        """Return `figures` with the JSON keys that describe the run, which `evaluate` and `curve` share."""
        filter_fields = {}
        if self.manifest.filter:
            filter_fields = {
                "filter": self.manifest.filter.name,
                "hd_accuracy": self.behind_filter.clean_accuracy,
                "ld_rate": self.clean_ld_rate,
            }
        return {
            "schema": 1,
            "model": self.manifest.model.name,
            "data": self.manifest.data.name,
            "partial": self.is_partial,
            "images": self.images,
            "clean_accuracy": self.clean_accuracy,
            "epsilon": self.manifest.intervals[self.manifest.noise_component][1],
            "norm": self.manifest.noise_component,
            "channels": self.manifest.data.channel_count,
            **filter_fields,
            **figures,
            "notes": self.notes,
            "run": self.directory and str(self.directory),
            "configuration": self.manifest.to_dict(),
        }

    def __repr__(self) -> str:
        worst = ", ".join(
            f"{suite} {estimate.robust_accuracy:.1%}" for suite, estimate in self.worst_case.items()
        )
        worst += "".join(
            f"; HD-Acc {suite} {estimate.robust_accuracy:.1%}"
            for suite, estimate in self.hd_worst_case.items()
        )
        kind = "Partial report" if self.is_partial else "Report"
        return f"<{kind} on {self.images} images: clean {self.clean_accuracy:.1%}; worst case {worst}>"

    def _build_result_rows(self) -> list[dict[str, Any]]:
        rows = [
            {"suite": result.suite, "attack": result.attack}
            | asdict(result)
            | {"worst_case_accuracy": self.worst_case[result.suite].robust_accuracy}
            for result in self.results
        ]
        if self.manifest.filter:
            for row, spec, hd_result in zip(
                rows, self.manifest.attack_specs, self.behind_filter.results, strict=True
            ):
                hd_estimate = self.hd_worst_case.get(spec.suite)
                row |= {
                    "hd_accuracy": hd_result.robust_accuracy,
                    "ld_rate": self.ld_rates[spec.key],
                    "knows_filter": spec.is_filter_aware,
                    "worst_case_hd_accuracy": hd_estimate and hd_estimate.robust_accuracy,
                }
        return rows

    def _build_estimate(self, suite: str, robust_accuracy: float) -> AccuracyEstimate:
        success_rate = 1 - robust_accuracy / self.clean_accuracy if self.clean_accuracy else None
        return AccuracyEstimate(
            suite, robust_accuracy, *compute_wilson_interval(robust_accuracy, self.images), success_rate
        )

    def _summarize_attack(self, spec: AttackSpec, rows: pd.DataFrame) -> AttackSummary:
        by_seed = rows.groupby("seed").robust.mean().tolist()
        return AttackSummary(
            **asdict(self._build_estimate(spec.suite, float(rows.robust.mean()))),
            attack=spec.attack,
            robust_accuracy_sd=stdev(by_seed) if len(by_seed) > 1 else None,
            robust_accuracy_by_seed=by_seed,
            forward_passes=int(rows.forward_passes.sum()),
            backward_passes=int(rows.backward_passes.sum()),
            seconds=float(rows.seconds.sum()),
            estimated_gap=estimate_gap(rows) if can_estimate_gap(spec) else None,
            rejected_results=int(rows.violation.notna().sum()),
        )
