"""The `caabench rank` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from caabench.cli import parameters as shared
from caabench.cli.console import print_message, print_results, show_progress
from caabench.errors import InputError


def rank(
    sources: Annotated[
        list[Path] | None, Argument(metavar="[RUN|CSV]...", help="Default: the bundled leaderboards.")
    ] = None,
    among: Annotated[
        list[str] | None,
        Option(metavar="paper|measured", help="Include the models of this bundled leaderboard."),
    ] = None,
    attack: Annotated[
        str | None,
        Option(
            "--attack",
            metavar="ATTACK",
            help="curve ranks by area. Default: the strongest attack run on all models, and any curves.",
        ),
    ] = None,
    suite: Annotated[
        list[str] | None, Option(metavar="SUITE,...", help="Default: the composite suites.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="NAME", help="The data set. Bundled leaderboards default to cifar10.")
    ] = None,
    metric: shared.MetricOption = None,
    add_to: Annotated[
        Path | None, Option(metavar="CSV", help="Verify the runs, and add their results to this leaderboard.")
    ] = None,
    plugin: shared.Plugins = None,
    output: shared.OutputFormat = shared.Format.table,
) -> None:
    """Rank models under composite attacks, beside their rank under AutoAttack."""
    from caabench.analysis.ranking_selection import (
        rank_bundled_leaderboards,
        rank_user_results,
        require_metric,
    )
    from caabench.registry.plugins import load_plugins
    from caabench.reports.rank_table import build_ranking_tables, format_rankings_csv, rankings_to_dict

    load_plugins(plugin)
    if add_to is not None:
        if among or attack or suite or data:
            raise InputError(
                "--add-to adds every result of the runs, so it takes no --among, --attack, --suite or --data"
            )
        _add_runs_to_leaderboard(sources or [], add_to, metric)
        return
    suites = shared.split_commas(suite)
    if sources:
        rankings = rank_user_results(sources, shared.split_commas(among), data, attack, suites, metric)
    elif among:
        raise InputError("--among needs run directories or a CSV file to rank")
    else:
        rankings = rank_bundled_leaderboards(Path("runs"), data, attack, suites, metric)
    rows = (row for ranking in rankings for model in ranking.models for row in model.values())
    require_metric(rows, metric)
    tables = [table for ranking in rankings for table in build_ranking_tables(ranking)]
    print_results(output, tables, lambda: rankings_to_dict(rankings), lambda: format_rankings_csv(rankings))


def _add_runs_to_leaderboard(runs: list[Path], leaderboard: Path, metric: str | None) -> None:
    from caabench.analysis.ranking_selection import read_run_rows, require_metric
    from caabench.evaluation.verification import verify
    from caabench.storage.leaderboard_file import add_to_leaderboard

    if not runs:
        raise InputError("--add-to needs the run directories to add")
    rows = [row for run in runs for row in read_run_rows(run, metric)]
    require_metric(rows, metric)
    for run in runs:
        with show_progress():
            verification = verify(run)
        if not verification:
            print_message(f"Nothing was added, as {run} does not verify: {verification.failures[0]}")
            raise Exit(1)
    add_to_leaderboard(leaderboard, rows)
    print_message(
        f"{leaderboard} now contains the results of these runs. "
        "Existing results that were measured on more images were kept instead."
    )
