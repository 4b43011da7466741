"""Selecting whether a model receives one-channel or RGB images."""

import torch
from torch import Tensor, nn

from caabench.data.dataset import Dataset
from caabench.engine.float32_model import describe_forward_failure
from caabench.errors import InputError, wrap_input_errors
from caabench.models.model import Model
from caabench.models.outputs import flatten_output
from caabench.runtime.batching import AdaptiveBatcher
from caabench.runtime.devices import force_float32, fork_random_state

_ONE_CHANNEL_NOTE = (
    "The model takes one channel, so hue and saturation do not apply: semantic and full use the other "
    "components, and suites such as 3a are skipped. Its figures are not comparable with those on "
    "three channels."
)


def configure_channel_count(
    model: Model, network: nn.Module, dataset: Dataset, device: torch.device
) -> list[str]:
    """Set `dataset.channel_count` to that of the model, and return notes that describe the selection.

    A model that runs on both gets RGB, whose threat model contains the one-channel one. Running on one
    channel is no evidence by itself: an RGB model's normalization layer broadcasts it to three.
    """
    if model.channel_count not in (None, 1, 3):
        raise InputError(f"{model.name} takes {model.channel_count} channels, but only 1 or 3 are supported")
    if model.channel_count is not None:
        dataset.channel_count = model.channel_count
    else:
        images = dataset.load(dataset.select(0, 1)).to(device).repeat(2, 1, 1, 1)
        dataset.channel_count = _detect_channel_count(network, images, dataset)
    if dataset.channel_count == 3:
        return []
    conversion_note = (
        f"The color images of {dataset.name} are converted to luma (ITU-R 601), as by torchvision's "
        "Grayscale, before they are perturbed."
    )
    return [_ONE_CHANNEL_NOTE] if dataset.is_grayscale else [_ONE_CHANNEL_NOTE, conversion_note]


def _detect_channel_count(network: nn.Module, rgb_images: Tensor, dataset: Dataset) -> int:
    if (rgb_error := _find_forward_error(network, rgb_images)) is None:
        return 3
    if (one_channel_error := _find_forward_error(network, rgb_images[:, :1])) is None:
        return 1
    if dataset.is_grayscale:  # either may be the intended input
        raise InputError(f"{one_channel_error}; and {rgb_error}")
    return 3  # `Classifier` raises the error, with the normalization applied


def _find_forward_error(network: nn.Module, images: Tensor) -> str | None:
    """Return why `network` cannot classify `images`, or None if it can."""
    context = describe_forward_failure("model", images)

    def run_batch(batch: Tensor) -> None:
        output = network(batch.clone(memory_format=torch.contiguous_format))
        row_counts = {len(tensor) for tensor in flatten_output(output).values() if tensor.ndim}
        # A network that starts with `view(-1, height * width)` reads each RGB channel as an image.
        if 3 * len(batch) in row_counts and len(batch) not in row_counts:
            raise InputError(f"{context}: it returns {3 * len(batch)} rows")

    try:
        with (
            torch.no_grad(),
            force_float32(images.device),
            fork_random_state(0, images.device),
            wrap_input_errors(context),
        ):
            AdaptiveBatcher(len(images)).map(run_batch, images)
    except InputError as error:
        return str(error)
    return None
