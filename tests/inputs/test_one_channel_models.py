"""Models that take one channel, from detection to verification, reports and training."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import caabench
from caabench import InputError
from caabench.evaluation.options import EvaluationOptions
from caabench.filters.scorers import Discriminator
from caabench.inputs.loading import load_inputs

CHEAP_OPTIONS = {"attack": "fixed", "steps": 1, "precision": "float32"}
ACHROMATIC_COMPONENTS = ["rotation", "brightness", "contrast"]


def create_gray_cnn():
    """Return `small_cnn` with its first layer summed over channels, so both agree on gray images."""
    model = toys.small_cnn()
    convolution = nn.Conv2d(1, 8, 3, padding=1)
    convolution.weight.data, convolution.bias = model[0].weight.data.sum(1, keepdim=True), model[0].bias
    model[0] = convolution
    return model


def create_gray_data(count):
    images = toys.generate_images(count)[:, :1]
    with torch.no_grad():
        return images, create_gray_cnn()(images).argmax(1)


def get_channel_count(model, data):
    with load_inputs(model, data, EvaluationOptions()) as inputs:
        return inputs.channel_count


@pytest.mark.parametrize(
    ("model", "expected_count"),
    [
        (create_gray_cnn(), 1),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), 1),
        (toys.WrappedModel(lambda linear, x: linear(x.view(-1, 64)), nn.Linear(64, 10)), 1),
        (toys.WrappedModel(lambda network, x: network(x.repeat(1, 3, 1, 1))), 1),
        (toys.small_cnn(), 3),
        (toys.WrappedModel(lambda network, x: network(x - torch.zeros(1, 3, 1, 1))), 3),
    ],
    ids=["convolution", "flatten", "view", "repeat", "rgb", "broadcast"],
)
def test_channel_count_is_detected(model, expected_count):
    assert get_channel_count(model, create_gray_data(4)) == expected_count


def test_error_on_gray_data_gives_both_causes():
    with pytest.raises(InputError, match=r"\(2, 1, 8, 8\).*2x64.*\(2, 3, 8, 8\).*2x192"):
        get_channel_count(nn.Sequential(nn.Flatten(), nn.Linear(49, 10)), create_gray_data(4))


def test_color_data_is_converted_to_luma():
    images = toys.generate_images(20)
    luma = (images * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    with load_inputs(create_gray_cnn(), (images, torch.zeros(20).long()), EvaluationOptions()) as inputs:
        torch.testing.assert_close(inputs.dataset.load(np.arange(20)), luma)
        assert "converted to luma" in inputs.model.notes[-1]


def test_linf_accuracy_of_a_linear_model_is_exact(device):
    """The worst case of a linear model lowers its margin by epsilon times the L1 norm of its weights."""
    linear, epsilon = nn.Linear(64, 2, bias=False), 0.01
    images = 0.25 + torch.rand(40, 1, 8, 8) / 2
    weights = (linear.weight[1] - linear.weight[0]).detach()
    margins = (images - 0.5).flatten(1) @ weights
    model = toys.WrappedModel(lambda layer, x: layer((x - 0.5).flatten(1)), linear)
    outcome = caabench.attack(
        model, images, (margins > 0).long(), suite="linf", attack="fixed", epsilon=epsilon
    )
    assert outcome.images.shape == images.shape
    assert 0 < outcome.robust.sum() < 40
    assert torch.equal(outcome.robust, margins.abs() > epsilon * weights.abs().sum())


def test_groups_skip_color_suites():
    report = caabench.evaluate(create_gray_cnn(), create_gray_data(2), suite="three,ladder", **CHEAP_OPTIONS)
    assert {spec.suite: spec.components for spec in report.manifest.attack_specs} == {
        "3c": ["brightness", "contrast", "linf"],
        "semantic": ACHROMATIC_COMPONENTS,
        "full": [*ACHROMATIC_COMPONENTS, "linf"],
    }
    assert "hue and saturation do not apply" in report.notes[0]


@pytest.mark.parametrize(
    "options",
    [{"suite": "3a"}, {"suite": "single,hue"}, {"suite": "linf+saturation"}, {"intervals": {"Hue": (-1, 1)}}],
)
def test_named_color_components_are_rejected(options):
    with pytest.raises(InputError, match="does not apply: the model takes one channel"):
        caabench.evaluate(create_gray_cnn(), create_gray_data(2), **options)


def test_missing_mnist_normalization_is_detected_from_a_small_loss():
    # Raw pixels move the decision boundary from 0.13 to 0, which misclassifies 4% of these images.
    levels = torch.where(torch.arange(800) % 25 == 0, 0.05, (torch.arange(800) % 2).float())
    model = toys.WrappedModel(lambda _, x: torch.cat([-x.view(-1, 1) + 1e-3, x.view(-1, 1)], 1))
    with pytest.raises(InputError, match=r"95\.8% of 48 .* 100\.0% with --normalize mnist"):
        caabench.evaluate(model, (levels.view(-1, 1, 1, 1), (levels > 0.13).long()), suite="contrast")


def test_run_verifies_exports_and_is_not_compared_with_rgb(cli):
    images, labels = create_gray_data(8)
    np.savez("gray.npz", images=images[:, 0].numpy(), labels=labels.numpy())
    for name, model in (("gray", f"{__file__}:create_gray_cnn"), ("rgb", f"{toys.__file__}:small_cnn")):
        caabench.evaluate(model, "gray.npz", out=name, **CHEAP_OPTIONS)
    assert caabench.verify("gray")
    assert cli("report", "gray", "--export", "exported").status == 0
    with Path("exported/index.csv").open(encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    with Image.open(f"exported/{row['file']}") as exported:
        pixels = torch.from_numpy(np.array(exported)).view(1, 1, 8, 8) / 255
    assert create_gray_cnn()(pixels).argmax() == int(row["prediction"])

    cli("rank", "gray", "rgb").assert_rejected("image_channels (1 and 3)")
    cli("check", "gray", "--baseline", "rgb").assert_rejected("channel count (1, against 3)")
    assert "group 2 of 2" in cli("report", "gray", "rgb").out
    Path("both.csv").write_text(cli("report", "gray", "rgb", "--format", "csv").out)
    cli("rank", "both.csv").assert_rejected("image_channels (1 and 3)")


def test_gat_trains_on_the_applicable_components():
    options = {"epochs": 1, "validation": 2, "precision": "float32"}
    caabench.train_gat(create_gray_cnn(), create_gray_data(10), suite="semantic", out="run", **options)
    assert list(json.loads(Path("run/training.json").read_text())["threat_model"]) == ACHROMATIC_COMPONENTS
    with pytest.raises(InputError, match="3b does not apply"):
        caabench.train_gat(create_gray_cnn(), create_gray_data(10), suite="3b", out="other", **options)


def test_kde_filter_is_reloaded_for_a_one_channel_model():
    model, data = create_gray_cnn(), create_gray_data(300)
    trained = caabench.train_filter(data, model, kind="kde", out="filter")
    decision = caabench.Guarded(model, caabench.load_filter(trained.path, model))(data[0])
    assert 0.9 < (decision.classes == data[1]).float().mean() < 1


def test_discriminator_for_gray_data_has_one_channel():
    trained = caabench.train_filter(
        create_gray_data(300), epochs=1, steps=1, precision="float32", out="filter"
    )
    assert load_file(trained.path)["layers.0.weight"].shape[1] == 4  # the image and its three residuals


def test_discriminators_accept_both_channel_counts():
    gray, rgb = (Discriminator([4, 4], [1, 1], 1, True, count).eval() for count in (1, 3))
    images = torch.rand(5, 3, 8, 8)
    channel_scores = torch.stack([gray(channel) for channel in images.split(1, 1)])
    torch.testing.assert_close(gray(images), channel_scores.amax(0))
    torch.testing.assert_close(rgb(images[:, :1]), rgb(images[:, :1].repeat(1, 3, 1, 1)))
