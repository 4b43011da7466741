"""The options common to all training commands.

This module imports no torch at load time, so that the command line can read its defaults.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import TYPE_CHECKING

from caabench.errors import InputError, validate_int_fields
from caabench.inputs.options import InputOptions
from caabench.runtime.files import PathLike

if TYPE_CHECKING:
    import torch


DEFAULT_GAT_MODEL, DEFAULT_GAT_RECIPE, DEFAULT_GAT_DIRECTORY = "Madry", "fast", "runs/gat"
DEFAULT_FALSE_REJECTION_RATE = 0.01


@dataclass(frozen=True)
class TrainingOptions:
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    validation: int | None = None
    """The number of training images that are held out for validation."""
    epsilon: str | float | None = None
    steps: int | None = None
    seed: int = 0
    device: str | torch.device | None = None
    precision: str = "auto"
    image_size: int | None = None
    weights: PathLike | None = None
    weights_key: str | None = None
    normalize: str | None = None
    model_output: str | int | None = None
    class_order: str | None = None
    exif: str | None = None
    model_dir: PathLike | None = None
    data_dir: PathLike | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.minutes is not None:
            raise InputError("give --epochs or --minutes, not both")
        validate_int_fields(
            self, epochs=(1, 10**5), batch_size=(2, 2**16), validation=(1, 10**6), seed=(0, 2**32 - 1)
        )
        self._validate_positive_fields(minutes=10**6, learning_rate=math.inf)
        validate_int_fields(self, steps=(1, 10_000))

    @property
    def input_options(self) -> InputOptions:
        # InputOptions.batch_size has another meaning: the number of images per forward pass.
        names = {f.name for f in fields(self)} & {f.name for f in fields(InputOptions)} - {"batch_size"}
        return InputOptions(**{name: getattr(self, name) for name in names})

    def _validate_positive_fields(self, **limits: float) -> None:
        for name, limit in limits.items():
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(value, Real) or not 0 < float(value) < limit:
                upper_bound = f" and under {limit:,}" if math.isfinite(limit) else ""
                raise InputError(
                    f"{name.replace('_', ' ')} must be a number above 0{upper_bound}, not {value!r}"
                )
            object.__setattr__(self, name, float(value))
