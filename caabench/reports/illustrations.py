"""The images and loss curves that a report displays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caabench.runtime.arrays import FloatArray


@dataclass(frozen=True)
class ImagePair:
    """A clean image and its perturbed version, each of shape (height, width, 3), or (height, width)."""

    clean: NDArray[np.uint8]
    adversarial: NDArray[np.uint8]

    @property
    def difference(self) -> NDArray[np.uint8]:
        """The perturbation, scaled so that zero is mid-gray and the largest magnitude is black or white."""
        change = self.adversarial.astype(float) - self.clean
        return np.asarray(127.5 + 127.5 * change / max(np.abs(change).max(), 1), np.uint8)


@dataclass(frozen=True)
class AdversarialExample(ImagePair):
    """An adversarial example with its dataset index (`image`) and a description of its `steps`."""

    image: int
    suite: str
    attack: str
    label: int
    prediction: int
    steps: str
    rounded_prediction: int
    """The prediction for `adversarial`, which is quantized to 8 bits per channel."""
    rounded_is_rejected: bool
    scale: float | None = None
    """For a witness of a curve, the least scale that contains it."""


@dataclass(frozen=True)
class LossCurves:
    """The loss of several images as a function of the parameter of one component."""

    component: str
    values: FloatArray
    losses: FloatArray
    """Cross-entropy, shape (images, values)."""


@dataclass
class Illustrations:
    """The page content that requires the run's model and data, or the reason they failed to load."""

    examples: list[AdversarialExample] = field(default_factory=list)
    curves: list[LossCurves] = field(default_factory=list)
    highest_scoring: list[ImagePair] = field(default_factory=list)
    load_error: str | None = None
