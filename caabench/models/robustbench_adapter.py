"""Patches that let the robustbench package import, and load checkpoints safely."""

import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from caabench.errors import InputError
from caabench.models.checkpoints import Weights, load_zoo_weights, read_downloaded_file
from caabench.models.safe_pickle import read_pickled_checkpoint
from caabench.models.timm_models import import_timm
from caabench.runtime import downloads


def require_robustbench(zoo_id: str) -> None:
    if find_spec("robustbench") is None:
        command = f"{shlex.quote(sys.executable)} -m pip install robustbench"
        raise InputError(f"{zoo_id} needs the extra caabench[robustbench]. Run: {command}")


def import_robustbench(name: str) -> Any:
    """Import `robustbench.<name>`, substituting pkg_resources (removed) and autoattack (not on PyPI)."""
    if "robustbench" not in sys.modules:
        import_timm()
        replacement_modules = {
            "pkg_resources": ModuleType("pkg_resources"),
            "autoattack": import_module("pyautoattack"),
            "autoattack.state": import_module("pyautoattack.state"),
        }
        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            for alias in replacement_modules.keys() - sys.modules.keys():
                sys.modules[alias] = replacement_modules[alias]
                stack.callback(sys.modules.pop, alias)
            import_module("robustbench")
    return import_module(f"robustbench.{name}")


def load_zoo_network(dataset: str, threat: str, name: str, directory: Path) -> nn.Module:
    """Call robustbench.load_model, patched to use our downloader, unpickler and strict key check."""
    utils = import_robustbench("utils")
    read_paths: list[Path] = []

    def read_file(path: str | Path, *args: object, **options: object) -> object:
        read_paths.append(Path(path))
        return read_downloaded_file(read_pickled_checkpoint, Path(path))

    def download(url: str, path: str | Path, *args: object, **options: object) -> None:
        downloads.download_file(url, Path(path), read_pickled_checkpoint)

    def load_weights(network: nn.Module, name: str, weights: Weights, dataset: object) -> nn.Module:
        load_zoo_weights(network, weights, f"{read_paths[-1]} does not fit {name}")
        return network

    with (
        patch.object(torch, "load", read_file),
        patch.object(torch.hub, "download_url_to_file", download),
        patch.object(
            utils,
            "download_gdrive_new",
            lambda id_, path: download(downloads.GOOGLE_DRIVE_URL.format(id_), path),
        ),
        patch.object(utils, "_safe_load_state_dict", load_weights),
        # Models that timm hosts are downloaded inside this call.
        patch.object(utils.timm, "create_model", downloads.count_download_time()(utils.timm.create_model)),
        suppress_build_side_effects(),
    ):
        network: nn.Module = utils.load_model(name, directory, dataset, threat)
    return network


def build_zoo_network(dataset: str, threat: str, name: str) -> nn.Module:
    """Build the network as robustbench.load_model does, without downloading weights."""
    import torchvision.models

    timm = import_timm()
    model_dicts, enums = import_robustbench("model_zoo").model_dicts, import_robustbench("model_zoo.enums")
    benchmark, timm_name = (
        enums.BenchmarkDataset(dataset),
        f"{name.replace('-', '_')}_{dataset}_{threat}".lower(),
    )
    original_resnet50 = torchvision.models.resnet50
    with (
        suppress_build_side_effects(),
        patch.object(
            torchvision.models, "resnet50", lambda pretrained=False, **options: original_resnet50(**options)
        ),
    ):
        if timm.is_model(timm_name):
            network = timm.create_model(
                timm_name, num_classes=import_robustbench("utils").DATASET_CLASSES[benchmark]
            )
        else:
            network = model_dicts[benchmark][enums.ThreatModel(threat)][name]["model"]()
    assert isinstance(network, nn.Module)
    return network


@contextmanager
def suppress_build_side_effects() -> Iterator[None]:
    """Suppress the prints, warnings and `.cuda()` calls of some robustbench constructors."""
    with (
        patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(sys.stderr),
    ):
        yield
