"""`curve`: the search for the least scale of the threat model at which each image breaks.

`strong` runs at falling scales, each time from the last witness, until it fails once on the image. Bisection
then narrows the gap to the last success, and the steps that the witness does not need are dropped.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from caabench.attacks.strong.attack import EFFORTS, Effort, Phase, search_with_effort
from caabench.attacks.strong.best_candidates import BestCandidates
from caabench.attacks.strong.stages import Refine
from caabench.engine.query_engine import QueryEngine
from caabench.registry.settings import CURVE_INTERVAL_COUNT, AttackSettings
from caabench.runtime.arrays import IntArray
from caabench.threats.chains import NO_STEP, Chains, ThreatModel, concatenate_chains
from caabench.threats.scaling import RowScaledThreat, Scales, measure_scales

# `standard`'s budget and pass limit at each of these scales. A start from the last witness does part of the
# work, and a small threat model has few peaks, so both are lower than in `strong`.
_SCALES, _BUDGETS, _MAX_PASSES = (1 / 8, 2 / 8, 5 / 8), (9, 17, 30), (400, 600, 1200)
_SCALAR_EFFORT = Effort((Phase(18, 600, square_queries=0),))
_HALVING_COUNT = 6  # below the first reported scale, where the loss is nearly linear and `quick` suffices
_ASCENT_BISECTIONS, _FORWARD_BISECTIONS = 4, 3
_SCAN_POINTS = 96  # a multiple of CURVE_INTERVAL_COUNT


def run_curve_attack(engine: QueryEngine, settings: AttackSettings) -> None:
    search, threat = _MinimalScaleSearch(engine), engine.state.threat
    if len(threat) == 1 and threat.noise_index is None:
        search.scan_scalar()
    else:
        search.descend_scales(settings.effort)
        for _ in range(_ASCENT_BISECTIONS):
            search.bisect_scales(ascent_steps=2 if threat.noise_index is None else 3)
        search.drop_needless_steps()
    for _ in range(_FORWARD_BISECTIONS):
        search.bisect_scales(ascent_steps=0)


def _select_effort(name: str, threat: ThreatModel) -> Effort:
    if name != "standard":
        return EFFORTS[name]
    if threat.noise_index is None:
        return _SCALAR_EFFORT
    budget, max_passes = (
        float(np.interp(threat.scale, _SCALES, limits)) for limits in (_BUDGETS, _MAX_PASSES)
    )
    return Effort(
        (Phase(budget, int(max_passes), square_queries=8),), can_skip_initial_stages=threat.scale < 3 / 8
    )


class _MinimalScaleSearch:
    """Keeps each row's smallest witness in the engine's state, and a bracket around its minimal scale."""

    def __init__(self, engine: QueryEngine) -> None:
        self._engine, self._state, self._threat = engine, engine.state, engine.state.threat
        self._state.early_stop = False  # a broken image is not finished, so progress must not count it
        self._lower_scales = np.zeros(len(self._state))
        self._upper_scales = np.full(len(self._state), np.inf)
        self._best_failures = self._threat.create_chains(self._state.images)
        """The best chain at the lower scale, expanded to the full intervals. Empty if there is none."""

    def scan_scalar(self) -> None:
        """Try evenly spaced values outwards from the identity, since one scalar allows a complete search."""
        for fraction in np.arange(1, _SCAN_POINTS + 1) / _SCAN_POINTS:
            self._state.report_progress(fraction)
            if not len(rows := np.flatnonzero(np.isinf(self._upper_scales))):
                return
            threat = self._threat.with_scale(fraction * self._threat.scale)
            ends = np.tile([threat.low, threat.high], (len(rows), 1))
            with self._open_subsearch(rows, threat) as engine:
                engine.query(np.arange(len(rows)).repeat(2), Chains(np.zeros_like(ends, np.int64), ends))
            self._lower_scales[np.isinf(self._upper_scales)] = threat.scale

    def descend_scales(self, effort: str) -> None:
        """Run `strong` at each reported scale, from the largest, on the rows that have not failed yet."""
        reported = np.arange(CURVE_INTERVAL_COUNT, 0, -1) / CURVE_INTERVAL_COUNT
        fractions = [*reported, *(reported[-1] / 2 ** np.arange(1, _HALVING_COUNT + 1))]
        for index, fraction in enumerate(fractions):
            scale = float(fraction * self._threat.scale)
            self._state.report_progress(0.9 * min(index / (CURVE_INTERVAL_COUNT + 1), 1))
            if not len(rows := np.flatnonzero((self._lower_scales == 0) & (self._upper_scales > scale))):
                continue
            threat, starts = self._threat.with_scale(scale), self._state.witnesses[rows]
            starts.values = threat.clip(starts.values)
            if starts.noise is not None:
                threat.project_noise(starts.noise)
            with self._open_subsearch(rows, threat) as engine:
                best = search_with_effort(
                    engine,
                    _select_effort(effort if fraction in reported else "quick", threat),
                    self._complete_orders(starts) if index else None,
                )
            has_failed = self._upper_scales[rows] > scale
            self._lower_scales[rows[has_failed]] = scale
            self._best_failures[rows[has_failed]] = RowScaledThreat(
                self._threat, np.full(has_failed.sum(), scale)
            ).expand(best[has_failed])

    def bisect_scales(self, ascent_steps: int) -> None:
        """Halve each bracket. Without `ascent_steps`, the witness is only shrunk."""
        if not len(rows := np.flatnonzero(np.isfinite(self._upper_scales) & (self._upper_scales > 0))):
            return
        upper_scales, witnesses = self._upper_scales[rows], self._state.witnesses[rows]
        # A witness may lie below the scale of an earlier failure.
        lower_scales = np.where(
            self._lower_scales[rows] < upper_scales, self._lower_scales[rows], upper_scales / 2
        )
        scales: Scales = (lower_scales + upper_scales) / 2
        threat = RowScaledThreat(self._threat, scales)
        with self._open_subsearch(rows, threat) as engine:
            if ascent_steps:
                best = self._run_ascent(
                    engine, threat.expand(self._complete_orders(witnesses)), rows, ascent_steps
                )
            else:
                engine.query(np.arange(len(rows)), threat.expand(witnesses))
        has_failed = ~engine.state.is_successful
        self._lower_scales[rows] = np.where(has_failed, scales, lower_scales)
        if ascent_steps:
            self._best_failures[rows[has_failed]] = best[has_failed]

    def drop_needless_steps(self) -> None:
        """Remove each step in turn, wherever the rest of the witness still succeeds."""
        for index in range(len(self._threat)):
            order = self._state.witnesses.order
            is_removable = (order == index).any(1) & ((order != NO_STEP).sum(1) > 1)
            if len(rows := np.flatnonzero(np.isfinite(self._upper_scales) & is_removable)):
                chains = self._state.witnesses[rows]
                chains.order[chains.order == index] = NO_STEP
                with self._open_subsearch(rows, self._threat) as engine:
                    engine.query(np.arange(len(rows)), chains)

    def _run_ascent(self, engine: QueryEngine, witnesses: Chains, rows: IntArray, steps: int) -> Chains:
        """Ascend from the better of each row's witness and best failure, and return the best chains."""
        tracker, state = BestCandidates(engine, is_filter_aware=engine.detector is not None), engine.state
        with engine.defer_confirmation():
            # One query, so that the chain with the higher margin becomes the witness if both succeed.
            indices = np.flatnonzero((self._best_failures.order[rows] != NO_STEP).any(1))
            starts = concatenate_chains(witnesses, self._best_failures[rows[indices]])
            tracker.query(np.concatenate([np.arange(len(rows)), indices]), starts)
            if len(indices := state.get_active_rows()):
                Refine(steps).run(tracker, indices)
        return tracker.best

    def _complete_orders(self, chains: Chains) -> Chains:
        """Append the noise step where a witness was found without it, so that gradient ascent can use it."""
        if self._threat.noise_index is not None:
            chains.order[chains.order == NO_STEP] = self._threat.noise_index
        return chains

    @contextmanager
    def _open_subsearch(self, rows: IntArray, threat: ThreatModel) -> Iterator[QueryEngine]:
        """Yield an engine for `rows` within `threat`, and afterwards keep its witnesses and pass counts."""
        state, substate = self._state, self._state.select_rows(rows, threat)
        yield QueryEngine(self._engine.search_model, substate)
        witnesses = (
            threat.shrink(substate.witnesses) if isinstance(threat, RowScaledThreat) else substate.witnesses
        )
        # A witness that the filter rejects is kept only in the absence of any other.
        is_kept = substate.is_successful | (substate.is_misclassified & ~state.is_misclassified[rows])
        state.merge_rows(rows, substate, witnesses, is_kept)
        self._upper_scales[rows[substate.is_successful]] = measure_scales(
            threat, witnesses[substate.is_successful]
        )
