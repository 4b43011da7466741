"""The perturbations on which the default recipe trains a discriminator."""

import numpy as np
import pytest
import torch
import toys

import caabench
from caabench.training.evasive_noise import generate_evasive_noise
from caabench.training.mixed_noise_objective import MixedNoiseObjective
from caabench.training.random_fields import apply_blur, generate_gradient_fields
from caabench.training.synthetic_noise import generate_synthetic_noise, sparsify_fields


@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 5, 9), (3, 1, 1)])
def test_noise_of_constant_images_is_seeded_nonzero_and_bounded(device, shape):
    def generate_noise():
        generator = np.random.default_rng(0)
        fields = generate_gradient_fields(torch.zeros(64, *shape, device=device), generator)
        return generate_synthetic_noise(fields, generator)

    noise = generate_noise()
    magnitudes = noise.abs().amax((1, 2, 3))
    assert noise.shape == (64, *shape) and magnitudes.min() > 0 and magnitudes.max() <= 1
    torch.testing.assert_close(noise, generate_noise())


def test_blur_of_an_impulse_has_the_given_standard_deviations():
    impulse = torch.zeros(1, 1, 21, 31)
    impulse[..., 10, 15] = 1
    blurred = apply_blur(impulse, np.array([[1.0], [2.0]]))[0, 0]
    assert float(blurred.sum(1) @ (torch.arange(21.0) - 10) ** 2) == pytest.approx(1, abs=0.01)
    assert float(blurred.sum(0) @ (torch.arange(31.0) - 15) ** 2) == pytest.approx(4, abs=0.01)


def test_sparse_noise_has_the_signs_of_the_largest_pixels():
    fields = torch.tensor([[1.0, -5, 2, 0], [1, 1, -2, 3]]).view(1, 2, 1, 4)
    assert sparsify_fields(fields, torch.tensor([0.5])).flatten().tolist() == [0, -1, 1, 0, 0, 1, -1, 0]


def test_evasive_noise_reaches_the_constrained_minimum():
    """Minimize a² + b² + 4c² subject to 3a + b + c >= 4 and a <= 1: Lagrange gives (1, 0.8, 0.2)."""
    fields, curvatures = torch.tensor([[3.0, 1, 1], [1, 1, 4]]).view(2, 1, 1, 1, 3)
    ones = torch.ones_like(fields)
    noise = generate_evasive_noise(
        lambda noise: curvatures * noise, fields, ones, (-ones, ones), torch.tensor(0.8), steps=100
    )
    assert noise.flatten().tolist() == pytest.approx([1, 0.8, 0.2], abs=0.03)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("batch_size", [2, 16])
def test_negative_examples_are_in_the_threat_model(monkeypatch, batch_size):
    examples, generate_examples = [], MixedNoiseObjective.generate_examples

    def record_call(objective, batch):
        examples.append(generate_examples(objective, batch))
        return examples[-1]

    monkeypatch.setattr(MixedNoiseObjective, "generate_examples", record_call)
    data = toys.generate_images(116).round(decimals=1), np.zeros(116)
    caabench.train_filter(data, epochs=1, steps=1, batch_size=batch_size, epsilon=0.1)
    natural, attacked = (torch.cat(parts) for parts in list(zip(*examples, strict=True))[:2])
    distances = (attacked - natural).abs().amax((1, 2, 3))
    assert len(distances) == 16 and distances.min() > 0 and distances.max() <= 0.1 + 1e-6
    assert attacked.min() >= -1e-6 and attacked.max() <= 1 + 1e-6
