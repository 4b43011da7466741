"""train-gat --color-invariant: the layer is trained with, recorded and loaded again."""

import json
from pathlib import Path

import pytest
import torch
import toys
from gat_helpers import CNN, create_train_command
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms import Normalize

import caabench
from caabench.engine.search_model import SearchModel
from caabench.inputs.loading import load_inputs
from caabench.inputs.options import InputOptions
from caabench.models.model_file import read_model_card

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def train(cli):
    run_train_gat = create_train_command(cli)
    return lambda *arguments, **options: run_train_gat("--epochs", 1, "--suite", "hue", *arguments, **options)


def compute_logits(model, **options):
    with load_inputs(model, toys.data(8), InputOptions(**options)) as inputs:
        return inputs.classifier.predict_float32(inputs.sample)


@pytest.mark.parametrize("normalize", [None, "half"])
def test_evaluation_equals_the_documented_deployment(train, normalize):
    result = train("--color-invariant", "--normalize", "half")
    assert result.status == 0, result.err
    assert "caabench.ColorInvariant()" in result.err
    network = toys.small_cnn()
    network.load_state_dict(load_file("run/model.safetensors"))
    deployed = nn.Sequential(caabench.ColorInvariant(), Normalize(0.5, 0.5), network)
    logits = compute_logits(CNN, weights="run/model.safetensors", normalize=normalize)
    torch.testing.assert_close(logits, deployed(toys.data(8)[0]), atol=1e-3, rtol=1e-3)
    torch.save(deployed.state_dict(), "deployed.pt")
    torch.testing.assert_close(compute_logits(CNN, weights="deployed.pt", normalize="half"), logits)
    torch.testing.assert_close(
        compute_logits(CNN, weights="run/checkpoint.pt", weights_key="network"), logits
    )


def test_a_module_that_contains_the_layer_gets_no_second_one():
    model = nn.Sequential(caabench.ColorInvariant(), toys.small_cnn())
    trained = caabench.train_gat(model, toys.data(40), suite="hue", epochs=1, color_invariant=True)
    assert not read_model_card(trained.path).is_color_invariant


def test_the_bundled_model_is_attacked_through_its_own_gradients():
    data = toys.generate_images(8, 32, 32), torch.zeros(8, dtype=torch.int64)
    with load_inputs("gat-invariant-resnet20", data, InputOptions()) as inputs:
        search_model = SearchModel(inputs.classifier, inputs.sample, optimize=True)
        assert inputs.model.is_color_invariant
        assert search_model.surrogate_name is None
        assert "folded batch norm" in search_model.optimizations


def test_no_hue_breaks_the_model_and_further_training_keeps_the_layer(train):
    Path("gat.toml").write_text("color-invariant = true")
    assert train("--config", "gat.toml", model="compact-16").status == 0
    trained = caabench.train_gat("run/model.safetensors", toys.data(40), suite="hue", epochs=1, out="longer")
    assert read_model_card(trained.path).is_color_invariant
    images = toys.data(8)[0]
    labels = compute_logits(trained.path).argmax(1)
    report = caabench.evaluate(trained.path, (images, labels), suite="hue", attack="grid")
    assert report.worst_case["hue"].robust_accuracy == 1


def test_a_run_does_not_resume_with_the_other_input(train):
    assert train().status == 0
    assert not read_model_card(Path("run/model.safetensors")).is_color_invariant
    assert json.loads(Path("run/training.json").read_text())["color_invariant"] is None
    train("--color-invariant").assert_rejected("holds a run with another")
