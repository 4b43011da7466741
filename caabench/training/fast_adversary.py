"""The fast recipe: an attack that is warm-started across epochs, and a damped loss."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from caabench.attacks.strong.candidates import order_by_noise_gain
from caabench.attacks.strong.optimizers import SteepestOptimizer
from caabench.engine.losses import soft_margin_loss
from caabench.engine.query_engine import QueryEngine
from caabench.inputs.loading import ModelAndData
from caabench.runtime.arrays import BoolArray, FloatArray, get_best_index_per_row
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.runtime.tensors import to_device
from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.components import Rotation
from caabench.training.adversaries import Adversary
from caabench.training.objective import Batch

_SCALAR_STEP_SIZE, _PERIODIC_STEP_SIZE = 0.25, 0.025  # fractions of a component's interval
_RESAMPLE_PROBABILITY = 0.6
# An image gets the full epsilon if its label leads by at least _FULL_NOISE_MARGIN logits without noise.
_FULL_NOISE_MARGIN, DEFAULT_MIN_NOISE = 2.0, 0.3
_WARMUP_INTERVAL = (0.2, 0.6)  # the fractions of the run between which the attack rises to full strength
_ACCURACY_SAMPLE_SIZE = 64
_NOISE_ONLY_PROBABILITY = 0.1
_WEIGHT_AT_CHANCE, _MAX_DAMPING_EXPONENT = 0.3, 0.5


class FastAdversary(Adversary):
    """Stores each image's worst-case scalars and order, and starts from them in the next epoch."""

    def __init__(
        self,
        threat: ThreatModel,
        steps: int,
        workers: WorkerGroup,
        inputs: ModelAndData,
        min_noise: float = DEFAULT_MIN_NOISE,
    ) -> None:
        """`min_noise` is the fraction of epsilon for an image that is misclassified without noise."""
        super().__init__(threat, steps, workers, inputs)
        self._min_noise = min_noise
        # Shape (images, 2, components): the normalized scalar values, and the sort keys of the order.
        self._worst_parameters = np.full((len(inputs.dataset), 2, len(threat)), np.nan, np.float32)
        # Full noise from step 0 collapses a new network.
        self._has_warmup = threat.noise_index is not None and _is_accuracy_near_chance(inputs)
        self._is_rotation = np.array([isinstance(component, Rotation) for component in threat.components])

    def state_dict(self) -> dict[str, Any]:
        return {"worst": torch.from_numpy(self._worst_parameters)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._worst_parameters = state["worst"].numpy()

    def attack(self, engine: QueryEngine, batch: Batch) -> Tensor:
        threat, strength = self.threat, self._compute_strength(batch.progress_fraction)
        initial_parameters, margins = self._select_initial_parameters(engine, batch, is_compared=strength > 0)
        chains = self._build_chains(initial_parameters)
        # Some images get noise only. With extreme scalars alone, the model would never see clean images.
        is_noise_only = (
            engine.state.draw_uniform(engine.state.get_active_rows(), 1)[:, 0]
            < _NOISE_ONLY_PROBABILITY * threat.is_scalar.any()
        )
        chains.values[is_noise_only] = threat.identity
        # An image that is misclassified, or nearly, without noise gets a smaller epsilon. With an epsilon
        # of zero, the model would learn to detect the presence of noise, and to mask its gradients.
        epsilon_fractions = strength * np.where(is_noise_only, 1, -margins / _FULL_NOISE_MARGIN).clip(
            self._min_noise, 1
        )
        self._run_gradient_ascent(
            engine,
            chains,
            is_noise_only,
            to_device(epsilon_fractions.astype(np.float32), engine.state.images).view(-1, 1, 1, 1),
            math.ceil(strength * self.steps),  # a smaller ball needs fewer steps
        )
        initial_parameters[~is_noise_only, 0] = threat.normalize_values(chains.values)[~is_noise_only]
        for ids, parameters in self.workers.gather(
            (batch.ids, self._reverse_flipped_rotations(initial_parameters, batch))
        ):
            self._worst_parameters[ids] = parameters
        return threat.apply(engine.state.images, chains)

    def _compute_strength(self, progress_fraction: float) -> float:
        """Return the fraction of epsilon and of the steps that the warm-up allows."""
        return float(np.interp(progress_fraction, _WARMUP_INTERVAL, (0, 1))) if self._has_warmup else 1.0

    def _select_initial_parameters(
        self, engine: QueryEngine, batch: Batch, *, is_compared: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Choose between each image's stored parameters and a random mutation of them.

        Return those with the higher margin, of shape (N, 2, components), and the margins, of shape (N,).
        Unless `is_compared`, return random parameters without a query.
        """
        threat, rows = self.threat, engine.state.get_active_rows()
        initial_draw, second_draw, resample_draw = engine.state.draw_uniform(
            rows, 3, 2, len(threat)
        ).swapaxes(0, 1)
        for draws in (initial_draw, second_draw):  # the worst case usually has each scalar at a bound
            draws[:, 0] = np.where(threat.is_periodic, draws[:, 0], draws[:, 0] > 0.5)
        if not (is_compared and threat.is_scalar.any()):
            return initial_draw, np.full(len(rows), -np.inf, np.float32)
        stored = self._reverse_flipped_rotations(self._worst_parameters[batch.ids], batch)
        current = np.where(np.isnan(stored), initial_draw, stored)
        mutated = np.where(np.isnan(stored) | (resample_draw < _RESAMPLE_PROBABILITY), second_draw, current)
        candidates, candidate_rows = np.concatenate([current, mutated]), np.tile(rows, 2)
        margins = engine.query(candidate_rows, self._build_chains(candidates)).margins
        best_indices = get_best_index_per_row(candidate_rows, margins)
        return candidates[best_indices], margins[best_indices]

    def _run_gradient_ascent(
        self,
        engine: QueryEngine,
        chains: Chains,
        is_noise_only: BoolArray,
        epsilon_fractions: Tensor,
        step_count: int,
    ) -> None:
        threat, rows = self.threat, engine.state.get_active_rows()
        bounds = epsilon_fractions * threat.epsilon
        chains.noise = (
            None if threat.noise_index is None else engine.state.draw_noise(rows) * epsilon_fractions
        )
        optimizer = SteepestOptimizer(chains, threat.norm)
        for _ in range(step_count):
            result = engine.query(rows, chains, partial(soft_margin_loss, temperature=1))
            updates = np.sign(result.value_gradients) * np.where(
                threat.is_periodic, _PERIODIC_STEP_SIZE, _SCALAR_STEP_SIZE
            )
            chains.values = threat.denormalize_values(
                threat.normalize_values(chains.values) + updates, wrap=True
            )
            chains.values[is_noise_only] = threat.identity
            if chains.noise is not None and result.noise_gradients is not None:
                direction, _ = optimizer.step(result.noise_gradients, decay_factor=1)
                threat.norm.project(chains.noise.addcmul_(direction, bounds), bounds)

    def _build_chains(self, parameters: FloatArray) -> Chains:
        values = self.threat.denormalize_values(parameters[:, 0])
        # Hue keeps a random position: if it always followed the noise, the model would never see
        # untransformed noise.
        return Chains(
            order_by_noise_gain(
                self.threat, values, parameters[:, 1], is_unconstrained=self.threat.is_periodic
            ),
            values,
        )

    def _reverse_flipped_rotations(self, parameters: FloatArray, batch: Batch) -> FloatArray:
        """Negate the rotation angle of the horizontally flipped images, in place."""
        if batch.is_flipped is not None:
            parameters[:, 0] = np.where(
                batch.is_flipped[:, None] & self._is_rotation, 1 - parameters[:, 0], parameters[:, 0]
            )
        return parameters


def _is_accuracy_near_chance(inputs: ModelAndData) -> bool:
    """Return whether the accuracy is nearer to chance than to 1.

    This detects an untrained model, since a model factory does not report whether it has loaded weights.
    """
    ids, classifier = inputs.dataset.select(0, _ACCURACY_SAMPLE_SIZE), inputs.classifier
    is_correct = (
        classifier.predict(inputs.dataset.load(ids).to(classifier.device)).numpy() == inputs.labels[ids]
    )
    return bool(is_correct.mean() < (1 + 1 / classifier.classes) / 2)


def compute_damped_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the generalized cross-entropy (1 - p^q) / q, whose gradient is cross-entropy's times p^q.

    Most images cannot be made robust to all components at once. This gives more weight to those that can.
    """
    q = min(-math.log(_WEIGHT_AT_CHANCE) / math.log(logits.shape[1]), _MAX_DAMPING_EXPONENT)
    return -torch.expm1(-q * F.cross_entropy(logits, labels, reduction="none")).mean() / q
