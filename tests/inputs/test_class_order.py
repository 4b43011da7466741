"""Numbered class directories are read in the order that the model agrees with."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import caabench
from caabench import InputError
from caabench.data.loading import load_data
from caabench.evaluation.options import EvaluationOptions
from caabench.inputs.loading import load_inputs
from caabench.models.model_file import read_model_card

QUICK = {"suite": "hue", "attack": "fixed", "steps": 1, "precision": "float32"}
TRAINING = {"recipe": "standard", "suite": "contrast", "epochs": 1, "validation": 4, "precision": "float32"}


def write_directories(names, image_count=2):
    """The grey level of an image is ten times its directory's number."""
    for name in map(str, names):
        Path("images", name).mkdir(parents=True)
        for index in range(image_count):
            Image.new("L", (4, 4), 10 * int(name)).save(f"images/{name}/{index}.png")


class GreyLevelModel(nn.Module):
    """Output i stands for the directory `numbers[i]`."""

    def __init__(self, numbers):
        super().__init__()
        self.levels = nn.Parameter(10.0 * torch.tensor([int(number) for number in numbers]))

    def forward(self, images):
        return -(255 * images.mean((1, 2, 3))[:, None] - self.levels).abs()


@pytest.mark.parametrize(
    ("names", "output_numbers", "expected_order"),
    [
        (range(12), range(12), "numeric"),
        (range(12), sorted(range(12), key=str), "text"),
        (range(1, 13), range(1, 13), "numeric-from-1"),
        (range(1, 13), range(13), "numeric"),
        (range(1, 13), sorted(range(1, 13), key=str), "text"),
        ([f"{n:02}" for n in range(1, 13)], range(1, 13), "text"),
        ([2, 5, 10, 20], [2, 5, 10, 20], "numeric-sorted"),
        ([2, 5, 10, 20], range(21), "numeric"),
        ([2, 5, 11], sorted(range(12), key=str), "text-from-0"),
        ([2, 5, 11], sorted(range(1, 13), key=str), "text-from-1"),
    ],
)
def test_the_order_that_the_model_agrees_with_is_used_and_named(names, output_numbers, expected_order):
    write_directories(names, 3)
    with load_inputs(GreyLevelModel(output_numbers), "./images", EvaluationOptions(limit=1)) as inputs:
        images = inputs.dataset.load(ids := inputs.dataset.select())
        assert inputs.classifier.predict(images).tolist() == inputs.labels[ids].tolist()
        assert f"--class-order {expected_order} " in inputs.model.notes[0]


def test_a_run_records_its_order_and_verifies():
    write_directories(range(12))
    model = GreyLevelModel(ImageFolder("images").classes)
    report = caabench.evaluate(model, "./images", out="run", **QUICK | {"suite": "brightness"})
    assert (report.clean_accuracy, report.manifest.data.source["class_order"]) == (1, "text")
    assert "ImageFolder" in report.manifest.notes[0]
    verification = caabench.verify("run", model)
    assert verification.breaks and not verification.failures


def test_an_ambiguous_order_must_be_stated():
    write_directories(range(12))
    model = GreyLevelModel([0, 1, 5, 6, 7, 8, 9, 10, 11, 2, 3, 4])
    with pytest.raises(InputError, match=r"ImageFolder.*--class-order"):
        caabench.evaluate(model, "./images", **QUICK)
    report = caabench.evaluate(model, "./images", class_order="text", **QUICK)
    assert report.clean_accuracy == pytest.approx(2 / 12)
    with pytest.raises(InputError, match="does not map directories 0 to 11"):
        caabench.evaluate(model, "./images", class_order="numeric-from-1", **QUICK)
    with pytest.raises(InputError, match="needs numbered class directories"):
        load_data("demo", class_order="text")


def test_training_keeps_the_order_of_its_start_and_a_released_run_keeps_its_own():
    write_directories(range(12))
    model = GreyLevelModel(ImageFolder("images").classes)
    trained = caabench.train_gat(model, "./images", out="new", **TRAINING)
    assert (trained.best["clean_accuracy"], read_model_card(trained.path).class_order) == (1, "text")

    numeric = caabench.train_gat(model, "./images", out="old", class_order="numeric", **TRAINING)
    settings = json.loads(Path("old/training.json").read_text())
    del settings["class_order"], settings["exif"]
    Path("old/training.json").write_text(json.dumps(settings))
    assert caabench.train_gat(model, "./images", out="old", **TRAINING).best == numeric.best


def test_a_weak_model_file_is_evaluated_in_the_order_that_it_was_trained_with():
    write_directories(range(1, 13))
    trained = caabench.train_gat("resnet8", "./images", class_order="text", learning_rate=1e-9, **TRAINING)
    with load_inputs(trained.path, "./images", EvaluationOptions()) as inputs:
        assert inputs.labels.tolist() == ImageFolder("images").targets
