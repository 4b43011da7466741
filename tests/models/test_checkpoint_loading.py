"""Reading checkpoints in common layouts, safely and strictly."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from model_helpers import IMAGES, add_prefix, build_seeded, compute_logits
from safetensors.torch import save_file

from caabench import InputError
from caabench.models.loading import load_model
from caabench.models.model_file import write_model_file
from caabench.models.normalization import PRESETS
from caabench.models.resnets import SmallResNet
from caabench.storage.cards import ModelCard

NETWORK = build_seeded(lambda: SmallResNet(8, 7, "pad-both"))
WEIGHTS = NETWORK.state_dict()
LAYOUTS = {
    "bare": WEIGHTS,
    "DataParallel": {"net": add_prefix(WEIGHTS, "module."), "epoch": 3},
    "compiled": {"model": add_prefix(WEIGHTS, "_orig_mod.")},
    "Lightning": {"state_dict": add_prefix(WEIGHTS, "backbone.")},
    "with a log": {"state_dict": WEIGHTS, "args": argparse.Namespace(rate=0.1), "log": np.arange(3.0)},
    "with an optimizer": {"model_state_dict": WEIGHTS, "optimizer": torch.optim.SGD(NETWORK.parameters())},
    "without counters": {name: tensor for name, tensor in WEIGHTS.items() if "tracked" not in name},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_zipped", [True, False])
def test_common_checkpoint_layouts_load(layout, is_zipped):
    torch.save(LAYOUTS[layout], "weights.pt", _use_new_zipfile_serialization=is_zipped)
    assert torch.equal(compute_logits(load_model("ResNet8", "weights.pt")), NETWORK(IMAGES))


def test_half_precision_safetensors_and_gpu_files_load(monkeypatch):
    save_file({name: tensor.half() for name, tensor in WEIGHTS.items()}, "half.safetensors")
    with monkeypatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(WEIGHTS, "gpu.pt")
    for file in ("half.safetensors", "gpu.pt"):
        torch.testing.assert_close(
            compute_logits(load_model("resnet8", file)), NETWORK(IMAGES), atol=1e-2, rtol=0
        )


def test_madrylab_and_gat_checkpoints_provide_normalization():
    mean, std = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), torch.tensor([0.5, 0.6, 0.7]).view(3, 1, 1)
    statistics = {"new_mean": mean, "new_std": std}
    madrylab_weights = add_prefix(WEIGHTS, "model.") | add_prefix(statistics, "normalizer.")
    torch.save(
        {"model": add_prefix(madrylab_weights | add_prefix(madrylab_weights, "attacker."), "module.")},
        "madrylab.pt",
    )
    torch.save({"state_dict": WEIGHTS, "best_acc1": torch.tensor(1.0), "normalizer": statistics}, "gat.pt")
    for file in ("madrylab.pt", "gat.pt"):
        torch.testing.assert_close(
            compute_logits(load_model("resnet8", file)), NETWORK((IMAGES - mean) / std)
        )


def test_checkpoint_code_is_not_executed():
    torch.save({"state_dict": WEIGHTS, "extra": toys.UnpicklingProbe()}, "trap.pt")
    assert torch.equal(compute_logits(load_model("resnet8", "trap.pt")), NETWORK(IMAGES))
    Path("zoo/cifar10/Linf").mkdir(parents=True)
    Path("trap.pt").rename("zoo/cifar10/Linf/Engstrom2019Robustness.pt")
    with pytest.raises(InputError, match="does not fit"):
        load_model("Madry", model_dir="zoo")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("stored", "expected_message"),
    [
        ({n: t for n, t in WEIGHTS.items() if n != "bn1.running_var"}, "missing: bn1.running_var"),
        (WEIGHTS | {"extra.weight": torch.ones(2)}, "unexpected: extra.weight"),
        (WEIGHTS | {"conv1.weight": torch.ones(16, 3, 5, 5)}, "wrong shape: conv1.weight"),
        (SmallResNet(8, 7, "conv").state_dict(), "does fit --model resnet8-conv"),
        ({"best": WEIGHTS, "last": WEIGHTS}, "several sets of weights"),
        (NETWORK, "whole pickled model"),
    ],
)
def test_mismatched_checkpoint_is_rejected(stored, expected_message):
    torch.save(stored, "weights.pt")
    with pytest.raises(InputError, match=expected_message):
        load_model("resnet8", "weights.pt")


@pytest.mark.parametrize("file_name", ["model.safetensors", "MODEL.SAFETENSORS"])
def test_stored_normalization_is_read_in_any_letter_case_of_the_suffix(file_name):
    write_model_file(Path(file_name), SmallResNet(8, 10, "conv"), ModelCard("resnet8-conv", "demo", "half"))
    assert load_model("resnet8-conv", file_name).normalization == PRESETS["half"]
