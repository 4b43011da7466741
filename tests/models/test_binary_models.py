"""Binary classifiers with one output."""

import pytest
import torch
import toys
from torch import nn

import caabench
from caabench.filters.scorers import remove_last_layer
from caabench.models.binary import adapt_binary_output

OPTIONS = {"suite": "contrast", "attack": "fixed", "precision": "float32"}
NETWORK = toys.small_cnn(1)
IMAGES = toys.generate_images(24)
LABELS = (NETWORK(IMAGES)[:, 0] > 0).long()


def append_zero_logit(logit):
    return torch.cat([torch.zeros_like(logit), logit], 1)


OUTPUT_FORMATS = {
    "logit": lambda logit: logit,
    "squeezed logit": lambda logit: logit.squeeze(),
    "probability": lambda logit: logit.sigmoid(),
    "squeezed in-place probability": lambda logit: logit.squeeze().sigmoid_(),
    "softmax column": lambda logit: append_zero_logit(logit).softmax(1)[:, 1],
    "computed probability": lambda logit: 1 / (1 + (-logit).exp()),
    "beside features": lambda logit: (logit.abs().expand(-1, 5), logit[:, 0].sigmoid()),
}


def get_predictions(model):
    outcomes = caabench.evaluate(model, (IMAGES, LABELS), **OPTIONS).outcomes
    return outcomes[["clean_prediction", "prediction"]].to_numpy().tolist()


@pytest.fixture(scope="module")
def expected_predictions():
    assert 0 < LABELS.sum() < len(LABELS)
    return get_predictions(toys.WrappedModel(lambda model, x: append_zero_logit(model(x)), NETWORK))


@pytest.mark.parametrize("name", OUTPUT_FORMATS)
def test_single_output_gives_the_result_of_two_logits(name, expected_predictions):
    model = toys.WrappedModel(lambda model, x: OUTPUT_FORMATS[name](model(x)), NETWORK)
    assert get_predictions(model) == expected_predictions


def test_exported_program_with_a_fixed_batch_size_returns_a_vector(expected_predictions):
    model = nn.Sequential(NETWORK, nn.Flatten(0), nn.Sigmoid())
    torch.export.save(torch.export.export(model, (IMAGES[:5],)), "model.pt2")
    assert get_predictions("model.pt2") == expected_predictions


@pytest.mark.parametrize("name", ["probability", "squeezed in-place probability", "softmax column"])
def test_saturated_probability_keeps_its_logit_and_gradient(name):
    model = toys.WrappedModel(lambda _, x: OUTPUT_FORMATS[name](100 * x[:, :1, 0, 0]))
    images = torch.full((2, 3, 4, 4), 0.75, requires_grad=True)
    logits = adapt_binary_output(model, images.detach())(images)
    assert logits.tolist() == [[0, 75]] * 2
    assert torch.autograd.grad(logits[0, 1], images)[0].sum() == 100


def test_kde_features_of_a_probability_model_are_those_before_its_last_layer():
    model = adapt_binary_output(nn.Sequential(NETWORK, nn.Sigmoid()), IMAGES)
    assert torch.equal(remove_last_layer(model, IMAGES)(IMAGES), NETWORK[:-1](IMAGES))


def test_guarded_probability_model_predicts_both_classes():
    accept_all = caabench.Filter(toys.WrappedModel(lambda _, x: x[:, 0, 0, 0]), 2)
    assert torch.equal(
        caabench.Guarded(nn.Sequential(NETWORK, nn.Sigmoid()), accept_all)(IMAGES).classes, LABELS
    )


def test_small_positive_output_of_a_linear_layer_is_a_logit():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1))
    nn.init.constant_(model[2].weight, 0.05), nn.init.constant_(model[2].bias, 0.1)
    assert adapt_binary_output(model, IMAGES)(IMAGES).argmax(1).all()


def test_presumed_probability_outside_the_unit_range_is_rejected():
    model = adapt_binary_output(toys.WrappedModel(lambda _, x: x.mean((1, 2, 3))), IMAGES)
    with pytest.raises(caabench.InputError, match="read as a probability"):
        model(IMAGES + 2)


def test_probability_model_is_trained():
    model = nn.Sequential(NETWORK, nn.Sigmoid())
    trained = caabench.train_gat(
        model, (IMAGES, LABELS), recipe="standard", suite="contrast", epochs=1, validation=4
    )
    assert trained.metrics[0]["clean_accuracy"] == 1
