"""The scale of a chain, and a threat model in which every image has its own scale."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from caabench.runtime.arrays import IntArray
from caabench.runtime.tensors import to_device
from caabench.threats.chains import NO_STEP, Chains, ThreatModel
from caabench.threats.composition import Composition

Scales = NDArray[np.float64]

_SCALE_DECIMALS = 9  # so that a value at the bound of scale s never measures above s


def measure_scales(threat: ThreatModel, chains: Chains) -> Scales:
    """Return the least scale of `threat.unit_components` that contains each chain."""
    offsets = chains.values.astype(float) - threat.identity
    if chains.noise is not None:
        offsets[:, ~threat.is_scalar] = threat.norm.measure(chains.noise).flatten(1).cpu().numpy()
    low, high = _get_unit_offsets(threat)
    reaches = np.where(offsets < 0, low, high)
    scales = np.divide(offsets, reaches, out=np.zeros_like(offsets), where=reaches != 0)
    order = threat.get_applied_order(chains)
    return np.asarray(
        np.take_along_axis(scales, order, 1).max(1, where=order != NO_STEP, initial=0).round(_SCALE_DECIMALS)
    )


class RowScaledThreat(ThreatModel):
    """Shrinks each chain towards the identity, from `threat`'s intervals to those at its row's scale.

    An attack sees the intervals of `threat`, so it needs no code for scales.
    """

    def __init__(self, threat: ThreatModel, scales: Scales) -> None:
        super().__init__(threat.unit_components, threat.scale)
        self.is_periodic = np.zeros_like(self.is_periodic)
        outer_offsets = np.stack([self.low, self.high])[:, None] - self.identity.astype(float)
        offsets = _get_unit_offsets(threat)[:, None] * scales[:, None]
        # (2, rows, components), for values below and above the identity. A full period cannot grow further.
        self._factors = np.divide(
            offsets, outer_offsets, out=np.ones_like(offsets), where=outer_offsets != 0
        ).clip(max=1)

    def shrink(self, chains: Chains, rows: IntArray | slice = slice(None)) -> Chains:
        """Map chains in the attack's intervals to the actual perturbations."""
        return self._multiply_offsets(chains, self._factors[:, rows])

    def expand(self, chains: Chains) -> Chains:
        """Invert `shrink` for one chain per row, clipping whatever exceeds the row's scale."""
        return self._multiply_offsets(chains, 1 / self._factors)

    def compose(
        self,
        images: Tensor,
        chains: Chains,
        rows: IntArray | None = None,
        *,
        exact: bool = False,
        is_differentiable: bool = False,
    ) -> Composition:
        """Apply the shrunk chains. The gradients are for those, which differ by positive factors only."""
        shrunk = self.shrink(chains, slice(None) if rows is None else rows)
        return super().compose(images, shrunk, rows, exact=exact, is_differentiable=is_differentiable)

    def _multiply_offsets(self, chains: Chains, factors: NDArray[np.float64]) -> Chains:
        offsets, noise = chains.values - self.identity, chains.noise
        if noise is not None:
            noise_factors = to_device(factors[1][:, ~self.is_scalar].astype(np.float32), noise)
            noise = self.project_noise(noise * noise_factors.view(-1, 1, 1, 1))
        values = self.clip(self.identity + offsets * np.where(offsets < 0, *factors))
        return Chains(chains.order.copy(), values, noise)


def _get_unit_offsets(threat: ThreatModel) -> NDArray[np.float64]:
    """Return the signed distances from the identity to the ends at scale 1, with shape (2, components)."""
    return np.asarray(
        np.array([(item.low, item.high) for item in threat.unit_components]).T - threat.identity
    )
