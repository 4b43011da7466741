"""Registers the user's components, after checking the properties that attacks and witnesses rely on."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from caabench.errors import InputError, wrap_input_errors
from caabench.registry.components import BUILT_IN_COMPONENTS, COMPONENT_SPECS, ComponentSpec
from caabench.registry.plugins import find_plugin
from caabench.registry.suites import GROUPS, SUITES
from caabench.storage.component_record import ComponentRecord
from caabench.storage.leaderboard_row import AUTOATTACK, CLEAN
from caabench.threats.component_checks import compute_component_response, detect_gradients, validate_component
from caabench.threats.components import COMPONENTS, Component

_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_RESERVED_NAMES = {*BUILT_IN_COMPONENTS, *SUITES, *GROUPS, CLEAN, AUTOATTACK}
_CELL_COUNT, _GRADIENT_FREE_CELL_COUNT = 8, 24  # per interval, unless the class sets `resolution`
_CHECKED_IMAGE_SHAPE = (3, 32, 32)


def register_component[Subclass: type[Component]](component_class: Subclass) -> Subclass:
    """Make a component available, under its name, in every suite combination of this process.

    `semantic`, `full` and the groups are unaffected. A class of the same name replaces its earlier version.

    Args:
        component_class: A subclass of `Component` that sets `name`, `interval`, `identity` and `apply`.

    Returns:
        `component_class`, so that this function also works as a decorator.

    Raises:
        InputError: The name is invalid or taken, the interval does not contain the identity, or `apply`
            changes an image at the identity, leaves [0, 1], modifies its arguments, is random, or lets
            the images of a batch affect each other.
    """
    if not (isinstance(component_class, type) and issubclass(component_class, Component)):
        raise InputError(
            f"register_component takes a subclass of caabench.Component, not {component_class!r}"
        )
    with wrap_input_errors(f"the component {component_class.__name__} cannot be registered"):
        _validate_name(component_class)
        component_class.spec = _build_spec(component_class, _CELL_COUNT)
        component = component_class(*component_class.spec.default_interval)
        validate_component(component, _CHECKED_IMAGE_SHAPE)
        component_class.has_value_gradient, component_class.has_image_gradient = detect_gradients(
            component, _CHECKED_IMAGE_SHAPE
        )
        if not component_class.has_value_gradient:
            component_class.spec = _build_spec(component_class, _GRADIENT_FREE_CELL_COUNT)
    previous = COMPONENTS.get(component.name, component_class)
    if (
        previous.__module__ == component_class.__module__
        and COMPONENT_SPECS.get(component.name) == component.spec
    ):
        # A plugin runs again if it is also the model's factory. `find_plugin` knows the first spec.
        component_class.spec = COMPONENT_SPECS[component.name]
    COMPONENT_SPECS[component.name], COMPONENTS[component.name] = component_class.spec, component_class
    return component_class


def _validate_name(component_class: type[Component]) -> None:
    name = component_class.name
    if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"a component's name must be 1 to 32 lowercase letters, digits, _ or -, starting with a letter, "
            f"not {name!r}"
        )
    if name in _RESERVED_NAMES:
        raise InputError(f"the name {name} is built in; give {component_class.__name__} another name")
    if (registered := COMPONENTS.get(name, component_class)).__name__ != component_class.__name__:
        raise InputError(f"the name {name} is already registered, for the class {registered.__name__}")


def _build_spec(component_class: type[Component], cell_count: int) -> ComponentSpec:
    name, identity, resolution = component_class.name, component_class.identity, component_class.resolution
    low, high = _parse_bounds(component_class.interval, f"the interval of {name}")
    if not math.isfinite(high - low):
        raise InputError(f"the interval of {name} must be finite, not {component_class.interval!r}")
    if not isinstance(identity, Real):
        raise InputError(f"the identity of {name} must be a number, not {identity!r}")
    for attribute, value in (("resolution", resolution), ("period", component_class.period)):
        if value is not None and not value > 0:
            raise InputError(f"the {attribute} of {name} must be above 0, not {value!r}")
    return ComponentSpec(
        name,
        f"{name} {{:.4g}}",
        (low, high),
        _parse_bounds(component_class.valid_range, f"the valid_range of {name}"),
        float(resolution or (high - low) / cell_count),
        float(identity),
        float(component_class.period),
        bool(component_class.has_cusp),
    )


def _parse_bounds(bounds: Any, description: str) -> tuple[float, float]:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (is_pair and all(isinstance(bound, Real) for bound in bounds) and bounds[0] < bounds[1]):
        raise InputError(f"{description} must be two numbers (low, high) with low < high, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])


def build_component_records(
    components: Iterable[Component], image_shape: Sequence[int]
) -> dict[str, ComponentRecord]:
    """Record those of `components` that are not built in, after validating them at the run's image shape."""
    records = {}
    for component in components:
        if component.name not in BUILT_IN_COMPONENTS:
            validate_component(component, image_shape)
            spec, response = component.spec, compute_component_response(component, image_shape)
            records[spec.name] = ComponentRecord(
                spec.identity,
                spec.valid_range,
                spec.period,
                component.has_value_gradient,
                response,
                find_plugin(spec),
            )
    return records
