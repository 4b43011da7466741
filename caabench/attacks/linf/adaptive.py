"""Adaptive attacks, which optimize against the classifier and the filter together.

`f-prior`, `g-prior`, `margin` and `penalty` follow "Reducing Accuracy Gap in Adversarial Training by
Discriminating Adversarial Samples"; its Appendix D covers the hyperparameter search. `orthogonal` is the
Orthogonal PGD of Bryniarski et al., "Evading Adversarial Example Detection Defenses with Orthogonal Projected
Gradient Descent". They differ only in how they combine the two gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from caabench.attacks.linf.sign_ascent import SignAscent, build_noise_chains, noise_gradients, to_divisor
from caabench.engine.losses import margin_loss
from caabench.engine.query_engine import QueryEngine, QueryResult
from caabench.registry.settings import AttackSettings
from caabench.runtime.tensors import to_device
from caabench.threats.chains import ThreatModel

_DEFAULT_STEPS = 100
# In units of epsilon / 8, which is the paper's unit of 1/255 at epsilon 8/255.
_STEP_SIZES = {"quick": (1 / 2,), "standard": (1 / 2, 1 / 8, 4), "thorough": (1 / 2, 1 / 8, 1 / 4, 1, 2, 4)}


@dataclass(frozen=True)
class Objectives:
    """Both objectives at the current iterate. Margins have shape (N, 1, 1, 1), directions (N, 3, H, W)."""

    margins: Tensor
    """Positive where the image is misclassified."""
    detector_margins: Tensor
    """Negative where the filter accepts the image."""
    classifier_direction: Tensor
    """Increases `margins`."""
    detector_direction: Tensor
    """Decreases `detector_margins`, and is scaled by the trial's weight."""


@dataclass(frozen=True)
class AdaptiveAttack:
    combine_directions: Callable[[Objectives], Tensor]
    detector_weights: tuple[float, ...] = (1,)

    def run(self, engine: QueryEngine, settings: AttackSettings) -> None:
        """Run every trial. Any trial's success counts, which is at least as strong as the best trial."""
        trials = self._list_trials(settings.effort)
        for index, (step_size, weight) in enumerate(trials):
            engine.state.report_progress(index / len(trials))
            direction = partial(self._compute_direction, weight)
            ascent = SignAscent(margin_loss, step_size, direction, is_filter_aware=True)
            noise = ascent.run(
                engine, torch.zeros_like(engine.state.images), settings.steps or _DEFAULT_STEPS
            )
            engine.finish_run(build_noise_chains(noise))

    def estimate_passes(self, threat: ThreatModel, settings: AttackSettings) -> float:
        return (settings.steps or _DEFAULT_STEPS) * len(self._list_trials(settings.effort))

    def _list_trials(self, effort: str) -> list[tuple[float, float]]:
        """Return (step size, detector weight) pairs. Only `thorough` varies both together."""
        sizes, weights = _STEP_SIZES[effort], self.detector_weights[: 1 if effort == "quick" else None]
        return [
            (size / 8, weight)
            for size, weight in product(sizes, weights)
            if effort == "thorough" or size == sizes[0] or weight == weights[0]
        ]

    def _compute_direction(self, detector_weight: float, result: QueryResult) -> Tensor:
        assert result.filter is not None
        gradients = noise_gradients(result)
        return self.combine_directions(
            Objectives(
                to_device(result.margins, gradients).view(-1, 1, 1, 1),
                to_device(result.detector_margins, gradients).view(-1, 1, 1, 1),
                gradients,
                -detector_weight * noise_gradients(result.filter),
            )
        )


def _prioritize_classifier(objectives: Objectives) -> Tensor:
    """Attack the classifier until it misclassifies, and the detector while it does."""
    return torch.where(objectives.margins > 0, objectives.detector_direction, objectives.classifier_direction)


def _prioritize_detector(objectives: Objectives) -> Tensor:
    """Attack the detector until it accepts, and the classifier while it does."""
    return torch.where(
        objectives.detector_margins < 0, objectives.classifier_direction, objectives.detector_direction
    )


def _interpolate_directions(objectives: Objectives) -> Tensor:
    """Smooth the switch of `g-prior` with a sigmoid. The paper does not specify the smoothing function."""
    return torch.lerp(
        objectives.classifier_direction, objectives.detector_direction, objectives.detector_margins.sigmoid()
    )


def _sum_directions(objectives: Objectives) -> Tensor:
    return objectives.classifier_direction + objectives.detector_direction


def _orthogonalize_directions(objectives: Objectives) -> Tensor:
    """Choose a direction as `f-prior` does, and remove its component along the other direction."""
    chosen = _prioritize_classifier(objectives)
    other = torch.where(
        objectives.margins > 0, objectives.classifier_direction, objectives.detector_direction
    )
    unit = other / to_divisor(other.flatten(1).norm(dim=1))
    return chosen - unit * (chosen * unit).sum((1, 2, 3), keepdim=True)


F_PRIOR = AdaptiveAttack(_prioritize_classifier)
G_PRIOR = AdaptiveAttack(_prioritize_detector)
MARGIN = AdaptiveAttack(_interpolate_directions)
PENALTY = AdaptiveAttack(_sum_directions, detector_weights=(1, 0.1, 10, 100))
ORTHOGONAL = AdaptiveAttack(_orthogonalize_directions)
