"""Batch norm is folded inside models that cannot be traced as a whole."""

import pytest
import torch
from torch import nn

from caabench.engine.classifier import Classifier
from caabench.engine.optimization import ModelOptimizer
from caabench.models.callables import CallableModule


class CheckedModel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.stages, self.first_layer_alias = nn.ModuleList([network]), network[0]

    def forward(self, images):
        if images.shape[1] != 3:
            raise ValueError("expected 3 channels")
        return self.stages[0](images)


def wrap_in_function(network):
    return CallableModule(lambda images: network(images) if len(images) else None)


@pytest.mark.parametrize("wrap", [CheckedModel, wrap_in_function])
@pytest.mark.parametrize("output_count", [1, 4])
def test_untraceable_model_is_folded_and_follows_its_weights(wrap, output_count):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()]
    network, images = nn.Sequential(*layers, nn.Linear(16, output_count)), torch.rand(8, 3, 4, 4)
    network[1].running_mean.normal_()
    classifier = Classifier(wrap(network).eval(), images)
    optimizer = ModelOptimizer(classifier, images)
    optimized = optimizer.optimize(keep_float32=True)
    assert "folded batch norm" in optimized.optimizations
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in optimized.module.modules())
    torch.testing.assert_close(optimized(images), classifier(images))
    network[1].running_var.uniform_(0.1, 3)
    optimizer.sync_weights(optimized)
    torch.testing.assert_close(optimized(images), classifier(images))
