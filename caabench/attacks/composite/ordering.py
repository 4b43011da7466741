"""Component ordering: fixed, random, or the order scheduling of Hsiung et al. (2023), Section 3.1.

The paper is "Towards Compositional Adversarial Robustness"; equation numbers refer to it.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import permutations

import numpy as np
import scipy  # loads scipy.optimize on first use
import torch
from numpy.typing import NDArray
from torch import Tensor

from caabench.engine.query_engine import QueryEngine
from caabench.runtime.arrays import FloatArray, IntArray
from caabench.runtime.tensors import take_rows, to_device
from caabench.threats.chains import Chains, ThreatModel

Matrices = NDArray[np.float64]

_SINKHORN_ITERATIONS = 20
_MAX_ENUMERATED_WEIGHTS = 2**14  # matrices times permutations
_TIE_TOLERANCE = 1e-12


class FixedOrder:
    """Applies the components in the suite's order."""

    def __init__(self, engine: QueryEngine) -> None:
        self.engine = engine

    def choose_order(self, rows: IntArray, chains: Chains) -> IntArray:
        """Return the component indices for the next round, with shape (len(rows), components)."""
        return np.tile(np.arange(len(self.engine.state.threat)), (len(rows), 1))


class RandomOrder(FixedOrder):
    """Draws a random permutation for each image and round."""

    def choose_order(self, rows: IntArray, chains: Chains) -> IntArray:
        return self.engine.state.draw_uniform(rows, len(self.engine.state.threat)).argsort(1)


class ScheduledOrder(FixedOrder):
    """Learns a doubly stochastic matrix Z for each image: Z[i, j] weighs component j at position i."""

    def __init__(self, engine: QueryEngine) -> None:
        super().__init__(engine)
        size, rows = len(engine.state.threat), engine.state.get_active_rows()
        self._z = np.zeros((len(engine.state), size, size))
        self._z[rows] = initialize_schedule(self._draw_uniform(rows))

    def choose_order(self, rows: IntArray, chains: Chains) -> IntArray:
        gradients = compute_schedule_gradients(self.engine, rows, chains, self._z[rows])
        self._z[rows], order = update_schedule(
            self._z[rows],
            gradients,
            chains.order[rows],
            lambda unchanged_rows: self._draw_uniform(rows[unchanged_rows]),
        )
        return order

    def _draw_uniform(self, rows: IntArray) -> FloatArray:
        return self.engine.state.draw_uniform(rows, *self._z.shape[1:])


def initialize_schedule(uniform: FloatArray) -> Matrices:
    return apply_sinkhorn(np.log(_make_positive(uniform)))


def update_schedule(
    z: Matrices, gradients: Matrices, previous_order: IntArray, uniform: Callable[[IntArray], FloatArray]
) -> tuple[Matrices, IntArray]:
    """Update Z and derive the order (Equations 4 and 5), perturbing Z until the order changes."""
    z = apply_sinkhorn(z + gradients)
    order = solve_assignment(z)
    while len(unchanged_rows := np.flatnonzero((order == previous_order).all(1))):
        # The gradient is omitted, because for a single image it can be much larger than the Gaussian term.
        gaussian = torch.special.ndtri(torch.from_numpy(_make_positive(uniform(unchanged_rows)))).numpy()
        z[unchanged_rows] = apply_sinkhorn(z[unchanged_rows] + 2 * gaussian)
        order[unchanged_rows] = solve_assignment(z[unchanged_rows])
    return z, order


def compute_schedule_gradients(engine: QueryEngine, rows: IntArray, chains: Chains, z: Matrices) -> Matrices:
    """Return the gradient of the loss with respect to `z`, which has one matrix for each of `rows`."""
    gradients = []
    # Blocks are half a batch, because the backward pass needs dozens of copies of each image.
    for block in engine.split_into_blocks(len(rows), batches=0.5):
        images = take_rows(engine.state.images, rows[block])
        weights = to_device(z[block].astype(np.float32), images)
        blend, backward = compute_surrogate_images(engine.state.threat, images, chains[rows[block]], weights)
        gradients.append(backward(engine.compute_input_gradients(rows[block], blend)))
    return torch.cat(gradients).nan_to_num(0, 0, 0).cpu().numpy().astype(float)


def _make_positive(uniform: FloatArray) -> Matrices:
    return np.asarray(uniform.astype(float) + 2**-25)


def compute_surrogate_images(
    threat: ThreatModel, images: Tensor, chains: Chains, z: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """At each position, sum all components' outputs weighted by that row of `z` (Equation 3).

    Returns the images, and a function from their gradient to that of `z`.
    """
    parameters = list(to_device(chains.values.T, images))
    if threat.noise_index is not None and chains.noise is not None:
        parameters[threat.noise_index] = chains.noise
    weights, positions = z.permute(1, 2, 0)[..., None, None, None], []
    for position_weights in weights:
        steps, blend = [], torch.zeros_like(images)
        for component, parameter, weight in zip(threat.components, parameters, position_weights, strict=True):
            output = torch.empty_like(images)
            steps.append((output, component.apply_fused(images, parameter, output), weight))
            blend.addcmul_(output, weight)
        images = blend
        positions.append(steps)

    def backward(gradient: Tensor) -> Tensor:
        z_gradient, scratch = torch.empty_like(z), torch.empty_like(gradient)
        for position in reversed(range(len(positions))):
            input_gradient = torch.zeros_like(gradient)
            for index, (output, step_backward, weight) in enumerate(positions.pop()):
                z_gradient[:, position, index] = output.mul_(gradient).sum((1, 2, 3))
                if position:
                    step_backward(gradient, scratch)
                    input_gradient.addcmul_(scratch, weight)
            gradient = input_gradient
        return z_gradient

    return images, backward


def apply_sinkhorn(log_weights: Matrices) -> Matrices:
    """Normalize exp(log_weights) by columns and rows alternately.

    The first iteration is in log space. After it no row or column sum can overflow or vanish.
    """
    log_weights = np.ascontiguousarray(log_weights.transpose(1, 2, 0))  # NumPy reduces outer axes faster
    for axis in (0, 1):
        log_weights = log_weights - log_weights.max(axis, keepdims=True)
        log_weights -= np.log(np.exp(log_weights).sum(axis, keepdims=True))
    weights = np.exp(log_weights)
    for axis in (0, 1) * (_SINKHORN_ITERATIONS - 1):
        weights /= weights.sum(axis, keepdims=True)
    return np.asarray(weights.transpose(2, 0, 1))


def solve_assignment(z: Matrices) -> IntArray:
    """Return the maximum-weight permutation of each matrix in `z`."""
    size = z.shape[1]
    # A small job enumerates the permutations, since importing scipy.optimize takes half a second.
    if 0 < len(z) * math.factorial(size) <= _MAX_ENUMERATED_WEIGHTS:
        orders = _list_permutations(size)
        weights = z[:, np.arange(size), orders].sum(2)
        is_best = weights >= weights.max(1, keepdims=True) - _TIE_TOLERANCE
        if (is_best.sum(1) == 1).all():  # scipy breaks ties, so that no result depends on len(z)
            return orders[weights.argmax(1)]
    return np.array([scipy.optimize.linear_sum_assignment(matrix, maximize=True)[1] for matrix in z])


@cache
def _list_permutations(size: int) -> IntArray:
    return np.array(list(permutations(range(size))))
