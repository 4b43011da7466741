"""The attacks that generate training examples."""

import numpy as np
import pytest
import torch
import toys

from caabench.engine.classifier import Classifier
from caabench.engine.search_model import SearchModel
from caabench.inputs.loading import load_inputs
from caabench.models.resnets import SmallResNet
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_components
from caabench.training import adversaries
from caabench.training.fast_adversary import FastAdversary
from caabench.training.gat_objective import GatObjective
from caabench.training.gat_recipes import GatOptions
from caabench.training.objective import Batch

pytestmark = pytest.mark.usefixtures("device")


def create_adversary(adversary_class, threat, steps, model, images, labels):
    with load_inputs(model, (images, labels), GatOptions().input_options) as inputs:
        return adversary_class(threat, steps, WorkerGroup(), inputs), SearchModel(
            inputs.classifier, images, optimize=False
        )


def run_training_attack(adversary_class, names, model, images, labels, steps=3):
    threat = ThreatModel(
        component for name, component in build_components(8 / 255, {}).items() if name in names
    )
    adversary, search_model = create_adversary(adversary_class, threat, steps, model, images, labels)
    batch = Batch(np.arange(len(images)), images, (0, 0), progress_fraction=1)
    return adversary.attack(
        adversaries.TrainingQueryEngine(search_model, threat, images, labels, batch), batch
    )


def test_training_attack_does_not_stop_at_misclassification():
    images = torch.full((6, 3, 4, 4), 0.45)
    model, labels = toys.BrighterThanHalf(), np.zeros(6, np.int64)
    attacked = run_training_attack(
        adversaries.ShuffledCompPgd, ("brightness", "linf"), model, images, labels, steps=7
    )
    assert torch.allclose(attacked, images + 0.2 + 8 / 255)


@pytest.mark.parametrize(
    "adversary_class", [FastAdversary, adversaries.ShuffledCompPgd, adversaries.ScheduledCompPgd]
)
def test_training_attacks_stay_within_the_threat_model(adversary_class):
    images, labels = toys.data(16)
    attacked = run_training_attack(
        adversary_class, ("brightness", "linf"), toys.small_cnn(), images, labels.numpy()
    )
    assert 0.2 < (attacked - images).abs().max() <= 0.2 + 8 / 255 + 1e-6


@pytest.mark.parametrize("model", [toys.small_cnn, lambda: SmallResNet(8, 10, "conv").eval()])
def test_sync_weights_updates_the_search_model(model):
    network, images = model(), toys.generate_images(16)
    search_model = SearchModel(Classifier(network, images, 16), images, optimize=True)
    assert "folded batch norm" in search_model.optimizations
    for tensor in network.state_dict().values():
        tensor += 0.3 * torch.rand_like(tensor) * tensor.abs().mean() if tensor.is_floating_point() else 0
    expected, classes = network(images), torch.zeros(16, 2, dtype=torch.int64)
    stale = (search_model.search(images, classes, None)[0] - expected).abs().mean()
    search_model.sync_weights()
    assert (search_model.search(images, classes, None)[0] - expected).abs().mean() < 0.1 * stale


def test_fast_adversary_stores_the_worst_angle_and_negates_it_for_flipped_images():
    # A rotation fills one side of each corner with black, so one direction is worse than the other.
    def compute_corner_logits(_, images):
        difference = images[:, :, :4, :2].mean((1, 2, 3)) - images[:, :, :2, :4].mean((1, 2, 3))
        return torch.stack([-difference, difference], 1)

    images, labels = torch.ones(16, 3, 8, 8), np.zeros(16, np.int64)
    threat = ThreatModel([build_components(0, {})["rotation"]])
    model = toys.WrappedModel(compute_corner_logits)
    adversary, search_model = create_adversary(FastAdversary, threat, 1, model, images, labels)
    logits_by_direction = [
        float(model(toys.replay(images[0], [("rotation", d)])[None])[0, 1]) for d in (-10.0, 10.0)
    ]
    is_flipped = np.arange(16) % 2 == 1
    for step in range(25):
        batch = Batch(np.arange(16), images, (0, step), 1, is_flipped=is_flipped)
        adversary.attack(adversaries.TrainingQueryEngine(search_model, threat, images, labels, batch), batch)
    normalized_angles = adversary.state_dict()["worst"][:, 0, 0].numpy()
    assert (
        (normalized_angles > 0.5) == (is_flipped != (logits_by_direction[1] > logits_by_direction[0]))
    ).all()


@pytest.mark.parametrize(
    ("is_trained", "progress_fraction", "expected_epsilon"),
    [(True, 0, 8), (False, 0, 0), (False, 0.4, 4), (False, 1, 8)],
)
def test_epsilon_is_ramped_up_only_for_an_untrained_model(is_trained, progress_fraction, expected_epsilon):
    images, labels = toys.data(20)
    options = GatOptions(suite="linf", augment="none")
    data = images, labels if is_trained else (labels + 1) % 10
    with load_inputs(toys.small_cnn(), data, options.input_options, for_training=True) as inputs:
        objective = GatObjective(inputs, options, 20, np.arange(2), WorkerGroup())
        attacked, _, natural = objective.generate_examples(
            Batch(np.arange(20), images, (0, 0), progress_fraction)
        )
    assert 255 * float((attacked - natural).abs().max()) == pytest.approx(expected_epsilon, abs=1e-3)


@pytest.mark.parametrize(("min_noise", "expected_fraction"), [(None, 0.3), (0.5, 0.5), (1, 1)])
def test_min_noise_bounds_the_noise_of_misclassified_images(min_noise, expected_fraction):
    images, labels = toys.data(20)
    options = GatOptions(
        suite="brightness+linf", intervals={"brightness": (-1e-6, 1e-6)}, min_noise=min_noise
    )
    labels[:8] = (labels[:8] + 1) % 10
    with load_inputs(toys.small_cnn(), (images, labels), options.input_options, for_training=True) as inputs:
        objective = GatObjective(inputs, options, 8, np.arange(2), WorkerGroup())
        batch = Batch(np.arange(8), images[:8].to(inputs.sample.device), (0, 0), progress_fraction=1)
        attacked, _, natural = objective.generate_examples(batch)
    fractions = (attacked - natural).abs().amax((1, 2, 3)) * 255 / 8
    assert float(fractions.median()) == pytest.approx(expected_fraction, abs=1e-3)
