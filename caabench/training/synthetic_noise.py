"""The perturbations that attacks which ignore the filter would make from a gradient field."""

import numpy as np
import torch
from torch import Tensor

from caabench.runtime.tensors import to_device
from caabench.training.random_fields import apply_blur, draw_log_uniform, normalize_mean_magnitude

_KIND_PROBABILITIES = (0.11, 0.1, 0.69, 0.06, 0.04)  # signed, gray, sparse, proportional, smooth
_LUMA_BLUR_RANGE, _CHROMA_BLUR_RANGE = (0.3, 0.6), (0.4, 1.2)  # in pixels
_AMPLITUDE_RANGE, _DENSITY_RANGE, _GAIN_RANGE = (0.2, 2.0), (0.05, 0.2), (0.3, 3.0)
_FLIP_RANGE = (0.0001, 0.02)  # of the probability that a sparse value's sign differs from the field's


def generate_synthetic_noise(fields: Tensor, generator: np.random.Generator) -> Tensor:
    """Return signed, gray, sparse, proportional or smooth noise in [-1, 1] for `fields` (N, C, H, W)."""
    kinds = generator.choice(len(_KIND_PROBABILITIES), len(fields), p=_KIND_PROBABILITIES)
    amplitudes, densities, gains, flip_probabilities = (
        to_device(draw_log_uniform(generator, bounds, len(fields), 1, 1, 1), fields)
        for bounds in (_AMPLITUDE_RANGE, _DENSITY_RANGE, _GAIN_RANGE, _FLIP_RANGE)
    )
    signed = amplitudes.clamp_max(1) * fields.sign()
    # Natural images have much fine detail in luma, so gray noise is detectable only at full amplitude.
    gray = fields.mean(1, keepdim=True).sign().expand_as(fields)
    is_flipped = to_device(generator.random(fields.shape, np.float32), fields) < flip_probabilities
    sparse = sparsify_fields(torch.where(is_flipped, -fields, fields), densities)
    proportional = (gains * normalize_mean_magnitude(fields)).clamp(-1, 1)
    candidates = torch.stack([signed, gray, sparse, proportional, generate_smooth_noise(fields, generator)])
    return candidates[to_device(kinds, fields), torch.arange(len(fields), device=fields.device)]


def generate_smooth_noise(fields: Tensor, generator: np.random.Generator) -> Tensor:
    """Return the blurred signs of `fields`, which lack the high frequencies that filters detect."""
    luma_blurs, chroma_blurs = (
        np.tile(draw_log_uniform(generator, bounds, len(fields)), (2, 1))
        for bounds in (_LUMA_BLUR_RANGE, _CHROMA_BLUR_RANGE)
    )
    luma = (signs := fields.sign()).mean(1, keepdim=True)
    return (apply_blur(luma, luma_blurs) + apply_blur(signs - luma, chroma_blurs)).clamp(-1, 1)


def sparsify_fields(fields: Tensor, densities: Tensor) -> Tensor:
    """Return the signs of `fields` at the fraction `densities` (N,) of pixels with the largest norm."""
    saliency = fields.abs().sum(1, keepdim=True)
    ranked = saliency.flatten(1).sort(descending=True).values
    cutoffs = ranked.gather(1, (densities.view(-1, 1) * (ranked.shape[1] - 1)).long())
    return fields.sign() * (saliency >= cutoffs.view(-1, 1, 1, 1))
