"""`strong`, caabench's own attack: a schedule of stages, run on each image while a break remains likely."""

from dataclasses import dataclass

import numpy as np

from caabench.attacks.strong.best_candidates import BestCandidates
from caabench.attacks.strong.gradient_ascent import run_successive_halving
from caabench.attacks.strong.schedules import select_schedule
from caabench.attacks.strong.stages import FinalSquareSearch, Refine, Stage
from caabench.attacks.strong.stopping import StoppingRule
from caabench.engine.query_engine import QueryEngine
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import IntArray
from caabench.threats.chains import Chains


@dataclass(frozen=True)
class Phase:
    budget: float
    """The budget of the `StoppingRule`."""
    max_passes: int
    """No stage starts on an image after this many passes."""
    square_queries: int
    """The gradient-free queries that each remaining image then gets. They continue while they gain."""


@dataclass(frozen=True)
class Effort:
    phases: tuple[Phase, ...]
    can_skip_initial_stages: bool = False
    """Whether the `StoppingRule` may also skip the later initial stages."""


# All efforts run the same stages and differ in when they stop, so more effort never breaks fewer images.
_STANDARD = Phase(40, 2000, square_queries=24)
EFFORTS = {
    "quick": Effort((Phase(5, 100, square_queries=0),), can_skip_initial_stages=True),
    "standard": Effort((_STANDARD,)),
    "thorough": Effort((_STANDARD, Phase(400, 20_000, square_queries=128))),
}
_MAX_CHAIN_BATCHES = 16  # bounds the memory of the noise, its gradient and its momentum
_FLOAT32_PASSES = 700
"""An image that is searched for longer is so near the boundary that bfloat16 would misrank its chains."""


def run_strong_attack(engine: QueryEngine, settings: AttackSettings) -> None:
    search_with_effort(engine, EFFORTS[settings.effort])


def search_with_effort(engine: QueryEngine, effort: Effort, starts: Chains | None = None) -> Chains:
    """Attack the classifier; then attack classifier and filter together where the witness is rejected.

    `starts` has a chain for each row, to try first. Returns each row's best chain against the classifier.
    """
    state, tracker = engine.state, BestCandidates(engine)
    if (state.threat.low == state.threat.high).all():  # no stage would see a gain, or a reason to stop
        return tracker.best
    state.is_filter_aware = False
    if starts is not None:
        tracker.query(state.get_active_rows(), starts)
        _run_stage(Refine(2), tracker, state.get_active_rows())
    _run_schedule(tracker, state.get_active_rows(), effort, (0, 0.3 if engine.detector else 1))
    state.is_filter_aware = True
    # An image that is robust without the filter is not searched again with it.
    requires_acceptance = state.criterion.requires_acceptance(np.arange(len(state)))
    if len(rows := np.flatnonzero(state.is_active & state.is_misclassified & requires_acceptance)):
        filter_tracker = BestCandidates(engine, is_filter_aware=True)
        # Start from the rejected witness: a small modification of it often evades a weak filter.
        rungs = ((5 if state.threat.noise_index is None else 20, 1),)
        run_successive_halving(filter_tracker, rows, tracker.best[rows], state.labels[rows], rungs)
        _run_schedule(filter_tracker, rows, effort, (0.3, 1))
    return tracker.best


def _run_schedule(
    tracker: BestCandidates, rows: IntArray, effort: Effort, progress_range: tuple[float, float]
) -> None:
    engine, state = tracker.engine, tracker.engine.state
    schedule = select_schedule(tracker.threat, is_filter_aware=tracker.is_filter_aware)
    mandatory_count, next_stages = (
        schedule.mandatory_counts[not effort.can_skip_initial_stages],
        np.zeros(len(state), np.int64),
    )
    rule = StoppingRule(tracker, schedule.range_weight)
    for phase in effort.phases:
        for index, stage in enumerate(schedule.iterate_stages()):
            rows = rows[state.is_active[rows]]
            if not (next_stages[rows] >= index).any():
                break
            is_promising = (tracker.pass_counts < phase.max_passes) & rule.find_promising(phase.budget)
            stage_rows = rows[((next_stages == index) & (is_promising | (index < mandatory_count)))[rows]]
            next_stages[stage_rows] += 1
            state.report_progress(
                max(state.progress_fraction, float(np.interp(index / (index + 12), (0, 1), progress_range)))
            )
            _run_stage(stage, tracker, stage_rows)
            rule.record_progress()
        # A randomized model's margins would increase by chance.
        query_count = 0 if engine.search_model.classifier.is_random else phase.square_queries
        if tracker.is_filter_aware and engine.detector and engine.detector.masks_gradients:
            query_count = max(query_count, 4)
        if query_count and tracker.threat.noise_index is not None:
            _run_stage(FinalSquareSearch(query_count), tracker, rows[state.is_active[rows]])


def _run_stage(stage: Stage, tracker: BestCandidates, rows: IntArray) -> None:
    engine = tracker.engine
    needs_float32 = (tracker.pass_counts[rows] > _FLOAT32_PASSES) & engine.search_model.uses_bfloat16

    def run_in_blocks(rows: IntArray) -> None:
        for block in engine.split_into_blocks(len(rows), _MAX_CHAIN_BATCHES / stage.chain_count):
            stage.run(tracker, rows[block])

    with engine.defer_confirmation():
        run_in_blocks(rows[~needs_float32])
    if needs_float32.any():
        with engine.search_model.disable_optimizations(), engine.defer_confirmation():
            tracker.requery_best(rows[needs_float32])
            run_in_blocks(rows[needs_float32])
