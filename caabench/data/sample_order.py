"""The order in which `--limit` and `--offset` count images."""

import math
from collections.abc import Iterator

import numpy as np

from caabench.runtime.arrays import IntArray

_FALSE_POSITIVE_RATE = 1e-6
"""Upper bound on the probability that uniformly shuffled labels count as clustered."""
_WINDOW_LENGTHS = (1, 8, 64, 512, 2**62)
_MIXTURE_WEIGHTS = (0.1, 0.5, 0.9)
_MAX_UNGROUPED_CLASSES = 20
_GROUP_COUNTS = (2, 8)


def compute_representative_order(labels: IntArray) -> IntArray:
    """Return the stored order if `labels` look shuffled, else a fixed order that is stratified by class."""
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    is_sorted = np.count_nonzero(np.diff(classes)) + 1 == len(class_sizes)
    if len(class_sizes) == 1 or not (is_sorted or _is_clustered(classes)):
        return np.arange(len(labels))
    # Stored runs depend on this order, so use RandomState, whose output is stable across NumPy versions.
    random_keys = np.random.RandomState(0).random_sample((2, len(labels)))
    class_starts = class_sizes.cumsum() - class_sizes
    rank_in_class = np.lexsort((random_keys[0], classes)).argsort() - class_starts[classes]
    order: IntArray = ((rank_in_class + random_keys[1]) / class_sizes[classes]).argsort()
    return order


def _is_clustered(classes: IntArray) -> bool:
    """Return whether recent labels predict the next one better than they would under a uniform shuffle.

    This is a sequential likelihood-ratio test. Under a shuffle each ratio is a nonnegative supermartingale,
    so the probability that it ever reaches 1/p is at most p (Ville's inequality). A union bound covers all
    labelings, window lengths, mixture weights and start indices.
    """
    class_count = int(classes.max()) + 1
    labelings = [classes]
    # Also test groups of adjacent classes: a sorted shard with one image per class repeats no label.
    if class_count > _MAX_UNGROUPED_CLASSES:
        labelings += [classes * group_count // class_count for group_count in _GROUP_COUNTS]
    test_count = 2 * len(labelings) * len(_WINDOW_LENGTHS) * len(_MIXTURE_WEIGHTS)
    threshold = math.log(test_count / _FALSE_POSITIVE_RATE)
    return any(
        log_ratios.max() > threshold
        or (log_ratios - np.minimum.accumulate(log_ratios)).max() > threshold + math.log(len(classes))
        for labeling in labelings
        for log_ratios in _compute_log_ratios(labeling)
    )


def _compute_log_ratios(classes: IntArray) -> Iterator[np.ndarray]:
    """Yield the cumulative log-likelihood ratio for each window length and mixture weight."""
    image_count = len(classes)
    indices = classes.argsort(kind="stable")
    class_offsets = classes[indices] * image_count
    sorted_keys, ranks = class_offsets + indices, np.arange(image_count)
    remaining_in_class = np.searchsorted(sorted_keys, class_offsets + image_count) - ranks
    shuffle_probabilities = remaining_in_class / (image_count - indices)
    for window_length in _WINDOW_LENGTHS:
        window_lengths = indices.clip(max=window_length)
        window_frequencies = (
            ranks - np.searchsorted(sorted_keys, sorted_keys - window_lengths)
        ) / window_lengths.clip(min=1)
        ratios = np.empty(image_count)
        ratios[indices] = window_frequencies / shuffle_probabilities
        for weight in _MIXTURE_WEIGHTS:
            yield np.log1p(weight * (ratios[1:] - 1)).cumsum()
