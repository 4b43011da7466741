"""Crops and flips, which train-gat applies by default only to data that is known to allow them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import caabench
from caabench.data.loading import load_data
from caabench.models.model_file import write_model_file
from caabench.models.resnets import SmallResNet
from caabench.storage.cards import ModelCard
from caabench.training import augmentation
from caabench.training.gat_recipes import GatOptions

FAST_OPTIONS = {"recipe": "standard", "suite": "hue", "precision": "float32", "epochs": 1, "validation": 4}


def read_augmentations():
    return json.loads(Path("runs/gat/training.json").read_text())["augmentation"]


def test_labels_that_depend_on_orientation_and_position_are_learned():
    labels = torch.arange(200) % 4
    images = torch.zeros(200, 3, 8, 8)
    images[torch.arange(200), :, :, torch.tensor([0, 1, 6, 7])[labels]] = 1
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    trained = caabench.train_gat(
        model, (images, labels), **FAST_OPTIONS | {"validation": 40, "batch_size": 8}
    )
    assert trained.best["clean_accuracy"] == 1


def test_the_models_benchmark_does_not_augment_the_users_data():
    write_model_file(
        Path("cifar.safetensors"), SmallResNet(8, 10, "conv"), ModelCard("resnet8-conv", "cifar10")
    )
    caabench.train_gat("cifar.safetensors", toys.data(8, height=32, width=32), **FAST_OPTIONS)
    assert read_augmentations() == []


def test_a_recognized_training_set_is_augmented(monkeypatch):
    data = toys.data(8)
    monkeypatch.setattr(
        "caabench.data.arrays.TRAINING_SETS_BY_FINGERPRINT", {load_data(data).fingerprint: "cifar10"}
    )
    caabench.train_gat(toys.small_cnn(), data, **FAST_OPTIONS)
    assert read_augmentations() == ["crop", "flip"]


@pytest.mark.parametrize(("benchmark", "expected"), [("imagenet", ["crop", "flip"]), ("svhn", ["crop"])])
def test_named_data_gets_the_augmentations_that_it_allows(benchmark, expected):
    assert GatOptions().get_augmentations(benchmark) == expected


def test_the_cifar10_training_arrays_are_recognized(shared):
    dataset = load_data(shared / "data" / "cifar10-train-25k.npz")
    assert (dataset.training_benchmark, dataset.benchmark) == ("cifar10", None)


@given(st.integers(0, 1000))
def test_a_crop_is_a_shift_of_at_most_the_margin(seed):
    images = torch.zeros(4, 3, 16, 24)
    images[:, :, 8, 12] = 1
    cropped = augmentation.crop_randomly(images, np.random.default_rng(seed), 1 / 8, "constant")
    indices = cropped[:, 0].nonzero()
    assert cropped.shape == images.shape and len(indices) == 4
    assert (indices[:, 1:] - torch.tensor([8, 12])).abs().max() <= 2
