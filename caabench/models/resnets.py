"""Post-activation ResNets for 32×32 images (He et al., 2016), which no dependency provides.

Layer names and their creation order match published checkpoints. The order also determines the seeded
initial weights, whose fingerprint identifies the model in a training directory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

Shortcut = Literal["pad-both", "pad-end", "conv"]
BlockBuilder = Callable[[int, int, int], nn.Module]
"""Takes the input channels, the output channels and the stride."""

BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_BOTTLENECK_EXPANSION = 4


class SmallResNet(nn.Module):
    """Three stages, with depth 6n + 2."""

    def __init__(self, depth: int, class_count: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1, self.bn1 = build_conv(3, 16, 3, 1), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = build_stages(
            partial(BasicBlock, shortcut=shortcut), (16, 16, 32, 64), [(depth - 2) // 6] * 3
        )
        self.linear = nn.Linear(64, class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu())))
        logits: Tensor = self.linear(features.mean((2, 3)))
        return logits


class ResNet(nn.Module):
    """The four stages of the ImageNet ResNet, after a 3×3 stem that does not downsample."""

    def __init__(self, depth: int, class_count: int) -> None:
        super().__init__()
        has_bottlenecks = depth >= 50
        widths = [width * (_BOTTLENECK_EXPANSION if has_bottlenecks else 1) for width in (64, 128, 256, 512)]
        self.conv1, self.bn1 = build_conv(3, 64, 3, 1), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = build_stages(
            BottleneckBlock if has_bottlenecks else BasicBlock, (64, *widths), BLOCK_COUNTS[depth]
        )
        self.linear = nn.Linear(widths[-1], class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images)).relu()
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            features = stage(features)
        logits: Tensor = self.linear(pool_features(features, 4))
        return logits


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, shortcut: Shortcut = "conv") -> None:
        super().__init__()
        added_channels = out_channels - in_channels
        self.conv1, self.bn1 = build_conv(in_channels, out_channels, 3, stride), nn.BatchNorm2d(out_channels)
        self.conv2, self.bn2 = build_conv(out_channels, out_channels, 3, 1), nn.BatchNorm2d(out_channels)
        self.shortcut = (
            _build_projection(in_channels, out_channels, stride) if shortcut == "conv" else nn.Sequential()
        )
        self.channel_padding: tuple[int, int] | None = None
        if added_channels and shortcut != "conv":
            self.channel_padding = (
                (added_channels // 2, added_channels // 2) if shortcut == "pad-both" else (0, added_channels)
            )

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        if self.channel_padding:
            features = F.pad(features[..., ::2, ::2], (0, 0, 0, 0, *self.channel_padding))
        return F.relu(residual + self.shortcut(features))


class BottleneckBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        hidden = out_channels // _BOTTLENECK_EXPANSION
        self.conv1, self.bn1 = build_conv(in_channels, hidden, 1, 1), nn.BatchNorm2d(hidden)
        self.conv2, self.bn2 = build_conv(hidden, hidden, 3, stride), nn.BatchNorm2d(hidden)
        self.conv3, self.bn3 = build_conv(hidden, out_channels, 1, 1), nn.BatchNorm2d(out_channels)
        self.shortcut = _build_projection(in_channels, out_channels, stride)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu())).relu()
        return F.relu(self.bn3(self.conv3(hidden)) + self.shortcut(features))


def build_stages(
    build_block: BlockBuilder, widths: Sequence[int], block_counts: Sequence[int]
) -> list[nn.Sequential]:
    """Build the stages; all but the first halve the resolution. `widths[0]` is the stem's width."""
    return [
        nn.Sequential(
            build_block(widths[index], widths[index + 1], 2 if index else 1),
            *(build_block(widths[index + 1], widths[index + 1], 1) for _ in range(block_count - 1)),
        )
        for index, block_count in enumerate(block_counts)
    ]


def build_conv(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


def pool_features(features: Tensor, window_size: int) -> Tensor:
    """Average-pool to (N, C), dropping incomplete border windows as the published networks do."""
    return F.avg_pool2d(features, window_size).mean((2, 3))


def _build_projection(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    """Return a 1×1 projection shortcut, or the identity if the shapes are equal."""
    if in_channels == out_channels and stride == 1:
        return nn.Sequential()
    return nn.Sequential(build_conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))
