"""Generation of candidate chains: quasi-random samples, and the neighbours of a known chain."""

import numpy as np
import torch

from caabench.engine.attack_state import AttackState
from caabench.runtime.arrays import BoolArray, FloatArray, IntArray
from caabench.threats.chains import Chains, ThreatModel

_ENDPOINT_SAMPLE_COUNT = 4  # most images break at a corner, so the first samples are corners
_MAX_SWEEP_POINTS = 24
_BIAS_PROBABILITY = 0.8


class SobolSampler:
    """Draws scalar parameters from a Sobol sequence, which is shifted for each image."""

    def __init__(self, state: AttackState) -> None:
        self._state, threat = state, state.threat
        self._sequence = torch.quasirandom.SobolEngine(len(threat))
        self._points = self._sequence.draw(1).numpy()
        self._draw_counts = np.zeros(len(state), np.int64)  # per row, as rows skip different stages
        self._shifts = state.draw_uniform(np.arange(len(state)), len(threat))
        # The more peaks an interval may hold, the less likely it is that the highest one is at an endpoint.
        scalar_count = max(int(threat.is_scalar.sum()), 1)
        self._interior_probabilities = np.where(
            threat.is_periodic,
            1,
            np.maximum(1 - 2.5 / (threat.cell_counts + 1.5), 0.7 / scalar_count).clip(0, 0.85),
        )

    def draw(self, rows: IntArray, count: int) -> Chains:
        """Return the next `count` chains of each row, grouped by row."""
        threat = self._state.threat
        sequence_indices = self._draw_counts[rows, None] + np.arange(count)
        self._draw_counts[rows] += count
        while sequence_indices.max() >= len(self._points):
            self._points = np.concatenate([self._points, self._sequence.draw(len(self._points)).numpy()])
        points = (self._points[sequence_indices] + self._shifts[rows, None]) % 1
        is_corner = (sequence_indices[..., None] < _ENDPOINT_SAMPLE_COUNT) & ~threat.is_periodic
        fractions = np.where(is_corner, points >= 0.5, 0.5 + (points - 0.5) / self._interior_probabilities)
        values = threat.denormalize_values(fractions.reshape(-1, len(threat)))
        sort_keys, bias_draws = np.moveaxis(
            self._state.draw_uniform(rows, count, 2, len(threat)), 2, 0
        ).reshape(2, *values.shape)
        for index, component in enumerate(threat.components):
            biased_keys = component.bias_sort_keys(values[:, index], sort_keys[:, index])
            sort_keys[:, index] = np.where(
                bias_draws[:, index] < _BIAS_PROBABILITY, biased_keys, sort_keys[:, index]
            )
        return Chains(order_by_noise_gain(threat, values, sort_keys), values)


def sweep_scalars(state: AttackState, rows: IntArray, chains: Chains) -> Chains:
    """Return, grouped by row, copies of `chains` without noise in which one scalar moves along its interval.

    Each scalar gets about one point per cell, at a random phase, and its endpoints.
    """
    threat, fractions = state.threat, state.threat.normalize_values(chains.values)
    phases, sweeps = state.draw_uniform(rows, len(threat)), []
    for index in (scalars := np.flatnonzero(threat.is_scalar)):
        point_count = min(int(threat.cell_counts[index]), _MAX_SWEEP_POINTS)
        points = (np.arange(point_count if point_count > 1 else 0) + phases[:, index, None]) / max(
            point_count, 1
        )
        if not threat.is_periodic[index]:
            points = np.column_stack([points, fractions[:, index] < 0.5])
        if threat.has_cusp[index]:
            points = np.column_stack(
                [points, np.full(len(rows), threat.normalize_values(threat.identity)[index])]
            )
        sweeps.append(fractions[:, None].repeat(points.shape[1], 1))
        sweeps[-1][..., index] = points
    # Without noise, each component also moves to the far end of the order. With it, these near copies of the
    # chain would take all the ascents.
    moves_steps = len(scalars) > 1 and threat.noise_index is None
    swept = np.concatenate([*sweeps, fractions[:, None].repeat(len(scalars) * moves_steps, 1)], 1)
    sort_keys = ((chains.order.argsort(1) + 0.5) / len(threat))[:, None].repeat(swept.shape[1], 1)
    if moves_steps:
        moved_keys = sort_keys[:, np.arange(-len(scalars), 0), scalars]
        sort_keys[:, np.arange(-len(scalars), 0), scalars] = np.where(moved_keys < 0.5, 0.999, 0.001)
    values = threat.denormalize_values(swept.reshape(-1, len(threat)))
    return Chains(
        order_by_noise_gain(threat, values, sort_keys.reshape(values.shape).astype(np.float32)), values
    )


def mutate_chains(state: AttackState, rows: IntArray, chains: Chains) -> Chains:
    """Return `chains` with one scalar changed, one step moved to another position, or both."""
    threat, component_count, row_indices = state.threat, len(state.threat), np.arange(len(rows))
    mutation_draw, scalar_draw, value_draw, locality_draw, component_draw, position_draw = state.draw_uniform(
        rows, 6
    ).T
    changes_value, moves_step = (mutation_draw < 0.6) | (component_count == 1), mutation_draw > 0.4

    weights = np.sqrt(np.maximum(threat.cell_counts, 1)) * threat.is_scalar
    mutated_indices = np.searchsorted(weights.cumsum() / weights.sum(), scalar_draw, side="right").clip(
        max=np.flatnonzero(threat.is_scalar)[-1]
    )
    cell_counts = np.maximum(threat.cell_counts[mutated_indices], 1)
    fractions = threat.normalize_values(chains.values)
    old_values = fractions[row_indices, mutated_indices]
    local_values = old_values + (value_draw - 0.5) * np.minimum(2 / cell_counts, 1)
    new_values = np.select(
        [
            locality_draw < 0.45,
            threat.is_periodic[mutated_indices] | (locality_draw < 0.45 + 0.5 * (1 - 1 / cell_counts)),
        ],
        [local_values, value_draw],
        old_values < 0.5,
    )
    # A local change past an endpoint is reflected, since clipping it would repeat the same chain.
    new_values = np.where(threat.is_periodic[mutated_indices], new_values, 1 - np.abs(1 - np.abs(new_values)))
    fractions[row_indices, mutated_indices] = np.where(changes_value, new_values, old_values)

    positions = chains.order.argsort(1).astype(np.float32)
    moved = (component_draw * component_count).astype(int)
    # The step passes between one and all of the others, so that the order always changes.
    offsets = 1 + (position_draw * (component_count - 1)).astype(int)
    new_positions = (positions[row_indices, moved] + offsets) % component_count
    new_positions += np.sign(new_positions - positions[row_indices, moved]) / 2
    positions[row_indices[moves_step], moved[moves_step]] = new_positions[moves_step]
    return Chains(positions.argsort(1), threat.denormalize_values(fractions, wrap=True), chains.noise)


def order_by_noise_gain(
    threat: ThreatModel, values: FloatArray, sort_keys: FloatArray, is_unconstrained: BoolArray | bool = False
) -> IntArray:
    """Order by `sort_keys`, with the noise after attenuating components and before amplifying ones.

    Components in the mask `is_unconstrained` may be on either side of the noise.
    """
    if threat.noise_index is None:
        return sort_keys.argsort(1)
    columns = zip(threat.components, values.T, strict=True)
    gains = np.stack([component.estimate_noise_gain(column) for component, column in columns], 1)
    sort_keys = np.select(
        [is_unconstrained | (gains == 1), gains < 1], [sort_keys, sort_keys / 2], 0.5 + sort_keys / 2
    )
    sort_keys[:, threat.noise_index] = 0.5
    return sort_keys.argsort(1)
