"""A wide and shallow network for small images, for adversarial training on a small budget.

Robust features have low spatial frequencies, so it halves the resolution in its first layer. Its activation
is smooth, which gives a short training attack more accurate gradients.
"""

from torch import Tensor, nn

from caabench.models.resnets import build_conv

_HEAD_SIZE = 4  # the height and width of the features of a 32×32 image


class CompactNet(nn.Module):
    """Three strided convolutions of `width` to 4 × `width` channels, two residual blocks, a hidden layer."""

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        self.stem = _append_activation(nn.Conv2d(3, width, 4, 2, 1, bias=False))
        self.stages = nn.Sequential()
        for channel_count in (2 * width, 4 * width):
            self.stages.append(_append_activation(build_conv(channel_count // 2, channel_count, 3, 2)))
            self.stages.append(_ResidualBlock(channel_count))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(_HEAD_SIZE),
            nn.Flatten(),
            nn.Linear(4 * width * _HEAD_SIZE**2, 4 * width, bias=False),
            nn.BatchNorm1d(4 * width),
            nn.SiLU(),
            nn.Linear(4 * width, class_count),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.stages(self.stem(images)))
        return logits


class _ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(_append_activation(build_conv(channel_count, channel_count, 3, 1)) for _ in range(2))
        )

    def forward(self, features: Tensor) -> Tensor:
        residual: Tensor = self.layers(features)
        return features + residual


def _append_activation(layer: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.SiLU())
