"""Paired comparisons of a classifier with a variant of it, which stop as soon as the result is conclusive."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from caabench.data.dataset import Dataset
from caabench.engine.classifier import Classifier
from caabench.models.outputs import compute_logit_scale

_FIRST_CHUNK_SIZE = 8
_BOUND_Z_SCORE = 2.0
_SAMPLE_SIZES = (48, 100, 200, 400, 800, 1600, 3200)
_MAX_LOADED_IMAGES = 200
_SIGNIFICANT_Z_SCORE, _FUTILITY_Z_SCORE = 3.3, -1.5
_MIN_RELEVANT_GAIN = 0.01


def count_changes(
    variant: Classifier, images: Tensor, labels: Tensor, is_correct: Tensor, min_gain: float
) -> tuple[int, int] | None:
    """Return how many images `variant` changes from wrong to correct, and from correct to wrong.

    Returns None as soon as the upper confidence bound on the net gain is below `min_gain` images.
    """
    groups = [(~is_correct).nonzero()[:, 0], is_correct.nonzero()[:, 0]]
    tested_counts, correct_counts = [0, 0], [0, 0]
    while tested_counts != [len(group) for group in groups]:
        for index, group in enumerate(groups):
            start = tested_counts[index]
            if len(rows := group[start : max(2 * start, _FIRST_CHUNK_SIZE)]):
                correct_counts[index] += int((variant.predict(images[rows]) == labels[rows]).sum())
                tested_counts[index] += len(rows)
            max_correct_count = sum(map(_bound_hit_count, correct_counts, tested_counts, map(len, groups)))
            if max_correct_count - len(groups[1]) < min_gain:
                return None
    return correct_counts[0], len(groups[1]) - correct_counts[1]


def _bound_hit_count(hit_count: int, tested_count: int, total_count: int) -> float:
    """Extrapolate to `total_count` images with the upper end of the Wilson score interval."""
    z_squared = _BOUND_Z_SCORE**2
    variance = hit_count * (tested_count - hit_count) / max(tested_count, 1)
    half_width = _BOUND_Z_SCORE * math.sqrt(variance + z_squared / 4)
    max_rate = (hit_count + z_squared / 2 + half_width) / (tested_count + z_squared)
    return hit_count + (total_count - tested_count) * max_rate


@dataclass(frozen=True)
class Comparison:
    image_count: int
    correct_count: int
    gained_count: int
    """Images that only the variant classifies correctly."""
    lost_count: int
    z_score: float
    """The z-score of the differences in true-class probability; positive if the variant is better."""

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.image_count

    @property
    def gain(self) -> float:
        return (self.gained_count - self.lost_count) / self.image_count

    @property
    def standard_error(self) -> float:
        """The standard error of `gain`, as in McNemar's test."""
        return math.sqrt(max(self.gained_count + self.lost_count, 1)) / self.image_count

    @property
    def variant_accuracy(self) -> float:
        return self.accuracy + self.gain

    @property
    def is_variant_better(self) -> bool:
        z_score = max(self.z_score, self.gain / self.standard_error)
        return z_score >= _SIGNIFICANT_Z_SCORE and self.gain >= _MIN_RELEVANT_GAIN

    @property
    def is_variant_worse(self) -> bool:
        return min(self.z_score, self.gain / self.standard_error) <= -_SIGNIFICANT_Z_SCORE and self.gain <= 0

    @property
    def is_variant_unpromising(self) -> bool:
        return self.gain < 0 and self.z_score <= _FUTILITY_Z_SCORE


def compare_sequentially(
    classifier: Classifier,
    variant: Classifier,
    dataset: Dataset,
    first_logits: Tensor,
    *,
    max_image_count: int = _SAMPLE_SIZES[-1],
    stops_if_unpromising: bool = False,
) -> Comparison:
    """Compare `variant` with `classifier`, doubling the sample size until the result is conclusive.

    `first_logits` are the outputs of `classifier` on the first images of `dataset.select`. The test also
    compares true-class probabilities, which need far fewer images than accuracies to show a small difference.
    """
    all_labels = torch.from_numpy(dataset.get_labels(classifier.classes))
    # Two selections keep `ids` aligned with `first_logits`: a large parquet file sorts each selection.
    ids = dataset.select(0, len(first_logits))
    if len(ids) < len(dataset):
        ids = np.concatenate([ids, dataset.select(len(ids), _SAMPLE_SIZES[-1] - len(ids))])
    logits, variant_logits = first_logits, first_logits[:0]
    for size in sorted({min(size, len(ids), max_image_count) for size in _SAMPLE_SIZES}):
        for start in range(len(variant_logits), size, _MAX_LOADED_IMAGES):
            images = dataset.load(ids[start:size][:_MAX_LOADED_IMAGES]).to(classifier.device)
            variant_logits = torch.cat([variant_logits, variant.compute_outputs(images).cpu()])
            if len(logits) < len(variant_logits):
                logits = torch.cat([logits, classifier.compute_outputs(images[len(logits) - start :]).cpu()])
        comparison = _compare_logits(logits[:size], variant_logits, all_labels[ids[:size]])
        is_gain_negligible = (
            comparison.gain + _SIGNIFICANT_Z_SCORE * comparison.standard_error < _MIN_RELEVANT_GAIN
        )
        if comparison.is_variant_better or comparison.is_variant_worse or is_gain_negligible:
            break
        if stops_if_unpromising and comparison.is_variant_unpromising:
            break
    return comparison


def _compare_logits(logits: Tensor, variant_logits: Tensor, labels: Tensor) -> Comparison:
    both_logits = logits, variant_logits
    # Normalize the logit scale, because higher input contrast enlarges logits without improving accuracy.
    probabilities, variant_probabilities = (
        (scores * (5 / max(compute_logit_scale(scores), 1e-12)))
        .softmax(1)
        .gather(1, labels[:, None])
        .nan_to_num()
        for scores in both_logits
    )
    differences = variant_probabilities - probabilities
    z_score = float(differences.sum() / differences.norm().clamp_min(1e-3))
    is_correct, is_variant_correct = (scores.argmax(1) == labels for scores in both_logits)
    masks = is_correct, is_variant_correct & ~is_correct, is_correct & ~is_variant_correct
    correct_count, gained_count, lost_count = (int(mask.sum()) for mask in masks)
    return Comparison(len(labels), correct_count, gained_count, lost_count, z_score)
