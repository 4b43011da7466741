"""Counter-based random noise, which is generated on the device and is identical on every device."""

import torch
from torch import Tensor

from caabench.runtime.arrays import IntArray
from caabench.runtime.tensors import to_device

# The constants of SplitMix64 (Steele et al., 2014), as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_SAMPLES_PER_WORD = 4


def generate_random_words(keys: Tensor, word_count: int) -> Tensor:
    """Return the first `word_count` int64 outputs of SplitMix64 for each of `keys`."""
    words = keys[:, None] + torch.arange(1, word_count + 1, device=keys.device) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        words ^= (words >> shift).bitwise_and_(2 ** (64 - shift) - 1)  # the mask makes the shift logical
        words *= multiplier
    return words


def generate_uniform_noise(keys: IntArray, images: Tensor, epsilon: float) -> Tensor:
    """Return noise in (-epsilon, epsilon) for each of `keys`, shaped and placed like one of `images`."""
    shape = images.shape[1:]
    words = generate_random_words(to_device(keys, images), -(-shape.numel() // _SAMPLES_PER_WORD))
    samples = words.view(torch.int16)[:, : shape.numel()].float()
    return samples.add_(0.5).mul_(epsilon / 2**15).view(-1, *shape)
