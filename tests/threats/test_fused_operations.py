import math
from functools import partial
from itertools import product

import pytest
import torch

from caabench.threats import fused_operations
from caabench.threats.components import Component
from caabench.threats.intervals import build_components

COMPONENTS = build_components(8 / 255, {})
SCALARS = list(COMPONENTS)[:5]


def apply_with_gradients(apply_fused, images, values, weights):
    output, image_gradient = torch.empty_like(images), torch.empty_like(images)
    value_gradient = apply_fused(images, values, output)(weights, image_gradient)
    return output, image_gradient, value_gradient


@pytest.mark.parametrize("name", SCALARS)
@pytest.mark.parametrize("is_generic", [False, True])
def test_fused_values_and_gradients_match_kornia(name, is_generic):
    generator = torch.Generator().manual_seed(1)
    component, images = COMPONENTS[name], torch.rand(4, 3, 6, 9, generator=generator)
    values = component.low + (component.high - component.low) * torch.tensor([0.05, 0.3, 0.6, 0.95])
    weights = torch.randn(images.shape, generator=generator)
    apply_fused = partial(Component.apply_fused, component) if is_generic else component.apply_fused
    actual = apply_with_gradients(apply_fused, images, values, weights)
    inputs = images.requires_grad_(), values.requires_grad_()
    expected = component.apply(*inputs)
    torch.testing.assert_close(
        actual, (expected, *torch.autograd.grad(expected, inputs, weights)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", SCALARS)
@pytest.mark.parametrize("level", [0.0, 1e-9, 0.5, 1.0])
def test_achromatic_images_have_finite_values_and_gradients(name, level):
    component, images = COMPONENTS[name], torch.full((2, 3, 4, 4), level)
    values = torch.tensor(component.bounds)
    output, *gradients = apply_with_gradients(component.apply_fused, images, values, torch.ones_like(images))
    torch.testing.assert_close(output, component.apply(images, values), atol=1e-5, rtol=0)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", ["hue", "saturation"])
def test_gradient_at_tied_channels_is_that_of_a_neighbouring_pixel(name):
    images = torch.tensor(list(product((0.3, 0.6), repeat=3))).T.reshape(1, 3, 1, 8)[..., 1:-1].contiguous()
    neighbours = (images + torch.tensor([2e-4, 1e-4, 0]).view(3, 1, 1)).requires_grad_()
    component, values = COMPONENTS[name], torch.tensor([0.8])
    weights = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    (expected,) = torch.autograd.grad(component.apply(neighbours, values), neighbours, weights)
    _, actual, _ = apply_with_gradients(component.apply_fused, images, values, weights)
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_hue_shift_of_120_degrees_maps_red_to_green():
    pixel = torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1)
    COMPONENTS["hue"].apply_fused(pixel, torch.tensor([2 * math.pi / 3]), pixel)
    assert pixel.flatten().tolist() == pytest.approx([0, 1, 0], abs=1e-5)


def test_clipping_keeps_the_gradient_at_the_bounds():
    images = torch.tensor([-0.5, -1e-6, 0, 0.3, 1, 1 + 1e-6, 2]).view(1, 1, 1, -1)
    output, gradient, _ = apply_with_gradients(
        fused_operations.add_brightness, images, torch.zeros(1), torch.ones_like(images)
    )
    assert output.flatten().tolist() == pytest.approx([0, 0, 0, 0.3, 1, 1, 1])
    assert gradient.flatten().tolist() == [0, 0, 1, 1, 1, 0, 0]
