"""The recipes of train-filter, and the options that adjust them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Adam, Optimizer

from caabench.data.dataset import Dataset
from caabench.errors import InputError, resolve_name
from caabench.filters.filter_file import KINDS
from caabench.training.optimizers import Schedule, create_fast_schedule
from caabench.training.options import DEFAULT_FALSE_REJECTION_RATE, TrainingOptions


@dataclass(frozen=True)
class FilterRecipe:
    schedule: Schedule
    network: dict[str, Any]
    steps: int
    step_sizes: tuple[float, float]
    """The bounds of the log-uniform step size, in units of epsilon / 8 (the paper's 1/255 at 8/255)."""
    delta: float
    """The fraction of pixel values that get random instead of adversarial noise, after the curriculum."""
    curriculum_fraction: float
    """The fraction of the run over which delta decreases from 1."""
    has_per_image_step_size: bool = False
    noise_fractions: tuple[float, float] | None = None
    """The fractions of the negative examples with synthetic and with evasive noise. The rest are from the
    surrogate game, as all are if this is None."""
    revision: int = 1
    """Increment when a change alters training, so that a run never resumes with another recipe."""


def _create_adam(network: nn.Module, learning_rate: float) -> list[Optimizer]:
    return [Adam(network.parameters(), learning_rate, weight_decay=1e-4)]


# Training directories of `fast` without the setting "revision" resume with this recipe.
_FAST_REVISION_1 = FilterRecipe(
    create_fast_schedule(epochs=2, batch_size=64, learning_rate=0.01),
    {"widths": [16, 16, 32], "strides": [1, 1, 2], "depth": 1, "sees_detail": True},
    steps=8,
    step_sizes=(0.1, 4),
    delta=0.01,
    curriculum_fraction=0.25,
    has_per_image_step_size=True,
)
FILTER_RECIPES = {
    "fast": replace(
        _FAST_REVISION_1,
        schedule=create_fast_schedule(epochs=2, batch_size=64, learning_rate=0.03),
        steps=4,
        network={
            "widths": [32, 32, 32],
            "strides": [2, 1, 2],
            "depth": 1,
            "sees_detail": False,
            "has_residual_input": True,
            "pools_scores": True,
        },
        noise_fractions=(27 / 32, 4 / 32),
        revision=2,
    ),
    "paper": FilterRecipe(
        Schedule(140, 128, 1e-4, _create_adam, lambda progress_fraction: 1.0),
        {"widths": [16, 32, 64, 128], "strides": [1, 1, 2, 2], "depth": 2, "sees_detail": False},
        steps=1000,
        step_sizes=(0.01, 4),
        delta=0.01,
        curriculum_fraction=25 / 140,
    ),
}
_PER_CLASS_SCHEDULE = create_fast_schedule(epochs=4, batch_size=64, learning_rate=0.005)


@dataclass(frozen=True)
class FilterOptions(TrainingOptions):
    kind: str = "discriminator"
    recipe: str = "fast"
    delta: float | None = None
    false_rejection_rate: float = DEFAULT_FALSE_REJECTION_RATE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_positive_fields(delta=1, false_rejection_rate=1)
        object.__setattr__(self, "kind", resolve_name(self.kind, KINDS, "kind of filter"))
        object.__setattr__(self, "recipe", resolve_name(self.recipe, FILTER_RECIPES, "recipe"))
        if self.kind != "discriminator" and self.recipe == "paper":
            raise InputError("--recipe paper applies only to --kind discriminator")
        unused_options = {
            "discriminator": ("weights", "normalize", "model_dir", "model_output"),
            "per-class": ("delta",),
            "kde": ("delta", "steps", "epochs", "minutes", "batch_size", "learning_rate", "epsilon"),
        }
        for name in unused_options[self.kind]:
            if getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} does not apply to --kind {self.kind}")

    @property
    def threshold_settings(self) -> dict[str, float | None]:
        """The default is stored as None, so that a training.json without this key still matches."""
        is_default = self.false_rejection_rate == DEFAULT_FALSE_REJECTION_RATE
        return {"false_rejection_rate": None if is_default else self.false_rejection_rate}

    def resolve_recipe(self, recorded_settings: Mapping[str, Any]) -> FilterRecipe:
        """Return the recipe with these options, in the revision of the resumed run if there is one."""
        recipe = FILTER_RECIPES[self.recipe]
        if self.recipe == "fast" and recorded_settings and "revision" not in recorded_settings:
            recipe = _FAST_REVISION_1
        if self.kind == "per-class":
            recipe = replace(_FAST_REVISION_1, steps=3, step_sizes=(4, 4), schedule=_PER_CLASS_SCHEDULE)
        return replace(recipe, steps=self.steps or recipe.steps, delta=self.delta or recipe.delta)


def configure_discriminator(
    recipe: FilterRecipe, dataset: Dataset, recorded_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Set `dataset.channel_count`, and return the constructor arguments of a matching discriminator.

    Grayscale data gets one channel: trained on RGB noise, the discriminator would only learn to detect color.
    """
    default_count = 1 if dataset.is_grayscale else 3
    dataset.channel_count = recorded_settings.get("channels", 3) if recorded_settings else default_count
    return recipe.network | ({"channel_count": 1} if dataset.channel_count == 1 else {})
