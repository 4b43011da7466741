"""Runs a scalar component on fixed CPU images, to validate it and to recognize it later."""

from collections.abc import Sequence

import torch
from torch import Tensor

from caabench.errors import InputError, wrap_input_errors
from caabench.threats.components import Component

_TOLERANCE = 1e-4  # resampling at the identity is exact only up to rounding
# Fractions of the interval. They are irregular, so that a periodic operation cannot map them to one image.
_FRACTIONS = (0.0, 0.07, 0.23, 0.41, 0.58, 0.76, 0.89, 1.0)
_DIFFERENCE_STEP = 0.002  # as a fraction of the interval


def validate_component(component: Component, image_shape: Sequence[int]) -> None:
    """Raise InputError unless `component.apply` is a valid operation on images of shape (C, H, W)."""
    images, values = _create_inputs(component, image_shape)
    # Black, white and saturated images at both bounds, where an operation most often leaves [0, 1].
    extremes = torch.stack([torch.zeros_like(images[0]), torch.ones_like(images[0]), images[0].round()])
    images = torch.cat([images, extremes, extremes])
    values = torch.cat([values, values[[0, -1]].repeat_interleave(len(extremes))])
    prefix, identity = f"the component {component.name}", component.spec.identity
    outputs = _apply_checked(component, images, values)
    if not (is_valid := ((outputs >= -_TOLERANCE) & (outputs <= 1 + _TOLERANCE))).all():
        value = values[~is_valid.flatten(1).all(1)][0]
        raise InputError(
            f"{prefix} returns the pixel value {outputs[~is_valid][0]:.4g} at the value {value:.4g}, but "
            "images must stay in [0, 1]. End `apply` with .clamp(0, 1)"
        )
    if not _are_close(_apply_checked(component, images, values), outputs):
        raise InputError(f"{prefix} is random, so its witnesses could not be replayed")
    if not _are_close(_apply_checked(component, images, torch.full_like(values, identity)), images):
        raise InputError(f"{prefix} changes images at its identity, {identity:g}")
    rows = zip(images.split(1), values.split(1), strict=True)
    if not _are_close(torch.cat([_apply_checked(component, *row) for row in rows]), outputs):
        raise InputError(f"{prefix} lets the images or values of a batch affect each other")
    component.apply_fused(images, values, fused_outputs := torch.empty_like(images))
    if not _are_close(fused_outputs, outputs):
        raise InputError(f"{prefix} has an `apply_fused` that differs from its `apply`")


def detect_gradients(component: Component, image_shape: Sequence[int]) -> tuple[bool, bool]:
    """Return whether autograd gives a usable gradient for the values, and whether it does for the images.

    The values' gradient must agree with a finite difference, since rounding leaves a misleading one.
    """
    with torch.inference_mode(False), torch.enable_grad():
        images, values = (tensor[1:-1].clone() for tensor in _create_inputs(component, image_shape))
        step = _DIFFERENCE_STEP * (component.high - component.low)
        above, below = (_apply_checked(component, images, values + offset) for offset in (step, -step))
        slopes = (above - below) / (2 * step)
        value_gradients = _try_backward(component, images, values.clone().requires_grad_(), slopes)
        image_gradients = _try_backward(component, images.clone().requires_grad_(), values, images)
    return bool(0.5 < value_gradients.sum() / slopes.square().sum() < 2), bool(image_gradients.any())


def compute_component_response(component: Component, image_shape: Sequence[int]) -> list[float]:
    """Return the size and one projection of the change to a test image, at several values of the interval."""
    images, values = _create_inputs(component, image_shape)
    changes = (_apply_checked(component, images, values) - images).flatten(1).double()
    directions = images.flip(0).flatten(1).double() - 0.5
    statistics = torch.cat([changes.norm(dim=1), (changes * directions).sum(1)]) / changes.shape[1] ** 0.5
    return [round(statistic, 7) for statistic in statistics.tolist()]


def _create_inputs(component: Component, image_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(len(_FRACTIONS), *image_shape, generator=generator, dtype=torch.float32, device="cpu")
    images *= images.new_tensor(_FRACTIONS).flip(0).view(-1, 1, 1, 1) / 2 + 0.5  # distinct statistics
    low, high = component.bounds
    return images, images.new_tensor([low + fraction * (high - low) for fraction in _FRACTIONS])


def _apply_checked(component: Component, images: Tensor, values: Tensor) -> Tensor:
    image_copies, value_copies, prefix = images.clone(), values.clone(), f"the component {component.name}"
    with (
        wrap_input_errors(
            f"{prefix} failed on images {tuple(images.shape)} and values {tuple(values.shape)}"
        ),
        torch.no_grad(),
    ):
        outputs = component.apply(image_copies, value_copies)
    if not isinstance(outputs, Tensor) or (outputs.shape, outputs.dtype) != (images.shape, images.dtype):
        actual = f"{outputs.dtype} {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
        raise InputError(f"{prefix} must return a {images.dtype} tensor {tuple(images.shape)}, not {actual}")
    if not (image_copies.equal(images) and value_copies.equal(values)):
        raise InputError(f"{prefix} modifies the arguments of `apply` in place")
    return outputs


def _try_backward(component: Component, images: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
    """Return the gradient of the argument that requires one, or zeros if autograd cannot compute it."""
    argument = images if images.requires_grad else values
    try:
        return torch.autograd.grad(component.apply(images, values), argument, gradient)[0].nan_to_num(0, 0, 0)
    except RuntimeError:  # as for an operation that goes through NumPy
        return torch.zeros_like(argument)


def _are_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).abs().max() <= _TOLERANCE)
