"""`caabench.CompositeAttack` in a user's training loop."""

import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from caabench import CompositeAttack, InputError


def create_gray_images(*levels, channel_count=3):
    return torch.tensor(levels).view(-1, 1, 1, 1).expand(-1, channel_count, 8, 8).clone()


@pytest.mark.parametrize("attack", ["random", "scheduled", "fixed", "joint"])
def test_reaches_the_analytic_worst_case(attack, device):
    images = create_gray_images(0.4, 0.6).to(device)
    adversary = CompositeAttack(toys.BrighterThanHalf(), suite="brightness+linf", attack=attack, steps=4)
    shift = 0.2 + 8 / 255
    expected = create_gray_images(0.4 + shift, 0.6 - shift).to(device)
    torch.testing.assert_close(adversary(images, torch.tensor([0, 1])), expected)


@pytest.mark.parametrize("convert_logit", [lambda logit: logit, lambda logit: logit.sigmoid()[:, None]])
def test_attacks_a_one_channel_binary_model_with_float_labels(convert_logit):
    def model(images):
        assert images.shape[1] == 1
        return convert_logit(20 * (images.mean((1, 2, 3)) - 0.5))

    images, labels = create_gray_images(0.4, 0.6, channel_count=1), torch.tensor([[0.0], [1.0]])
    means = CompositeAttack(model, suite="full", steps=3)(images, labels).mean((1, 2, 3))
    assert means[0] > 0.6 and means[1] < 0.4
    with pytest.raises(InputError, match="one channel"):
        CompositeAttack(model, suite="hue")(images, labels)


def test_uses_the_current_weights():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    images, adversary = create_gray_images(0.5), CompositeAttack(model, suite="linf", epsilon=0.1, steps=2)
    for _ in range(2):
        weight = model[1].weight.detach()
        expected = images + 0.1 * (weight[1] - weight[0]).sign().view_as(images)
        torch.testing.assert_close(adversary(images, [0]), expected)
        nn.init.normal_(model[1].weight, std=0.1)


def test_leaves_the_model_the_batch_and_the_random_state_unchanged():
    model = nn.Sequential(toys.small_cnn(), nn.Dropout(), nn.BatchNorm1d(10)).train()
    model[2].eval()
    images, labels = toys.data(6)
    F.cross_entropy(model(images), labels).backward()
    model[2].bias.grad = None

    def capture_state():
        return {
            "weights": copy.deepcopy(model.state_dict()),
            "gradients": [None if p.grad is None else p.grad.clone() for p in model.parameters()],
            "flags": [m.training for m in model.modules()] + [p.requires_grad for p in model.parameters()],
            "random": [torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1].tolist()],
            "images": images.clone(),
        }

    expected = capture_state()
    adversarial = CompositeAttack(model, steps=2)(images, labels)
    torch.testing.assert_close(capture_state(), expected, rtol=0, atol=0)
    assert not adversarial.requires_grad and not list(Path().iterdir())


def test_draws_differ_between_calls_and_follow_the_seed():
    model, (images, labels) = toys.small_cnn(), toys.data(4)
    first, same, resumed = (CompositeAttack(model, suite="3b", steps=1, seed=seed) for seed in (5, 5, 6))
    first_result = first(images, labels)
    assert torch.equal(same(images, labels), first_result)
    assert not torch.equal(resumed(images, labels), first_result)
    resumed.load_state_dict(first.state_dict())
    second_result = first(images, labels)
    assert not torch.equal(second_result, first_result)
    assert torch.equal(resumed(images, labels), second_result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_runs_the_model_under_the_callers_autocast(dtype, device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2)).to(device)
    with torch.no_grad():  # so confident that the gradient of the loss underflows in float16
        model[1].weight[0], model[1].weight[1], model[1].bias[:] = 0.125, -0.125, 0
    output_dtypes, images = set(), create_gray_images(0.5).to(device)
    model.register_forward_hook(lambda module, inputs, output: output_dtypes.add(output.dtype))
    with torch.autocast(device.type, dtype):
        with torch.no_grad():
            adversarial = CompositeAttack(model, suite="linf", steps=2)(images, [0])
        model(adversarial).sum().backward()
    torch.testing.assert_close(adversarial, images - 8 / 255)
    assert output_dtypes == {dtype} and model[1].weight.grad is not None


def test_preserves_the_dtype_and_memory_format_in_inference_mode():
    model, (images, labels) = toys.small_cnn().double(), toys.data(4)
    with torch.inference_mode():
        images = images.to(torch.float64, memory_format=torch.channels_last)
        adversarial = CompositeAttack(model, steps=1)(images, labels)
    assert (adversarial.dtype, adversarial.stride()) == (images.dtype, images.stride())
    assert F.cross_entropy(model(adversarial), labels) > F.cross_entropy(model(images.clone()), labels)


def test_bypasses_distributed_data_parallel(monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, (images, labels) = toys.small_cnn().train(), toys.data(4)
        wrapped, forward_calls = DistributedDataParallel(model), []
        forward = DistributedDataParallel.forward
        monkeypatch.setattr(
            DistributedDataParallel, "forward", lambda *args: forward_calls.append(1) or forward(*args)
        )
        loss = F.cross_entropy(wrapped(images), labels)
        adversarial = CompositeAttack(nn.Sequential(wrapped), steps=1, seed=0)(images, labels)
        loss.backward()
        wrapped(adversarial).sum().backward()
    finally:
        dist.destroy_process_group()
    assert len(forward_calls) == 2 and not torch.equal(adversarial, images)


def test_moves_images_towards_their_targets():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())  # class i is the mean of channel i
    images, targets = create_gray_images(0.5, 0.5), torch.tensor([1, 2])
    adversarial = CompositeAttack(model, suite="linf", epsilon=0.1, steps=2)(images, [0, 0], targets)
    torch.testing.assert_close(model(adversarial), 0.4 + 0.2 * F.one_hot(targets, 3))


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"suite": "all"}, None, "one suite"),
        ({"attack": "strong"}, None, "random, scheduled"),
        ({"steps": 0}, None, "steps"),
        ({"epsilon": 8}, None, "8/255"),
        ({"seed": -1}, None, "seed"),
        ({}, lambda images, labels: (images * 4 - 2, labels), "normalized"),
        ({}, lambda images, labels: (images * torch.nan, labels), r"\[0, 1\]"),
        ({}, lambda images, labels: (images.byte(), labels), "floating-point"),
        ({}, lambda images, labels: (images.permute(0, 2, 3, 1), labels), "shape"),
        ({}, lambda images, labels: (images, labels + 10), "0 to 9"),
        ({}, lambda images, labels: (images, F.one_hot(labels, 10)), "shape"),
    ],
)
def test_rejects_invalid_input(options, change, message):
    with pytest.raises(InputError, match=message):
        adversary = CompositeAttack(toys.small_cnn(), **options)
        adversary(*change(*toys.data(2)))


def test_rejects_a_model_without_a_gradient():
    with pytest.raises(InputError, match="no gradient"):
        CompositeAttack(toys.WrappedModel(lambda model, images: model(images).detach()))(*toys.data(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_leaves_quantization_observers_unchanged():
    quantizer = torch.ao.quantization.FakeQuantize()
    images = torch.full((2, 3, 4, 4), 0.4)
    quantizer(images)
    expected = copy.deepcopy(quantizer.state_dict())
    CompositeAttack(nn.Sequential(quantizer, toys.BrighterThanHalf()), suite="brightness")(images, [0, 0])
    torch.testing.assert_close(quantizer.state_dict(), expected)
