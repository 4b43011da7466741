import pytest
import torch
import toys
from attack_names import COMPOSITE_ATTACKS

import caabench

pytestmark = pytest.mark.usefixtures("device")


def make_grey_batch(levels):
    levels = torch.tensor(levels)
    return levels.view(-1, 1, 1, 1).expand(-1, 3, 6, 6), (levels > 0.5).long()


@pytest.mark.parametrize("attack", COMPOSITE_ATTACKS)
@pytest.mark.parametrize(
    ("suite", "min_attackable_level"),
    [
        ("brightness", 0.5 - 0.2),
        ("contrast", 0.5 / 1.3),
        ("linf", 0.5 - 8 / 255),
        ("brightness+linf", 0.5 - 0.2 - 8 / 255),
    ],
)
def test_attack_finds_the_analytic_worst_case(attack, suite, min_attackable_level):
    images, labels = make_grey_batch([min_attackable_level - 0.002, min_attackable_level + 0.002])
    outcome = caabench.attack(toys.BrighterThanHalf(), images, labels, suite=suite, attack=attack)
    assert outcome.robust.tolist() == [True, False]


@pytest.mark.parametrize(("attack", "suite"), [("strong", "3c"), ("strong", "full"), ("scheduled", "3c")])
def test_attack_finds_the_only_successful_order(attack, suite):
    """Only an order that ends with contrast scales both the brightness shift and the noise."""
    min_attackable_level = 0.5 / 1.3 - 0.2 - 8 / 255
    images, labels = make_grey_batch([min_attackable_level - 0.002, min_attackable_level + 0.002])
    options = {"restarts": 4} if attack == "scheduled" else {}
    outcome = caabench.attack(toys.BrighterThanHalf(), images, labels, suite=suite, attack=attack, **options)
    if suite == "3c":  # in `full`, saturation can brighten coloured noise a little further
        assert outcome.robust[0]
        assert outcome.witnesses[1][-1][0] == "contrast"
    assert not outcome.robust[1]


def test_fixed_attack_preserves_the_suite_order():
    images, labels = make_grey_batch([0.5 / 1.3 - 0.2 + 0.01])
    robust = [
        caabench.attack(toys.BrighterThanHalf(), images, labels, suite=suite, attack="fixed").robust.item()
        for suite in ("brightness+contrast", "contrast+brightness")
    ]
    assert robust == [False, True]


def build_linear_problem(classes):
    """For a linear model, the worst noise against each class is the sign of the weights' difference."""
    generator = torch.Generator().manual_seed(0)
    layer = torch.nn.Linear(192, classes).requires_grad_(False)
    layer.weight.copy_(torch.randn(classes, 192, generator=generator))
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model, images = torch.nn.Sequential(torch.nn.Flatten(), layer), 0.1 + 0.8 * toys.generate_images(24)
    logits = model(images)
    labels = logits.argmax(1)
    max_logit_changes = (layer.weight[None] - layer.weight[labels, None]).abs().sum(2) * 2 / 255
    return model, images, labels, (logits + max_logit_changes).argmax(1) == labels


@pytest.mark.parametrize(
    ("attack", "classes"),
    [
        ("strong", 10),
        ("strong", 2),
        pytest.param("autoattack", 10, marks=pytest.mark.slow),
        ("autoattack", 3),
    ],
)
def test_linf_outcomes_are_exact_on_a_linear_model(attack, classes):
    model, images, labels, robust = build_linear_problem(classes)
    model.requires_grad_(True)
    outcome = caabench.attack(model, images, labels, suite="linf", attack=attack, epsilon="2/255")
    assert 0 < robust.sum() < len(robust)
    assert outcome.robust.tolist() == robust.tolist()
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    has_deviation_note = any("not standard" in note for note in outcome.report.notes)
    assert has_deviation_note == (attack == "autoattack" and classes < 10)


def test_attack_returns_one_channel_examples_on_the_default_suite():
    network = toys.WrappedModel(
        lambda model, images: model(images.view(-1, 1, 6, 6)), toys.BrighterThanHalf()
    )
    outcome = caabench.attack(network, torch.full((2, 1, 6, 6), 0.45), [0, 0], effort="quick")
    assert outcome.images.shape == (2, 1, 6, 6)
    assert (outcome.images.mean((1, 2, 3)) > 0.5).all()
