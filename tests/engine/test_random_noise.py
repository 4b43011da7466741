import numpy as np
import torch
from scipy.stats import kstest

from caabench.engine.random_noise import generate_random_words, generate_uniform_noise


def test_words_are_the_reference_sequence_of_splitmix64(device):
    words = generate_random_words(torch.tensor([1234567], device=device), 3)
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert words.cpu().numpy().view(np.uint64).tolist() == [expected]


def test_noise_is_uniform_and_depends_on_its_key_alone(device):
    images = torch.empty(1, 3, 15, 15, device=device)
    noise = generate_uniform_noise(np.array([5, -9, 6]), images, 0.25).cpu()
    assert noise.abs().max() < 0.25
    assert kstest(noise.flatten(), "uniform", (-0.25, 0.5)).pvalue > 0.01
    assert abs(np.corrcoef(noise[0].flatten(), noise[2].flatten())[0, 1]) < 0.15
    assert torch.equal(generate_uniform_noise(np.array([-9]), images, 0.25).cpu(), noise[1:2])
