"""The norms that bound per-pixel noise. All tensors have shape (N, C, H, W)."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

_IMAGE_DIMENSIONS = (1, 2, 3)
_L2_SAFETY_FACTOR = 1 - 1e-5  # so that the norm stays within the radius in any order of summation


class Norm(ABC):
    order: float

    def measure(self, noise: Tensor) -> Tensor:
        """Return each row's norm, with shape (N, 1, 1, 1)."""
        norms: Tensor = torch.linalg.vector_norm(noise, self.order, _IMAGE_DIMENSIONS, keepdim=True)
        return norms

    @abstractmethod
    def project(self, noise: Tensor, radius: float | Tensor) -> Tensor:
        """Project `noise` onto the ball in place. A tensor `radius` has shape (N, 1, 1, 1)."""

    @abstractmethod
    def get_steepest_direction(self, gradients: Tensor) -> Tensor:
        """Return the unit vector with the largest inner product with each row of `gradients`."""

    @abstractmethod
    def convert_from_cube(self, noise: Tensor) -> Tensor:
        """Scale noise from the cube [-r, r] into the ball of radius r."""


class LinfNorm(Norm):
    order = math.inf

    def project(self, noise: Tensor, radius: float | Tensor) -> Tensor:
        return noise.clamp_(-radius, radius)  # type: ignore[arg-type]

    def get_steepest_direction(self, gradients: Tensor) -> Tensor:
        return gradients.sign()

    def convert_from_cube(self, noise: Tensor) -> Tensor:
        return noise


class L2Norm(Norm):
    order = 2

    def project(self, noise: Tensor, radius: float | Tensor) -> Tensor:
        return noise.mul_((_L2_SAFETY_FACTOR * radius / self.measure(noise).clamp_min_(1e-30)).clamp_max_(1))

    def get_steepest_direction(self, gradients: Tensor) -> Tensor:
        # Divided by the largest entry first, since the squares of tiny gradients underflow.
        scaled = gradients / LinfNorm().measure(gradients).clamp_min_(torch.finfo(gradients.dtype).tiny)
        return scaled.div_(self.measure(scaled).clamp_min_(1))

    def convert_from_cube(self, noise: Tensor) -> Tensor:
        return noise * (_L2_SAFETY_FACTOR / math.sqrt(noise.shape[1:].numel()))


NORMS: dict[float, Norm] = {norm.order: norm for norm in (LinfNorm(), L2Norm())}
