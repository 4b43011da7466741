"""Linear models and filters whose robustness can be computed analytically."""

import torch
import toys
from torch import nn

from caabench import Filter

EPSILON = 8 / 255


class Constant(nn.Module):
    def forward(self, images):
        return torch.ones(len(images))


class RedAboveGreen(nn.Module):
    """Returns (mean of the red channel - mean of the green channel) / EPSILON."""

    def forward(self, images):
        return (images[:, 0] - images[:, 1]).mean((1, 2)) / EPSILON


class RedModel(nn.Module):
    """Predicts class 1 if the mean of the red channel exceeds 0.5."""

    def forward(self, images):
        logit = 20 * (images[:, 0].mean((1, 2)) - 0.5)
        return torch.stack([-logit, logit], 1)


def make_flat_images(*channel_offsets):
    """Return uniform images from (red, green) offsets from 0.5, in units of epsilon."""
    offsets = torch.tensor([[red, green, 0] for red, green in channel_offsets])
    return (0.5 + EPSILON * offsets)[..., None, None].expand(-1, 3, 4, 4).contiguous()


# An accepted adversarial example for RedModel needs red > 0 and red - green < 0.1 (offsets from 0.5, in
# units of EPSILON). RedModel's gradient is zero for green, so a filter-unaware attack never changes green.
RED_GREEN_FILTER = Filter(RedAboveGreen(), 0.1)
RED_SCORER = toys.WrappedModel(lambda _, images: (images[:, 0].mean((1, 2)) - 0.5) / EPSILON)
