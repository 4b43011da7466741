"""Gradient-free noise search with the proposals of Andriushchenko et al., "Square Attack" (2020)."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caabench.attacks.strong.best_candidates import BestCandidates
from caabench.engine.query_engine import QueryEngine
from caabench.runtime.arrays import IntArray
from caabench.runtime.tensors import to_device

MAX_SQUARE_QUERIES = 5000
_MIN_QUERIES_WITHOUT_GRADIENT = 256
_MIN_QUERIES_TO_EXTRAPOLATE = 32
# A square's area, as a fraction of the image, adapts so that about one query in ten increases the margin.
_MIN_AREA, _MAX_AREA, _AREA_GROWTH, _AREA_DECAY = 0.008, 0.25, 1.5, 0.95


@np.errstate(invalid="ignore")  # images outside `rows` may be unqueried, with infinite objectives
def search_squares(
    tracker: BestCandidates,
    rows: IntArray,
    initial_queries: int,
    max_queries: int = MAX_SQUARE_QUERIES,
    *,
    initial_area: float = _MIN_AREA,
    min_gain: float = 0.0,
) -> None:
    """Apply random square patches to the best noise, in rounds that double the query count.

    An image continues only while its extrapolated gain could reach the decision boundary. After ascent on
    accurate gradients a random square gains nothing, so this costs few passes unless the gradients mislead.
    Gains under `min_gain`, a fraction of the observed margin range, are ignored.
    """
    areas = np.full(len(tracker.engine.state), initial_area)
    query_count, round_queries = 0, initial_queries
    initial_best = best_two_rounds_ago = best_one_round_ago = tracker.best_objectives.copy()
    while query_count < max_queries and len(rows):
        for query in range(query_count, min(query_count + round_queries, max_queries)):
            if not len(rows := _query_squares(tracker, rows, areas if query else None)):
                return
        query_count = round_queries = min(query_count + round_queries, max_queries)
        # Subtract the gain that rounding alone can cause.
        gain_threshold = tracker.engine.search_model.margin_tolerance + min_gain * (
            tracker.best_objectives - tracker.min_margins
        )
        gain = tracker.best_objectives - best_two_rounds_ago - gain_threshold
        # Each doubling of the query count gains about as much as the previous one, and initially much more.
        expected_gain = gain * max(np.log2(max_queries / query_count) ** 2 / 2, 1.5)
        # Near the boundary, gains are rare, so earlier ones also count.
        total_gain = tracker.best_objectives - initial_best - gain_threshold
        expected_gain = np.maximum(expected_gain, total_gain * _MIN_QUERIES_TO_EXTRAPOLATE / query_count)
        lacks_gradient = ~tracker.has_noise_gradient & (
            (query_count < _MIN_QUERIES_WITHOUT_GRADIENT) | (tracker.best_objectives == tracker.min_margins)
        )
        can_succeed = expected_gain > -tracker.best_objectives * (query_count >= _MIN_QUERIES_TO_EXTRAPOLATE)
        rows = rows[((can_succeed & (expected_gain > 0)) | lacks_gradient)[rows]]
        best_two_rounds_ago, best_one_round_ago = best_one_round_ago, tracker.best_objectives.copy()


def _query_squares(tracker: BestCandidates, rows: IntArray, areas: NDArray[np.float64] | None) -> IntArray:
    """Query one patch on each row's best noise, adapt `areas`, and return the rows that are still active."""
    chains, previous_objectives = tracker.best[rows], tracker.best_objectives[rows]
    assert chains.noise is not None
    chains.noise = apply_square_patch(
        tracker.engine, rows, chains.noise, None if areas is None else areas[rows]
    )
    objectives = tracker.compute_objective(tracker.query(rows, chains))
    if areas is not None:
        # An unchanged margin also calls for a larger square, since the output may be a step function.
        factors = np.where(objectives >= previous_objectives, _AREA_GROWTH, _AREA_DECAY)
        areas[rows] = (areas[rows] * factors).clip(_MIN_AREA, _MAX_AREA)
    return rows[tracker.engine.state.is_active[rows]]


def apply_square_patch(
    engine: QueryEngine, rows: IntArray, noise: Tensor, area_fraction: float | NDArray[np.float64] | None
) -> Tensor:
    """Return `noise` with a random square, covering `area_fraction` of the image, set to an extreme value.

    If `area_fraction` is None, return the vertical stripes that initialize the Square Attack.
    """
    threat, (channel_count, height, width) = engine.state.threat, noise.shape[1:]
    if area_fraction is None:
        stripes = np.where(
            engine.state.draw_uniform(rows, channel_count, 1, width) < 0.5, np.float32(-1), np.float32(1)
        )
        return threat.norm.convert_from_cube(
            (to_device(stripes, noise) * threat.epsilon).expand_as(noise)
        ).contiguous()
    draws = to_device(engine.state.draw_uniform(rows, 2 + channel_count), noise)[..., None, None]
    sides = np.sqrt(np.multiply(area_fraction, height * width)).round().clip(1).astype(np.float32)
    patch_size = to_device(sides.reshape(-1, 1, 1, 1), noise)

    def compute_axis_mask(length: int, draw: Tensor, shape: tuple[int, int]) -> Tensor:
        offsets = (
            torch.arange(length, device=noise.device).view(shape)
            - (draw * (length - patch_size + 1).clamp_min(1)).floor()
        )
        return (offsets >= 0) & (offsets < patch_size)

    patch_mask = compute_axis_mask(height, draws[:, :1], (-1, 1)) & compute_axis_mask(
        width, draws[:, 1:2], (1, -1)
    )
    patch_values = torch.where(draws[:, 2:] < 0.5, -threat.epsilon, threat.epsilon).expand_as(noise)
    return threat.project_noise(threat.norm.convert_from_cube(patch_values).where(patch_mask, noise))
