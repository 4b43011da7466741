"""The options that select and load a model, its data and a filter."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from caabench.data.class_names import CLASS_ORDERS
from caabench.data.image_files import EXIF_MODES
from caabench.errors import resolve_name, validate_int_fields
from caabench.runtime.files import PathLike

if TYPE_CHECKING:  # the CLI reads the defaults, and --help must not import torch
    import torch

    from caabench.filters.filter_file import FilterInput

_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class InputOptions:
    filter: "FilterInput | None" = None
    seed: int = 0
    batch_size: int | None = None
    device: "str | torch.device | None" = None
    precision: str = "auto"
    weights: PathLike | None = None
    weights_key: str | None = None
    normalize: str | None = None
    image_size: int | None = None
    model_output: str | int | None = None
    class_order: str | None = None
    exif: str | None = None
    model_dir: PathLike | None = None
    data_dir: PathLike | None = None

    def __post_init__(self) -> None:
        validate_int_fields(self, seed=(0, _MAX_SEED), batch_size=(1, 2**16), image_size=(1, 2048))
        object.__setattr__(self, "precision", resolve_name(self.precision, ("auto", "float32"), "precision"))
        for name, choices in (("class_order", CLASS_ORDERS), ("exif", EXIF_MODES)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, resolve_name(str(value), choices, name.replace("_", " ")))
