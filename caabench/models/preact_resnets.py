"""Pre-activation ResNets for 32×32 images: PreActResNet (He et al., 2016) and WideResNet (Zagoruyko, 2016).

As in resnets.py, layer names and their order of creation are those of published checkpoints.
"""

import math
from collections import OrderedDict
from functools import partial

from torch import Tensor, nn

from caabench.models.resnets import BLOCK_COUNTS, build_conv, build_stages, pool_features


class PreActResNet18(nn.Module):
    def __init__(self, class_count: int, *, has_final_norm: bool, activates_shortcut: bool) -> None:
        super().__init__()
        build_block = partial(_PreActBlock, activates_shortcut=activates_shortcut)
        self.conv1 = build_conv(3, 64, 3, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = build_stages(
            build_block, (64, 64, 128, 256, 512), BLOCK_COUNTS[18]
        )
        self.bn = nn.BatchNorm2d(512) if has_final_norm else None
        self.linear = nn.Linear(512, class_count)

    def forward(self, images: Tensor) -> Tensor:
        features = self.layer4(self.layer3(self.layer2(self.layer1(self.conv1(images)))))
        if self.bn is not None:
            features = self.bn(features).relu()
        logits: Tensor = self.linear(pool_features(features, 4))
        return logits


class WideResNet(nn.Module):
    def __init__(self, depth: int, width: int, class_count: int, *, has_sub_block: bool = False) -> None:
        """`has_sub_block` adds the unused second copy of the first stage that TRADES' checkpoints hold."""
        super().__init__()
        widths, block_count = (16, 16 * width, 32 * width, 64 * width), (depth - 4) // 6
        build_block = partial(_PreActBlock, activates_shortcut=True, has_wide_resnet_keys=True)

        def build_stage(in_channels: int, out_channels: int, stride: int) -> nn.Module:
            blocks = nn.Sequential(
                build_block(in_channels, out_channels, stride),
                *(build_block(out_channels, out_channels, 1) for _ in range(block_count - 1)),
            )
            return nn.Sequential(OrderedDict(layer=blocks))

        self.conv1 = build_conv(3, widths[0], 3, 1)
        self.block1 = build_stage(widths[0], widths[1], 1)
        if has_sub_block:
            self.sub_block1 = build_stage(widths[0], widths[1], 1)
        self.block2 = build_stage(widths[1], widths[2], 2)
        self.block3 = build_stage(widths[2], widths[3], 2)
        self.bn1, self.fc = nn.BatchNorm2d(widths[3]), nn.Linear(widths[3], class_count)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):  # He initialisation by fan-out
                nn.init.normal_(layer.weight, std=math.sqrt(2 / layer.weight[:, 0].numel()))
        nn.init.zeros_(self.fc.bias)

    def forward(self, images: Tensor) -> Tensor:
        features = self.block3(self.block2(self.block1(self.conv1(images))))
        logits: Tensor = self.fc(pool_features(self.bn1(features).relu(), 8))
        return logits


class _PreActBlock(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        *,
        activates_shortcut: bool,
        has_wide_resnet_keys: bool = False,
    ) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(in_channels), build_conv(in_channels, out_channels, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(out_channels), build_conv(out_channels, out_channels, 3, 1)
        self.has_projection, self.activates_shortcut = in_channels != out_channels, activates_shortcut
        # Checkpoints store the projection as `convShortcut` (WideResNet) or `shortcut.0` (PreActResNet).
        self.shortcut_name = "convShortcut" if has_wide_resnet_keys else "shortcut"
        if self.has_projection:
            projection = build_conv(in_channels, out_channels, 1, stride)
            self.add_module(
                self.shortcut_name, projection if has_wide_resnet_keys else nn.Sequential(projection)
            )

    def forward(self, features: Tensor) -> Tensor:
        activated = self.bn1(features).relu()
        residual: Tensor = self.conv2(self.bn2(self.conv1(activated)).relu())
        if self.has_projection:
            features = self.get_submodule(self.shortcut_name)(
                activated if self.activates_shortcut else features
            )
        return residual + features
