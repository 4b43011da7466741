"""The `caabench train-filter` command."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import caabench
from caabench.cli import parameters as shared
from caabench.cli.config_file import ConfigFile, get_api_options
from caabench.training.options import DEFAULT_FALSE_REJECTION_RATE, TrainingOptions


def train_filter(
    context: Context,
    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="Natural images, as for `evaluate`. Default: cifar10, or the model's.",
        ),
    ] = None,
    out: shared.TrainingOut = Path("runs/filter"),
    kind: Annotated[str, Option(metavar="NAME", help="discriminator, kde or per-class.")] = "discriminator",
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="The classifier that kde and per-class are bound to."),
    ] = None,
    weights: shared.Weights = None,
    weights_key: shared.WeightsKey = None,
    normalize: shared.Normalize = None,
    recipe: Annotated[str, Option(metavar="fast|paper", help="The discriminator's settings.")] = "fast",
    epsilon: Annotated[str | None, Option(metavar="E", help=shared.LINF_EPSILON_HELP)] = None,
    steps: Annotated[
        int | None, Option(metavar="I", help="The attacker's steps. Default: the recipe's.")
    ] = None,
    delta: Annotated[
        float | None,
        Option(metavar="D", help="The fraction of masked values at the end. Default: the recipe's."),
    ] = None,
    false_rejection_rate: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of held-out natural images that is rejected.")
    ] = DEFAULT_FALSE_REJECTION_RATE,
    epochs: shared.Epochs = None,
    minutes: shared.Minutes = None,
    batch_size: shared.TrainingBatchSize = None,
    learning_rate: shared.LearningRate = None,
    validation: shared.Validation = None,
    seed: shared.TrainingSeed = TrainingOptions.seed,
    precision: shared.TrainingPrecision = TrainingOptions.precision,
    image_size: shared.ImageSize = None,
    model_output: shared.ModelOutput = None,
    class_order: shared.ClassOrder = None,
    exif: shared.Exif = None,
    device: shared.Device = None,
    model_dir: shared.ModelDir = None,
    data_dir: shared.DataDir = None,
    config: ConfigFile = None,
) -> None:
    """Train a filter that rejects unnatural inputs."""
    from caabench.cli.console import run_training

    run_training(caabench.train_filter, get_api_options(context))
