"""Selects a model's own gradient or a surrogate, by the margin that a short trial attack gains with each."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from caabench.engine.classifier import Classifier
from caabench.engine.float32_model import Float32Model
from caabench.engine.optimization import compute_margin_gradients
from caabench.engine.surrogates.preprocessing import Preprocessing
from caabench.engine.surrogates.surrogate import Surrogate
from caabench.runtime.devices import fork_random_state

log = logging.getLogger(__name__)

Network = Callable[[Tensor], Tensor]

_TRIAL_EPSILON, _TRIAL_STEP_SIZES = 8 / 255, (1, 0.7, 0.5, 0.35, 0.25, 0.15)  # sizes: times epsilon
_TRIAL_SCALES = (0.125, 0.25, 0.5, 1, 2, 4)  # noise multipliers at which changed predictions are counted
_MIN_GAIN_RATIO = 1.1  # a surrogate must gain this many times the margin that the model's gradient gains
_UNDERFLOW_MARGIN = 40  # half of the margin at which a float32 softmax returns zero


@dataclass(frozen=True)
class GradientChoice:
    surrogate: Surrogate | None
    is_masked: bool


@dataclass(frozen=True)
class _Trial:
    network: Network
    noise: Tensor


def select_gradient(model: Float32Model, sample: Tensor) -> GradientChoice:
    return _GradientSelector(model, sample).select()


class _GradientSelector:
    def __init__(self, model: Float32Model, sample: Tensor) -> None:
        self._model, self._sample = model, sample
        self._outputs = self._compute_outputs(model, sample)
        self._predictions = model.select_classes(self._outputs)
        # Jitter moves pixels off the 8-bit levels, where a quantizer may have the same slope for all of them.
        jitter = torch.rand(sample[:2].shape, generator=torch.Generator().manual_seed(0)).to(sample) - 0.5
        self._probe_images = (sample[:2] + _TRIAL_EPSILON * jitter).clamp(0, 1)
        self._model_gradient = self._compute_gradient(model, self._probe_images)

    @cached_property
    def _has_degraded_output(self) -> bool:
        """Whether a classifier's scores are rounded, saturated or close to underflow."""
        gaps = self._outputs.topk(min(3, self._model.column_count)).values.diff().abs()
        distinct_fraction = len(gaps[:, 0].unique()) / len(self._sample.flatten(1).unique(dim=0))
        has_ties = bool((gaps == 0).any(1).float().mean() > 0.25 or distinct_fraction <= 0.75)
        return has_ties or (self._model.reader.outputs_probabilities and bool(gaps.max() > _UNDERFLOW_MARGIN))

    def select(self) -> GradientChoice:
        model, variants = self._model, self._build_variants()
        candidates = self._drop_duplicates(variants, [self._model_gradient])
        inner_candidates = self._build_inner_score_candidates(variants)
        default_choice = GradientChoice(None, not self._model_gradient.any())
        if not (candidates or inner_candidates):
            return default_choice
        best_trial = baseline_trial = self._run_trial(model)
        if candidates:
            candidate_trial = self._run_best_trial(candidates, model)
            best_trial = (
                candidate_trial
                if self._has_higher_gain(candidate_trial, baseline_trial, model)
                else baseline_trial
            )
        if inner_candidates:
            candidate_trial = self._run_best_trial(inner_candidates, inner_candidates[0])
            member_count = sum(inner_candidates[0].score_group_counts)
            best_trial = (
                candidate_trial
                if self._prefers_inner_scores(candidate_trial, best_trial, member_count)
                else best_trial
            )
        if not isinstance(surrogate := best_trial.network, Surrogate):
            return default_choice
        is_masked = self._has_higher_gain(best_trial, baseline_trial, surrogate)
        return GradientChoice(surrogate, is_masked and not self._only_disables_inference_mode(surrogate))

    def _build_variants(self) -> list[Surrogate]:
        variants = [Surrogate(self._model, smooths_steps) for smooths_steps in (False, True)]
        with _skip_on_failure():
            preprocessing = Preprocessing(self._model, self._sample)
            # Smooth preprocessing outside torch is detectable only by a model gradient that is zero or
            # differs from the straight-through gradient.
            may_be_masked = not self._model_gradient.any() or self._drop_duplicates(
                variants[:1], [self._model_gradient]
            )
            if preprocessing.can_fit and (may_be_masked or preprocessing.is_nonlinear(self._probe_images)):
                linear_maps = preprocessing.fit_linear_maps()
                variants += [replace(variant, linear_maps=linear_maps) for variant in variants]
        return variants

    def _build_inner_score_candidates(self, variants: list[Surrogate]) -> list[Surrogate]:
        """Return surrogates that read a classifier's scores before its softmax, argmax or vote."""
        with _skip_on_failure():
            if isinstance(self._model, Classifier) and (
                group_counts := variants[0].find_score_group_counts(self._sample[0])
            ):
                inner_variants = [replace(variant, score_group_counts=group_counts) for variant in variants]
                return self._drop_duplicates(
                    inner_variants, [] if self._has_degraded_output else [self._model_gradient]
                )
        return []

    def _drop_duplicates(self, variants: list[Surrogate], known_gradients: list[Tensor]) -> list[Surrogate]:
        """Keep the variants that reproduce the model's outputs and have a new, nonzero gradient."""
        distinct, images = [], self._probe_images
        for variant in variants:
            with _skip_on_failure():
                gradient = self._compute_gradient(variant, images)
                is_new = gradient.any() and not any(
                    _are_parallel(gradient, known) for known in known_gradients
                )
                if is_new and self._reproduces_outputs(variant, images):
                    distinct.append(variant)
                    known_gradients = [*known_gradients, gradient]
        return distinct

    def _reproduces_outputs(self, surrogate: Surrogate, images: Tensor) -> bool:
        with fork_random_state(0, images.device):
            actual = surrogate.trace(images.clone().requires_grad_())[0]
        with fork_random_state(0, images.device), torch.no_grad():
            expected = self._model(images)
        return torch.allclose(
            actual, expected, rtol=1e-2, atol=1e-2 * self._model.compute_scale(self._outputs)
        )

    def _only_disables_inference_mode(self, surrogate: Surrogate) -> bool:
        """Return whether only inference mode blocks the gradient, which does not count as masking."""
        graph = surrogate.trace(self._sample[:2].clone().requires_grad_())[1]
        is_plain = surrogate == Surrogate(self._model) and not graph.has_restored_gradient
        return is_plain and graph.has_inference_mode

    def _run_best_trial(self, candidates: list[Surrogate], scoring_network: Network) -> _Trial:
        return max(
            map(self._run_trial, candidates), key=lambda trial: self._measure_gain(trial, scoring_network)
        )

    def _run_trial(self, network: Network) -> _Trial:
        noise = torch.zeros_like(self._sample)
        for step_size in _TRIAL_STEP_SIZES:
            gradient = self._compute_gradient(network, (self._sample + noise).clamp(0, 1))
            # Use magnitudes as well as signs, because attacks' momentum and scalar parameters depend on them.
            direction = (gradient / gradient.abs().mean((1, 2, 3), keepdim=True)).nan_to_num(0).clamp(-1, 1)
            noise = (noise + step_size * _TRIAL_EPSILON * direction).clamp(-_TRIAL_EPSILON, _TRIAL_EPSILON)
        return _Trial(network, noise)

    def _has_higher_gain(self, trial: _Trial, other: _Trial, scoring_network: Network) -> bool:
        return self._measure_gain(trial, scoring_network) > _MIN_GAIN_RATIO * max(
            self._measure_gain(other, scoring_network), 0
        )

    def _measure_gain(self, trial: _Trial, scoring_network: Network) -> float:
        before, after = (
            self._model.compute_margins(self._compute_outputs(scoring_network, images), self._predictions)
            for images in (self._sample, (self._sample + trial.noise).clamp(0, 1))
        )
        return float((after - before).mean())

    def _prefers_inner_scores(self, inner: _Trial, outer: _Trial, inner_member_count: int) -> bool:
        """Compare trials by changed predictions, since margins of different scores are not comparable."""
        inner_count, outer_count = (
            self._count_changed_predictions(inner),
            self._count_changed_predictions(outer),
        )
        if self._has_degraded_output:
            return inner_count >= 0.7 * outer_count
        # A surrogate's output scores may be distorted too.
        if isinstance(outer.network, Surrogate) and inner_member_count == 1:
            return inner_count >= 0.9 * outer_count
        return inner_count >= 1.2 * outer_count + 3

    def _count_changed_predictions(self, trial: _Trial) -> int:
        perturbed = ((self._sample + scale * trial.noise).clamp(0, 1) for scale in _TRIAL_SCALES)
        predictions = (self._compute_outputs(self._model, images).argmax(1) for images in perturbed)
        return sum(int((classes != self._predictions).sum()) for classes in predictions)

    def _compute_outputs(self, network: Network, images: Tensor) -> Tensor:
        with fork_random_state(0, images.device), torch.no_grad():
            return torch.cat(self._model.batcher.map(network, images))

    def _compute_gradient(self, network: Network, images: Tensor) -> Tensor:
        """Return the margin's input gradient. `images` correspond to the first rows of the sample."""
        with fork_random_state(0, images.device):
            return compute_margin_gradients(self._model, network, images, self._predictions[: len(images)])[1]


def _are_parallel(first: Tensor, second: Tensor) -> bool:
    first, second = (gradient.flatten(1).cpu().double() for gradient in (first, second))
    norm_products = first.norm(dim=1) * second.norm(dim=1)
    return bool(
        ((first * second).sum(1) >= 0.999 * norm_products).all() and (first.any(1) == second.any(1)).all()
    )


@contextmanager
def _skip_on_failure() -> Iterator[None]:
    """Log and suppress any exception from user code, so that a failing surrogate is only skipped."""
    try:
        yield
    except MemoryError:
        raise
    except Exception:
        log.debug("a surrogate gradient failed", exc_info=True)
