"""The losses, schedules and model selection of train-gat."""

import math

import pytest
import torch
import toys
from gat_helpers import are_weights_equal
from safetensors.torch import load_file

import caabench
from caabench.training.gat_objective import compute_trades_loss
from caabench.training.gat_recipes import RECIPES

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("clean", "robust", "best"),
    [
        ([0.8, 0.8, 0.8], [0.1, 0.5, 0.2], 2),
        ([0.8, 0.8, 0.8], [0.5, 0.48, 0.42], 2),  # the standard error is 0.05
        ([0.12, 0.5, 0.7], [0.1, 0.01, 0.02], 3),  # it starts by predicting one class
        ([0.7, 0.7, 0.1], [0.01, 0.02, 0.1], 2),  # it collapses to one class
    ],
)
def test_the_result_is_the_best_validation_not_the_last(monkeypatch, clean, robust, best):
    assert train_with_scripted_metrics(monkeypatch, clean, robust, torch.arange(140) % 10) == (best, False)


@pytest.mark.parametrize(
    ("minority_period", "clean", "robust", "best", "warns"),
    [
        (5, [0.8, 0.95, 0.94], [0.8, 0.3, 0.4], 3, False),
        (2, [0.88, 0.9, 0.5], [0.1, 0.1, 0.5], 2, False),
        (2, [0.5, 0.5, 0.5], [0.5, 0.5, 0.5], 3, True),
    ],
)
def test_majority_class_predictor_is_not_selected(monkeypatch, minority_period, clean, robust, best, warns):
    labels = (torch.arange(140) % minority_period == 0).long()
    assert train_with_scripted_metrics(monkeypatch, clean, robust, labels) == (best, warns)


def train_with_scripted_metrics(monkeypatch, clean, robust, labels):
    """Return the best epoch for these validation accuracies, and whether a collapse warning was issued."""
    scores, weights_by_epoch = zip([0.9, *clean], [0.9, *robust], strict=True), []

    def validate(objective):
        weights_by_epoch.append(
            {name: tensor.clone() for name, tensor in objective.network.state_dict().items()}
        )
        return dict(zip(("clean_accuracy", "robust_accuracy"), next(scores), strict=True))

    monkeypatch.setattr("caabench.training.gat_objective.GatObjective.validate", validate)
    options = {
        "epochs": 3,
        "validation": 100,
        "normalize": "none",
        "progress": (progress := toys.MessageRecorder()),
    }
    trained = caabench.train_gat(toys.small_cnn(), (toys.generate_images(140), labels), **options)
    assert are_weights_equal(load_file(trained.path), weights_by_epoch[int(trained.best["epoch"])])
    return trained.best["epoch"], any("one class" in text for text in progress.messages)


def test_schedules_match_the_paper():
    cifar, imagenet = (RECIPES["gat-f"].get_schedule(name) for name in ("cifar10", "imagenet"))
    assert (cifar.epochs, cifar.batch_size, cifar.scale_learning_rate(2048)) == (150, 2048, 0.1)
    assert (imagenet.epochs, imagenet.batch_size, imagenet.scale_learning_rate(1536)) == (100, 1536, 0.1)
    assert [cifar.get_learning_rate_factor(epoch / 150) for epoch in (5, 10, 80, 150)] == pytest.approx(
        [0.52, 1, 0.1, 0.01]
    )
    assert [imagenet.get_learning_rate_factor(epoch / 100) for epoch in (5, 29, 31, 61, 91)] == pytest.approx(
        [1, 1, 0.1, 0.01, 0.001]
    )


def test_trades_loss_matches_its_formula():
    natural, attacked = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[0.5, 0.5]]).log()
    expected = -math.log(0.8) + 6 * (0.8 * math.log(0.8 / 0.5) + 0.2 * math.log(0.2 / 0.5))
    assert float(compute_trades_loss(natural, attacked, torch.tensor([0]), 6)) == pytest.approx(expected)
