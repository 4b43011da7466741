"""Checkpoints that hold more than the network, or a network with one input channel."""

import pytest
import torch
from model_helpers import IMAGES, add_prefix, build_seeded, compute_logits
from torch import nn
from torch.optim.swa_utils import AveragedModel

from caabench import InputError
from caabench.models.loading import load_model
from caabench.models.resnets import SmallResNet

NETWORK = build_seeded(lambda: SmallResNet(8, 7, "pad-both"))
AVERAGE = SmallResNet(8, 7, "pad-both").eval()
WEIGHTS, AVERAGE_WEIGHTS = NETWORK.state_dict(), AVERAGE.state_dict()
MEAN, STD = torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), torch.tensor([0.5, 0.6, 0.7]).view(3, 1, 1)


def load_stored(stored, weights_key=None):
    torch.save(stored, "weights.pt")
    return load_model("resnet8", "weights.pt", weights_key=weights_key)


@pytest.mark.parametrize(
    ("stored", "ignored_key"),
    [
        ({"state_dict": add_prefix(WEIGHTS, "net.") | {"loss_fn.weight": torch.ones(7)}}, "loss_fn.weight"),
        (WEIGHTS | {"criterion.pos_weight": torch.ones(7)}, "criterion.pos_weight"),
        (add_prefix(WEIGHTS, "model.") | {"objective.weight": torch.ones(7)}, "objective.weight"),
        (AveragedModel(NETWORK).state_dict(), "n_averaged"),
        (WEIGHTS | {"total_ops": torch.ones(1), "conv1.total_params": torch.ones(1)}, "conv1.total_params"),
        (
            add_prefix(WEIGHTS, "a.") | add_prefix(SmallResNet(14, 7, "pad-both").state_dict(), "teacher."),
            "teacher.conv1.weight",
        ),
    ],
)
def test_keys_outside_the_network_are_ignored_and_reported(stored, ignored_key):
    model = load_stored(stored)
    assert torch.equal(compute_logits(model), NETWORK(IMAGES))
    assert ignored_key in " ".join(model.notes)


@pytest.mark.parametrize(
    ("prefix", "mean_key", "std_key"),
    [("1.", "0.mean", "0.std"), ("model.net.", "model.mu", "model.sigma"), ("", "pixel_mean", "pixel_std")],
)
def test_normalization_of_a_wrapper_is_applied(prefix, mean_key, std_key):
    model = load_stored(add_prefix(WEIGHTS, prefix) | {mean_key: MEAN, std_key: STD})
    torch.testing.assert_close(compute_logits(model), NETWORK((IMAGES - MEAN) / STD))


@pytest.mark.parametrize(
    ("stored", "weights_key"),
    [
        ({"state_dict": WEIGHTS, "state_dict_ema": AVERAGE_WEIGHTS}, "state_dict_ema"),
        ({"weights": WEIGHTS, "ema": {"module": AVERAGE_WEIGHTS}}, "ema"),
        (
            {
                "state_dict": add_prefix(WEIGHTS, "model.")
                | add_prefix(AveragedModel(AVERAGE).state_dict(), "ema.")
            },
            "ema",
        ),
        (add_prefix(AVERAGE_WEIGHTS, "model_ema.") | WEIGHTS, "model_ema"),
        ({"state_dict": WEIGHTS, "state_dict_ema": AVERAGE_WEIGHTS}, "ema"),
        ({"state_dict": add_prefix(WEIGHTS, "model.") | add_prefix(AVERAGE_WEIGHTS, "model_ema.")}, "ema"),
    ],
)
def test_one_of_several_weight_sets_is_reported_or_selected(stored, weights_key):
    model = load_stored(stored)
    assert torch.equal(compute_logits(model), NETWORK(IMAGES))
    (note,) = model.notes
    for key in (weights_key, note.rpartition("--weights-key ")[2]):
        model = load_stored(stored, key)
        assert torch.equal(compute_logits(model), AVERAGE(IMAGES))
        assert model.source["weights_key"] == key


@pytest.mark.parametrize(
    ("extra_entries", "expected_message"),
    [
        ({"head.weight": torch.ones(2, 7)}, "also holds head.weight.*--weights-key model"),
        ({"mean": MEAN}, "not one mean and one std"),
        ({"model.layer1.gain": torch.ones(1)}, "unexpected: layer1.gain"),
    ],
)
def test_entries_that_may_affect_the_prediction_are_rejected(extra_entries, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_stored(add_prefix(WEIGHTS, "model.") | extra_entries)


def test_unknown_weights_key_lists_the_stored_ones():
    with pytest.raises(InputError, match=r"no weights under --weights-key swa\. It has best, "):
        load_stored({"best": WEIGHTS}, "swa")


def test_architecture_takes_its_channel_count_from_the_weights():
    network = SmallResNet(8, 7, "pad-both").eval()
    network.conv1 = nn.Conv2d(1, 16, 3, padding=1, bias=False)
    model = load_stored(network.state_dict())
    assert model.channel_count == 1
    assert torch.equal(compute_logits(model, IMAGES[:, :1]), network(IMAGES[:, :1]))
