"""The default discriminator's residuals and network, and the bundled CIFAR-10 filters."""

import json
from pathlib import Path

import pytest
import torch
import toys

import caabench
from caabench.filters.residuals import compute_residuals
from caabench.filters.scorers import Discriminator
from caabench.training.filter_recipes import FILTER_RECIPES


def test_residuals_of_a_linear_gradient_are_zero():
    rows, columns = torch.arange(6.0)[:, None] / 16, torch.arange(7.0) / 16
    images = torch.stack([rows + columns, 1 - rows - columns, rows + columns / 2])[None]
    assert compute_residuals(images, 3).abs().max() < 1e-4


def test_residuals_resolve_one_level_under_autocast():
    images = torch.full((1, 1, 9, 9), 0.9)
    images[..., 4, 4] += 1 / 255
    with torch.autocast("cpu", torch.bfloat16):
        residuals = compute_residuals(images, 1)
    assert torch.equal(residuals, compute_residuals(images, 1))
    assert (residuals[0] != 0).sum((1, 2)).tolist() == [5, 9, 25]  # the supports of the three kernels


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 2, 7), (3, 33, 20)])
def test_default_network_has_finite_scores_and_gradients_at_any_size(device, channel_count, shape):
    network = Discriminator(**FILTER_RECIPES["fast"].network, channel_count=channel_count).eval().to(device)
    images = torch.zeros(2, *shape, device=device, requires_grad=True)
    scores = network(images)
    (gradients,) = torch.autograd.grad(scores.sum(), images)
    assert scores.shape == (2, 1) and scores.isfinite().all() and gradients.isfinite().all()


def test_run_that_recorded_the_earlier_cifar10_filter_verifies():
    model, images = toys.small_cnn(), toys.generate_images(4, 32, 32)
    inputs = model, (images, model(images).argmax(1))
    caabench.evaluate(*inputs, filter="cifar10-v1", attack="bim", steps=1, precision="float32", out="run")
    manifest = json.loads((path := Path("run/run.json")).read_text())
    manifest["filter"] |= {"name": "cifar10", "source": {"filter": "cifar10"}}
    path.write_text(json.dumps(manifest))
    assert caabench.verify("run", *inputs) and caabench.verify("run", *inputs, filter="cifar10")
    with pytest.raises(caabench.InputError, match="not the filter that this run attacked"):
        caabench.verify("run", *inputs, filter="demo")
