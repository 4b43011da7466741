"""The RobustBench models that Hsiung et al. (2023) compare with, built without the robustbench package.

Each has the same state_dict keys as RobustBench's network, so weights fingerprints are equal and
fine-tuned checkpoints load into either.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from caabench.data.dataset import Resize
from caabench.models.checkpoints import (
    load_zoo_weights,
    read_checkpoint,
    read_downloaded_file,
)
from caabench.models.normalization import PRESETS, Normalize
from caabench.models.preact_resnets import WideResNet
from caabench.models.resnets import ResNet
from caabench.models.weight_selection import match_state_dict_keys
from caabench.runtime.downloads import GOOGLE_DRIVE_URL, download_file

_TORCHVISION_RESNET50_URL = "https://download.pytorch.org/models/resnet50-0676ba61.pth"


@dataclass(frozen=True)
class Baseline:
    build_network: Callable[[], nn.Module]
    url: str
    build_resize: Callable[[], Resize | None] = lambda: None

    def load_network(self, path: Path) -> nn.Module:
        """Build the network and load the weights at `path`, downloading them if they are missing."""
        if self.url == _TORCHVISION_RESNET50_URL and not path.exists():  # shared with torchvision's cache
            path = Path(torch.hub.get_dir(), "checkpoints", self.url.rpartition("/")[2])
        download_file(self.url, path, read_checkpoint)
        network, weights = self.build_network(), read_downloaded_file(read_checkpoint, path).weights
        # The published ImageNet checkpoints omit the normalization wrapper.
        is_unwrapped = isinstance(network, nn.Sequential) and "normalize.mean" not in weights
        target_module = network.get_submodule("model") if is_unwrapped else network
        load_zoo_weights(
            target_module,
            match_state_dict_keys(weights, target_module),
            f"{path} does not fit its architecture",
        )
        return network.eval()


class _MadryResNet50(ResNet):
    mu: Tensor
    sigma: Tensor

    def __init__(self) -> None:
        super().__init__(50, 10)
        normalize = Normalize(PRESETS["cifar10-narrow"])
        self.register_buffer("mu", normalize.mean)
        self.register_buffer("sigma", normalize.std)

    def forward(self, images: Tensor) -> Tensor:
        return super().forward((images - self.mu) / self.sigma)


def _build_imagenet_resnet50() -> nn.Module:
    from torchvision.models import resnet50

    return nn.Sequential(OrderedDict(normalize=Normalize(PRESETS["imagenet"]), model=resnet50()))


def _build_center_crop(image_size: int) -> Resize:
    from torchvision.transforms import CenterCrop

    return Resize(image_size, CenterCrop(image_size))


_build_trades_network = partial(WideResNet, 34, 10, 10, has_sub_block=True)
_build_standard_resize = partial(Resize.with_center_crop, 256, 224)

BASELINES = {
    "cifar10/Linf/Engstrom2019Robustness": Baseline(
        _MadryResNet50, GOOGLE_DRIVE_URL.format("1etqmQsksNIWBvBQ4r8ZFk_3FJlLWr8Rr")
    ),
    "cifar10/Linf/Zhang2019Theoretically": Baseline(
        _build_trades_network, GOOGLE_DRIVE_URL.format("1hPz9QQwyM7QSuWu-ANG_uXR-29xtL8t_")
    ),
    "cifar10/Linf/Wu2020Adversarial": Baseline(
        partial(WideResNet, 34, 10, 10), GOOGLE_DRIVE_URL.format("13LBcgNvhFppCFG22i1xATrahFPfMgXGf")
    ),
    "cifar10/Linf/Zhang2020Attacks": Baseline(
        _build_trades_network, GOOGLE_DRIVE_URL.format("1lBVvLG6JLXJgQP2gbsTxNHl6s3YAopqk")
    ),
    "cifar10/Linf/Standard": Baseline(
        partial(WideResNet, 28, 10, 10), GOOGLE_DRIVE_URL.format("1t98aEuzeTL8P7Kpd5DIrCoCL21BNZUhC")
    ),
    "imagenet/Linf/Engstrom2019Robustness": Baseline(
        _build_imagenet_resnet50,
        GOOGLE_DRIVE_URL.format("1T2Fvi1eCJTeAOEzrH_4TAIwO8HTOYVyn"),
        _build_standard_resize,
    ),
    "imagenet/Linf/Wong2020Fast": Baseline(
        _build_imagenet_resnet50,
        GOOGLE_DRIVE_URL.format("1deM2ZNS5tf3S_-eRURJi-IlvUL8WJQ_w"),
        partial(_build_center_crop, 288),
    ),
    "imagenet/Linf/Standard_R50": Baseline(
        _build_imagenet_resnet50, _TORCHVISION_RESNET50_URL, _build_standard_resize
    ),
}
