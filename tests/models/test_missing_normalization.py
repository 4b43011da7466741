"""Detecting a model that is evaluated without its normalization."""

import pytest
import torch
import toys

import caabench
from caabench import InputError
from caabench.models.normalization import PRESETS


def test_small_accuracy_drop_from_missing_normalization_is_detected():
    # One image in eight is a dark grey that only the imagenet and cifar presets put above the boundary.
    levels = torch.tensor([0.47, *[0.9, 0.0] * 3, 0.9]).repeat(25)
    images = levels.view(-1, 1, 1, 1).expand(-1, 3, 150, 150)
    model = toys.WrappedModel(
        lambda _, x: toys.BrighterThanHalf()(torch.where(x < 0.3, x.clamp_max(0.1) * 9 + 0.45, x))
    )
    with pytest.raises(InputError, match=r"87\.5% of 200 .* 100\.0% with --normalize"):
        caabench.evaluate(model, (images, (levels > 0).long()), suite="contrast", attack="fixed", limit=2)


def test_missing_normalization_is_rejected_unless_explicit():
    data = toys.data(200, PRESETS["half"].wrap(toys.small_cnn(), torch.device("cpu")))
    options = {"suite": "contrast", "attack": "fixed"}
    with pytest.raises(InputError, match=r"100\.0% with --normalize half"):
        caabench.evaluate(toys.small_cnn(), data, **options)
    assert (
        caabench.evaluate(
            toys.small_cnn(), data, normalize="0.5,0.5,0.5/0.5,0.5,0.5", **options
        ).clean_accuracy
        == 1
    )
    assert (
        "--normalize half"
        in caabench.evaluate(toys.small_cnn(), data, normalize="none", **options).manifest.notes[0]
    )
