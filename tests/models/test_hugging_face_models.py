"""hf:DIRECTORY, against transformers' own pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import caabench
from caabench.inputs.loading import load_inputs
from caabench.inputs.options import InputOptions
from caabench.models.loading import load_model

CLASS_NAMES = ["cat", "dog"]
CONFIG = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "id2label": dict(enumerate(CLASS_NAMES))}
PROCESSORS = {
    "ConvNextImageProcessor": {"size": {"shortest_edge": 16}, "image_mean": [0.2, 0.4, 0.6]},
    "MobileViTImageProcessor": {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}},
    "EfficientNetImageProcessor": {"size": {"height": 16, "width": 24}, "rescale_offset": True},
}


def save_model(processor_name="ConvNextImageProcessor", model_class=None):
    torch.manual_seed(0)
    model_class = model_class or transformers.ResNetForImageClassification
    model_class(transformers.ResNetConfig(**CONFIG)).save_pretrained("saved")
    getattr(transformers, processor_name)(**PROCESSORS[processor_name]).save_pretrained("saved")


def save_images(height, width):
    paths = [Path("images", name, f"{index}.png") for name in CLASS_NAMES for index in range(2)]
    generator = np.random.default_rng(0)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return list(map(str, paths))


@pytest.mark.parametrize("processor_name", PROCESSORS)
@pytest.mark.parametrize("size", [(40, 30), (16, 16), (6, 6)])
def test_scores_equal_those_of_the_pipeline(processor_name, size):
    save_model(processor_name)
    results = transformers.pipeline("image-classification", "saved", device="cpu")(save_images(*size))
    expected = [[row["score"] for row in sorted(rows, key=lambda row: row["label"])] for rows in results]
    with load_inputs("hf:saved", "./images", InputOptions(device="cpu")) as inputs:
        logits = inputs.classifier.predict_float32(inputs.dataset.load(np.arange(4)))
        assert inputs.model.class_names == CLASS_NAMES
    torch.testing.assert_close(logits.softmax(1), torch.tensor(expected), atol=1e-6, rtol=0)


def test_run_verifies_from_another_working_directory(monkeypatch):
    save_model(), save_images(20, 20)
    caabench.evaluate("hf:saved", "./images", suite="contrast", attack="fixed", out="run")
    monkeypatch.chdir("images")
    assert caabench.verify("../run")


def test_model_without_a_trained_head_is_rejected():
    save_model(model_class=transformers.ResNetModel)
    with pytest.raises(caabench.InputError, match="missing weights: classifier"):
        load_model("hf:saved")


def test_custom_code_is_not_executed():
    save_model()
    Path("saved/custom.py").write_text("open('executed', 'w').close()\n")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForImageClassification": "custom.Model"}
    Path("saved/config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(caabench.InputError, match="custom code"):
        load_model("hf:saved")
    assert not Path("executed").exists()
