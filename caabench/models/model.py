"""A loaded classifier and the metadata about its expected input."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from caabench.data.dataset import Resize
from caabench.models.color_invariance import ColorInvariant, contains_color_invariant
from caabench.models.normalization import IDENTITY_NORMALIZATION, Normalization


@dataclass
class Model:
    name: str
    network: nn.Module
    normalization: Normalization = IDENTITY_NORMALIZATION
    is_normalization_explicit: bool = False
    """The user specified the normalization, so it is kept even if another is more accurate."""
    is_channel_order_stated: bool = False
    """The user specified the channel order, so it is kept even if the other is more accurate."""
    is_normalization_stored: bool = False
    """The normalization comes from the checkpoint or model file."""
    is_normalization_published: bool = False
    """The weights and the normalization are both those of a timm, Hugging Face or RobustBench release."""
    is_color_invariant: bool = False
    """The network takes the output of `ColorInvariant`, whatever the normalization."""
    benchmark: str | None = None
    size: tuple[int, int] | None = None
    """The expected input (height, width)."""
    channel_count: int | None = None
    """The number of input channels, if the model states it."""
    class_names: list[str] | None = None
    """The name of each class by index, if the model states them."""
    resize: Resize | None = None
    is_resize_required: bool = False
    """`resize` is the model's own image processor, which applies to images of any size."""
    clean_accuracy: float | None = None
    """The published clean accuracy on `benchmark`."""
    architecture: str | None = None
    """The built-in name that rebuilds this network. None for user code."""
    image_size: int | None = None
    """The --image-size used in training."""
    class_order: str | None = None
    """The --class-order used in training by caabench."""
    is_untrained: bool = False
    compatible_architectures: dict[str, Callable[[], nn.Module]] = field(default_factory=dict)
    """Loaders for other architectures that accept the same state dict, by name."""
    notes: list[str] = field(default_factory=list)
    source: dict[str, str | None] = field(default_factory=dict)
    """The options needed to reload the model."""

    def add_input_layers(
        self, network: nn.Module, device: torch.device, normalization: Normalization | None = None
    ) -> nn.Module:
        """Return `network` as a function of [0, 1] pixels. `normalization` replaces the model's own."""
        module = (normalization or self.normalization).wrap(network, device)
        if self.is_color_invariant and not contains_color_invariant(network):
            return nn.Sequential(ColorInvariant().to(device), module)
        return module

    def set_stored_normalization(self, normalization: Normalization | None) -> None:
        """Override the architecture's default with a stored normalization, even the identity."""
        if normalization is not None:
            self.normalization, self.is_normalization_stored = normalization, True
