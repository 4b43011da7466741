"""Loads timm's pretrained models and their preprocessing."""

import math
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from caabench.data.dataset import Resize
from caabench.errors import InputError, resolve_name
from caabench.models.normalization import Normalization
from caabench.runtime.downloads import count_download_time

_ROBUSTBENCH_TIMM_VERSION = "1.0.9"


def import_timm() -> Any:
    patch_pinned_timm()
    return import_module("timm")


@cache
def patch_pinned_timm() -> None:
    """Stub removed torch and huggingface_hub functions that the timm version pinned by robustbench imports.

    timm does not need them for inference.
    """
    if version("timm") != _ROBUSTBENCH_TIMM_VERSION:
        return
    import huggingface_hub

    for module, name in ((torch.jit, "interface"), (huggingface_hub, "repo_type_and_id_from_hf_id")):
        if not hasattr(module, name):
            setattr(module, name, lambda argument: argument)


def resolve_timm_name(name: str) -> str:
    timm = import_timm()
    return resolve_name(name, [*timm.list_models(), *timm.list_pretrained()], "timm model")


def get_timm_preprocessing(network: nn.Module) -> tuple[Resize, Normalization]:
    config = import_timm().data.resolve_model_data_config(network)
    image_size = config["input_size"][-1]
    shorter_side = math.floor(image_size / config["crop_pct"])
    resize = Resize.with_center_crop(
        shorter_side, image_size, config["interpolation"], squash=config["crop_mode"] == "squash"
    )
    return resize, Normalization.from_statistics(config["mean"], config["std"])


def get_timm_class_names(network: nn.Module) -> list[str] | None:
    """Return the class names of a pretrained network, if it is for ImageNet or one of its variants."""
    timm_data = import_timm().data
    if (subset := timm_data.infer_imagenet_subset(network)) is None:
        return None
    return list(timm_data.ImageNetInfo(subset).label_descriptions())


def load_pretrained_timm_network(name: str) -> nn.Module:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    timm = import_timm()
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.has_weights:
        raise InputError(f"timm has no pretrained weights for {name}. Give --weights")
    try:
        with count_download_time():
            network: nn.Module = timm.create_model(name, pretrained=True)
    except (OSError, HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise InputError(
            f"the weights of timm:{name} are missing and could not be downloaded ({type(error).__name__}). "
            f"Get model.safetensors from the Hugging Face repository {config.hf_hub_id or config.url} and "
            "give it as --weights. `--model demo` works offline."
        ) from error
    return network.eval()
