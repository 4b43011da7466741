"""Metadata of the perturbation components. `caabench.threats.components` implements their operations."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from caabench.errors import InputError


@dataclass(frozen=True)
class ComponentSpec:
    """The declaration of one kind of perturbation."""

    name: str
    description_template: str
    """A format string that describes one step of a witness, given its parameter."""
    default_interval: tuple[float, float]
    """The parameter interval. For the paper's components, it is that of Hsiung et al. (2023)."""
    valid_range: tuple[float, float]
    """The range that must contain any user-defined interval."""
    resolution: float = math.inf
    """The change of the parameter over which a model's loss typically has at most one peak."""
    identity: float = 0.0
    """The parameter value that leaves the image unchanged."""
    period: float = math.inf
    """The distance between parameter values that give the same image."""
    has_cusp: bool = False
    """Whether the loss may peak sharply at the identity. Resampling blurs an image, except there."""
    norm_order: float | None = None
    """For noise, whose parameter is a tensor of the image's shape: the norm that the interval bounds."""

    @property
    def is_per_pixel(self) -> bool:
        return self.norm_order is not None

    def scale_interval(self, interval: Sequence[float], scale: float) -> tuple[float, float]:
        """Multiply each end's distance from the identity by `scale`. If periodic, clip to `valid_range`."""
        low, high = (
            interval if scale == 1 else (self.identity + scale * (end - self.identity) for end in interval)
        )
        minimum, maximum = self.valid_range
        if scale > 1 and math.isinf(self.period) and not minimum <= low <= high <= maximum:
            raise InputError(
                f"at scale {scale:g} the {self.name} interval is {low:g} to {high:g}, but it must lie within "
                f"{minimum:g} to {maximum:g}. Give a smaller --max-scale"
            )
        return max(low, minimum), min(high, maximum)


PAPER_COMPONENTS = ("hue", "saturation", "rotation", "brightness", "contrast", "linf")
"""The members of `full`, in order. No named suite or group has any other component."""
# `register_component` adds to this.
COMPONENT_SPECS = {
    spec.name: spec
    for spec in (
        ComponentSpec(
            "hue",
            "shift hue by {:+.2f} rad",
            (-math.pi, math.pi),
            (-math.pi, math.pi),
            0.75,
            period=2 * math.pi,
        ),
        ComponentSpec(
            "saturation", "multiply saturation by {:.3f}", (0.7, 1.3), (0.0, 100.0), 0.6, identity=1.0
        ),
        ComponentSpec(
            "rotation", "rotate by {:+.1f}°", (-10.0, 10.0), (-180.0, 180.0), 3.0, period=360.0, has_cusp=True
        ),
        ComponentSpec("brightness", "add {:+.3f} to brightness", (-0.2, 0.2), (-1.0, 1.0), 0.4),
        ComponentSpec("contrast", "multiply contrast by {:.3f}", (0.7, 1.3), (0.0, 100.0), 0.6, identity=1.0),
        ComponentSpec(
            "linf", "add noise of up to {:.3g}/255", (-8 / 255, 8 / 255), (-1.0, 1.0), norm_order=math.inf
        ),
        ComponentSpec(
            "translate_x",
            "translate by {:+.1%} of the width",
            (-0.1, 0.1),
            (-1.0, 1.0),
            0.0125,
            has_cusp=True,
        ),
        ComponentSpec(
            "translate_y",
            "translate by {:+.1%} of the height",
            (-0.1, 0.1),
            (-1.0, 1.0),
            0.0125,
            has_cusp=True,
        ),
        ComponentSpec("zoom", "zoom by {:.3f}", (0.9, 1.1), (0.1, 10.0), 0.025, identity=1.0, has_cusp=True),
        ComponentSpec("blur", "blur with a sigma of {:.2f} pixels", (0.0, 1.0), (0.0, 3.0), 0.25),
        ComponentSpec("gamma", "apply a gamma of {:.3f}", (0.7, 1.4), (0.05, 20.0), 0.35, identity=1.0),
        ComponentSpec("l2", "add noise of ℓ2 norm {:.3g}", (-0.5, 0.5), (-1e4, 1e4), norm_order=2),
    )
}
BUILT_IN_COMPONENTS = tuple(COMPONENT_SPECS)


def sort_components(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `names` in an order that does not depend on the order of registration."""
    name_set = set(names)
    built_in_names = [name for name in BUILT_IN_COMPONENTS if name in name_set]
    return *built_in_names, *sorted(name_set.difference(built_in_names))


def get_noise_component(names: Iterable[str]) -> str:
    """Return the component that epsilon bounds in a run that has the components `names`."""
    return "l2" if "l2" in names else "linf"
