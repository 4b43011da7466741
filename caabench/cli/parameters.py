"""Options and option parsing that several commands share."""

from copy import copy
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from caabench.errors import InputError


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"


class Metric(StrEnum):
    ra = "ra"
    hd = "hd"


MODEL_HELP = (
    "A name from `caabench list models`, timm:NAME, hf:ID, hf:DIRECTORY, FILE.py:factory, "
    "package.module:factory, an architecture with --weights, a .pt2 file, or a model file that caabench "
    "wrote. May be repeated."
)
Data = Annotated[
    str | None,
    Option(
        metavar="DATA",
        help="A name from `caabench list datasets`, a directory of class directories, an .npz or .csv file, "
        "a parquet file or directory, or FILE.py:factory. Default: the model's own.",
    ),
]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A checkpoint for the architecture or factory.")]
WeightsKey = Annotated[
    str | None, Option(metavar="KEY", help="Which of several sets of weights in --weights, such as ema.")
]
Normalize = Annotated[
    str | None,
    Option(metavar="NAME|M,M,M/S,S,S", help="A preset, a mean and std, bgr, 0-255 or none. + joins steps."),
]
LINF_EPSILON_HELP = "The noise's bound. Default: 8/255, and 4/255 for ImageNet."
EPSILON_HELP = f"{LINF_EPSILON_HELP} For the suite l2: 0.5."
Epsilon = Annotated[str | None, Option(metavar="E", help=EPSILON_HELP)]
Intervals = Annotated[
    list[str] | None,
    Option(metavar="NAME=LOW:HIGH", help="Another interval, such as rotation=-30:30. May be repeated."),
]
Plugins = Annotated[
    list[str] | None,
    Option(metavar="FILE.py", help="A file that registers your own components or attacks. May be repeated."),
]
ImageSize = Annotated[int | None, Option(metavar="N", help="Scale and crop every image to N×N.")]
ModelOutput = Annotated[
    str | None,
    Option(metavar="KEY", help="Which of several outputs holds the class scores. Default: by the labels."),
]
ClassOrder = Annotated[
    str | None,
    Option(
        metavar="ORDER", help="For numbered class directories, such as numeric or text. Default: the model's."
    ),
]
Exif = Annotated[
    str | None, Option(metavar="apply|ignore", help="EXIF orientation. Default: apply, except for ImageNet.")
]
ModelDir = Annotated[
    Path | None, Option(metavar="DIR", help="A RobustBench model directory. Default: the cache.")
]
DataDir = Annotated[
    Path | None, Option(metavar="DIR", help="The directory of the named data sets. Default: the cache.")
]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="Default: by the device, the model and the images.")
]
Device = Annotated[
    str | None, Option(metavar="D", help="cpu, cuda, cuda:1 or mps. Default: the best present.")
]
Models = Annotated[list[str], Option("--model", metavar="MODEL", help=MODEL_HELP)]
Suites = Annotated[
    list[str] | None,
    Option(
        metavar="SUITE,...",
        help="See `caabench list suites`, or combine: hue+linf. Default: full; l2 for an L2 model.",
    ),
]
Epsilons = Annotated[
    list[str] | None, Option("--epsilon", metavar="E", help=f"{EPSILON_HELP} May be repeated.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Attack N images. Default: all.")]
Offset = Annotated[int, Option(metavar="K", help="Skip the first K images.")]
Seed = Annotated[int, Option(metavar="S", help="The first seed.")]
Precision = Annotated[
    str, Option(metavar="auto|float32", help="float32 searches on the model without optimizations.")
]
Devices = Annotated[
    str | None, Option(metavar="D,...", help="A process on each: GPUs such as 0,1,2,3, or cpu,cpu.")
]
RunOut = Annotated[
    Path | None,
    Option(
        metavar="RUN",
        help="The run directory; for several runs, their parent. Default: runs/<model>-<fingerprint>.",
    ),
]
OutputFormat = Annotated[Format, Option("--format", case_sensitive=False, help="What to print.")]
Run = Annotated[Path, Argument(metavar="RUN", help="A directory that `evaluate` or `curve` wrote.")]
MovedModel = Annotated[
    str | None, Option("--model", metavar="MODEL", help="Where the model is now, if it has moved.")
]
MovedData = Annotated[
    str | None, Option("--data", metavar="DATA", help="Where the data is now, if it has moved.")
]
MovedFilter = Annotated[
    str | None, Option("--filter", metavar="FILTER", help="Where the filter is now, if it has moved.")
]
MetricOption = Annotated[
    Metric | None,
    Option(case_sensitive=False, help="Robust accuracy, or HD-Acc. Default: hd for a run with a filter."),
]

TrainingOut = Annotated[
    Path, Option("--out", metavar="DIR", help="The training directory. The same command resumes it.")
]
Epochs = Annotated[int | None, Option(metavar="N", help="Train for N epochs. Default: the recipe's.")]
Minutes = Annotated[float | None, Option(metavar="M", help="Instead, fit the schedule into M minutes.")]
TrainingBatchSize = Annotated[
    int | None, Option(metavar="N", help="Images per step, over all processes. Default: the recipe's.")
]
LearningRate = Annotated[
    float | None, Option(metavar="R", help="The peak learning rate. Default: the recipe's.")
]
Validation = Annotated[int | None, Option(metavar="N", help="How many training images to hold out.")]
TrainingSeed = Annotated[int, Option(metavar="S", help="Seeds the weights, the batches and the attack.")]
TrainingPrecision = Annotated[
    str, Option(metavar="auto|float32", help="auto mixes in bfloat16 where the hardware has it.")
]


def parse_interval_options(texts: list[str] | None) -> dict[str, str]:
    return parse_pairs(texts or [], "--interval", "NAME=LOW:HIGH")


def split_commas(texts: list[str] | None) -> list[str]:
    """Return the items of an option that may be repeated or comma-separated."""
    return [item for text in texts or () for item in text.split(",") if item.strip()]


def parse_pairs(texts: list[str], option: str, expected_format: str) -> dict[str, str]:
    values_by_name = {}
    for text in texts:
        name, equals, value = text.partition("=")
        name = name.strip().lower()  # as in `resolve_name`, so that duplicates are detected in any case
        if not equals or name in values_by_name:
            raise InputError(f"{option} takes {expected_format}, once for each name, not {text!r}")
        values_by_name[name] = value
    return values_by_name


class StrictCommand(TyperCommand):
    """Rejects conflicting values of a single-valued option, of which the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        remaining_args = super().parse_args(ctx, list(args))
        # A second parse, with every option repeatable, yields all the values that were given.
        parser = self.make_parser(ctx)
        options = [copy(p) for p in self.params if isinstance(p, TyperOption) and not p.multiple]
        for option in options:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        values_by_name = parser.parse_args(list(args))[0]
        for option in options:
            values = list(dict.fromkeys(values_by_name.get(str(option.name), ())))
            if len(values) > 1:
                raise InputError(
                    f"{option.opts[0]} conflicts with {option.secondary_opts[0]}; give one of them"
                    if option.secondary_opts
                    else f"{option.opts[0]} takes one value, but was given {' and '.join(map(repr, values))}"
                )
        return remaining_args
