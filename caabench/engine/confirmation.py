"""Replays candidate chains through the user's float32 model, and records those that are adversarial."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from caabench.engine.attack_state import AttackState
from caabench.engine.classifier import validate_finite_scores
from caabench.engine.search_model import SearchModel
from caabench.runtime.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    get_best_index_per_row,
    get_first_index_per_row,
)
from caabench.runtime.batching import split_into_slices
from caabench.runtime.tensors import take_rows
from caabench.threats.chains import NO_STEP, Chains
from caabench.threats.norms import LinfNorm
from caabench.threats.witnesses import round_noise

_BATCHES_PER_BLOCK = 4  # kornia's operations have a high fixed cost
_PIXEL_ROUNDING_ERROR = 2**-22  # of a few float32 operations on values below 1


class WitnessRecorder:
    """Decides which candidates become an `AttackState`'s witnesses."""

    def __init__(self, search_model: SearchModel, state: AttackState) -> None:
        self._search_model, self._state, self._detector = search_model, state, state.criterion.detector
        self._is_deferring = False
        self._has_deferred = np.zeros(len(state), bool)
        self._can_defer = np.ones(len(state), bool)

    def may_be_misclassified(self, margins: FloatArray) -> BoolArray:
        """Return which margins are at least `-margin_tolerance`, or NaN, and so need a float32 check."""
        return ~(margins < -self._search_model.margin_tolerance)

    def needs_accepted_witness(self, rows: IntArray) -> BoolArray:
        return self._state.criterion.requires_acceptance(rows) & ~self._state.is_accepted[rows]

    @contextmanager
    def defer_confirmation(self) -> Iterator[None]:
        """Collect one candidate per row inside the context, and confirm all of them at its end.

        This replaces many small float32 batches by a few full ones. Where the context ends is fixed by the
        attack, not by the number of candidates, so an image's outcome does not depend on the other images.
        """
        state, was_deferring = self._state, self._is_deferring
        self._is_deferring = (
            state.early_stop and self._detector is None and self._search_model.matches_float32_model
        )
        try:
            yield
        finally:
            self._is_deferring = was_deferring
        if len(rows := np.flatnonzero(self._has_deferred)):
            self._confirm_in_blocks(rows, state.witnesses[rows], np.arange(len(rows)))
            # The search model has misjudged these images, so their later candidates are checked at once.
            self._can_defer[state.is_suspended & ~state.is_misclassified] = False
            self._has_deferred[:] = state.is_suspended[:] = False

    def submit_candidates(
        self,
        rows: IntArray,
        chains: Chains,
        margins: FloatArray,
        detector_margins: FloatArray,
        *,
        is_final: bool = False,
    ) -> None:
        """Check the chains that may become their row's witness, going by their approximate margins."""
        is_candidate = self.may_be_misclassified(margins)
        if self._detector is not None:
            may_be_accepted = ~(detector_margins > self._detector.margin_tolerance)
            mask = is_candidate & may_be_accepted & self.needs_accepted_witness(rows)
            self.confirm_candidates(rows, chains, np.flatnonzero(mask))
        is_candidate &= is_final | ~self._state.is_misclassified[rows]
        if self._is_deferring:
            is_deferrable = is_candidate & self._can_defer[rows] & np.isfinite(margins)
            is_candidate[self._store_deferred(rows, chains, margins, np.flatnonzero(is_deferrable))] = False
            is_candidate &= ~self._state.is_suspended[rows]
        self.confirm_candidates(rows, chains, np.flatnonzero(is_candidate))

    def confirm_candidates(self, rows: IntArray, chains: Chains, candidate_indices: IntArray) -> None:
        """Check each row's first candidate in float32, and its other candidates only if that one fails.

        `candidate_indices` are indices into `rows` and `chains`.
        """
        if not len(candidate_indices):
            return
        first_indices = get_first_index_per_row(rows, candidate_indices)
        self._confirm_in_blocks(rows, chains, first_indices)
        remaining_indices = np.setdiff1d(candidate_indices, first_indices, assume_unique=True)
        self._confirm_in_blocks(
            rows, chains, remaining_indices[~self._state.is_successful[rows[remaining_indices]]]
        )

    def confirm_exact_candidates(self, rows: IntArray, chains: Chains) -> None:
        """Check one chain for each of `rows`. Noise is rounded only where that changes it negligibly."""
        if chains.noise is not None:
            rounded = round_noise(chains.noise, self._state.threat.epsilon)
            is_on_grid = LinfNorm().measure(rounded - chains.noise) <= _PIXEL_ROUNDING_ERROR
            is_on_grid &= isinstance(self._state.threat.norm, LinfNorm)
            chains = Chains(chains.order, chains.values, rounded.where(is_on_grid, chains.noise))
        self._record_witnesses(rows, chains)

    def _store_deferred(
        self, rows: IntArray, chains: Chains, margins: FloatArray, indices: IntArray
    ) -> IntArray:
        """Store each row's best candidate among `indices`, and return those stored.

        A candidate within rounding error of the boundary never replaces another, as either may be the break.
        """
        indices = indices[get_best_index_per_row(rows[indices], margins[indices])]
        is_certain = margins[indices] > 2 * self._search_model.margin_tolerance
        self._state.is_suspended[rows[indices[is_certain]]] = True
        indices = indices[is_certain | ~self._has_deferred[rows[indices]]]
        if len(indices):
            self._store_chains(rows[indices], chains[indices])
            self._has_deferred[rows[indices]] = True
        return indices

    def _store_chains(self, rows: IntArray, chains: Chains) -> None:
        order = self._state.threat.get_applied_order(chains)
        padding = (0, 0), (0, len(self._state.threat) - order.shape[1])
        self._state.witnesses[rows] = Chains(
            np.pad(order, padding, constant_values=NO_STEP), chains.values, chains.noise
        )

    def _confirm_in_blocks(self, rows: IntArray, chains: Chains, indices: IntArray) -> None:
        for block in split_into_slices(
            len(indices), _BATCHES_PER_BLOCK * self._search_model.model.batch_size
        ):
            self._confirm_rounded(rows[indices[block]], chains[indices[block]])

    def _confirm_rounded(self, rows: IntArray, chains: Chains) -> None:
        """Confirm with the noise rounded to one byte per value, and retry failures with the exact noise."""
        # Steps of epsilon / 120 are too coarse for the small values of L2 noise.
        if chains.noise is None or not isinstance(self._state.threat.norm, LinfNorm):
            self._record_witnesses(rows, chains)
            return
        epsilon = self._state.threat.epsilon
        rounded = round_noise(chains.noise, epsilon)
        is_successful = self._record_witnesses(rows, Chains(chains.order, chains.values, rounded))
        if not is_successful.all():
            rounding_errors = (rounded - chains.noise).abs().flatten(1).amax(1).cpu().numpy()
            retry_mask = ~is_successful & (rounding_errors > 1e-4 * epsilon)
            if retry_mask.any():
                self._record_witnesses(rows[retry_mask], chains[retry_mask])

    def _record_witnesses(self, rows: IntArray, chains: Chains) -> BoolArray:
        """Store the chains that are misclassified in float32, and return which satisfy the criterion."""
        state = self._state
        images = state.threat.apply(state.images, chains, rows, exact=True)
        scores = self._search_model.predict_float32(images)
        np.add.at(state.forward_passes, rows, self._search_model.classifier.passes_per_prediction)
        validate_finite_scores(scores, state.image_ids[rows].tolist(), "once it is perturbed")
        predictions = state.criterion.convert_predictions(rows, scores.argmax(1).numpy())
        detector_margins = np.full(len(rows), np.nan)
        is_misclassified: BoolArray = predictions != state.labels[rows]
        is_stored = is_misclassified
        if self._detector is not None and is_misclassified.any():
            detector_margins[is_misclassified] = self._detector.predict_float32(
                take_rows(images, is_misclassified), take_rows(scores.argmax(1), is_misclassified)
            ).numpy()
            is_stored = is_misclassified & ((detector_margins < 0) | ~state.is_misclassified[rows])
        # A row with several candidates keeps the first that the filter accepts, or else the first.
        indices = np.flatnonzero(is_stored)
        indices = get_first_index_per_row(
            rows, indices[np.argsort(detector_margins[indices] >= 0, kind="stable")]
        )
        self._store_chains(rows[indices], chains[indices])
        state.predictions[rows[indices]] = predictions[indices]
        state.detector_margins[rows[indices]] = detector_margins[indices]
        self._has_deferred[rows[indices]] = False
        return state.criterion.is_satisfied(rows, is_misclassified, detector_margins)
