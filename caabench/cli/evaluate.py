"""The `caabench evaluate` command."""

from typing import Annotated

from typer import Option

from caabench.cli import parameters as shared
from caabench.evaluation.options import EvaluationOptions
from caabench.runtime.process import preload_module


def evaluate(
    models: shared.Models,
    weights: shared.Weights = None,
    weights_key: shared.WeightsKey = None,
    normalize: shared.Normalize = None,
    data: shared.Data = None,
    suite: shared.Suites = None,
    attack: Annotated[
        list[str] | None,
        Option(metavar="ATTACK,...", help="See `caabench list attacks`. Default: random,scheduled,strong."),
    ] = None,
    filters: Annotated[
        list[str] | None,
        Option(
            "--filter",
            metavar="FILTER",
            help="cifar10, demo, or a file from `train-filter`. Adds HD-Acc and LD Rate. May be repeated.",
        ),
    ] = None,
    epsilons: shared.Epsilons = None,
    interval: shared.Intervals = None,
    plugin: shared.Plugins = None,
    limit: shared.Limit = None,
    offset: shared.Offset = EvaluationOptions.offset,
    seed: shared.Seed = EvaluationOptions.seed,
    repeats: Annotated[
        int, Option(metavar="N", help="Run N seeds, for mean, sd and a t-test.")
    ] = EvaluationOptions.repeats,
    effort: Annotated[
        str,
        Option(metavar="quick|standard|thorough", help="How hard `strong` and the adaptive attacks search."),
    ] = EvaluationOptions.effort,
    steps: Annotated[
        int | None, Option(metavar="T", help="Gradient steps per component. Default: 10; 20 for linf alone.")
    ] = None,
    rounds: Annotated[int | None, Option(metavar="M", help="Default: 5 for scheduled, else 1.")] = None,
    restarts: Annotated[
        int, Option(metavar="R", help="Random starts for the paper's attacks.")
    ] = EvaluationOptions.restarts,
    early_stop: Annotated[
        bool, Option(help="Stop attacking an image once it is misclassified.")
    ] = EvaluationOptions.early_stop,
    grid_points: Annotated[
        int, Option(metavar="K", help="Values of each scalar that `grid` tries.")
    ] = EvaluationOptions.grid_points,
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
    """Attack a model and print its robust accuracy."""
    arguments = dict(locals())
    preload_module("caabench.evaluation.execution")
    from caabench.cli.jobs import run_jobs
    from caabench.evaluation.plan import plan_attacks

    run_jobs(plan_attacks, arguments)
