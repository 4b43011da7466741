"""Resolves architecture names and builds networks that match a checkpoint."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, get_args

from torch import nn

from caabench.data.dataset import Resize
from caabench.errors import InputError, resolve_name
from caabench.models.checkpoints import Checkpoint, StateDictMismatchError, Weights
from caabench.models.compact_net import CompactNet
from caabench.models.model import Model
from caabench.models.normalization import Normalization
from caabench.models.preact_resnets import PreActResNet18, WideResNet
from caabench.models.resnets import BLOCK_COUNTS, ResNet, Shortcut, SmallResNet
from caabench.models.timm_models import get_timm_preprocessing, import_timm
from caabench.models.weight_selection import KeyMapper, select_weights
from caabench.registry.benchmarks import BENCHMARKS

NetworkBuilder = Callable[[int, Weights], nn.Module]
"""Takes the class count and the weights, whose keys determine which optional layers are built."""

_SMALL_RESNETS = {
    f"resnet{depth}{'' if shortcut == 'pad-both' else f'-{shortcut}'}": (depth, shortcut)
    for depth in (8, 14, 20, 32, 44, 56, 110)
    for shortcut in get_args(Shortcut)
}
_RESNET_DEPTHS = {f"resnet{depth}": depth for depth in BLOCK_COUNTS}
# Maps each name to `activates_shortcut`.
_PREACT_RESNETS = {"preactresnet18": False, "preactresnet18-activated": True}
_WIDE_RESNET_PATTERN = re.compile(r"(?:wrn|wideresnet)[-_]?(\d\d?)[-_](\d\d?)")
_COMPACT_NET_WIDTHS = {f"compact-{width}": width for width in (16, 24, 32, 40, 48, 64, 96, 128)}
CIFAR_ARCHITECTURES = (
    *_RESNET_DEPTHS,
    *_PREACT_RESNETS,
    "wrn-28-10",
    "wrn-34-10",
    *_SMALL_RESNETS,
    *_COMPACT_NET_WIDTHS,
)

# Maps layer names used by common CIFAR repositories to the names used here.
_LAYER_ALIASES = {
    "fc": "linear",
    "classifier": "linear",
    "downsample": "shortcut",
    "conv_1_3x3": "conv1",
    "bn_1": "bn1",
}
_LAYER_ALIASES |= {f"stage_{n}": f"layer{n}" for n in (1, 2, 3)}
_LAYER_ALIASES |= {
    f"{layer}_{letter}": f"{layer}{n}" for layer in ("conv", "bn") for n, letter in enumerate("ab", 1)
}
_IMAGENET_CLASS_COUNT = BENCHMARKS["imagenet"].classes
_SENTINEL_CLASS_COUNT = 1237  # identifies the output layer, since no hidden layer has this width


@dataclass(frozen=True)
class Architecture:
    name: str
    build: NetworkBuilder
    map_key: KeyMapper = str
    get_imagenet_preprocessing: Callable[[nn.Module], tuple[Resize, Normalization]] | None = None

    def create_model(self, model_name: str, network: nn.Module, class_count: int) -> Model:
        # Keep the timm prefix: some timm models share torchvision's name and weights but resize differently.
        architecture = self.name.removeprefix("torchvision ").replace("timm ", "timm:")
        model = Model(model_name, network, architecture=architecture)
        stem = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
        model.channel_count = 1 if stem is not None and stem.in_channels == 1 else 3
        if class_count == _IMAGENET_CLASS_COUNT and self.get_imagenet_preprocessing:
            model.benchmark = "imagenet"
            model.resize, model.normalization = self.get_imagenet_preprocessing(network)
        return model

    def load(self, checkpoint: Checkpoint) -> Model:
        """Return the model with the checkpoint's weights, which determine its class and channel counts."""
        sentinel_network = self.build(_SENTINEL_CLASS_COUNT, checkpoint.weights)
        selection = select_weights(checkpoint, sentinel_network, self.map_key)
        weights = selection.weights
        head_keys = [
            name
            for name, tensor in sentinel_network.state_dict().items()
            if tensor.shape[:1] == (_SENTINEL_CLASS_COUNT,)
        ]
        class_count = next((len(weights[name]) for name in head_keys if name in weights), 10)
        network = self.build(class_count, weights)
        stem_keys = [f"{name}.weight" for name in _find_rgb_convolutions(network)]
        if any(key in weights and weights[key].shape[1:2] == (1,) for key in stem_keys):
            _convert_to_one_channel(network)
        selection.load_into(network, f"{checkpoint.path} does not fit {self.name}")
        model = self.create_model(f"{checkpoint.title} ({self.name})", network.eval(), class_count)
        selection.configure_model(model)
        return model

    def load_network(self, checkpoint: Checkpoint) -> nn.Module:
        return self.load(checkpoint).network


def _find_rgb_convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Return the input layers, by name. Some networks have one for each of several branches."""
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3
    }


def _convert_to_one_channel(network: nn.Module) -> None:
    for layer in _find_rgb_convolutions(network).values():
        # The sum gives a grey image the activations that it had with three equal channels.
        layer.in_channels, layer.weight = 1, nn.Parameter(layer.weight.detach().sum(1, keepdim=True))


def load_architecture(name: str, checkpoint: Checkpoint) -> Model:
    """Load the first architecture called `name` that matches `checkpoint`; libraries share some names."""
    mismatches = []
    for architecture in _find_architectures(name):
        try:
            model = architecture.load(checkpoint)
        except StateDictMismatchError as mismatch:
            mismatches.append(mismatch)
            continue
        # A "-conv" variant has extra shortcut weights, so its state dict matches no other variant.
        model.compatible_architectures = {
            variant.name: partial(variant.load_network, checkpoint)
            for variant in _list_shortcut_variants(architecture.name)
            if not any(each.name.endswith("-conv") for each in (architecture, variant))
        }
        return model
    if not mismatches:
        resolve_name(name, list_architecture_names(), "architecture")
    for variant in _list_shortcut_variants(name):
        try:
            variant.load(checkpoint)
        except StateDictMismatchError:
            continue
        raise InputError(f"{mismatches[0]}. It does fit --model {variant.name}")
    raise mismatches[0]


def build_untrained_model(name: str, class_count: int, image_size: int, channel_count: int = 3) -> Model:
    """Build a randomly initialized model. If `name` is ambiguous, `image_size` selects the variant."""
    imagenet_architectures = (
        candidate
        for candidate in _find_architectures(name)
        if image_size >= 64 and candidate.get_imagenet_preprocessing
    )
    architecture = next(chain(imagenet_architectures, _find_architectures(name)))
    network = architecture.build(class_count, {})
    if channel_count == 1:
        _convert_to_one_channel(network)
    model = architecture.create_model(architecture.name, network, class_count)
    model.is_untrained = True
    return model


def list_architecture_names() -> list[str]:
    import torchvision.models

    timm_names = import_timm().list_models()
    torchvision_names = torchvision.models.list_models(torchvision.models)
    return list(dict.fromkeys([*CIFAR_ARCHITECTURES, *torchvision_names, *timm_names]))


def is_architecture(name: str) -> bool:
    return next(_find_architectures(name), None) is not None


def _list_shortcut_variants(name: str) -> list[Architecture]:
    """List the other variants of `name`, which differ only in their shortcut connections."""
    name = name.lower()
    family = [
        other for other in (*_SMALL_RESNETS, *_PREACT_RESNETS) if other.split("-")[0] == name.split("-")[0]
    ]
    return [next(_find_architectures(other)) for other in family if other != name]


def _find_architectures(name: str) -> Iterator[Architecture]:
    """Yield the architectures called `name`. torchvision and timm are slow to import, so they come last."""
    name = name.lower()
    if builder := _find_cifar_builder(name):
        yield Architecture(
            name, builder, lambda key: ".".join(_LAYER_ALIASES.get(part, part) for part in key.split("."))
        )
        if name not in _RESNET_DEPTHS:
            return
    import torchvision.models

    timm = import_timm()
    if name in torchvision.models.list_models(torchvision.models):
        yield Architecture(
            f"torchvision {name}",
            partial(_build_torchvision_network, name),
            str,
            partial(_get_torchvision_preprocessing, name),
        )
    if timm.is_model(name):
        yield create_timm_architecture(name)


def create_timm_architecture(name: str) -> Architecture:
    return Architecture(
        f"timm {name}",
        lambda class_count, weights: import_timm().create_model(name, num_classes=class_count),
        str,
        get_timm_preprocessing,
    )


def _find_cifar_builder(name: str) -> NetworkBuilder | None:
    if name in _SMALL_RESNETS:
        depth, shortcut = _SMALL_RESNETS[name]
        return lambda class_count, weights: SmallResNet(depth, class_count, shortcut)
    if name in _RESNET_DEPTHS:
        return lambda class_count, weights: ResNet(_RESNET_DEPTHS[name], class_count)
    if name in _COMPACT_NET_WIDTHS:
        return lambda class_count, weights: CompactNet(_COMPACT_NET_WIDTHS[name], class_count)
    if name in _PREACT_RESNETS:
        return lambda class_count, weights: PreActResNet18(
            class_count,
            has_final_norm=_has_matching_key(weights, r"bn\."),
            activates_shortcut=_PREACT_RESNETS[name],
        )
    if match := _WIDE_RESNET_PATTERN.fullmatch(name):
        depth, width = map(int, match.groups())
        if depth < 10 or (depth - 4) % 6 or not 1 <= width <= 20:
            raise InputError(
                f"{name}: a WideResNet's depth is 6n + 4, such as 28 or 34, and its width 1 to 20"
            )
        return lambda class_count, weights: WideResNet(
            depth, width, class_count, has_sub_block=_has_matching_key(weights, r"sub_block1\.")
        )
    return None


def _has_matching_key(weights: Weights, pattern: str) -> bool:
    return any(re.search(rf"(^|\.){pattern}", name) for name in weights)


def _build_torchvision_network(name: str, class_count: int, weights: Weights) -> Any:
    from torchvision.models import get_model

    if name in ("googlenet", "inception_v3"):
        return get_model(
            name,
            num_classes=class_count,
            aux_logits=_has_matching_key(weights, "(aux1|AuxLogits)"),
            init_weights=False,
            # torchvision enables this for its published ImageNet weights.
            transform_input=class_count == _IMAGENET_CLASS_COUNT,
        )
    return get_model(name, num_classes=class_count)


def _get_torchvision_preprocessing(name: str, network: nn.Module) -> tuple[Resize, Normalization]:
    """Return the preprocessing of torchvision's first weights for `name`, assumed for all checkpoints."""
    from torchvision.models import get_model_weights

    preprocessing = next(iter(get_model_weights(name))).transforms()
    resize = Resize.with_center_crop(
        preprocessing.resize_size[0], preprocessing.crop_size[0], preprocessing.interpolation.value
    )
    return resize, Normalization.from_statistics(preprocessing.mean, preprocessing.std)
