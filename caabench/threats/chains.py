"""Batches of composite perturbations, with a separate component order for each image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from caabench.runtime.arrays import BoolArray, FloatArray, IntArray
from caabench.runtime.tensors import put_rows, take_rows, to_device
from caabench.threats.components import Component
from caabench.threats.composition import NO_STEP as NO_STEP
from caabench.threats.composition import Composition
from caabench.threats.norms import NORMS


@dataclass
class Chains:
    """One composite perturbation per row. Components are identified by their index in a ThreatModel."""

    order: IntArray
    """(rows, positions): the component at each position. NO_STEP pads a chain that ends early."""
    values: FloatArray
    """(rows, components): the parameter of each scalar component. The noise component's column is unused."""
    noise: Tensor | None = None
    """(rows, channels, height, width), on the images' device. If None, the noise step is the identity."""

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, rows: IntArray | BoolArray | slice) -> "Chains":
        noise = None if self.noise is None else take_rows(self.noise, rows)
        return Chains(self.order[rows], self.values[rows], noise)

    def __setitem__(self, rows: IntArray, other: "Chains") -> None:
        self.order[rows], self.values[rows] = other.order, other.values
        if self.noise is not None and other.noise is not None:
            put_rows(self.noise, rows, other.noise)
        elif self.noise is not None:
            self.noise.index_fill_(0, to_device(rows, self.noise), 0)

    def get_last_steps(self) -> "Chains":
        """Return chains that consist of only the last step of each row."""
        last_positions = (self.order != NO_STEP).sum(1, keepdims=True) - 1
        return Chains(np.take_along_axis(self.order, last_positions, 1), self.values, self.noise)


def concatenate_chains(first: Chains, second: Chains) -> Chains:
    noise = None if first.noise is None or second.noise is None else torch.cat([first.noise, second.noise])
    return Chains(
        np.concatenate([first.order, second.order]), np.concatenate([first.values, second.values]), noise
    )


class ThreatModel:
    """The components that an attack may chain, with their intervals."""

    def __init__(self, components: Iterable[Component], scale: float = 1.0) -> None:
        """`scale` multiplies the distance from the identity to each end of the components' intervals."""
        self.unit_components, self.scale = tuple(components), scale
        self.components = tuple(
            type(item)(*item.spec.scale_interval((item.low, item.high), scale))
            for item in self.unit_components
        )
        self.low, self.high = np.array([component.bounds for component in self.components], np.float32).T
        self.identity = np.array([component.spec.identity for component in self.components], np.float32)
        self.is_periodic = np.array([component.is_periodic for component in self.components])
        self.is_scalar = np.array([not component.is_per_pixel for component in self.components])
        self.cell_counts = (self.high - self.low) / [
            component.spec.resolution for component in self.components
        ]
        """How many peaks of the loss each interval may hold."""
        self.has_cusp = np.array([component.spec.has_cusp for component in self.components])
        self.noise_index = None if self.is_scalar.all() else int(self.is_scalar.argmin())
        self.epsilon = 0.0 if self.noise_index is None else float(self.high[self.noise_index])
        self.norm = NORMS[self.components[self.noise_index or 0].spec.norm_order or math.inf]
        """The norm in which `epsilon` bounds the noise."""

    def __len__(self) -> int:
        return len(self.components)

    def with_scale(self, scale: float) -> "ThreatModel":
        return ThreatModel(self.unit_components, scale)

    def clip(self, values: ArrayLike) -> FloatArray:
        return np.asarray(values, np.float32).clip(self.low, self.high).astype(np.float32, copy=False)

    def denormalize_values(self, fractions: ArrayLike, *, wrap: bool = False) -> FloatArray:
        """Map fractions in [0, 1] to the intervals. With `wrap`, periodic components wrap instead of clip."""
        wrapped = np.where(self.is_periodic & wrap, np.asarray(fractions) % 1, fractions)
        return self.clip(self.low * (1 - wrapped) + self.high * wrapped)

    def normalize_values(self, values: FloatArray) -> FloatArray:
        """Map parameter values to fractions of their intervals."""
        widths = self.high - self.low
        return np.asarray((values - self.low) / np.where(widths > 0, widths, 1), np.float32)

    def project_noise(self, noise: Tensor) -> Tensor:
        """Project `noise` onto the ball of radius `epsilon`, in place."""
        return self.norm.project(noise, self.epsilon)

    def create_zero_noise(self, images: Tensor) -> Tensor | None:
        return None if self.noise_index is None else images.new_zeros(images.shape)

    def create_chains(self, images: Tensor) -> Chains:
        """Return an empty chain for each of `images`."""
        shape = (len(images), len(self))
        return Chains(np.full(shape, NO_STEP), np.zeros(shape, np.float32), self.create_zero_noise(images))

    def get_applied_order(self, chains: Chains) -> IntArray:
        """Return the steps that apply, with NO_STEP at the end of a row. Absent noise does not apply."""
        is_skipped = chains.order == NO_STEP
        if chains.noise is None:
            is_skipped |= ~self.is_scalar[chains.order]
        if not is_skipped.any():
            return chains.order
        positions = is_skipped.argsort(1, kind="stable")
        return np.take_along_axis(np.where(is_skipped, NO_STEP, chains.order), positions, 1)

    def compose(
        self,
        images: Tensor,
        chains: Chains,
        rows: IntArray | None = None,
        *,
        exact: bool = False,
        is_differentiable: bool = False,
    ) -> Composition:
        """Apply chain i to `images[rows[i]]`, or to `images[i]`. `exact` selects the reference operations."""
        return Composition(
            self.components,
            images,
            self.get_applied_order(chains),
            chains.values,
            chains.noise,
            rows,
            exact=exact,
            is_differentiable=is_differentiable,
        )

    def apply(
        self, images: Tensor, chains: Chains, rows: IntArray | None = None, *, exact: bool = False
    ) -> Tensor:
        """Return the (len(chains), C, H, W) images of `compose`."""
        return self.compose(images, chains, rows, exact=exact).images
