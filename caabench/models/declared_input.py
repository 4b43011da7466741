"""Finds the normalization declared by a Hugging Face or timm submodule of a model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from caabench.models.normalization import IDENTITY_NORMALIZATION, Normalization

_CONFIG_NAME = "preprocessor_config.json"
_RAW_RANGE = (-0.25, 1.25)  # unnormalized pixels; a bicubic resize can overshoot [0, 1]
_HUB_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Declaration:
    source: str
    normalization: Normalization | None
    """None if the source cannot be read."""


def find_unapplied_declaration(network: nn.Module, images: Tensor) -> Declaration | None:
    """Return the normalization that a submodule declares, if `network` passes it raw [0, 1] pixels."""
    module = next((m for m in network.modules() if _get_timm_config(m) or _get_hub_name(m)), None)
    if module is None or not _receives_raw_pixels(network, module, images):
        return None
    if config := _get_timm_config(module):
        declaration = Declaration(
            "pretrained_cfg", Normalization.from_statistics(config["mean"], config["std"])
        )
    else:
        declaration = Declaration(_CONFIG_NAME, _read_preprocessor_config(_get_hub_name(module)))
    return None if declaration.normalization == IDENTITY_NORMALIZATION else declaration


def _get_timm_config(module: nn.Module) -> Mapping[str, Any] | None:
    config = getattr(module, "pretrained_cfg", None)
    return config if isinstance(config, Mapping) and config.get("mean") and config.get("std") else None


def _get_hub_name(module: nn.Module) -> str:
    """Return the repository id or directory that `from_pretrained` was given, or an empty string."""
    config = getattr(module, "config", None)
    return str(getattr(config, "name_or_path", None) or getattr(config, "_name_or_path", None) or "")


def _receives_raw_pixels(network: nn.Module, module: nn.Module, images: Tensor) -> bool:
    inputs: list[Tensor] = []

    def record_input(_: nn.Module, args: object, kwargs: object) -> None:
        inputs.extend(leaf.clone() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))

    # Also hook the first convolution: a wrapper that calls `forward_features` bypasses the hooks of `module`.
    stem = next((m for m in module.modules() if isinstance(m, nn.Conv2d) and m.in_channels == 3), module)
    with (
        torch.no_grad(),
        module.register_forward_pre_hook(record_input, with_kwargs=True),
        stem.register_forward_pre_hook(record_input, with_kwargs=True),
    ):
        network(images.clone())
    return bool(inputs) and all(_RAW_RANGE[0] <= x.min() and x.max() <= _RAW_RANGE[1] for x in inputs)


def _read_preprocessor_config(name: str) -> Normalization | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    with suppress(OSError, ValueError, TypeError, EntryNotFoundError):
        path: str | Path = Path(name, _CONFIG_NAME)
        if not Path(name).is_dir():
            # Loading a model does not fetch this file, so the cache may lack it.
            cached = try_to_load_from_cache(name, _CONFIG_NAME)
            is_cached = isinstance(cached, str)
            path = hf_hub_download(
                name, _CONFIG_NAME, etag_timeout=_HUB_TIMEOUT_SECONDS, local_files_only=is_cached
            )
        return _parse_preprocessor_config(json.loads(Path(path).read_bytes()))
    return None


def _parse_preprocessor_config(config: dict[str, Any]) -> Normalization:
    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    mean, std = 0, 1
    if config.get("do_normalize", True):
        mean, std = config.get("image_mean") or 0, config.get("image_std") or 1
    is_bgr = bool(config.get("do_flip_channel_order"))
    return Normalization.from_statistics(
        np.atleast_1d(mean) / scale, np.atleast_1d(std) / scale, is_bgr=is_bgr
    )
