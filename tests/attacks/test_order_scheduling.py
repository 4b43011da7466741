import numpy as np
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from caabench.attacks.composite.ordering import apply_sinkhorn, compute_surrogate_images, solve_assignment
from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.intervals import build_components


@given(st.integers(2, 6), st.integers(0, 1000), st.sampled_from([1, 1e4]))
def test_sinkhorn_handles_large_inputs_and_assignment_is_a_permutation(size, seed, scale):
    z = apply_sinkhorn(scale * np.random.default_rng(seed).normal(size=(3, size, size)))
    np.testing.assert_allclose(z.sum(2), 1)
    assert (np.sort(solve_assignment(z)) == np.arange(size)).all()


def test_assignment_is_optimal_where_row_wise_argmax_collides():
    assert solve_assignment(np.array([[[0.6, 0.4], [0.9, 0.1]]])).tolist() == [[1, 0]]


@given(st.integers(2, 6), st.integers(0, 1000), st.sampled_from([0, 1, 30, 1e4]))
def test_assignment_equals_that_of_scipy_even_with_ties(size, seed, scale):
    z = apply_sinkhorn(scale * np.random.default_rng(seed).normal(size=(3, size, size)))
    expected = [linear_sum_assignment(matrix, maximize=True)[1] for matrix in z]
    np.testing.assert_array_equal(solve_assignment(z), expected)


def test_surrogate_gradient_matches_autograd_through_kornia():
    threat, random = ThreatModel(build_components(8 / 255, {}).values()), np.random.default_rng(0)
    images = toys.generate_images(3, 6, 6)
    noise, weights = torch.from_numpy(random.uniform(-0.03, 0.03, (2, *images.shape))).float()
    chains = Chains(np.zeros((3, 6), np.int64), threat.denormalize_values(random.random((3, 6))), noise)
    z = torch.from_numpy(random.dirichlet(np.ones(6), (3, 6))).float()
    actual, backward = compute_surrogate_images(threat, images, chains, z)
    actual_gradient, expected = backward(weights), images
    parameters = [*torch.from_numpy(chains.values).T[:5], noise]
    for position_weights in z.requires_grad_().unbind(1):
        outputs = [
            item.apply(expected, value) for item, value in zip(threat.components, parameters, strict=True)
        ]
        expected = torch.einsum("nk,knchw->nchw", position_weights, torch.stack(outputs))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        actual_gradient, torch.autograd.grad(expected, z, weights)[0], atol=1e-4, rtol=0
    )
