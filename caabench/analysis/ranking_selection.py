"""Builds the rankings that `caabench rank` displays for its arguments."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from caabench.analysis.ranking import Ranking, build_ranking
from caabench.analysis.ranking_partitions import partition_by_components, partition_by_metric
from caabench.errors import InputError, resolve_name
from caabench.registry.attacks import CURVE
from caabench.storage.leaderboard_file import read_bundled_leaderboard, read_leaderboard
from caabench.storage.leaderboard_row import CLEAN, HD_ACC, LeaderboardRow

_TITLES = {"paper": "Published by Hsiung et al. (2023)", "measured": "Measured with caabench"}


def read_run_rows(run: Path, metric: str | None) -> list[LeaderboardRow]:
    """Return the leaderboard rows of the run directory `run` under `metric` (ra, hd or None)."""
    # These import pandas, which ranking a CSV file or the bundled leaderboards does not need.
    from caabench.analysis.leaderboard_rows import build_metric_rows
    from caabench.analysis.run_reports import read_curve_report, read_largest_reports
    from caabench.storage.run_directory import RunDirectory

    directory = RunDirectory(run)
    specs = directory.read_manifest().all_attack_specs
    reports = [] if all(spec.is_curve for spec in specs) else read_largest_reports(directory)
    has_curves = any(spec.is_curve for spec in specs)
    if has_curves and (single_curves := read_largest_reports(directory, selects_curves=True)):
        # Suites share their witnesses in the joint report, so its areas are those that `curve` prints.
        joint = read_curve_report(directory)
        reports.append(joint)
        reports += [r for r in single_curves if r.manifest.attack_specs[0] not in joint.manifest.attack_specs]
    rows = [row for report in reports for row in build_metric_rows(report, metric)]
    if not rows:
        raise InputError(f"the curves of {run} are of HD-Acc behind a filter, so --metric ra does not apply")
    if not any(row.attack for row in rows):
        reports[0].select_metric(metric)  # raises InputError: no attack was filter-aware
    return rows


def require_metric(rows: Iterable[LeaderboardRow], metric: str | None) -> None:
    """Raise InputError if `metric` is hd and no row has an HD-Acc."""
    if metric == "hd" and all(row.caveat != HD_ACC for row in rows):
        raise InputError("none of these runs has a filter, so there is no HD-Acc to rank")


def _read_rows(path: Path, notes: list[str], metric: str | None) -> list[LeaderboardRow]:
    if path.is_dir():
        return read_run_rows(path, metric)
    if not path.exists():
        raise InputError(f"there is no run directory or CSV file {path}")
    return read_leaderboard(path, notes)


def rank_bundled_leaderboards(
    runs: Path, dataset: str | None, attack: str | None, suites: Sequence[str], metric: str | None = None
) -> list[Ranking]:
    """Rank the paper's models, then the measured models together with the comparable runs in `runs`."""
    leaderboards = {name: _load_leaderboard(name) for name in _TITLES}
    dataset_names = dict.fromkeys(row.dataset for leaderboard in leaderboards.values() for row in leaderboard)
    dataset = resolve_name(dataset or "cifar10", dataset_names, "leaderboard data set")
    local_runs: dict[Path, list[LeaderboardRow]] = {}
    for manifest_path in sorted(runs.glob("*/run.json")):
        local_runs[manifest_path.parent] = []
        with suppress(InputError):  # skip unfinished or corrupt runs, since the user did not name them
            local_runs[manifest_path.parent] = _read_rows(manifest_path.parent, [], metric)
    rankings, errors = [], []
    for name, leaderboard in leaderboards.items():
        if not (dataset_rows := [row for row in leaderboard if row.dataset == dataset]):
            continue
        candidate_runs = local_runs if name == "measured" else {}
        others = [row for rows in candidate_runs.values() for row in rows]
        built = []
        for part in partition_by_metric(dataset_rows, attack, suites):
            try:
                built.append(
                    build_ranking(
                        _TITLES[name], part, others=others, attack=attack, suites=suites, prefer_rows=False
                    )
                )
            except InputError as error:
                errors.append(error)
        if built and (omitted_runs := _find_omitted_paths(built, candidate_runs)):
            built[-1].notes.append(
                f"Left out as unfinished, superseded or not comparable: {', '.join(map(str, omitted_runs))}."
            )
        rankings += built
    if not rankings:
        raise errors[0]
    return rankings


def _find_omitted_paths(
    rankings: Sequence[Ranking], rows_by_path: Mapping[Path, list[LeaderboardRow]]
) -> list[Path]:
    return [path for path, rows in rows_by_path.items() if not any(r.contains_any(rows) for r in rankings)]


def rank_user_results(
    paths: Sequence[Path],
    among: Sequence[str],
    dataset: str | None,
    attack: str | None,
    suites: Sequence[str],
    metric: str | None = None,
) -> list[Ranking]:
    """Rank the run directories and CSV files in `paths`, with the bundled leaderboards named in `among`.

    Robust accuracies and areas get separate rankings, as do suites with components that are not the paper's.
    """
    notes: list[str] = []
    rows_by_path = {path: _read_rows(path, notes, metric) for path in paths}
    if dataset is not None:
        dataset = dataset.strip().lower()
        rows_by_path = {
            path: [replace(row, dataset=dataset) for row in rows if row.dataset.lower() in ("", dataset)]
            for path, rows in rows_by_path.items()
        }
        if not any(rows_by_path.values()):
            raise InputError(f"none of these results is for {dataset}")
    rows = [row for path_rows in rows_by_path.values() for row in path_rows]
    leaderboards = [resolve_name(name, _TITLES, "leaderboard") for name in among]
    if leaderboards and not all(row.dataset for row in rows):
        raise InputError("some results do not say which data set they are for. Name it with --data")
    others = [row for name in leaderboards for row in _load_leaderboard(name)]
    rankings, all_suites = [], {row.suite for row in rows}
    for component_rows in partition_by_components(rows, attack, suites):
        foreign_suites = all_suites - {row.suite for row in component_rows}
        columns = [name for name in suites if name.strip().lower() not in foreign_suites]
        rankings += [
            build_ranking("Your models", part, others=others, attack=attack, suites=columns)
            for part in partition_by_metric(component_rows, attack, columns)
        ]
    scope = " or ".join(f"`{ranking.attack}` on {', '.join(ranking.suites)}" for ranking in rankings)
    for path in _find_omitted_paths(rankings, rows_by_path):
        reason = (
            f"its results are superseded, or not for {scope}"
            if rows_by_path[path]
            else f"it is not for {dataset}"
        )
        notes.append(f"{path} is left out: {reason}.")
    rankings[0].notes.extend(notes)
    paper_rankings = [r for r in rankings if not any(row.extra_components for row in r.models[0].values())]
    if not any(row.is_area for row in others):  # the accuracies beside the curves can still be ranked
        paper_rankings = [ranking for ranking in paper_rankings if ranking.attack != CURVE]
    for ranking in (paper_rankings or rankings) if leaderboards else ():
        _require_comparable_leaderboard(ranking, others)
    return rankings


def _require_comparable_leaderboard(ranking: Ranking, others: Sequence[LeaderboardRow]) -> None:
    """Raise InputError if `ranking` lacks the bundled rows `others` because they are not comparable."""
    displayed_rows = {row for model in ranking.models for row in model.values()}
    if not any(row.attack == ranking.attack for row in displayed_rows.intersection(others)):
        same_attack_rows = [other for other in others if other.attack == ranking.attack]
        user_rows = [row for model in ranking.models for row in model.values() if row.suite != CLEAN]
        reference_row = next(
            (other for other in same_attack_rows if other.dataset == user_rows[0].dataset),
            same_attack_rows[0] if same_attack_rows else None,
        )
        conflict = (
            next(filter(None, (row.find_conflict(reference_row) for row in user_rows)), None)
            if reference_row
            else f"attacks (yours is `{ranking.attack}`)"
        )
        if conflict:
            raise InputError(
                f"these results cannot be ranked among the bundled ones: they have other {conflict}"
            )


def _load_leaderboard(name: str) -> list[LeaderboardRow]:
    """Load a bundled leaderboard without the paper's ablations, which are other models or repeated runs."""
    return [row for row in read_bundled_leaderboard(name) if not row.source.endswith(("Table 3", "Table A3"))]
