"""The recipes of train-gat, and the options that adjust them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from caabench.errors import InputError, resolve_name
from caabench.registry.benchmarks import BENCHMARKS
from caabench.registry.suites import Suite, parse_suites, split_names
from caabench.threats.intervals import Interval
from caabench.training.adversaries import (
    Adversary,
    NoAttack,
    RandomSemantics,
    ScheduledCompPgd,
    ShuffledCompPgd,
)
from caabench.training.augmentation import AUGMENTATIONS
from caabench.training.fast_adversary import FastAdversary
from caabench.training.optimizers import Schedule, compute_warmup_factor, create_fast_schedule, create_sgd
from caabench.training.options import DEFAULT_GAT_RECIPE, TrainingOptions

_PAPER_SCHEDULE = Schedule(
    150,
    2048,
    0.1,
    create_sgd,
    lambda progress: compute_warmup_factor(progress, 1 / 15) * 0.01 ** (max(15 * progress - 1, 0) / 14),
)
_PAPER_IMAGENET_SCHEDULE = Schedule(
    100,
    1536,
    0.1,
    create_sgd,
    lambda progress: compute_warmup_factor(progress, 0.05) * 0.1 ** int(progress / 0.3),
)


@dataclass(frozen=True)
class Recipe:
    adversary: type[Adversary]
    steps: int = 7
    loss: str = "madry"
    required_suite: str | None = None
    custom_schedule: Schedule | None = None
    crop: tuple[float, str] = (1 / 8, "constant")
    """The padding of the random crop: a fraction of the image size, and a mode of `F.pad`."""

    def get_schedule(self, benchmark: str | None) -> Schedule:
        return self.custom_schedule or (
            _PAPER_IMAGENET_SCHEDULE if benchmark == "imagenet" else _PAPER_SCHEDULE
        )


RECIPES = {
    "fast": Recipe(
        FastAdversary,
        steps=3,
        loss="damped",
        custom_schedule=create_fast_schedule(30, 128, 0.007, keeps_norms=True),
        crop=(1 / 16, "reflect"),
    ),
    "gat-f": Recipe(ShuffledCompPgd),
    "gat-fs": Recipe(ScheduledCompPgd),
    "rsp": Recipe(RandomSemantics, loss="trades"),
    "linf": Recipe(ShuffledCompPgd, required_suite="linf"),
    "standard": Recipe(NoAttack),
}


@dataclass(frozen=True)
class GatOptions(TrainingOptions):
    recipe: str = DEFAULT_GAT_RECIPE
    loss: str | None = None
    beta: float | None = None
    suite: str | None = None
    intervals: Mapping[str, Interval] | None = None
    augment: str | Sequence[str] | None = None
    color_invariant: bool = False
    min_noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_positive_fields(beta=math.inf, min_noise=math.inf)
        if not isinstance(self.color_invariant, bool):
            raise InputError(f"color_invariant must be True or False, not {self.color_invariant!r}")
        object.__setattr__(self, "recipe", resolve_name(self.recipe, RECIPES, "recipe"))
        recipe = RECIPES[self.recipe]
        object.__setattr__(
            self, "loss", resolve_name(self.loss or recipe.loss, ("madry", "trades", "damped"), "loss")
        )
        if self.beta is not None and self.loss != "trades":
            raise InputError(f"--beta requires --loss trades, but the loss is {self.loss}")
        if recipe.adversary is NoAttack and (self.steps is not None or self.loss == "trades"):
            raise InputError("--recipe standard has no attack, so it takes neither --steps nor --loss trades")
        if self.min_noise is not None and self.min_noise > 1:
            raise InputError(f"--min-noise is a fraction of epsilon, at most 1, not {self.min_noise:g}")
        if self.min_noise is not None and recipe.adversary is not FastAdversary:
            raise InputError(f"--min-noise applies only to --recipe fast, not {self.recipe}")
        if recipe.required_suite not in (None, self.selected_suite.name):
            raise InputError(f"--recipe {self.recipe} trains only on the suite {recipe.required_suite}")
        self.get_augmentations(None)  # validates --augment

    @property
    def selected_suite(self) -> Suite:
        suites = parse_suites(
            RECIPES[self.recipe].required_suite or "full" if self.suite is None else self.suite
        )
        if len(suites) > 1:
            raise InputError(f"training takes one suite, such as full or hue+linf, not {self.suite!r}")
        return suites[0]

    def get_augmentations(self, benchmark: str | None) -> list[str]:
        """Return the requested augmentations, or the defaults for the data set `benchmark`.

        If `benchmark` is None, the default is empty: the labels may depend on orientation or position.
        """
        if self.augment is None:
            return [
                name
                for name in AUGMENTATIONS
                if benchmark and (name != "flip" or BENCHMARKS[benchmark].allows_flip)
            ]
        requested = {
            resolve_name(name, (*AUGMENTATIONS, "none"), "augmentation") for name in split_names(self.augment)
        }
        if "none" in requested and len(requested) > 1:
            raise InputError("--augment none cannot be combined with another augmentation")
        return [name for name in AUGMENTATIONS if name in requested]
