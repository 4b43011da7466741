"""The optimizer of the fast recipes."""

import pytest
import torch
from torch import nn

from caabench.training.muon import RelativeMuon, orthogonalize_matrix
from caabench.training.optimizers import create_fast_schedule


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_orthogonalize_keeps_the_singular_vectors_and_equalizes_their_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    diagonal = left.T @ orthogonalize_matrix(left * torch.logspace(0, 2, 6) @ right) @ right.T
    torch.testing.assert_close(diagonal, diagonal.diag().diag(), atol=1e-3, rtol=0)
    torch.testing.assert_close(diagonal.diag(), torch.ones(6), atol=0.35, rtol=0)


def test_updates_are_parallel_to_those_of_torch():
    initial = torch.randn(8, 18)
    weight, reference = nn.Parameter(initial.view(8, 2, 3, 3).clone()), nn.Parameter(initial.clone())
    optimizers = [
        RelativeMuon([weight], 0.01, []),
        torch.optim.Muon([reference], weight_decay=0, momentum=0.9),
    ]
    for _ in range(4):
        reference.grad = torch.randn(8, 18)
        weight.grad = reference.grad.view_as(weight).clone()
        for optimizer in optimizers:
            optimizer.step()
    updates = [tensor.flatten() - initial.flatten() for tensor in (weight, reference)]
    assert torch.cosine_similarity(*updates, dim=0) > 0.995


def test_only_a_layer_before_batch_norm_keeps_its_norm():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1))
    weights = [network[0].weight, network[2].weight]
    initial_norms = [weight.detach().norm() for weight in weights]
    muon, _ = create_fast_schedule(1, 2, 0.1, keeps_norms=True).create_optimizers(network.eval(), 0.1)
    for weight in weights:
        weight.grad = -weight.detach()
    muon.step()
    ratios = [
        float(weight.detach().norm() / norm) for weight, norm in zip(weights, initial_norms, strict=True)
    ]
    assert ratios == [pytest.approx(1), pytest.approx(1.1, abs=0.035)]
