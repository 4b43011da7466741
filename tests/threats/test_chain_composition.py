import numpy as np
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

from caabench.threats.chains import NO_STEP, Chains, ThreatModel
from caabench.threats.intervals import build_components

FULL_THREAT = ThreatModel(build_components(8 / 255, {}).values())
image_sizes, seeds = st.integers(2, 12), st.integers(0, 2**16)


@given(image_sizes, image_sizes, seeds, st.booleans())
def test_each_row_matches_its_chain_applied_with_kornia(height, width, seed, exact):
    random = np.random.default_rng(seed)
    images = toys.generate_images(5, height, width, seed)
    order = random.random((5, 6)).argsort(1)
    order[np.arange(6) > random.integers(6, size=(5, 1))] = NO_STEP
    noise = torch.from_numpy(random.uniform(-0.03, 0.03, images.shape)).float()
    chains = Chains(order, FULL_THREAT.denormalize_values(random.random((5, 6))), noise)
    names, parameters = (
        list(toys.INTERVALS),
        [[*values[:5], noise[row]] for row, values in enumerate(chains.values.tolist())],
    )
    expected = [
        toys.replay(
            images[row], [(names[index], parameters[row][index]) for index in steps if index != NO_STEP]
        )
        for row, steps in enumerate(order)
    ]
    torch.testing.assert_close(
        FULL_THREAT.apply(images, chains, exact=exact), torch.stack(expected), atol=2e-5, rtol=0
    )


@given(seeds)
def test_gradients_match_autograd_through_kornia(seed):
    random, components = np.random.default_rng(seed), FULL_THREAT.components
    # Mid-range pixels avoid clipping, where the noise has a straight-through gradient.
    images, rows = 0.4 + 0.1 * toys.generate_images(2, 5, 7, seed), np.array([1, 0, 1])
    order = random.random((3, 6)).argsort(1)
    order[(random.random((3, 6)) < 0.3) | (order == 2) & (order.argsort(1)[:, 2:3] < 5)] = NO_STEP
    noise = torch.from_numpy(random.uniform(-0.03, 0.03, (3, 3, 5, 7))).float()
    chains = Chains(order, FULL_THREAT.denormalize_values(random.random((3, 6))), noise)
    weights = torch.from_numpy(random.normal(size=noise.shape)).float()
    actual = FULL_THREAT.compose(images, chains, rows, is_differentiable=True).backpropagate(weights)
    leaves = torch.tensor(chains.values, requires_grad=True), noise.clone().requires_grad_()
    loss = 0 * leaves[0].sum()
    for row, steps in enumerate(order):
        image = images[rows[row], None]
        for index in steps[steps != NO_STEP]:
            image = components[index].apply(
                image, leaves[1][row] if index == 5 else leaves[0][row, index, None]
            )
        loss = loss + (image * weights[row]).sum()
    expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
