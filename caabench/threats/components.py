"""The operation of each perturbation component. `caabench.registry.components` declares their metadata."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from kornia.enhance import adjust_brightness, adjust_contrast, adjust_gamma, adjust_hue, adjust_saturation
from kornia.filters import gaussian_blur2d
from kornia.geometry.transform import rotate, scale, translate
from torch import Tensor

from caabench.errors import InputError
from caabench.registry.components import COMPONENT_SPECS, ComponentSpec
from caabench.runtime.arrays import FloatArray
from caabench.runtime.devices import force_float32
from caabench.threats import fused_operations
from caabench.threats.fused_operations import Backward

_BLUR_KERNEL_SIZE = 19  # three times the largest valid sigma on each side
_MIN_BLUR_SIGMA = 0.15  # a smaller sigma changes no pixel visibly, and its gradient underflows


@dataclass(frozen=True)
class Component(ABC):
    """A perturbation with one scalar parameter per image. Subclass it, and call `register_component`.

    A subclass sets `name`, `interval` and `identity`, and implements `apply`. An instance has the bounds
    `low` and `high` of one run; `apply` must not depend on them.

    Attributes:
        name: The name in suites, such as "vignette" in "vignette+hue".
        interval: The default (low, high) of the parameter. It contains `identity`.
        identity: The parameter value that leaves an image unchanged.
        resolution: The change of the parameter over which a model's loss typically has at most one peak.
            None selects 1/8 of `interval`, or 1/24 without a gradient.
        valid_range: The limits for --interval and --max-scale.
        period: The distance between parameter values that give the same image.
        has_cusp: Whether the loss may peak sharply at `identity`, as for an operation that resamples.
    """

    name: ClassVar[str]
    interval: ClassVar[tuple[float, float]]
    identity: ClassVar[float]
    resolution: ClassVar[float | None] = None
    valid_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    period: ClassVar[float] = math.inf
    has_cusp: ClassVar[bool] = False

    # Set by `register_component`. A built-in component takes the attributes above from its `spec`.
    spec: ClassVar[ComponentSpec]
    has_value_gradient: ClassVar[bool] = True
    has_image_gradient: ClassVar[bool] = True

    low: float
    high: float

    def __init_subclass__(cls) -> None:
        if spec := vars(cls).get("spec"):
            cls.name, cls.interval, cls.identity = spec.name, spec.default_interval, spec.identity
            cls.resolution, cls.valid_range = spec.resolution, spec.valid_range
            cls.period, cls.has_cusp = spec.period, spec.has_cusp

    def __post_init__(self) -> None:
        minimum, maximum = self.spec.valid_range
        # Early stopping leaves the later components at identity, so the interval must contain it.
        if not minimum <= self.low <= self.spec.identity <= self.high <= maximum:
            raise InputError(
                f"the {self.name} interval {self.low:g} to {self.high:g} must contain {self.spec.identity:g} "
                f"(no change) and lie within {minimum:g} to {maximum:g}"
            )

    @abstractmethod
    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        """Return the perturbed `images` (N, C, H, W), in [0, 1], given one `values` entry (N,) for each."""

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        """Write `apply` to `out`, up to rounding, and return its vector-Jacobian product.

        Witnesses are replayed with `apply` itself. `out` may be `images` if the product is unused.
        """
        inputs = images.clamp(0, 1)  # an earlier fused operation may exceed the range by rounding
        with torch.no_grad():
            out.copy_(self.apply(inputs, values))

        def backward(gradient: Tensor, image_gradient: Tensor | None) -> Tensor:
            needs_image_gradient = image_gradient is not None and self.has_image_gradient
            arguments = (
                inputs.detach().requires_grad_(needs_image_gradient),
                values.detach().requires_grad_(self.has_value_gradient),
            )
            gradients: tuple[Tensor, ...] = ()
            if differentiated := [argument for argument in arguments if argument.requires_grad]:
                with torch.enable_grad():
                    outputs = self.apply(*arguments)
                gradients = torch.autograd.grad(outputs, differentiated, gradient, materialize_grads=True)
            if image_gradient is not None:  # without a gradient, the operation counts as the identity (BPDA)
                torch.nan_to_num(
                    gradients[0] if needs_image_gradient else gradient, 0, 0, 0, out=image_gradient
                )
            if self.has_value_gradient:
                return gradients[-1]
            return (self._estimate_slopes(inputs, values) * gradient).sum((1, 2, 3))

        return backward

    def _estimate_slopes(self, images: Tensor, values: Tensor) -> Tensor:
        """Return a finite difference of `apply` in `values`, which costs no model pass.

        Its step widens for the images that it leaves unchanged, since the operation may be a step function.
        """
        slopes, (low, high) = torch.zeros_like(images), self.bounds
        for step in (self.spec.resolution, (high - low) / 4, high - low):
            below, above = (values - step).clamp(low, high), (values + step).clamp(low, high)
            with torch.no_grad():
                differences = self.apply(images, above) - self.apply(images, below)
            widths = (above - below).clamp_min(1e-30).view(-1, 1, 1, 1)
            slopes = torch.where(slopes.any((1, 2, 3), keepdim=True), slopes, differences / widths)
            if slopes.any((1, 2, 3)).all():
                break
        return slopes

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        """Estimate the factor by which the operation scales noise that was added before it."""
        # A gain below 1 moves the noise after the operation, where its gradient is exact.
        return np.full_like(values, 1 if self.has_image_gradient else 0.5)

    def bias_sort_keys(self, values: FloatArray, sort_keys: FloatArray) -> FloatArray:
        """Move uniform `sort_keys` in [0, 1) towards the positions where the operation is most harmful."""
        return sort_keys

    @property
    def is_per_pixel(self) -> bool:
        return self.spec.is_per_pixel

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval rounded inwards to float32, so that rounding never puts a witness outside it."""
        return self._round_towards_identity(self.low), self._round_towards_identity(self.high)

    @property
    def is_periodic(self) -> bool:
        """Whether both ends of the interval give the same image."""
        return self.high - self.low >= self.spec.period

    def _round_towards_identity(self, bound: float) -> float:
        rounded = np.float32(bound)
        if abs(float(rounded) - self.spec.identity) > abs(bound - self.spec.identity):
            rounded = np.nextafter(rounded, np.float32(self.spec.identity))
        return float(rounded)


class Hue(Component):
    spec = COMPONENT_SPECS["hue"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return adjust_hue(images, values)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.shift_hue(images, values, out)

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        return np.full_like(values, 1.2)  # a hue shift mixes the noise of several channels


class Saturation(Component):
    spec = COMPONENT_SPECS["saturation"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return adjust_saturation(images, values)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.scale_saturation(images, values, out)

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        return values


class Rotation(Component):
    spec = COMPONENT_SPECS["rotation"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        with force_float32(images.device):  # its sampling grid comes from a matrix product
            return rotate(images, values)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.rotate(images, values, out)

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        return np.full_like(values, 0.7)  # interpolation attenuates the noise


class Brightness(Component):
    spec = COMPONENT_SPECS["brightness"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return adjust_brightness(images, values)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.add_brightness(images, values, out)

    def bias_sort_keys(self, values: FloatArray, sort_keys: FloatArray) -> FloatArray:
        return 0.1 + 0.45 * sort_keys  # as likely before a rotation as after it, which would fill its corners


class Contrast(Component):
    spec = COMPONENT_SPECS["contrast"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return adjust_contrast(images, values)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.scale_contrast(images, values, out)

    def bias_sort_keys(self, values: FloatArray, sort_keys: FloatArray) -> FloatArray:
        # A low contrast comes before the offsets that it would attenuate, and a high one after them.
        return np.asarray(0.1 * sort_keys + 0.9 * (values > 1), np.float32)

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        return values


class Linf(Component):
    spec = COMPONENT_SPECS["linf"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return (images + values).clamp(0, 1)

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.add_noise(images, values, out)


class L2(Linf):
    spec = COMPONENT_SPECS["l2"]

    def apply_fused(self, images: Tensor, values: Tensor, out: Tensor) -> Backward:
        return fused_operations.add_noise(images, values, out, is_straight_through=False)


class _Resampling(Component):
    """An operation that averages neighboring pixels."""

    @abstractmethod
    def resample(self, images: Tensor, values: Tensor) -> Tensor: ...

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        with force_float32(images.device):
            outputs = self.resample(images, values)
        # At the identity, the rounding error is removed and the gradient is kept.
        unchanged = images.detach() + (outputs - outputs.detach())
        return torch.where(values.view(-1, 1, 1, 1) == self.identity, unchanged, outputs).clamp(0, 1)

    def estimate_noise_gain(self, values: FloatArray) -> FloatArray:
        return np.full_like(values, 0.7)


class TranslateX(_Resampling):
    spec = COMPONENT_SPECS["translate_x"]

    def resample(self, images: Tensor, values: Tensor) -> Tensor:
        return translate(images, torch.stack([values * images.shape[3], torch.zeros_like(values)], 1))


class TranslateY(_Resampling):
    spec = COMPONENT_SPECS["translate_y"]

    def resample(self, images: Tensor, values: Tensor) -> Tensor:
        return translate(images, torch.stack([torch.zeros_like(values), values * images.shape[2]], 1))


class Zoom(_Resampling):
    spec = COMPONENT_SPECS["zoom"]

    def resample(self, images: Tensor, values: Tensor) -> Tensor:
        return scale(images, torch.stack([values, values], 1))


class Blur(_Resampling):
    spec = COMPONENT_SPECS["blur"]

    def resample(self, images: Tensor, values: Tensor) -> Tensor:
        sigmas = values.detach().clamp_min(_MIN_BLUR_SIGMA) + (values - values.detach())
        return gaussian_blur2d(images, _BLUR_KERNEL_SIZE, torch.stack([sigmas, sigmas], 1), "replicate")


class Gamma(Component):
    spec = COMPONENT_SPECS["gamma"]

    def apply(self, images: Tensor, values: Tensor) -> Tensor:
        return adjust_gamma(images.clamp_min(0), values)  # rounding may leave a negative pixel


# `register_component` adds to this.
COMPONENTS: dict[str, type[Component]] = {
    component.name: component
    for component in (
        *(Hue, Saturation, Rotation, Brightness, Contrast, Linf),
        *(TranslateX, TranslateY, Zoom, Blur, Gamma, L2),
    )
}
