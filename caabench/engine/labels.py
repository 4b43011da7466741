"""Validation of the labels and target labels that a caller passes with a batch of images."""

from typing import Any

import numpy as np
import torch

from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray


def parse_labels(labels: Any, name: str, image_count: int, class_count: int) -> IntArray:
    """Return `labels` as int64 (N,). Floats and shape (N, 1), as binary losses take them, are accepted."""
    with wrap_input_errors(f"{name} must be a tensor, array or list of class indices"):
        values = np.asarray(labels.detach().cpu().double() if torch.is_tensor(labels) else labels, np.float64)
    if values.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"{name} must have shape ({image_count},), one class index per image, but has {values.shape}"
        )
    if len(invalid := values[~np.isin(values, np.arange(class_count))]):
        raise InputError(f"{name} must be class indices from 0 to {class_count - 1}, not {invalid[0]:g}")
    return values.reshape(-1).astype(np.int64)


def parse_target_labels(target_labels: Any, labels: IntArray, class_count: int) -> IntArray | None:
    """Return a target for each of `labels`, or None if `target_labels` is None. A scalar applies to all."""
    if target_labels is None:
        return None
    if np.isscalar(target_labels) or getattr(target_labels, "ndim", None) == 0:
        target_labels = [target_labels.item() if torch.is_tensor(target_labels) else target_labels] * len(
            labels
        )
    targets = parse_labels(target_labels, "target_labels", len(labels), class_count)
    if len(indices := np.flatnonzero(targets == labels)):
        raise InputError(
            f"target_labels must differ from labels, but both are {labels[indices[0]]} for image {indices[0]}"
        )
    return targets
