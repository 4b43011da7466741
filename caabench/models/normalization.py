"""The channel order, scale, mean and standard deviation that a network expects of its input."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from caabench.errors import InputError, resolve_name

_MAX_UNIT_MEAN = 2  # a larger mean is in 0-255 units
_STEP_SEPARATOR = re.compile(r"(?<=[^,/(\[])(?<![\d.][eE])\+")  # a plus that is not a number's sign


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False
    """The channels are reversed first, so `mean` and `std` are in the network's channel order."""

    @classmethod
    def from_statistics(
        cls, mean: Iterable[float], std: Iterable[float], *, is_bgr: bool = False
    ) -> "Normalization":
        """Validate the statistics, broadcast single values to three channels and convert 0-255 units."""
        return _convert_to_unit_range(replace(_validate_step(mean, std), is_bgr=is_bgr))

    def __str__(self) -> str:
        """Format as a --normalize value."""
        return "bgr+" * self.is_bgr + "/".join(",".join(map(repr, row)) for row in (self.mean, self.std))

    @property
    def has_equal_channels(self) -> bool:
        """Whether all channels have the same mean and std, as one-channel images require."""
        return len(set(self.mean)) == len(set(self.std)) == 1

    def append_step(self, step: "Normalization") -> "Normalization":
        """Return the normalization that applies this one and then `step`."""
        mean, std = (values[::-1] if step.is_bgr else values for values in (self.mean, self.std))
        return Normalization(
            tuple(m + s * step_mean for m, s, step_mean in zip(mean, std, step.mean, strict=True)),
            tuple(s * step_std for s, step_std in zip(std, step.std, strict=True)),
            self.is_bgr != step.is_bgr,
        )

    def wrap(self, network: nn.Module, device: torch.device) -> nn.Module:
        """Prepend the normalization, so that inputs and perturbation bounds are in [0, 1] pixel space."""
        return (
            network if self == IDENTITY_NORMALIZATION else nn.Sequential(Normalize(self).to(device), network)
        )


IDENTITY_NORMALIZATION = Normalization((0.0,) * 3, (1.0,) * 3)
PRESETS = {
    "none": IDENTITY_NORMALIZATION,
    "imagenet": Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "cifar10": Normalization((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    # The average per-image std, which many CIFAR-10 repositories use instead of the dataset-wide std.
    "cifar10-narrow": Normalization((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": Normalization((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "mnist": Normalization((0.1307,) * 3, (0.3081,) * 3),
    "half": Normalization((0.5,) * 3, (0.5,) * 3),
    "0-255": Normalization((0.0,) * 3, (1 / 255,) * 3),
    "caffe": Normalization((103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,) * 3, is_bgr=True),
    "caffe-rgb": Normalization((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,) * 3),
}
_NAMED_STEPS = PRESETS | {"rgb": IDENTITY_NORMALIZATION, "bgr": replace(IDENTITY_NORMALIZATION, is_bgr=True)}


def parse_normalization(text: str) -> Normalization:
    """Parse steps that are joined by "+" and applied from left to right."""
    if not isinstance(text, str):
        raise InputError(f'normalize takes a preset\'s name or "M,M,M/S,S,S", not {text!r}')
    return _convert_to_unit_range(reduce(Normalization.append_step, map(_parse_step, _split_steps(text))))


def format_normalization(normalization: Normalization) -> str:
    """Format `normalization` as a --normalize value, using a preset name if one matches."""
    names = (prefix + name for prefix in ("", "bgr+") for name in PRESETS)
    name = next((name for name in names if parse_normalization(name) == normalization), str(normalization))
    return name.removesuffix("+none")


def specifies_channel_order(text: str) -> bool:
    """Return whether a --normalize value fixes the channel order; a mean and std alone do not."""
    return any(step.lower() in ("none", "rgb", "bgr", "caffe", "caffe-rgb") for step in _split_steps(text))


def _split_steps(text: str) -> list[str]:
    return _STEP_SEPARATOR.split("".join(text.split()))


def _parse_step(text: str) -> Normalization:
    if "/" not in text and "," not in text:
        return _NAMED_STEPS[resolve_name(text, _NAMED_STEPS, "normalisation")]
    try:
        mean, std = ([float(n) for n in re.sub(r"[\[\]()]", "", half).split(",")] for half in text.split("/"))
    except ValueError:
        raise InputError(f"--normalize takes means and stds as M,M,M/S,S,S, not {text!r}") from None
    return _validate_step(mean, std)


def _validate_step(mean: Iterable[float], std: Iterable[float]) -> Normalization:
    means, stds = tuple(map(float, mean)), tuple(map(float, std))
    if {len(means), len(stds)} - {1, 3} or not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise InputError(
            f"a normalisation needs one or three means and positive stds, not {means} and {stds}"
        )
    return Normalization(means * (3 // len(means)), stds * (3 // len(stds)))


def _convert_to_unit_range(normalization: Normalization) -> Normalization:
    if max(normalization.mean) > 255:
        raise InputError(f"the mean {normalization.mean} exceeds the pixel range 0 to 255")
    has_0_255_units = max(normalization.mean) > _MAX_UNIT_MEAN
    return PRESETS["0-255"].append_step(normalization) if has_0_255_units else normalization


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, normalization: Normalization) -> None:
        super().__init__()
        for name, values in (("mean", normalization.mean), ("std", normalization.std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(1, 3, 1, 1))
        self.normalization, self.is_bgr = normalization, normalization.is_bgr
        if self.is_bgr:  # unused by forward(); makes the weights fingerprint differ from that of RGB
            self.register_buffer("channel_order", torch.tensor([2, 1, 0]))

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.is_bgr else images
        if self.normalization.has_equal_channels:  # broadcasts to any channel count
            return (images - self.mean[:, :1]) / self.std[:, :1]
        if not isinstance(images, Proxy) and images.shape[1] == 1:  # tracing cannot branch on a shape
            raise InputError(
                f"the normalization {format_normalization(self.normalization)} differs between channels, but "
                "the input has one channel. Give one mean and one std, as in --normalize 0.5/0.25"
            )
        return (images - self.mean) / self.std
