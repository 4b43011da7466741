"""The `caabench train-gat` command."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

import caabench
from caabench.cli import parameters as shared
from caabench.cli.config_file import ConfigFile, get_api_options
from caabench.training.options import (
    DEFAULT_GAT_DIRECTORY,
    DEFAULT_GAT_MODEL,
    DEFAULT_GAT_RECIPE,
    TrainingOptions,
)


def train_gat(
    context: Context,
    model: Annotated[
        str,
        Option(
            "--model",
            metavar="MODEL",
            help="As for `evaluate --model`. An architecture without --weights is trained from scratch.",
        ),
    ] = DEFAULT_GAT_MODEL,
    weights: shared.Weights = None,
    weights_key: shared.WeightsKey = None,
    normalize: shared.Normalize = None,
    data: shared.Data = None,
    out: shared.TrainingOut = Path(DEFAULT_GAT_DIRECTORY),
    recipe: Annotated[
        str, Option(metavar="NAME", help="fast, gat-f, gat-fs, rsp, linf or standard.")
    ] = DEFAULT_GAT_RECIPE,
    loss: Annotated[
        str | None,
        Option(
            metavar="madry|trades|damped",
            help="The training loss; damped is generalized cross-entropy. "
            "Default: damped with --recipe fast, trades with --recipe rsp, otherwise madry.",
        ),
    ] = None,
    beta: Annotated[
        float | None, Option(metavar="B", help="The weight of the KL term in the TRADES loss. Default: 6.")
    ] = None,
    suite: Annotated[
        str | None,
        Option("--suite", metavar="SUITE", help="The suite to train and validate against. Default: full."),
    ] = None,
    epsilon: shared.Epsilon = None,
    interval: shared.Intervals = None,
    plugin: shared.Plugins = None,
    steps: Annotated[
        int | None, Option(metavar="T", help="Gradient steps. Default: 3 for fast, else 7 per component.")
    ] = None,
    augment: Annotated[
        str | None,
        Option(
            metavar="crop,flip|none",
            help="Default: both for CIFAR and ImageNet, crop for svhn and demo, else none.",
        ),
    ] = None,
    color_invariant: Annotated[
        bool,
        Option(
            "--color-invariant/--no-color-invariant",
            help="Add a fixed input layer that undoes changes of hue, saturation, brightness and contrast.",
        ),
    ] = False,
    min_noise: Annotated[
        float | None,
        Option(
            metavar="FRACTION",
            help="The least fraction of epsilon that attacks an image, up to 1. Higher trades clean "
            "accuracy for robustness to noise. Default: 0.3.",
        ),
    ] = None,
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
    """Train a model against composite attacks."""
    from caabench.cli.console import run_training
    from caabench.registry.plugins import load_plugins

    options = get_api_options(context)
    options["intervals"] = shared.parse_interval_options(options.pop("interval"))
    load_plugins(options.pop("plugin"))
    run_training(caabench.train_gat, options)
