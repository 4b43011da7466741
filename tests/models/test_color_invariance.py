"""The fixed input layer of --color-invariant."""

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from caabench import ColorInvariant


def generate_unclipped_images(seed):
    """Return colorful, high-contrast images that none of the changes below clips."""
    return 0.25 + 0.45 * torch.rand(4, 3, 8, 12, generator=torch.Generator().manual_seed(seed)).round()


def apply_steps(images, steps):
    return torch.stack([toys.replay(image, steps) for image in images])


@given(st.integers(0, 100), st.floats(-3.14, 3.14))
def test_a_hue_shift_does_not_change_the_output(seed, hue):
    images, layer = toys.generate_images(4, seed=seed), ColorInvariant()
    torch.testing.assert_close(layer(apply_steps(images, [("hue", hue)])), layer(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "step",
    [
        ("brightness", -0.2),
        ("brightness", 0.2),
        ("contrast", 0.7),
        ("contrast", 1.3),
        ("saturation", 0.7),
        ("saturation", 1.3),
    ],
)
def test_other_changes_are_attenuated_tenfold(step):
    images, layer = generate_unclipped_images(0), ColorInvariant()
    changed = apply_steps(images, [step])
    assert (layer(changed) - layer(images)).abs().mean() < 0.1 * (changed - images).abs().mean()


def test_output_of_a_two_color_image():
    # Value 0.8 or 0.4, so its deviation is 0.2. Chroma 0.4 at hue 0, or none.
    images = torch.tensor([[0.8, 0.4, 0.4], [0.4, 0.4, 0.4]]).T.reshape(1, 3, 1, 2)
    value, chroma = 0.22 * 0.2 / (0.2**2 + 0.03**2) ** 0.5, 0.15 * 0.4 / (0.4**2 / 2 + 0.05**2) ** 0.5
    projection = chroma * 0.2 / (0.2**2 + 0.05**2) ** 0.5
    expected = torch.tensor([[value, value - chroma + projection / 2, value - chroma], [-value] * 3]) + 0.55
    torch.testing.assert_close(ColorInvariant()(images)[0, :, 0].T, expected)


def test_black_corners_do_not_change_the_center():
    images, layer = toys.generate_images(4, 32, 32), ColorInvariant()
    is_inside = apply_steps(torch.ones(1, 3, 32, 32), [("rotation", 10.0)]) > 0.999
    assert not is_inside.all()
    torch.testing.assert_close(layer(images * is_inside)[..., 4:28, 4:28], layer(images)[..., 4:28, 4:28])


def test_a_one_channel_image_equals_each_channel_of_its_gray_rgb_image():
    images, layer = toys.generate_images(4)[:, :1], ColorInvariant()
    torch.testing.assert_close(layer(images).expand(-1, 3, -1, -1), layer(images.expand(-1, 3, -1, -1)))


def test_gradient_matches_finite_differences():
    assert torch.autograd.gradcheck(
        ColorInvariant().double(), torch.rand(1, 3, 3, 4).double().requires_grad_()
    )


@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("tint", [0, 1e-7, 1e-5])
def test_flat_images_have_bounded_gradients(level, tint):
    images = (level + tint * torch.rand(2, 3, 8, 8)).requires_grad_()
    output = ColorInvariant()(images)
    torch.testing.assert_close(output, torch.full_like(output, 0.55), atol=1e-3, rtol=0)
    assert torch.autograd.grad(output, images, torch.rand_like(output))[0].abs().max() < 50
