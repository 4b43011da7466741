"""Parsing of user-supplied epsilon values and component intervals."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

from caabench.errors import InputError, resolve_name
from caabench.registry.components import (
    COMPONENT_SPECS,
    PAPER_COMPONENTS,
    get_noise_component,
    sort_components,
)
from caabench.registry.suites import validate_interval_names
from caabench.threats.chains import ThreatModel
from caabench.threats.components import COMPONENTS, Component

Interval = str | Sequence[float]

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_NUMBER = re.compile(rf"([+-]?)({_DECIMAL}|pi)(?:/({_DECIMAL}))?")


def parse_number(text: str | float, description: str) -> float:
    """Parse a decimal or a fraction, such as 0.031, 8/255 or -pi/2."""
    match = _NUMBER.fullmatch(str(text).lower().replace(" ", ""))
    if match is None or float(match[3] or 1) == 0:
        raise InputError(
            f"{description} must be a number or a fraction, such as 0.031 or 8/255, not {text!r}"
        )
    sign, numerator, denominator = match.groups()
    return (
        (-1 if sign == "-" else 1)
        * (math.pi if numerator == "pi" else float(numerator))
        / float(denominator or 1)
    )


def parse_epsilon(text: str | float, noise_component: str = "linf") -> float:
    epsilon = parse_number(text, "epsilon")
    if epsilon >= 1 and noise_component == "linf":
        raise InputError(
            f"epsilon {epsilon:g} covers the whole pixel range of 0 to 1. Did you mean {epsilon:g}/255?"
        )
    if epsilon < 0:
        raise InputError(f"epsilon cannot be negative, but is {text}")
    return epsilon


def select_epsilon(epsilon: str | float | None, names: Collection[str], linf_default: str) -> str:
    """Return `epsilon` as text, or the default bound of the noise among the components `names`."""
    default = linf_default if get_noise_component(names) == "linf" else COMPONENTS["l2"].interval[1]
    return str(default if epsilon is None else epsilon).strip()


def build_run_components(
    names: Collection[str],
    epsilon: str | float | None,
    intervals: Mapping[str, Interval] | None,
    linf_default: str = "0",
) -> dict[str, Component]:
    """Instantiate the paper's components and those in `names`, from the user's options."""
    if {"linf", "l2"} <= set(names):
        raise InputError(
            "a run has one kind of noise, which --epsilon bounds, but these suites and attacks need both "
            "linf and l2. Run them in separate commands"
        )
    noise_name = get_noise_component(names)
    bound = parse_epsilon(select_epsilon(epsilon, names, linf_default), noise_name)
    components = build_components(parse_epsilon(linf_default), intervals or {}, names)
    return components | {noise_name: COMPONENTS[noise_name](-bound, bound)}


def build_suite_threat(
    names: Sequence[str],
    epsilon: str | float | None,
    intervals: Mapping[str, Interval] | None,
    linf_default: str,
    channel_count: int,
) -> ThreatModel:
    """Return the threat model of the components `names`, in that order, from the user's options."""
    validate_interval_names(intervals or {}, channel_count)
    components = build_run_components(names, epsilon, intervals, linf_default)
    return ThreatModel(components[name] for name in names)


def build_components(
    epsilon: float, intervals: Mapping[str, Interval], names: Collection[str] = ()
) -> dict[str, Component]:
    """Instantiate the paper's components and `names`. `intervals` overrides the default intervals."""
    bounds = {
        name: COMPONENT_SPECS[name].default_interval for name in sort_components([*PAPER_COMPONENTS, *names])
    } | {"linf": (-epsilon, epsilon)}
    for text, interval in intervals.items():
        name = resolve_name(text, COMPONENTS, "component")
        if COMPONENT_SPECS[name].is_per_pixel:
            raise InputError(f"set the bound of {name} with --epsilon, not with an interval")
        if name not in bounds:
            raise InputError(
                f"--interval {name} has no effect, since no suite has {name}. Name it in --suite"
            )
        endpoints = re.split("[:,]", interval) if isinstance(interval, str) else interval
        if not isinstance(endpoints, Sequence) or len(endpoints) != 2:
            raise InputError(f"the {name} interval needs two ends, as in {name}=LOW:HIGH, not {interval!r}")
        description = f"each end of the {name} interval"
        bounds[name] = (parse_number(endpoints[0], description), parse_number(endpoints[1], description))
    return {name: COMPONENTS[name](*endpoints) for name, endpoints in bounds.items()}


def build_threat_model(
    names: Sequence[str], intervals: Mapping[str, Sequence[float]], scale: float = 1.0
) -> ThreatModel:
    return ThreatModel((COMPONENTS[name](*intervals[name]) for name in names), scale)
