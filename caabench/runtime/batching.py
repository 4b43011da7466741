"""Chooses batch sizes, and reduces them when memory runs out."""

import re
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

# Only CUDA has a dedicated exception. cuDNN reports a lack of workspace as "no valid algorithm".
_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC(ATION)?_FAILED|"
    "unable to find (an engine|a valid cuDNN algorithm)",
    re.IGNORECASE,
)
_ACTIVATION_BUDGET_BYTES = 2**30
_ACTIVATION_GPU_MEMORY_FRACTION = 0.25
_MIN_ACCELERATOR_BATCH_SIZE = 16
_BATCH_LIMITS = {"cpu": (2**17, 8, 128), "mps": (2**22, 32, 512), "cuda": (2**23, 32, 4096)}
"""By device type: the pixels in a batch, and its least and greatest size if the activations fit in memory."""


class AdaptiveBatcher:
    """A batch size that halves whenever memory runs out."""

    def __init__(self, size: int) -> None:
        self.size = size

    def map[T](self, function: Callable[..., T], *tensors: Tensor) -> list[T]:
        """Apply `function` to each batch of rows of `tensors`."""
        results: list[T] = []
        start = 0
        while start < len(tensors[0]) or not results:
            batch = [tensor[start : start + self.size] for tensor in tensors]
            try:
                results.append(function(*batch))
                start += len(batch[0])
            except (RuntimeError, MemoryError) as error:
                self.reduce_batch_size(error, len(batch[0]))
        return results

    def reduce_batch_size(self, error: Exception, image_count: int) -> None:
        """Halve the batch size after an out-of-memory `error` on `image_count` images; re-raise others."""
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not _OUT_OF_MEMORY.search(
            str(error)
        ):
            raise error
        if image_count <= 1 and self.size == 1:  # if size > 1, the batch may have been padded
            cause = str(error).strip().partition("\n")[0]
            raise MemoryError(f"out of memory, even with one image at a time. {cause}") from error
        self.size = max(min(self.size, image_count) // 2, 1)


def split_into_slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def estimate_batch_size(network: Callable[[Tensor], Tensor], sample: Tensor) -> int:
    """Return a power-of-two batch size. It ignores the free memory, so that runs are repeatable.

    A CPU is fastest while the activations fit its cache; an accelerator needs large batches.
    """
    device, budget_bytes = sample.device, float(_ACTIVATION_BUDGET_BYTES)
    pixels_per_batch, min_size, max_size = _BATCH_LIMITS.get(device.type, _BATCH_LIMITS["mps"])
    size = min(max(pixels_per_batch // sample.shape[2:].numel(), min_size), max_size)
    if device.type == "cuda":
        budget_bytes = _ACTIVATION_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    with suppress(RuntimeError, MemoryError):  # AdaptiveBatcher reduces the size later if necessary
        # Subtract the bytes for one image from those for two, to exclude the saved weights.
        bytes_per_image = _measure_activation_bytes(network, sample[[0, 0]]) - _measure_activation_bytes(
            network, sample[:1]
        )
        size = min(size, int(budget_bytes // max(bytes_per_image, 1)))
    return 1 << max(size.bit_length() - 1, 0)


def _measure_activation_bytes(network: Callable[[Tensor], Tensor], images: Tensor) -> int:
    """Return the bytes that a forward pass saves for the backward pass."""
    storages = {}

    def record_storage(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: images):
        network(images.clone().requires_grad_())
    return sum(storage.nbytes() for storage in storages.values())


def call_with_padded_batch(network: Callable[[Tensor], Tensor], images: Tensor, max_size: int) -> Tensor:
    """Pad the batch to one of a few sizes, because kernels are selected or compiled for each new size.

    A CPU uses four sizes per power of two, since padding costs it as much as real images. Other devices
    use powers of two. Padding never exceeds `max_size`.
    """
    image_count = len(images)
    if images.device.type == "cpu":
        size_multiple = 1 << max(image_count.bit_length() - 3, 0)
    else:
        size_multiple = max(1 << (image_count - 1).bit_length(), _MIN_ACCELERATOR_BATCH_SIZE)
    padding_count = min(-image_count % size_multiple, max_size - image_count)
    if padding_count <= 0:
        return network(images)
    return network(torch.cat([images, images[:1].detach().expand(padding_count, -1, -1, -1)]))[:image_count]
