"""Suites, which are named sequences of components, and groups of suites."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from caabench.errors import InputError, resolve_name
from caabench.registry.components import COMPONENT_SPECS, PAPER_COMPONENTS

_SCALAR_COMPONENTS = [name for name in PAPER_COMPONENTS if not COMPONENT_SPECS[name].is_per_pixel]
_COLOR_COMPONENTS = ("hue", "saturation")
_SUITES_OF_APPLICABLE_COMPONENTS = ("semantic", "full")

SUITES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in PAPER_COMPONENTS},
    "3a": ("hue", "saturation", "linf"),
    "3b": ("hue", "rotation", "linf"),
    "3c": ("brightness", "contrast", "linf"),
    "semantic": tuple(_SCALAR_COMPONENTS),
    "full": PAPER_COMPONENTS,
}
SINGLE_SUITES = tuple(name for name, components in SUITES.items() if len(components) == 1)
COMPOSITE_SUITES = tuple(name for name, components in SUITES.items() if len(components) > 1)
GROUPS: dict[str, tuple[str, ...]] = {
    "single": SINGLE_SUITES,
    "two": (
        *(f"{name}+linf" for name in _SCALAR_COMPONENTS),
        *(f"linf+{name}" for name in _SCALAR_COMPONENTS),
    ),
    "three": ("3a", "3b", "3c"),
    "ladder": (
        *("+".join(_SCALAR_COMPONENTS[:count]) for count in range(1, len(_SCALAR_COMPONENTS))),
        "semantic",
        "full",
    ),
    "all": tuple(SUITES),
}


@dataclass(frozen=True)
class Suite:
    name: str
    components: tuple[str, ...]
    compares_orders: bool = False
    """True for the group `two`, whose pairs differ only in order, so attacks must not reorder them."""
    is_group_member: bool = field(default=False, compare=False)
    """Whether the suite was requested through a group, such as `all`."""


def split_names(names: str | Sequence[str]) -> list[str]:
    """Split "a,b" or ["a", "b"] into a list of names."""
    text = names if isinstance(names, str) else ",".join(names)
    return [name for name in text.split(",") if name.strip()] or [text]


def parse_suites(names: str | Sequence[str]) -> list[Suite]:
    """Expand suite names, group names and combinations such as "hue+linf" into distinct suites."""
    suites: list[Suite] = []
    for text in split_names(names):
        if "+" in text:
            suites.append(_parse_combination(text))
            continue
        name = resolve_name(text, [*SUITES, *GROUPS, *COMPONENT_SPECS], "suite")
        for member in GROUPS.get(name, (name,)):
            components = SUITES.get(member) or tuple(member.split("+"))
            suites.append(Suite(member, components, name == "two", is_group_member=name in GROUPS))
    named_suites = {suite: suite for suite in suites if not suite.is_group_member}
    return [named_suites.get(suite, suite) for suite in dict.fromkeys(suites)]


def select_applicable_components(names: Iterable[str], channel_count: int) -> list[str]:
    """Return the components in `names` that are defined on images with `channel_count` channels."""
    return [name for name in names if channel_count == 3 or name not in _COLOR_COMPONENTS]


def get_suite_components(suite_name: str, channel_count: int) -> list[str] | None:
    """Return the components of one suite on `channel_count` channels, or None if it does not apply."""
    components = parse_suites(suite_name)[0].components
    applicable = select_applicable_components(components, channel_count)
    is_defined = len(applicable) == len(components) or suite_name in _SUITES_OF_APPLICABLE_COMPONENTS
    return applicable if is_defined else None


def require_suite_components(suite_name: str, channel_count: int) -> list[str]:
    """Return `get_suite_components`, or raise InputError if the suite does not apply."""
    if (components := get_suite_components(suite_name, channel_count)) is None:
        raise InputError(
            f"the suite {suite_name} does not apply: the model takes one channel, which has no hue or "
            "saturation. The suites semantic and full use the other components"
        )
    return components


def validate_interval_names(names: Iterable[str], channel_count: int) -> None:
    """Raise InputError if an interval is given for a component that does not apply."""
    for text in names:
        name = resolve_name(text, COMPONENT_SPECS, "component")
        if not select_applicable_components([name], channel_count):
            raise InputError(f"--interval {name} does not apply: the model takes one channel")


def _parse_combination(text: str) -> Suite:
    components = tuple(resolve_name(part, COMPONENT_SPECS, "component") for part in text.split("+"))
    if len(set(components)) < len(components):
        raise InputError(f"suite {text!r} names a component twice; a chain uses each at most once")
    if sum(COMPONENT_SPECS[name].is_per_pixel for name in components) > 1:
        raise InputError(f"suite {text!r} has both linf and l2; a chain has at most one kind of noise")
    return Suite("+".join(components), components)
