"""The options of an evaluation, validated before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from caabench.errors import validate_int_fields
from caabench.inputs.options import InputOptions
from caabench.registry.components import COMPONENT_SPECS
from caabench.registry.settings import AttackSettings

if TYPE_CHECKING:  # the CLI reads the defaults, and --help must not import torch
    from caabench.threats.intervals import Interval


@dataclass(frozen=True)
class EvaluationOptions(InputOptions, AttackSettings):
    """Defines the defaults of the CLI and the API. `caabench.evaluate` documents each field."""

    suite: str | Sequence[str] | None = None
    attack: str | Sequence[str] | None = None
    epsilon: str | float | None = None
    intervals: "Mapping[str, Interval] | None" = None
    limit: int | None = None
    offset: int = 0
    repeats: int = 1

    def __post_init__(self) -> None:
        from caabench.threats.intervals import build_run_components

        AttackSettings.__post_init__(self)
        InputOptions.__post_init__(self)
        validate_int_fields(self, limit=(1, 10**9), offset=(0, 10**9), repeats=(1, 1000))
        # The planner repeats this for the requested suites, with the stricter limit of an ℓ∞ epsilon.
        build_run_components(COMPONENT_SPECS.keys() - {"linf"}, self.epsilon, self.intervals)


def select_option_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a public function's `locals()` that are fields of `EvaluationOptions`."""
    return {
        field.name: arguments[field.name] for field in fields(EvaluationOptions) if field.name in arguments
    }
