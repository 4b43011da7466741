"""Formats rankings as tables, JSON and CSV."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from caabench.analysis.correlation import Correlation
from caabench.analysis.ranking import Rank, Ranking
from caabench.reports.table import Table
from caabench.storage.csv_files import to_csv
from caabench.storage.leaderboard_row import (
    AUTOATTACK,
    BEST_KNOWN,
    CLEAN,
    HD_ACC,
    MASKED,
    MEASURED,
    NOT_STANDARD,
    LeaderboardRow,
)

_PUBLISHERS = ("Hsiung et al.", "RobustBench")
_CAVEAT_MARKS = {NOT_STANDARD: "§", MASKED: "¶", HD_ACC: "°"}
_FOOTNOTES = {
    "†": "† Published.",
    "*": "* As typed in your file.",
    "‡": "‡ RobustBench's best known robust accuracy stands in, which is not always AutoAttack's.",
    "§": "§ Not standard AutoAttack, or an attack with results outside the threat model.",
    "¶": "¶ The model masks its gradients, so this attack may overstate its robustness, and the "
    "figure takes no rank. Rank it under `strong`.",
    "°": "° HD-Acc, behind a filter. The AutoAttack figure beside it is the bare model's.",
}


def get_model_names(ranking: Ranking) -> list[str]:
    """Return each model's name, with its fingerprint or source appended where names collide."""
    keys = [model[next(s for s in model if s != AUTOATTACK)].model_key for model in ranking.models]
    name_counts = Counter(name for name, _ in keys)
    return [name if name_counts[name] == 1 else f"{name} [{origin[:24]}]" for name, origin in keys]


def build_ranking_tables(ranking: Ranking) -> list[Table]:
    """Return the tables of accuracies and ranks, of rank correlations, and of the points of any curves."""
    results = [result for model in ranking.models for result in model.values()]
    has_mixed_sources = (
        len({_get_source_mark(result) for result in results if result.attack != BEST_KNOWN}) > 1
    )
    rows = [
        [
            name,
            *(
                _format_cell(model.get(c), ranks.get(c), has_mixed_sources)
                for c in (CLEAN, AUTOATTACK, *ranking.suites)
            ),
        ]
        for name, model, ranks in zip(
            get_model_names(ranking), ranking.models, ranking.model_ranks, strict=True
        )
    ]
    ranked = [result for result in results if result.attack == ranking.attack and result.suite != CLEAN]
    header = ["model", CLEAN, "AutoAttack", *ranking.suites]
    image_counts = [
        " / ".join(
            dict.fromkeys(m[c].images for c in (AUTOATTACK, *ranking.suites) if c in m and m[c].images)
        )
        for m in ranking.models
    ]
    if len(set(image_counts)) > 1:
        header.append("images")
        rows = [[*row, count] for row, count in zip(rows, image_counts, strict=True)]
    conditions = [
        *_format_condition("{}", (result.dataset for result in ranked)),
        *_format_condition("{} pixels", (result.image_size for result in ranked)),
        *["one channel, without hue and saturation"] * any(r.get_channel_count() == 1 for r in ranked),
        *_format_condition("attack {}", (f"{ranking.attack} {result.variant}".strip() for result in ranked)),
        *_format_condition(
            "epsilon {}", (r.epsilon + " (ℓ2)" * ("l2" in r.extra_components) for r in ranked)
        ),
        *_format_condition("{}", (result.intervals for result in ranked)),
        *_format_condition("{} images", (result.images for result in ranked)),
        *_format_condition(
            "AutoAttack on {}", (result.images for result in results if result.attack == AUTOATTACK)
        ),
    ]
    cell_text = "".join(cell for row in rows for cell in row[1:])
    notes = ["Accuracy in %, then the rank, and the places gained or lost against AutoAttack."]
    if ranking.is_by_area:
        notes.append(
            f"A suite has the area of its curve, with the 95% interval: the mean robust accuracy over the "
            f"scales 0 to {ranked[0].max_scale:g}."
        )
    notes += [note for mark, note in _FOOTNOTES.items() if mark in cell_text]
    return [
        Table([_get_title(ranking), "; ".join(conditions)], header, rows, notes + ranking.notes),
        Table(
            ["Rank correlation with AutoAttack"],
            ["suite", "models", "Spearman's ρ", "95% interval", "p", "Kendall's τ", "verdict"],
            [[c.b, str(c.models), *_format_correlation(c)] for c in ranking.correlations],
        ),
        *filter(None, (_build_points_table(ranking, suite) for suite in ranking.suites)),
    ]


def _get_title(ranking: Ranking) -> str:
    return f"{ranking.title}, by area" if ranking.is_by_area else ranking.title


def _build_points_table(ranking: Ranking, suite: str) -> Table | None:
    """Return the robust accuracies of the curves on `suite`, or None if it has no curve."""
    results = [
        (name, model[suite])
        for name, model in zip(get_model_names(ranking), ranking.models, strict=True)
        if suite in model and model[suite].curve_percents
    ]
    if not results:
        return None
    return Table(
        [f"Robust accuracy (%) on {suite} at each scale"],
        ["model", *(f"{scale:.3g}" for scale, _ in results[0][1].curve_points)],
        [[name, *(f"{percent:.1f}" for percent in result.curve_percents)] for name, result in results],
    )


def rankings_to_dict(rankings: list[Ranking]) -> dict[str, Any]:
    return {
        "schema": 1,
        "correlations": [asdict(c) | {"ranking": _get_title(r)} for r in rankings for c in r.correlations],
        "rankings": [
            {"title": _get_title(r), "attack": r.attack, "notes": r.notes, "figures": _build_records(r)}
            for r in rankings
        ],
    }


def format_rankings_csv(rankings: list[Ranking]) -> str:
    rows = [{"ranking": _get_title(r)} | record for r in rankings for record in _build_records(r)]
    header = list(dict.fromkeys(name for row in rows for name in row if name != "points"))
    return to_csv([header, *([row.get(name) for name in header] for row in rows)])


def _build_records(ranking: Ranking) -> list[dict[str, Any]]:
    return [
        {
            "model": name,
            "suite": result.suite,
            "attack": result.attack,
            "accuracy": _to_fraction(result.percent),
            "rank": ranks[column].rank if column in ranks else None,
            "move": ranks[column].move if column in ranks else None,
            "source": result.source,
            "caveat": result.caveat or None,
            "images": int(result.images) if result.images else None,
        }
        | (_build_area_fields(result) if result.is_area else {})
        for name, model, ranks in zip(
            get_model_names(ranking), ranking.models, ranking.model_ranks, strict=True
        )
        for column in (CLEAN, AUTOATTACK, *ranking.suites)
        if (result := model.get(column))
    ]


def _build_area_fields(result: LeaderboardRow) -> dict[str, Any]:
    low, high = map(_to_fraction, result.area_interval) if result.area_interval else (None, None)
    return {
        "area": _to_fraction(result.percent),
        "area_low": low,
        "area_high": high,
        "max_scale": result.max_scale,
        "points": [
            {"scale": scale, "robust_accuracy": _to_fraction(percent)}
            for scale, percent in result.curve_points
        ],
    }


def _to_fraction(percent: float) -> float:
    return round(percent / 100, 8)


def _format_condition(template: str, values: Iterable[str]) -> list[str]:
    """Return `template` filled with up to four distinct values, or an empty list if there are none."""
    distinct = [value for value in dict.fromkeys(values) if value]
    return (
        [template.format(" or ".join(distinct[:4]) + (" or other" if distinct[4:] else ""))]
        if distinct
        else []
    )


def _get_source_mark(result: LeaderboardRow) -> str:
    return "" if result.source == MEASURED else "†" if result.source.startswith(_PUBLISHERS) else "*"


def _format_cell(result: LeaderboardRow | None, rank: Rank | None, has_mixed_sources: bool) -> str:
    if result is None:
        return ""
    mark = "‡" if result.attack == BEST_KNOWN else _get_source_mark(result) if has_mixed_sources else ""
    text = f"{result.percent:.{2 if result.is_area else 1}f}{mark}{_CAVEAT_MARKS.get(result.caveat, '')}"
    if result.area_interval:
        text += " ({:.2f}–{:.2f})".format(*result.area_interval)
    if rank is None:
        return text
    rank_change = "" if rank.move is None else f" {rank.move:+d}" if rank.move else " ="
    return f"{text} {f'#{rank.rank}':>3}{rank_change:>4}".rstrip()


def _format_bound(bound: float) -> str:
    """Format an interval bound so that a small nonzero value is not rounded to 0.00."""
    return f"{bound:.1g}" if 0 < abs(bound) < 0.005 else f"{bound:.2f}"


def _format_correlation(correlation: Correlation) -> list[str]:
    if correlation.spearman_low is None or correlation.spearman_high is None:
        return ["", "", "", "", f"none: {correlation.reason}"]
    return [
        f"{correlation.spearman:.3f}",
        f"{_format_bound(correlation.spearman_low)} to {_format_bound(correlation.spearman_high)}",
        f"{correlation.p_value:.2g}",
        f"{correlation.kendall:.3f}",
        "significant" if correlation.significant else "not significant",
    ]
