"""Recovery from out-of-memory errors, batch sizes and device memory."""

import gc

import numpy as np
import pytest
import torch
import toys
from evaluation_helpers import (
    OPTIONS,
    get_robust_flags,
)
from evaluation_helpers import expected_outcomes as expected_outcomes
from evaluation_helpers import small_chunks as small_chunks
from torch import nn

import caabench
from caabench.engine.attack_state import AttackState
from caabench.engine.classifier import Classifier
from caabench.runtime.batching import call_with_padded_batch
from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.intervals import build_components

pytestmark = pytest.mark.usefixtures("device")


def test_attack_state_is_freed_without_the_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        caabench.evaluate(toys.small_cnn(), toys.data(8), **OPTIONS)
        assert not [instance for instance in gc.get_objects() if type(instance) is AttackState]
    finally:
        gc.enable()


def build_memory_limited_model(max_batch_size, error):
    def call(model, images):
        if len(images) > max_batch_size:
            raise error
        return model(images)

    return toys.WrappedModel(call)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes"),
        MemoryError(),
    ],
)
@pytest.mark.parametrize("max_batch_size", [3, 20])
def test_oom_error_reduces_the_batch_size(expected_outcomes, error, max_batch_size):
    report = caabench.evaluate(build_memory_limited_model(max_batch_size, error), toys.data(40), **OPTIONS)
    assert get_robust_flags(report.outcomes) == get_robust_flags(expected_outcomes)


def test_oom_error_outside_the_model_splits_the_chunk(monkeypatch, expected_outcomes):
    def compose(threat, images, *rest, original=ThreatModel.compose, **options):
        if len(images) > 12:
            torch.empty(2**60, dtype=torch.uint8)  # torch's own error
        return original(threat, images, *rest, **options)

    monkeypatch.setattr(ThreatModel, "compose", compose)
    report = caabench.evaluate(
        toys.small_cnn(), toys.data(40), progress=(listener := toys.MessageRecorder()), **OPTIONS
    )
    assert get_robust_flags(report.outcomes) == get_robust_flags(expected_outcomes)
    assert any("the batch size is now" in text for text in listener.messages)


def test_oom_error_in_the_gradient_pass_is_raised():
    def call(model, images):
        if images.requires_grad:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(images)

    with pytest.raises(MemoryError, match="even with one image"):
        caabench.evaluate(toys.WrappedModel(call), toys.data(4))


def test_a_model_with_large_activations_gets_a_small_batch():
    # Two activations of 16 MiB and a little more are kept for an image, so 1 GiB holds 31.
    layers = [nn.Conv2d(3, 4096, 1), nn.Sigmoid(), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    sample = toys.generate_images(2, 32, 32)
    assert Classifier(nn.Sequential(*layers), sample).batch_size == 16
    assert Classifier(toys.small_cnn(), sample).batch_size == 128


def test_an_accelerator_sees_few_batch_shapes():
    shapes = set()
    for count in range(1, 513):
        images = torch.empty(count, 3, 2, 2, device="meta")
        assert (
            len(call_with_padded_batch(lambda batch: shapes.add(len(batch)) or batch, images, 512)) == count
        )
    assert shapes == {16, 32, 64, 128, 256, 512}


def test_a_chain_and_its_gradient_never_read_from_the_device():
    """A meta tensor has no values, so any read raises."""
    threat, random = ThreatModel(build_components(8 / 255, {}).values()), np.random.default_rng(0)
    images = torch.empty(9, 3, 8, 8, device="meta")
    noise = torch.empty_like(images)
    chains = Chains(random.random((9, 6)).argsort(1), threat.denormalize_values(random.random((9, 6))), noise)
    assert (
        threat.compose(images, chains, is_differentiable=True).backpropagate(images)[1].shape == images.shape
    )
