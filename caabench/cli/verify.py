"""The `caabench verify` command."""

from typer import Exit

from caabench.cli import parameters as shared
from caabench.runtime.process import preload_module

_MAX_FAILURES_SHOWN = 20


def verify(
    run: shared.Run,
    model: shared.MovedModel = None,
    weights: shared.Weights = None,
    weights_key: shared.WeightsKey = None,
    normalize: shared.Normalize = None,
    data: shared.MovedData = None,
    filter: shared.MovedFilter = None,
    plugin: shared.Plugins = None,
    batch_size: shared.BatchSize = None,
    device: shared.Device = None,
    model_dir: shared.ModelDir = None,
    data_dir: shared.DataDir = None,
) -> None:
    """Check a run's files, replay its breaks and attack a sample again; exit 1 if a check fails."""
    preload_module("caabench.evaluation.verification")
    from caabench.cli.console import print_message, show_progress
    from caabench.evaluation import verification
    from caabench.registry.plugins import load_plugins
    from caabench.reports.table import escape_control_characters

    load_plugins(plugin)
    with show_progress():
        result = verification.verify(
            run,
            model,
            data,
            weights=weights,
            weights_key=weights_key,
            normalize=normalize,
            filter=filter,
            batch_size=batch_size,
            device=device,
            model_dir=model_dir,
            data_dir=data_dir,
        )
    for failure in result.failures[:_MAX_FAILURES_SHOWN]:
        print(escape_control_characters(failure))
    for note in result.notes:
        print_message(note)
    print(f"{result.confirmed_breaks:,} of {result.breaks:,} recorded breaks hold.")
    if not result:
        raise Exit(1)
