"""Indexing and layout of device tensors, without waiting for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from caabench.runtime.arrays import BoolArray, FloatArray, IntArray


def to_device(array: IntArray | FloatArray | BoolArray, reference: Tensor) -> Tensor:
    """Copy `array` to the device of `reference`."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if reference.is_cuda:  # a copy from pageable memory would block until all queued GPU work is done
        return tensor.pin_memory().to(reference.device, non_blocking=True)
    return tensor.to(reference.device)


def take_rows(tensor: Tensor, rows: IntArray | BoolArray | slice) -> Tensor:
    """Index `tensor` by a host array, without synchronizing with the device."""
    if isinstance(rows, slice):
        return tensor[rows]
    return tensor.index_select(0, to_device(np.flatnonzero(rows) if rows.dtype == bool else rows, tensor))


def put_rows(tensor: Tensor, rows: IntArray, source: Tensor) -> None:
    tensor.index_copy_(0, to_device(rows, tensor), source)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate along the first dimension. Unlike `torch.cat`, it does not copy a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def match_memory_format(images: Tensor, reference: Tensor) -> Tensor:
    """Return `images` as channels-last if `reference` is, since convolutions follow their input's format."""
    is_channels_last = reference.is_contiguous(memory_format=torch.channels_last)
    return images.contiguous(memory_format=torch.channels_last) if is_channels_last else images
