"""One round of sign-gradient ascent from Hsiung et al. (2023).

Comp-PGD is Section 3.2 of "Towards Compositional Adversarial Robustness", and Ensemble-PGD is Appendix D.1.
"""

import numpy as np
from torch import Tensor

from caabench.engine.losses import cross_entropy
from caabench.engine.query_engine import QueryEngine
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import BoolArray, FloatArray, IntArray
from caabench.runtime.tensors import put_rows, take_rows
from caabench.threats.chains import NO_STEP, Chains, ThreatModel


def get_step_count(threat: ThreatModel, settings: AttackSettings) -> int:
    return settings.steps or (10 if threat.is_scalar.any() else 20)


def compute_step_sizes(threat: ThreatModel, steps: int) -> FloatArray:
    return np.asarray(2.5 * (threat.high - threat.low) / (2 * steps), np.float32)


def run_comp_pgd(engine: QueryEngine, chains: Chains, steps: int) -> None:
    """Optimize each component on the output of the earlier components, ignoring the later ones.

    Updates `chains` in place. Rows advance to their next component independently, so batches stay full.
    """
    ascent = _SequentialAscent(engine, chains, steps)
    while len(ascent.get_pending_rows()):  # a row resumes if its deferred confirmation fails
        with engine.defer_confirmation():
            while len(rows := ascent.get_pending_rows()):
                ascent.step(rows)
    engine.query_final_iterates(chains)


class _SequentialAscent:
    """The state of Comp-PGD: each row's position in its chain, and its image up to that position."""

    def __init__(self, engine: QueryEngine, chains: Chains, steps: int) -> None:
        self._engine, self._threat, self._chains, self._steps = engine, engine.state.threat, chains, steps
        self._step_sizes = compute_step_sizes(self._threat, steps)
        self._prefixes = engine.state.images.clone()
        self._positions, self._steps_taken = np.zeros((2, len(engine.state)), np.int64)
        self._previous_values = np.full(len(engine.state), np.nan, np.float32)

    def get_pending_rows(self) -> IntArray:
        return np.flatnonzero(self._engine.state.is_active & (self._positions < len(self._threat)))

    def step(self, rows: IntArray) -> None:
        threat, chains = self._threat, self._chains
        components, candidates = chains.order[rows, self._positions[rows]], chains[rows]
        candidates.order[np.arange(len(threat)) > self._positions[rows, None]] = NO_STEP
        result = self._engine.query(rows, candidates, cross_entropy, prefixes=self._prefixes)
        self._steps_taken[rows] += 1
        gradients = result.value_gradients[np.arange(len(rows)), components]
        has_converged = self._step_scalars(rows, components, gradients)
        if (is_noise := ~threat.is_scalar[components]).any():
            assert chains.noise is not None and result.noise_gradients is not None
            noise, noise_gradients = (
                take_rows(chains.noise, rows[is_noise]),
                take_rows(result.noise_gradients, is_noise),
            )
            prefixes = take_rows(self._prefixes, rows[is_noise])
            noise = _step_noise(threat, noise, noise_gradients, self._steps).clamp_(-prefixes, 1 - prefixes)
            put_rows(chains.noise, rows[is_noise], noise)
        if len(done_rows := rows[has_converged | (self._steps_taken[rows] == self._steps)]):
            self._advance_position(done_rows)

    def _step_scalars(self, rows: IntArray, components: IntArray, gradients: FloatArray) -> BoolArray:
        """Update the value of one component in each row, and return which values have converged."""
        threat, step_sizes = self._threat, self._step_sizes[components]
        old_values = self._chains.values[rows, components]
        new_values = np.clip(
            old_values + np.sign(gradients) * step_sizes, threat.low[components], threat.high[components]
        )
        # With a constant step size, a scalar soon stops at a bound or oscillates between two values.
        # The remaining steps are then skipped, and their parity determines the final value.
        is_oscillating = np.abs(new_values - self._previous_values[rows]) < 1e-3 * step_sizes
        has_converged: BoolArray = (
            threat.is_scalar[components]
            & ((new_values == old_values) | is_oscillating)
            & (not self._engine.search_model.classifier.is_random)
        )
        has_odd_steps_left = (self._steps - self._steps_taken[rows]) % 2 == 1
        self._chains.values[rows, components] = np.where(
            has_converged & has_odd_steps_left, old_values, new_values
        )
        self._previous_values[rows] = old_values
        return has_converged

    def _advance_position(self, rows: IntArray) -> None:
        finished = self._chains[rows]
        finished.order = self._chains.order[rows, self._positions[rows], None]
        put_rows(self._prefixes, rows, self._threat.apply(self._prefixes, finished, rows).clamp_(0, 1))
        self._positions[rows] += 1
        self._steps_taken[rows], self._previous_values[rows] = 0, np.nan


def run_ensemble_pgd(engine: QueryEngine, chains: Chains, steps: int, *, update_scalars: bool = True) -> None:
    """Optimize all parameters of `chains` simultaneously and in place, through the whole chain."""
    threat = engine.state.threat
    step_sizes = compute_step_sizes(threat, steps)
    for _ in range(steps):
        if not len(rows := engine.state.get_active_rows()):
            return
        candidates = chains[rows]
        result = engine.query(rows, candidates, cross_entropy)
        if update_scalars:
            candidates.values = threat.clip(candidates.values + np.sign(result.value_gradients) * step_sizes)
        if candidates.noise is not None and result.noise_gradients is not None:
            candidates.noise = _step_noise(threat, candidates.noise, result.noise_gradients, steps)
        chains[rows] = candidates
    engine.query_final_iterates(chains)


def _step_noise(threat: ThreatModel, noise: Tensor, gradients: Tensor, steps: int) -> Tensor:
    size = compute_step_sizes(threat, steps)[~threat.is_scalar].item()
    return threat.project_noise(noise.add(threat.norm.get_steepest_direction(gradients), alpha=size))
