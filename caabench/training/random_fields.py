"""Random fields that stand in for the input gradients of unknown classifiers."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from caabench.attacks.linf.sign_ascent import to_divisor
from caabench.runtime.tensors import to_device

_BLUR_RANGE = (0.3, 2.0)  # of the Gaussian's standard deviation, in pixels
_AXIS_BLUR_FACTOR_RANGE = (0.7, 1.4)
_BLOCK_SIZES, _BLOCK_PROBABILITIES = (1, 2, 3, 4, 8), (0.86, 0.07, 0.03, 0.03, 0.01)
_STRIPE_PROBABILITY, _EDGE_ALIGNED_PROBABILITY, _BAND_PASS_PROBABILITY = 0.02, 0.4, 0.5
_CHROMA_RANGE = (0.4, 2.5)
_COLOR_ALIGNED_PROBABILITY, _MAX_EDGE_CHROMA_GAIN = 0.4, 5
_ENVELOPE_BLUR_FRACTION = 1 / 10  # of the image's height and width


def generate_gradient_fields(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Return a field of unit RMS for each of `images` (N, C, H, W).

    Each has its own spectrum, from white to smooth, blocky or striped, and its own correlation between
    channels. Like a gradient, it is concentrated in regions, and may follow the image's edges and colors.
    """
    count, _, height, width = images.shape

    def draw_normal(channel_count: int) -> Tensor:
        return to_device(generator.standard_normal((count, channel_count, height, width), np.float32), images)

    def to_factors(values: NDArray[np.floating]) -> Tensor:
        return to_device(values.astype(np.float32), images).view(-1, 1, 1, 1)

    def draw_weights(probability: float, maximum: float) -> Tensor:
        return to_factors(generator.uniform(0, maximum, count) * (generator.random(count) < probability))

    blurs = draw_log_uniform(generator, _BLUR_RANGE, count)
    blurs = blurs * draw_log_uniform(generator, _AXIS_BLUR_FACTOR_RANGE, 2, count)
    blurs[generator.random((2, count)) < _STRIPE_PROBABILITY] = max(height, width)
    chroma = draw_log_uniform(generator, _CHROMA_RANGE, count)
    fields = apply_blur(draw_normal(1) + to_factors(chroma) * draw_normal(images.shape[1]), blurs)
    fields = _normalize_rms(fields - draw_weights(_BAND_PASS_PROBABILITY, 1) * apply_blur(fields, 2 * blurs))

    luma = images.mean(1, keepdim=True)
    edges = _apply_random_kernels(luma + draw_weights(1, _MAX_EDGE_CHROMA_GAIN) * (images - luma), generator)
    edges = _normalize_rms(apply_blur(edges, blurs))
    colors = images - luma - (images - luma).mean((2, 3), keepdim=True)
    colors = _normalize_rms(colors) * to_factors(generator.choice([-1.0, 1.0], count))
    fields = fields + draw_weights(_EDGE_ALIGNED_PROBABILITY, 2) * edges
    fields = fields + draw_weights(_COLOR_ALIGNED_PROBABILITY, 0.8) * colors

    envelope_blurs = np.tile([[height], [width]], count) * _ENVELOPE_BLUR_FRACTION
    envelope = (draw_weights(1, 1) * _normalize_rms(apply_blur(draw_normal(1), envelope_blurs))).exp()
    edge_strengths = apply_blur(edges.abs().mean(1, keepdim=True), np.ones((2, count)))
    envelope = envelope * (edge_strengths + 0.1) ** draw_weights(1, 1)
    block_sizes = generator.choice(_BLOCK_SIZES, count, p=_BLOCK_PROBABILITIES)
    return _normalize_rms(_pixelate(fields * envelope, block_sizes, generator.integers(block_sizes)))


def draw_log_uniform(
    generator: np.random.Generator, bounds: tuple[float, float], *shape: int
) -> NDArray[np.float32]:
    low, high = np.log(bounds)
    return np.exp(generator.uniform(low, high, shape)).astype(np.float32)


def normalize_mean_magnitude(fields: Tensor) -> Tensor:
    return fields / to_divisor(fields.abs().mean((1, 2, 3)))


def _normalize_rms(fields: Tensor) -> Tensor:
    return fields / to_divisor(fields.square().mean((1, 2, 3)).sqrt())


def apply_blur(fields: Tensor, deviations: NDArray[np.floating]) -> Tensor:
    """Apply a Gaussian blur with the vertical and horizontal standard `deviations`, (2, N)."""
    for axis_deviations in to_device(deviations.astype(np.float32), fields):
        positions = torch.arange(fields.shape[2], device=fields.device)
        distances = (positions[:, None] - positions) / axis_deviations.view(-1, 1, 1, 1)
        # The clamp avoids denormal weights, which are slow on a CPU.
        weights = (-distances.square() / 2).clamp_min(-30).softmax(3)
        fields = (weights @ fields).transpose(2, 3)
    return fields


def _apply_random_kernels(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Convolve each of `images` with its own random 3×3 kernel of zero sum."""
    kernels = to_device(generator.standard_normal((len(images), 1, 3, 3), np.float32), images)
    padded = F.pad(images, (1, 1, 1, 1), "replicate").transpose(0, 1)
    return F.conv2d(padded, kernels - kernels.mean((2, 3), keepdim=True), groups=len(images)).transpose(0, 1)


def _pixelate(fields: Tensor, block_sizes: NDArray[np.int64], offsets: NDArray[np.int64]) -> Tensor:
    """Make each field constant on the squares of a grid that is shifted by its entry in `offsets`."""
    for _ in range(2):
        positions = np.arange(fields.shape[2])
        indices = (positions - (positions + offsets[:, None]) % block_sizes[:, None]).clip(0)
        fields = fields.take_along_dim(to_device(indices, fields)[:, None, :, None], 2).transpose(2, 3)
    return fields
