"""Gradient ascent on all parameters simultaneously, through the whole chain."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from caabench.attacks.strong.best_candidates import BestCandidates
from caabench.attacks.strong.optimizers import FilterAwareOptimizer, SteepestOptimizer
from caabench.engine.losses import soft_margin_loss
from caabench.runtime.arrays import BoolArray, IntArray
from caabench.threats.chains import Chains

Rungs = tuple[tuple[int, int], ...]
"""For each rung of successive halving: its gradient steps, and the chains per image that pass to the next."""

_INITIAL_SOFTNESS = 0.15  # as a fraction of the logit scale
_INITIAL_STEP_CELLS = 0.45
_STEP_GROWTH_FACTOR = 1.4
_RUNG_STEP_FACTOR = 0.7


def run_successive_halving(
    tracker: BestCandidates,
    rows: IntArray,
    chains: Chains,
    target_classes: IntArray,
    rungs: Rungs,
    step_scale: float = 1.0,
    *,
    has_random_start: bool = False,
) -> None:
    """Ascend from all `chains`, and after each rung continue with only the best few of each image.

    `rows` is sorted, and repeats an image once for each of its chains.
    """
    state, population = tracker.engine.state, _Population(rows, chains, target_classes)
    if has_random_start and tracker.threat.noise_index is not None:
        noise = state.draw_noise(rows)
        # A corner of the ball reaches more distinct peaks, but small steps could not leave it.
        threat = state.threat
        chains.noise = (
            threat.norm.convert_from_cube(noise.sign_().mul_(threat.epsilon)) if step_scale >= 1 else noise
        )
    for index, (steps, survivor_count) in enumerate(rungs):
        population = _run_gradient_ascent(tracker, population, steps, step_scale * _RUNG_STEP_FACTOR**index)
        if len(population.rows):
            population = _select_survivors(tracker, population, survivor_count)
        if not len(population.rows):
            return


@dataclass
class _Population:
    rows: IntArray
    chains: Chains
    target_classes: IntArray

    def __getitem__(self, indices: IntArray | BoolArray) -> "_Population":
        return _Population(self.rows[indices], self.chains[indices], self.target_classes[indices])


def _select_survivors(tracker: BestCandidates, population: _Population, count: int) -> _Population:
    """Query the chains, and return each active image's `count` best by the margin of their own target."""
    rows, targets = population.rows, population.target_classes
    class_margins = tracker.compute_class_margins(rows, tracker.query(rows, population.chains)).numpy()
    is_untargeted = targets == tracker.engine.state.labels[rows]
    scores = np.where(is_untargeted, class_margins.max(1), class_margins[np.arange(len(rows)), targets])
    indices = np.lexsort((-scores, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return population[indices[(ranks < count) & tracker.engine.state.is_active[rows]]]


def _run_gradient_ascent(
    tracker: BestCandidates, population: _Population, steps: int, step_scale: float
) -> _Population:
    """Maximize each chain's margin for its target class. Return the last iterates of the active images."""
    engine, threat = tracker.engine, tracker.threat
    rows, chains, target_classes = population.rows, population.chains, population.target_classes
    if not steps:
        return population
    if chains.noise is None:
        chains.noise = threat.create_zero_noise(engine.state.images[:1].expand(len(rows), -1, -1, -1))
    optimizer = (FilterAwareOptimizer if tracker.is_filter_aware else SteepestOptimizer)(chains, threat.norm)
    step_sizes = np.tile(step_scale * _INITIAL_STEP_CELLS / np.maximum(threat.cell_counts, 1), (len(rows), 1))
    previous_signs = np.zeros_like(chains.values)
    for step in range(steps):
        # The soft maximum anneals from all wrong classes to the top wrong class.
        temperature = _INITIAL_SOFTNESS * engine.search_model.logit_scale * (1 - step / steps) ** 2
        result = tracker.query(
            rows, chains, partial(soft_margin_loss, temperature=temperature), target_classes
        )
        value_gradients, noise_gradients = optimizer.get_gradients(result)

        # A scalar's step size grows while its gradient keeps its sign, and halves when the sign changes.
        signs = np.sign(value_gradients)
        factors = np.select(
            [signs * previous_signs > 0, signs * previous_signs < 0], [_STEP_GROWTH_FACTOR, 0.5], 1
        )
        step_sizes = np.minimum(step_sizes * factors, 1)
        values = threat.denormalize_values(
            threat.normalize_values(chains.values) + signs * step_sizes, wrap=True
        )
        crosses_cusp = threat.has_cusp & ((values - threat.identity) * (chains.values - threat.identity) < 0)
        crosses_cusp &= ~threat.is_periodic | (
            np.abs(values - chains.values) < (threat.high - threat.low) / 2
        )
        chains.values = np.where(crosses_cusp, threat.identity, values)
        previous_signs = signs

        if chains.noise is not None and noise_gradients is not None:
            direction, noise_step_size = optimizer.step(
                noise_gradients, decay_factor=(1 + math.cos(math.pi * step / steps)) / 2
            )
            threat.project_noise(
                chains.noise.add_(direction, alpha=step_scale * noise_step_size * threat.epsilon)
            )

        if not (is_active := engine.state.is_active[rows]).all():
            rows, chains, target_classes = rows[is_active], chains[is_active], target_classes[is_active]
            step_sizes, previous_signs = step_sizes[is_active], previous_signs[is_active]
            optimizer.keep_rows(is_active)
        if not len(rows):
            break
    return _Population(rows, chains, target_classes)
