"""`caabench.attack` with `target_labels`."""

import pytest
import torch
import toys
from attack_names import COMPOSITE_ATTACKS
from torch import nn

import caabench


def create_problem():
    """Class i is the mean of channel i. A target is reachable if it is within 2 * 0.05 of the top class."""
    means = torch.tensor(
        [
            [0.50, 0.49, 0.42],  # reachable, though class 1 is nearer
            [0.50, 0.49, 0.38],  # not reachable, though class 1 is
            [0.44, 0.50, 0.43],  # misclassified, and reachable
            [0.44, 0.43, 0.50],  # the clean image has the target class
        ]
    )
    images = means[..., None, None].expand(-1, -1, 4, 4).clone()
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), images, torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize("attack", ["strong", "random", "joint", "pgd", "cw", "square"])
def test_reaches_exactly_the_reachable_targets(attack):
    model, images, labels = create_problem()
    options = {"steps": 200} if attack == "square" else {}
    outcome = caabench.attack(
        model, images, labels, suite="linf", attack=attack, epsilon=0.05, target_labels=2, **options
    )
    assert outcome.reached_target.tolist() == [True, False, True, True]
    assert outcome.robust.tolist() == [False, True, False, False]
    assert [witness is not None for witness in outcome.witnesses] == [True, False, True, False]
    assert outcome.predictions.tolist() == model(outcome.images).argmax(1).tolist() == [2, 0, 2, 2]
    assert any("targeted" in note for note in outcome.report.notes)


@pytest.mark.parametrize("attack", COMPOSITE_ATTACKS)
def test_composite_witnesses_replay_to_their_targets(attack, device):
    model, (images, labels) = toys.small_cnn(), toys.data(6)
    targets = model(images).topk(3).indices[:, 2]
    options = {"effort": "quick"} if attack == "strong" else {"steps": 3}
    outcome = caabench.attack(
        model, images, labels, suite="3b", attack=attack, target_labels=targets, **options
    )
    assert outcome.reached_target.any()
    for image, witness, target, has_reached in zip(
        images, outcome.witnesses, targets, outcome.reached_target, strict=True
    ):
        assert (model(toys.replay(image, witness or [])[None]).argmax() == target) == has_reached


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_labels": 0}, "differ from labels"),
        ({"target_labels": 3}, "0 to 2"),
        ({"target_labels": [1, 1]}, r"shape \(4,\)"),
        ({"target_labels": [1, 1, 1, 1.5]}, "1.5"),
        ({"target_labels": 1, "attack": "autoattack"}, "does not take target_labels"),
        ({"target_labels": 1, "filter": "demo"}, "filter"),
    ],
)
def test_rejects_invalid_targets(options, message):
    with pytest.raises(caabench.InputError, match=message):
        caabench.attack(*create_problem(), suite="linf", **options)
