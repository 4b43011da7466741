"""The scoring networks of the three filter kinds. A higher score means a more anomalous image."""

import copy
import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from caabench.errors import InputError
from caabench.filters.residuals import RESIDUAL_COUNT, compute_residuals
from caabench.models.resnets import BasicBlock
from caabench.runtime.tensors import match_memory_format

_DETAIL_GAIN = 16


class Discriminator(nn.Module):
    """An input convolution, then `depth` residual blocks for each of `widths[1:]`.

    It accepts one-channel and RGB images. With `channel_count` 1, the score of an RGB image is the maximum
    over its channels, so that noise in any of them is detected.

    `sees_detail` and `has_residual_input` add high-pass copies of the image to the input. With
    `pools_scores`, the score is a soft maximum of local scores instead of their mean, so that a
    natural-looking region cannot offset a perturbed one.
    """

    def __init__(
        self,
        widths: Sequence[int],
        strides: Sequence[int],
        depth: int,
        sees_detail: bool,
        channel_count: int = 3,
        has_residual_input: bool = False,
        pools_scores: bool = False,
    ) -> None:
        super().__init__()
        self.sees_detail, self.channel_count = sees_detail, channel_count
        self.has_residual_input, self.pools_scores = has_residual_input, pools_scores
        input_count = channel_count * (1 + sees_detail + RESIDUAL_COUNT * has_residual_input)
        self.layers = nn.Sequential(
            nn.Conv2d(input_count, widths[0], 3, strides[0], 1, bias=False),
            nn.BatchNorm2d(widths[0]),
            nn.ReLU(),
        )
        for (in_channels, out_channels), stride in zip(pairwise(widths), strides[1:], strict=True):
            self.layers.append(BasicBlock(in_channels, out_channels, stride))
            self.layers.extend(BasicBlock(out_channels, out_channels, 1) for _ in range(depth - 1))
        self.linear = nn.Linear(widths[-1], 1)

    def forward(self, images: Tensor) -> Tensor:
        if self.channel_count == 3:
            return self._compute_scores(images.expand(-1, 3, -1, -1))
        scores = self._compute_scores(images.flatten(0, 1).unsqueeze(1))
        return scores.view(-1, images.size(1)).amax(1, keepdim=True)

    def _compute_scores(self, images: Tensor) -> Tensor:
        inputs = images - 0.5
        if self.sees_detail:
            # High-pass in float32: the rounding error of bfloat16 is as large as the adversarial noise.
            detail = inputs - F.avg_pool2d(inputs, 3, 1, 1, count_include_pad=False)
            inputs = torch.cat([inputs, _DETAIL_GAIN * detail], 1)
        if self.has_residual_input:
            residuals = compute_residuals(images.contiguous(), self.channel_count)
            inputs = match_memory_format(torch.cat([inputs, residuals], 1), images)
        features = self.layers(inputs).float()
        if self.pools_scores:
            local_scores = self.linear(features.flatten(2).transpose(1, 2)).float()
            # The log of the mean, not of the sum, so that the initial score is near 0 at any image size.
            scores: Tensor = local_scores.logsumexp(1) - math.log(local_scores.size(1))
        else:
            scores = self.linear(features.mean((2, 3)))
        return scores


class PerClass(nn.Module):
    """A detector for each class (Yin et al., 2020): the outputs of a retrained copy of the classifier."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.detectors = copy.deepcopy(classifier)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = -self.detectors(images)
        return scores


class KernelDensity(nn.Module):
    """The negative log density of the last hidden layer's features, for each class (Feinman et al.)."""

    centres: Tensor
    log_weights: Tensor
    bandwidth: Tensor

    def __init__(self, hidden: nn.Module, centres: Tensor, log_weights: Tensor, bandwidth: Tensor) -> None:
        """`centres` is (classes, count, features). Smaller classes are padded with zero-weight centres."""
        super().__init__()
        self.hidden = hidden
        self.register_buffer("centres", centres)
        self.register_buffer("log_weights", log_weights)
        self.register_buffer("bandwidth", bandwidth)

    def forward(self, images: Tensor) -> Tensor:
        return self.score_features(self.hidden(images))

    def score_features(self, features: Tensor) -> Tensor:
        distances = torch.cdist(features.float(), self.centres.flatten(0, 1)).unflatten(
            1, self.centres.shape[:2]
        )
        return -torch.logsumexp(self.log_weights - (distances / self.bandwidth).square(), 2)


@torch.no_grad()
def remove_last_layer(classifier: nn.Module, sample: Tensor) -> nn.Module:
    """Return a copy of `classifier` that outputs the input features of its last nn.Linear."""
    feature_extractor = copy.deepcopy(classifier)
    names: dict[nn.Module, str] = {
        layer: name
        for name, layer in feature_extractor.named_modules()
        if name and isinstance(layer, nn.Linear)
    }
    calls: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as stack:
        for layer in names:
            stack.enter_context(
                layer.register_forward_hook(lambda m, inputs, _: calls.append((m, inputs[0])))
            )
        feature_extractor(sample.clone())
    if calls:
        last_layer, features = calls[-1]
        feature_extractor.set_submodule(names[last_layer], nn.Identity())
        output = feature_extractor(sample.clone())
        if isinstance(output, Tensor) and output.ndim == 2 and torch.equal(output, features):
            return feature_extractor
    raise InputError(
        "a kde filter needs a classifier that returns the unmodified output of its last nn.Linear"
    )
