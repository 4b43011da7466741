"""Optimizers and learning rate schedules: SGD for the published recipes, Muon for the fast recipe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from caabench.engine.batch_norm_folding import find_foldable_layers
from caabench.training.muon import RelativeMuon

_ADAM_LEARNING_RATE = 3e-3


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int
    learning_rate: float
    create_optimizers: Callable[[nn.Module, float], list[Optimizer]]
    get_learning_rate_factor: Callable[[float], float]
    """Maps the completed fraction of the run to a fraction of the peak learning rate."""

    def scale_learning_rate(self, batch_size: int) -> float:
        """Reduce the learning rate for a batch smaller than the recipe's, whose gradient is noisier."""
        return self.learning_rate * math.sqrt(min(batch_size / self.batch_size, 1))


def create_fast_schedule(
    epochs: int, batch_size: int, learning_rate: float, *, keeps_norms: bool = False
) -> Schedule:
    """Return a schedule with a short warm-up and a linear decay to zero.

    With `keeps_norms`, each weight that is followed by batch norm keeps its norm.
    """
    return Schedule(
        epochs,
        batch_size,
        learning_rate,
        partial(_create_muon_and_adam, default_learning_rate=learning_rate, keeps_norms=keeps_norms),
        lambda progress: min(compute_warmup_factor(progress, 0.05), (1 - progress) / 0.95),
    )


def create_sgd(network: nn.Module, learning_rate: float) -> list[Optimizer]:
    return [SGD(_get_trainable_parameters(network), learning_rate, momentum=0.9, weight_decay=2e-4)]


def _create_muon_and_adam(
    network: nn.Module, learning_rate: float, default_learning_rate: float, keeps_norms: bool
) -> list[Optimizer]:
    """Return Muon for the hidden weight matrices and convolution kernels, and Adam for the rest."""
    hidden_layers = [m for m in network.modules() if isinstance(m, nn.Conv2d | nn.Linear)][:-1]
    # Depthwise kernels are too small to orthogonalize. An all-zero matrix (RMS 0) would never be updated.
    matrix_ids = {id(m.weight) for m in hidden_layers if m.weight.shape[1] > 1 and m.weight.any()}
    matrices = [weight for weight in _get_trainable_parameters(network) if id(weight) in matrix_ids]
    adam_weights = [weight for weight in _get_trainable_parameters(network) if id(weight) not in matrix_ids]
    normalized_layers = find_foldable_layers(network) if keeps_norms else {}
    scale_invariant_weights = [weight for layer in normalized_layers for weight in layer.parameters()]
    return [
        *([RelativeMuon(matrices, learning_rate, scale_invariant_weights)] if matrices else []),
        *(
            [AdamW(adam_weights, _ADAM_LEARNING_RATE * learning_rate / default_learning_rate, weight_decay=0)]
            if adam_weights
            else []
        ),
    ]


def _get_trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad]


def compute_warmup_factor(progress_fraction: float, warmup_fraction: float) -> float:
    """Rise linearly to 1, from just above zero so that a run of one step still updates the weights."""
    return min(progress_fraction / warmup_fraction + 0.02, 1)
