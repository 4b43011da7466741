"""Success criteria: the conditions under which an attack on an image has succeeded."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caabench.engine.filter_scorer import Detector
from caabench.runtime.arrays import BoolArray, IntArray


class SuccessCriterion(ABC):
    """The condition under which an attack on an image has succeeded."""

    detector: Detector | None = None
    """The filter that must accept adversarial examples, if the criterion has one."""

    @abstractmethod
    def requires_acceptance(self, rows: IntArray) -> BoolArray:
        """Return, for each of `rows`, whether the filter must accept its adversarial example."""

    def select_rows(self, rows: IntArray) -> "SuccessCriterion":
        """Return the criterion of a state that consists of `rows`."""
        return self

    def convert_predictions(self, rows: IntArray, predictions: IntArray) -> IntArray:
        """Convert the model's classes for `rows` to those in which the state's labels are given."""
        return predictions

    def is_satisfied(
        self, rows: IntArray, is_misclassified: BoolArray, detector_margins: NDArray[np.float64]
    ) -> BoolArray:
        """Return which candidates succeed. All arguments have one entry for each candidate."""
        return is_misclassified & ((detector_margins < 0) | ~self.requires_acceptance(rows))


class Misclassification(SuccessCriterion):
    """Misclassified by the model."""

    def requires_acceptance(self, rows: IntArray) -> BoolArray:
        return np.zeros(len(rows), bool)


class TargetedMisclassification(Misclassification):
    """Classified as the row's target label.

    An attack sees two classes: 0, the label of every row in the state, is any class but the target, and 1 is
    the target. An untargeted search on those is a targeted search on the model's classes.
    """

    def __init__(self, true_labels: IntArray, target_labels: IntArray) -> None:
        self.true_labels, self.target_labels = true_labels, target_labels

    def select_rows(self, rows: IntArray) -> SuccessCriterion:
        return TargetedMisclassification(self.true_labels[rows], self.target_labels[rows])

    def convert_predictions(self, rows: IntArray, predictions: IntArray) -> IntArray:
        return np.equal(predictions, self.target_labels[rows]).astype(np.int64)

    @staticmethod
    def convert_logits(logits: Tensor, target_labels: Tensor) -> Tensor:
        """Return (N, 2) logits: the highest of the other classes, and that of the target."""
        indices = target_labels[:, None]
        other_logits = logits.scatter(1, indices, -torch.inf).amax(1, keepdim=True)
        return torch.cat([other_logits, logits.gather(1, indices)], 1)


class AcceptedMisclassification(SuccessCriterion):
    """Misclassified by the model and accepted by the filter."""

    def __init__(self, detector: Detector, is_acceptance_required: BoolArray) -> None:
        """`is_acceptance_required` is False for rows whose clean image is misclassified or rejected."""
        self.detector, self.is_acceptance_required = detector, is_acceptance_required

    def requires_acceptance(self, rows: IntArray) -> BoolArray:
        return self.is_acceptance_required[rows]

    def select_rows(self, rows: IntArray) -> SuccessCriterion:
        assert self.detector is not None
        return AcceptedMisclassification(self.detector, self.is_acceptance_required[rows])
