"""Splits leaderboard rows into the groups that get separate rankings."""

from collections.abc import Sequence
from dataclasses import replace

from caabench.analysis.ranking import get_column
from caabench.storage.leaderboard_row import AUTOATTACK, CLEAN, LeaderboardRow


def partition_by_components(
    rows: Sequence[LeaderboardRow], attack: str | None = None, suites: Sequence[str] = ()
) -> list[list[LeaderboardRow]]:
    """Return the rows of the paper's suites, then those of each set of other components, to rank separately.

    Clean rows accompany their model. A part without `attack`, or without any of `suites`, is omitted.
    """
    results: dict[tuple[str, ...], list[LeaderboardRow]] = {}
    for row in rows:
        if row.suite != CLEAN:
            results.setdefault(row.extra_components, []).append(row)
    if not any(results):
        return [list(rows)]
    parts = []
    for _, part in sorted(results.items()):
        by_model = {row.model_key: row for row in part}
        clean_rows = [
            replace(row, epsilon=result.epsilon, intervals=result.intervals)
            for row in rows
            if row.suite == CLEAN and (result := by_model.get(row.model_key))
        ]
        parts.append([*clean_rows, *part])
    attack_name, suite_names = (attack or "").strip().lower(), {name.strip().lower() for name in suites}
    return [
        part
        for part in parts
        if any(
            get_column(row) not in (CLEAN, AUTOATTACK)
            and (not attack_name or row.attack in ("", attack_name))
            and (not suite_names or row.suite in suite_names)
            for row in part
        )
    ] or parts


def partition_by_metric(
    rows: Sequence[LeaderboardRow], attack: str | None = None, suites: Sequence[str] = ()
) -> list[list[LeaderboardRow]]:
    """Return the rows for a ranking by robust accuracy and those for a ranking by area.

    Clean and AutoAttack rows accompany their model. An explicit `attack` selects one ranking of all `rows`,
    and a ranking that has none of `suites` is omitted.
    """
    areas = [row for row in rows if row.is_area]
    accuracies = [row for row in rows if not row.is_area and get_column(row) not in (CLEAN, AUTOATTACK)]
    if attack is not None or not areas or not accuracies:
        return [list(rows)]
    area_keys, accuracy_keys = ({row.model_key for row in results} for results in (areas, accuracies))
    area_only_keys, accuracy_set = area_keys - accuracy_keys, set(accuracies)
    parts = [
        [row for row in rows if not row.is_area and row.model_key not in area_only_keys],
        [row for row in rows if row.model_key in area_keys and row not in accuracy_set],
    ]
    requested = {name.strip().lower() for name in suites}
    return [part for part in parts if any(row.suite in requested for row in part)] or parts
