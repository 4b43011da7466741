"""Batches model queries, counts passes and submits adversarial candidates for confirmation."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from caabench.engine.attack_state import AttackState
from caabench.engine.confirmation import WitnessRecorder
from caabench.engine.criteria import TargetedMisclassification
from caabench.engine.losses import cross_entropy, negate_loss
from caabench.engine.search_model import Loss, SearchModel
from caabench.filters.scores import gather_class_scores
from caabench.models.outputs import compute_margins, get_top_wrong_class
from caabench.runtime.arrays import FloatArray, IntArray
from caabench.runtime.batching import split_into_slices
from caabench.runtime.tensors import concatenate, take_rows, to_device
from caabench.threats.chains import Chains
from caabench.threats.composition import Composition

_BATCHES_PER_BLOCK = 2  # amortizes the fixed cost of each perturbation operator


@dataclass
class QueryResult:
    """One row for each candidate. The gradients are those of the query's loss, if it had one."""

    logits: Tensor
    margins: FloatArray
    value_gradients: FloatArray
    noise_gradients: Tensor | None
    detector_margins: FloatArray
    """Score minus threshold for the top wrong class. Infinite where the filter was not queried."""
    filter: "QueryResult | None" = None
    """The filter's outputs, if `is_filter_aware`. Its `logits` are the detector margins of all classes.

    Its `margins` and gradients are for the target class, or for the top wrong class if untargeted.
    """


@dataclass
class _BlockResult:
    """One network's results for a block of candidates. They may still be in computation on the device."""

    outputs: Tensor
    value_gradients: Tensor | None = None
    noise_gradients: Tensor | None = None


def _backpropagate(composition: Composition, outputs: Tensor, input_gradients: Tensor | None) -> _BlockResult:
    return _BlockResult(
        outputs, *(() if input_gradients is None else composition.backpropagate(input_gradients))
    )


def _collect_blocks(blocks: list[_BlockResult], chains: Chains) -> tuple[Tensor, FloatArray, Tensor | None]:
    """Concatenate the blocks, and read the outputs and the value gradients from the device."""
    value_gradients = [block.value_gradients for block in blocks if block.value_gradients is not None]
    noise_gradients = [block.noise_gradients for block in blocks if block.noise_gradients is not None]
    return (
        concatenate([block.outputs for block in blocks]).cpu(),
        concatenate(value_gradients).cpu().numpy() if value_gradients else np.zeros_like(chains.values),
        concatenate(noise_gradients) if noise_gradients else None,
    )


class QueryEngine:
    """Evaluates an attack's candidates, and records in `state` those that the float32 model confirms."""

    records_witnesses: ClassVar[bool] = True

    def __init__(self, search_model: SearchModel, state: AttackState) -> None:
        if isinstance(state.criterion, TargetedMisclassification):
            search_model = search_model.with_class_count(2)
        self.search_model, self.state, self.detector = search_model, state, state.criterion.detector
        self._recorder = WitnessRecorder(search_model, state)

    def split_into_blocks(self, count: int, batches: float = _BATCHES_PER_BLOCK) -> list[slice]:
        """Return slices that split `count` rows into blocks of `batches` model batches."""
        return split_into_slices(count, math.ceil(batches * self.search_model.model.batch_size))

    def defer_confirmation(self) -> AbstractContextManager[None]:
        """Confirm candidates together at the end of the context. Until then, likely breaks are inactive."""
        return self._recorder.defer_confirmation()

    def query(
        self,
        rows: IntArray,
        chains: Chains,
        loss: Loss | None = None,
        *,
        target_classes: IntArray | None = None,
        prefixes: Tensor | None = None,
        is_final: bool = False,
        is_filter_aware: bool = False,
    ) -> QueryResult:
        """Evaluate one chain for each of `rows`, and record the confirmed adversarial examples.

        Args:
            rows: Indices into the state, which may repeat.
            chains: The candidate perturbations, one for each of `rows`.
            loss: If given, the result includes its gradients.
            target_classes: The loss's target for each of `rows`. The default is the label: untargeted.
            prefixes: For every row of the state, the image with all but the last step already applied.
            is_final: Whether a misclassified chain may replace the row's earlier witness.
            is_filter_aware: Whether to query the filter on every row, with gradients if there is a loss.
        """
        source_images, remaining_steps = (
            (self.state.images, chains) if prefixes is None else (prefixes, chains.get_last_steps())
        )
        labels = self.state.labels[rows]
        classes = np.stack([labels, labels if target_classes is None else target_classes], 1)
        blocks, filter_blocks, detector_margins = [], [], np.full(len(rows), np.inf, np.float32)
        # Without a filter, all blocks are queued on the device before any result is read.
        for block in self.split_into_blocks(len(rows)):
            composition = self.state.threat.compose(
                source_images, remaining_steps[block], rows[block], is_differentiable=loss is not None
            )
            blocks.append(
                _backpropagate(
                    composition, *self._run_model(rows[block], composition.images, loss, classes[block])
                )
            )
            if self.detector is None:
                continue
            logits = blocks[-1].outputs.cpu()
            if is_filter_aware:
                filter_classes = _select_filter_classes(logits, classes[block])
                scores = self.detector.search(composition.images, filter_classes, gradients=loss is not None)
                filter_blocks.append(_backpropagate(composition, *scores))
            else:
                detector_margins[block] = self._estimate_detector_margins(
                    rows[block], composition.images, logits
                )
        logits, value_gradients, noise_gradients = _collect_blocks(blocks, chains)
        margins, filter_result = compute_margins(logits, torch.from_numpy(labels)).numpy(), None
        if is_filter_aware:
            class_margins, filter_values, filter_noise = _collect_blocks(filter_blocks, chains)
            top_wrong_classes = get_top_wrong_class(logits, torch.from_numpy(labels))
            detector_margins = gather_class_scores(class_margins, top_wrong_classes).numpy()
            filter_margins = gather_class_scores(
                class_margins, _select_filter_classes(logits, classes)
            ).numpy()
            filter_result = QueryResult(
                class_margins, filter_margins, filter_values, filter_noise, detector_margins
            )
        if self.records_witnesses:
            self._recorder.submit_candidates(rows, chains, margins, detector_margins, is_final=is_final)
        self.state.report_progress(self.state.progress_fraction)
        return QueryResult(logits, margins, value_gradients, noise_gradients, detector_margins, filter_result)

    def record_external_queries(self, rows: IntArray, chains: Chains, images: Tensor, logits: Tensor) -> None:
        """Record adversarial examples among `images`, for which the attack computed `logits` itself."""
        margins = compute_margins(logits, torch.from_numpy(self.state.labels[rows])).numpy()
        self._recorder.submit_candidates(
            rows, chains, margins, self._estimate_detector_margins(rows, images, logits)
        )

    def query_final_iterates(self, chains: Chains) -> None:
        """Query the last iterate of each active row. `chains` has one row per image."""
        if len(rows := self.state.get_active_rows()):
            self.query(rows, chains[rows], is_final=True)

    def finish_run(self, chains: Chains) -> None:
        """Query `chains`, one for each row of the state, as the last iterates of a run.

        With a filter, the first run also records their detector margins, and later runs may stop early.
        """
        self.query_final_iterates(chains)
        if self.detector is not None and self.state.final_detector_margins is None:
            self.record_final_iterates(chains)
            self.state.early_stop = True

    def record_final_iterates(self, chains: Chains) -> None:
        """Store the float32 detector margins of `chains`, one for each row of the state."""
        assert self.detector is not None
        images = self.state.threat.apply(self.state.images, chains, exact=True)
        self.state.final_detector_margins = self.detector.predict_float32(
            images, self.search_model.predict_float32(images).argmax(1)
        ).numpy()

    def confirm_candidates(self, rows: IntArray, chains: Chains, candidate_indices: IntArray) -> None:
        """Check `chains[candidate_indices]` in float32, and record the adversarial ones."""
        self._recorder.confirm_candidates(rows, chains, candidate_indices)

    def confirm_exact_candidates(self, rows: IntArray, chains: Chains) -> None:
        """Check one chain for each of `rows` in float32, without quantizing its noise."""
        self._recorder.confirm_exact_candidates(rows, chains)

    def compute_input_gradients(self, rows: IntArray, images: Tensor) -> Tensor:
        """Return the cross-entropy gradient at `images`, which may lie outside the threat model."""
        classes = self.state.labels[rows, None].repeat(2, 1)
        _, input_gradients = self._run_model(rows, images, cross_entropy, classes)
        assert input_gradients is not None
        return input_gradients

    def _estimate_detector_margins(self, rows: IntArray, images: Tensor, logits: Tensor) -> FloatArray:
        """Query the filter only on possibly misclassified images. The other margins are infinite."""
        detector_margins, labels = (
            np.full(len(rows), np.inf, np.float32),
            torch.from_numpy(self.state.labels[rows]),
        )
        is_candidate = self._recorder.may_be_misclassified(compute_margins(logits, labels).numpy())
        if (
            self.detector is not None
            and (mask := is_candidate & self._recorder.needs_accepted_witness(rows)).any()
        ):
            classes = take_rows(get_top_wrong_class(logits, labels), mask)
            margins_by_class, _ = self.detector.search(take_rows(images, mask), classes, gradients=False)
            detector_margins[mask] = gather_class_scores(margins_by_class, classes).numpy()
        return detector_margins

    def _run_model(
        self, rows: IntArray, images: Tensor, loss: Loss | None, classes: IntArray
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits and the loss's input gradient, on the device. `classes` is (label, target)."""
        np.add.at(self.state.forward_passes, rows, self.search_model.passes_per_query)
        if loss is not None:
            np.add.at(self.state.backward_passes, rows, self.search_model.passes_per_query)
        if not isinstance(criterion := self.state.criterion, TargetedMisclassification):
            return self.search_model.run_passes(images, to_device(classes, images), loss)
        # The targeted loss is the negative of the untargeted loss of an image whose label is the target.
        targets = to_device(criterion.target_labels[rows, None].repeat(2, 1), images)
        logits, input_gradients = self.search_model.run_passes(images, targets, loss and negate_loss(loss))
        return criterion.convert_logits(logits, targets[:, 0]), input_gradients


def _select_filter_classes(logits: Tensor, classes: IntArray) -> Tensor:
    """Return each row's target class, or its top wrong class if it is untargeted."""
    labels, targets = torch.from_numpy(classes).unbind(1)
    return get_top_wrong_class(logits, labels).where(targets == labels, targets)
