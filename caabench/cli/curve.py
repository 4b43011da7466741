"""The `caabench curve` command."""

from typing import Annotated

from typer import Option

from caabench.cli import parameters as shared
from caabench.evaluation.options import EvaluationOptions
from caabench.runtime.process import preload_module


def curve(
    models: shared.Models,
    weights: shared.Weights = None,
    weights_key: shared.WeightsKey = None,
    normalize: shared.Normalize = None,
    data: shared.Data = None,
    suite: shared.Suites = None,
    max_scale: Annotated[
        float,
        Option(metavar="S", help="The largest scale to search. `evaluate` uses scale 1."),
    ] = EvaluationOptions.max_scale,
    filters: Annotated[
        list[str] | None,
        Option(
            "--filter",
            metavar="FILTER",
            help="cifar10, demo, or a file from `train-filter`. Gives a curve of HD-Acc. May be repeated.",
        ),
    ] = None,
    epsilons: shared.Epsilons = None,
    interval: shared.Intervals = None,
    plugin: shared.Plugins = None,
    limit: shared.Limit = None,
    offset: shared.Offset = EvaluationOptions.offset,
    seed: shared.Seed = EvaluationOptions.seed,
    repeats: Annotated[
        int, Option(metavar="N", help="Run N seeds, and count each image's smallest witness.")
    ] = EvaluationOptions.repeats,
    effort: Annotated[
        str, Option(metavar="quick|standard|thorough", help="How hard to search at each scale.")
    ] = EvaluationOptions.effort,
    precision: shared.Precision = EvaluationOptions.precision,
    image_size: shared.ImageSize = None,
    model_output: shared.ModelOutput = None,
    class_order: shared.ClassOrder = None,
    exif: shared.Exif = None,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
    devices: shared.Devices = None,
    model_dir: shared.ModelDir = None,
    data_dir: shared.DataDir = None,
    out: shared.RunOut = None,
    output: shared.OutputFormat = shared.Format.table,
) -> None:
    """Find each image's smallest witness, and print the robust accuracy at every scale of the threat."""
    arguments = dict(locals())
    preload_module("caabench.evaluation.execution")
    from caabench.cli.jobs import run_jobs
    from caabench.evaluation.plan import plan_curves

    run_jobs(plan_curves, arguments)
