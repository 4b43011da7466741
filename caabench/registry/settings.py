"""User-configurable attack settings."""

from dataclasses import dataclass
from numbers import Real

from caabench.errors import InputError, resolve_name, validate_int_fields

EFFORTS = ("quick", "standard", "thorough")
# Default step, query and pass counts, shared by the attacks and their `typical_passes` estimates.
SIGN_ASCENT_STEPS, DEEPFOOL_STEPS, SQUARE_QUERIES, AUTOATTACK_PASSES = 40, 50, 1000, 7000
CURVE_INTERVAL_COUNT = 8
"""A curve is reported at each multiple of `max_scale` divided by this count."""
_MAX_SCALE_RANGE = (1e-3, 100)


@dataclass(frozen=True)
class AttackSettings:
    steps: int | None = None
    """Gradient steps per component. None selects the attack's default: for Comp-PGD 10, or 20 for `linf`."""
    rounds: int | None = None
    """None selects the paper's default: 5 for `scheduled`, otherwise 1."""
    restarts: int = 1
    early_stop: bool = True
    grid_points: int = 5
    effort: str = "standard"
    """The search budget of `strong` and the adaptive attacks: one of EFFORTS."""
    max_scale: float = 1.0
    """The largest scale of the threat model that `curve` searches."""

    def __post_init__(self) -> None:
        count_ranges = dict.fromkeys(("steps", "rounds", "restarts"), (1, 10_000))
        validate_int_fields(self, **count_ranges, grid_points=(2, 10_000))
        minimum, maximum = _MAX_SCALE_RANGE
        if (
            isinstance(self.max_scale, bool)
            or not isinstance(self.max_scale, Real)
            or not minimum <= float(self.max_scale) <= maximum
        ):
            raise InputError(
                f"max scale must be a number from {minimum:g} to {maximum:g}, not {self.max_scale!r}"
            )
        object.__setattr__(self, "max_scale", float(self.max_scale))
        object.__setattr__(self, "effort", resolve_name(self.effort, EFFORTS, "effort"))
