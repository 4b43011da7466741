import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import caabench
from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.intervals import build_components
from caabench.threats.scaling import RowScaledThreat, measure_scales

pytestmark = pytest.mark.usefixtures("device")


def create_grey_images(levels):
    return torch.tensor(levels).view(-1, 1, 1, 1).expand(-1, 3, 4, 4), [0] * len(levels)


def test_minimal_scales_of_a_linear_model_match_the_closed_form():
    layer = torch.nn.Linear(192, 10).requires_grad_(False)
    layer.weight.copy_(torch.randn(10, 192, generator=torch.Generator().manual_seed(0)))
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model, images = torch.nn.Sequential(torch.nn.Flatten(), layer), 0.1 + 0.8 * toys.generate_images(40)
    top_logits, labels = (logits := model(images)).max(1)
    slopes = (layer.weight[None] - layer.weight[labels, None]).abs().sum(2) * 8 / 255
    expected = ((top_logits[:, None] - logits) / slopes).nan_to_num(torch.inf).amin(1).numpy()
    actual = caabench.compute_curve(model, (images, labels), suite="linf").minimal_scales
    errors = actual.clip(max=1) - expected.clip(max=1)
    assert errors.min() > -1e-5
    assert np.quantile(errors, 0.9) < 1 / 1024
    assert (
        errors.max() < 1 / 128
    )  # the last bisections keep the target class, which may be the second nearest


@pytest.mark.parametrize("max_scale", [1, 2])
def test_minimal_scales_of_two_components_match_the_closed_form(max_scale):
    """The worst order is brightness, then contrast: (level + 0.2 s) (1 + 0.3 s) = 0.5."""
    expected = np.array([0.03, 0.4, 0.9, 1.5])
    data = create_grey_images((0.5 / (1 + 0.3 * expected) - 0.2 * expected).tolist())
    result = caabench.compute_curve(
        toys.BrighterThanHalf(), data, suite="brightness+contrast", max_scale=max_scale
    )
    np.testing.assert_allclose(
        result.minimal_scales, np.where(expected > max_scale, np.inf, expected), atol=4e-3
    )


def test_witness_omits_the_components_that_do_not_help():
    result = caabench.compute_curve(
        toys.BrighterThanHalf(), create_grey_images([0.4, 0.45]), suite="hue+rotation+brightness"
    )
    assert [[name for name, _ in witness] for witness in result.witnesses] == [["brightness"]] * 2


def test_minimal_scales_do_not_depend_on_the_other_images():
    options = {"suite": "contrast+linf", "precision": "float32", "effort": "quick"}
    all_images = caabench.compute_curve(toys.small_cnn(), toys.data(8), **options)
    some_images = caabench.compute_curve(toys.small_cnn(), toys.data(8), offset=5, batch_size=2, **options)
    assert np.isfinite(some_images.minimal_scales).any()
    np.testing.assert_allclose(some_images.minimal_scales, all_images.minimal_scales[some_images.image_ids])


@given(st.integers(0, 1000), st.sampled_from([0.5, 1, 3]))
def test_shrunk_corners_measure_their_scale(seed, max_scale):
    threat, random = (
        ThreatModel(build_components(8 / 255, {}).values(), max_scale),
        np.random.default_rng(seed),
    )
    scales = random.uniform(0.01, max_scale, 4)
    corners = Chains(
        random.random((4, 6)).argsort(1),
        threat.denormalize_values(random.integers(2, size=(4, 6))),
        torch.full((4, 1, 2, 2), -threat.epsilon),
    )
    shrunk = RowScaledThreat(threat, scales).shrink(corners)
    np.testing.assert_allclose(measure_scales(threat, shrunk), scales, atol=1e-5)
    np.testing.assert_allclose(np.abs(shrunk.values[:, 0]), np.pi * scales.clip(max=1), atol=1e-5)
