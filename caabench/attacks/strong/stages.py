"""The stages of `strong`: each proposes chains for the given images, and refines the best of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caabench.attacks.strong.best_candidates import UNTARGETED_RANK, BestCandidates
from caabench.attacks.strong.candidates import mutate_chains, sweep_scalars
from caabench.attacks.strong.gradient_ascent import Rungs, run_successive_halving
from caabench.attacks.strong.square_search import MAX_SQUARE_QUERIES, search_squares
from caabench.runtime.arrays import IntArray
from caabench.threats.chains import Chains


class Stage(ABC):
    @abstractmethod
    def run(self, tracker: BestCandidates, rows: IntArray) -> None: ...

    @property
    def chain_count(self) -> int:
        """The chains per image that the stage holds at once, which determines its memory."""
        return 1


@dataclass(frozen=True)
class Explore(Stage):
    """Queries new chains without noise, then ascends from the best sample for each target rank."""

    sample_count: int
    ranks: tuple[int, ...] = ()
    rungs: Rungs = ()
    step_scale: float = 1.0
    has_random_start: bool = False

    @property
    def chain_count(self) -> int:
        return max(len(self.ranks), self.sample_count // 8, 1)  # a sample holds logits, but no noise

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        state, has_scalars = tracker.engine.state, tracker.threat.is_scalar.any()
        if not (self.ranks or has_scalars):
            return
        chains = self._create_samples(tracker, rows) if has_scalars else tracker.sampler.draw(rows, 1)
        count = len(chains) // len(rows)
        sample_rows = rows.repeat(count)
        if has_scalars or not tracker.pass_counts[rows].all():
            class_margins = tracker.compute_class_margins(sample_rows, tracker.query(sample_rows, chains))
        else:  # the only sample is the clean image, which has been queried before
            class_margins = tracker.max_class_margins[rows]
        active_indices = np.flatnonzero(state.is_active[rows])
        if not self.ranks or not len(active_indices):
            return
        target_classes = tracker.get_target_classes(rows[active_indices], np.array(self.ranks))
        start_indices = self._select_start_samples(
            class_margins.view(len(rows), count, -1).numpy()[active_indices], target_classes
        )
        run_successive_halving(
            tracker,
            rows[active_indices].repeat(len(self.ranks)),
            chains[(active_indices[:, None] * count + start_indices).ravel()],
            target_classes.ravel(),
            self.rungs,
            self.step_scale,
            has_random_start=self.has_random_start,
        )

    def _create_samples(self, tracker: BestCandidates, rows: IntArray) -> Chains:
        return tracker.sampler.draw(rows, self.sample_count)

    def _select_start_samples(self, class_margins: NDArray[np.float32], target_classes: IntArray) -> IntArray:
        """Return sample indices of shape (rows, ranks). Ascents with the same target get distinct samples."""
        is_untargeted = np.array(self.ranks) == UNTARGETED_RANK
        scores = np.where(
            is_untargeted,
            class_margins.max(2, keepdims=True),
            np.take_along_axis(class_margins, target_classes[:, None], 2),
        )
        sample_indices, row_indices = np.empty_like(target_classes), np.arange(len(target_classes))
        for rank_index in range(len(self.ranks)):
            sample_indices[:, rank_index] = scores[:, :, rank_index].argmax(1)
            shares_target = (target_classes == target_classes[:, rank_index, None]) | is_untargeted
            scores[row_indices, sample_indices[:, rank_index]] = np.where(
                shares_target, -np.inf, scores[row_indices, sample_indices[:, rank_index]]
            )
        return sample_indices


@dataclass(frozen=True)
class Sweep(Explore):
    """Explores along each scalar's interval from the best chain, as densely as the interval needs."""

    sample_count: int = 0

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        if tracker.threat.is_scalar.any():
            super().run(tracker, rows)

    def _create_samples(self, tracker: BestCandidates, rows: IntArray) -> Chains:
        return sweep_scalars(tracker.engine.state, rows, tracker.best[rows])


@dataclass(frozen=True)
class Mutate(Stage):
    """Ascends from mutations of the best chain, which keep its noise."""

    mutation_count: int
    rungs: Rungs = ((0, 1),)

    @property
    def chain_count(self) -> int:
        return self.mutation_count

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        if tracker.threat.is_scalar.any():
            state, rows = tracker.engine.state, rows.repeat(self.mutation_count)
            chains = mutate_chains(state, rows, tracker.best[rows])
            run_successive_halving(tracker, rows, chains, state.labels[rows], self.rungs, step_scale=0.6)


@dataclass(frozen=True)
class Refine(Stage):
    """Continues gradient ascent from the best chain, with small steps."""

    steps: int
    step_scale: float = 0.4

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        top_classes = tracker.get_target_classes(rows, np.array([1]))[:, 0]
        run_successive_halving(
            tracker, rows, tracker.best[rows], top_classes, ((self.steps, 1),), self.step_scale
        )


@dataclass(frozen=True)
class SquareSearch(Stage):
    """Tries a few large squares, and continues only where they gain much: the gradient is then useless."""

    max_queries: int = MAX_SQUARE_QUERIES

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        search_squares(tracker, rows, 4, self.max_queries, initial_area=0.25, min_gain=0.02)


@dataclass(frozen=True)
class FinalSquareSearch(Stage):
    """Tries small squares on the converged noise, and continues wherever they gain at all."""

    initial_queries: int

    def run(self, tracker: BestCandidates, rows: IntArray) -> None:
        state = tracker.engine.state
        while len(rows):  # no later stage would resume a row whose deferred confirmation fails
            with tracker.engine.defer_confirmation():
                search_squares(tracker, rows, self.initial_queries)
                rows = rows[state.is_suspended[rows]]
            rows = rows[state.is_active[rows]]
