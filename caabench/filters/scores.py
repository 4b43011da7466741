"""The layout of a filter's scores: one column, or one for each class."""

from torch import Tensor


def reshape_filter_scores(scores: Tensor, image_count: int) -> Tensor:
    """Return float32 scores of shape (image_count, 1) or (image_count, classes)."""
    return scores.reshape(image_count, -1).float()


def gather_class_scores(scores: Tensor, classes: Tensor) -> Tensor:
    """Return each row's score for its entry in `classes`, or its only score."""
    return scores.gather(1, classes.clamp_max(scores.shape[1] - 1)[:, None])[:, 0]
