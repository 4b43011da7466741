"""Ranks models under one attack, threat model and data set, and compares with their AutoAttack ranks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from scipy.stats import rankdata

from caabench.analysis.correlation import Correlation, compute_correlation
from caabench.errors import InputError, resolve_name
from caabench.registry.attacks import CURVE
from caabench.registry.suites import SINGLE_SUITES
from caabench.storage.leaderboard_file import RANKED_ATTACKS, read_bundled_leaderboard
from caabench.storage.leaderboard_row import (
    AUTOATTACK,
    BEST_KNOWN,
    CLEAN,
    HD_ACC,
    MASKED,
    MEASURED,
    LeaderboardRow,
)

_MAX_MODELS = 5000
_MAX_CLEAN_ACCURACY_DIFFERENCE = 15  # percentage points, between a run and the published model

ModelRows = dict[str, LeaderboardRow]
"""The rows of one model by column: clean, autoattack or a suite name."""
RowsByModel = dict[tuple[str, str], ModelRows]
"""Keyed by `LeaderboardRow.model_key`."""


@dataclass(frozen=True)
class Rank:
    rank: int
    move: int | None
    """AutoAttack rank minus this rank, among the models that are ranked in both columns."""


@dataclass(frozen=True)
class Ranking:
    """Comparable models in display order, with a column for AutoAttack and for each of `suites`."""

    title: str
    attack: str
    suites: list[str]
    models: list[ModelRows]
    notes: list[str]

    @property
    def is_by_area(self) -> bool:
        """Whether the suite columns have the areas of curves, rather than robust accuracies."""
        return self.attack == CURVE

    def contains_any(self, rows: Iterable[LeaderboardRow]) -> bool:
        """Return whether any of `rows` is displayed in the AutoAttack column or a suite column."""
        return not self._displayed_rows.isdisjoint(
            _select_attack_rows(_fill_missing_attack(rows, self.attack), self.attack)
        )

    @cached_property
    def _displayed_rows(self) -> set[LeaderboardRow]:
        return {model[name] for model in self.models for name in (AUTOATTACK, *self.suites) if name in model}

    @cached_property
    def model_ranks(self) -> list[dict[str, Rank]]:
        """For each of `models`, its rank in every column where it has one."""
        model_ranks: list[dict[str, Rank]] = [{} for _ in self.models]
        for column in (AUTOATTACK, *self.suites):
            autoattack_ranks = self._compute_ranks(AUTOATTACK, column)
            column_ranks = self._compute_ranks(column, AUTOATTACK)
            for index, rank in self._compute_ranks(column, column).items():
                has_rank_change = index in column_ranks and column != AUTOATTACK
                rank_change = autoattack_ranks[index] - column_ranks[index] if has_rank_change else None
                model_ranks[index][column] = Rank(rank, rank_change)
        return model_ranks

    @cached_property
    def correlations(self) -> list[Correlation]:
        """For each suite, the rank correlation of its accuracies with AutoAttack's."""
        correlations = []
        for suite in self.suites:
            paired_models = [model for model in self.models if _is_rankable(model, AUTOATTACK, suite)]
            # HD-Acc and RA are different metrics, so a correlation never mixes them.
            paired_models = [m for m in paired_models if m[suite].caveat != HD_ACC] or paired_models
            columns = ([model[name].percent for model in paired_models] for name in (AUTOATTACK, suite))
            name = f"{suite} {'area' if self.is_by_area else self.attack}".strip()
            correlations.append(compute_correlation(AUTOATTACK, name, *columns))
        return correlations

    def _compute_ranks(self, column: str, required_column: str) -> dict[int, int]:
        """Map model index to rank in `column`, among the models that are rankable in both columns.

        The highest accuracy has rank 1, and tied models share the better rank.
        """
        indices = [i for i, model in enumerate(self.models) if _is_rankable(model, column, required_column)]
        ranks = rankdata([-self.models[i][column].percent for i in indices], method="min")
        return dict(zip(indices, map(int, ranks), strict=True))


def _is_rankable(model: ModelRows, *columns: str) -> bool:
    """Return whether `model` has an accuracy without a gradient masking caveat in all `columns`.

    An accuracy inflated by gradient masking would shift the rank of every model below it.
    """
    return all(column in model and model[column].caveat != MASKED for column in columns)


def build_ranking(
    title: str,
    rows: Sequence[LeaderboardRow],
    *,
    others: Sequence[LeaderboardRow] = (),
    attack: str | None = None,
    suites: Sequence[str] = (),
    prefer_rows: bool = True,
) -> Ranking:
    """Rank the models of `rows` under one attack.

    Args:
        title: Heading of the ranking.
        rows: Rows to rank. They must be mutually comparable.
        others: Additional rows, included only where they are comparable with `rows`.
        attack: Attack to rank under; by default the one that most models have.
        suites: Suite columns; by default the composite suites that are present.
        prefer_rows: If a result is in both `rows` and `others`, use the one in `rows`.
            Otherwise use the one measured on more images.

    Raises:
        InputError: `rows` are incomparable or contradictory, or have no result under `attack`.
    """
    attack = _select_default_attack(rows, others) if attack is None else attack.strip().lower()
    if attack == AUTOATTACK:
        raise InputError("AutoAttack is in every ranking; --attack must name the attack to compare with it")
    labeled_rows = _fill_missing_attack(rows, attack)
    attack_rows, candidates = _select_attack_rows(labeled_rows, attack), _select_attack_rows(others, attack)
    # Clean rows are excluded from `references`: they may be on the image set of another attack.
    references = _deduplicate_by_conditions(row for row in attack_rows if row.suite != CLEAN)
    for first, second in combinations(references, 2):
        if conflict := first.find_conflict(second):
            raise InputError(f"{first.model} and {second.model} have no common ranking: other {conflict}")
    comparable_others, conflicts = _select_comparable(candidates, references)
    comparable_rows = _select_comparable(attack_rows, references)[0]
    _reject_conflicting_duplicates(attack_rows)
    models = _group_by_model(comparable_others if prefer_rows else [*comparable_others, *comparable_rows])
    preferred = _group_by_model(comparable_rows) if prefer_rows else {}
    notes = _apply_overrides(models, preferred)
    ranked_keys = {key for key, model in models.items() if model.keys() - {CLEAN, AUTOATTACK}}
    keys_with_attack = {row.model_key for row in attack_rows if get_column(row) not in (CLEAN, AUTOATTACK)}
    for row in labeled_rows:
        if row.model_key not in keys_with_attack and row.attack not in ("", AUTOATTACK):
            raise InputError(f"{row.model} has no figure under `{attack}`, and a ranking uses one attack")
    notes += [
        f"{name} is left out: it has no result for any suite."
        for name in dict.fromkeys(row.model for row in labeled_rows if row.model_key not in ranked_keys)
    ]
    if prefer_rows:
        notes += _describe_omissions(attack_rows, conflicts, {key: models[key] for key in ranked_keys})
    ranked_models = [_add_best_known_fallback(m) for key, m in models.items() if key in ranked_keys]
    if not ranked_models:
        raise InputError(
            f"there is no figure under `{attack}` to rank" if attack else "there is no figure to rank"
        )
    if len(ranked_models) > _MAX_MODELS:
        raise InputError(f"a ranking supports at most {_MAX_MODELS:,} models, not {len(ranked_models):,}")
    columns = _select_suite_columns([*ranked_models, *preferred.values()], suites)
    sort_columns = (*columns[::-1], AUTOATTACK) if attack == CURVE else (AUTOATTACK, *columns[::-1])
    ranked_models.sort(key=lambda m: [-m[name].percent if name in m else 1 for name in sort_columns])
    return Ranking(title, attack, columns, ranked_models, notes)


def _select_default_attack(rows: Sequence[LeaderboardRow], others: Sequence[LeaderboardRow]) -> str:
    """Return the attack run on the most models.

    Ties are broken by presence in `others`, then by the order of `RANKED_ATTACKS`.
    """

    def count_models_by_attack(source_rows: Iterable[LeaderboardRow]) -> Counter[str]:
        pairs = {
            (row.attack, row.model_key)
            for row in source_rows
            if row.suite != CLEAN and row.attack not in (AUTOATTACK, BEST_KNOWN)
        }
        return Counter(attack for attack, _ in pairs)

    counts, other_counts = count_models_by_attack(rows), count_models_by_attack(others)
    if "" in counts and (others or len(counts) > 1):
        raise InputError("some results do not say which attack they are from. Name it with --attack")
    order = [*RANKED_ATTACKS, *sorted(counts)]
    return max(order, key=lambda attack: (counts[attack], other_counts[attack] > 0))


def _select_attack_rows(rows: Iterable[LeaderboardRow], attack: str) -> list[LeaderboardRow]:
    """Return the clean, AutoAttack and `attack` rows.

    A single-component suite has no order, so its fixed, random and scheduled rows are interchangeable.
    """
    order_variants = ("fixed", "random", "scheduled")
    renamed = (
        replace(row, attack=attack)
        if row.suite in SINGLE_SUITES and {attack, row.attack} <= set(order_variants)
        else row
        for row in rows
    )
    return [row for row in renamed if row.suite == CLEAN or row.attack in (attack, AUTOATTACK)]


def _fill_missing_attack(rows: Iterable[LeaderboardRow], attack: str) -> list[LeaderboardRow]:
    """Set `attack` on robust accuracy rows whose attack field is empty, as in a user-written CSV file."""
    if attack == CURVE:
        return list(rows)  # an unlabeled result is never taken for an area
    return [replace(row, attack=attack) if not row.attack and row.suite != CLEAN else row for row in rows]


def _get_comparability_key(row: LeaderboardRow) -> tuple[str, ...]:
    """Return the fields that determine whether two rows are comparable."""
    images = row.image_indices or (row.images if row.source == MEASURED else "")
    data = row.dataset, row.data_fingerprint, row.image_size, row.image_channels, images
    return (
        *data,
        "+".join(row.extra_components),
        row.epsilon,
        row.intervals,
        row.attack,
        row.variant,
        row.revision,
    )


def _deduplicate_by_conditions(rows: Iterable[LeaderboardRow]) -> list[LeaderboardRow]:
    return list({_get_comparability_key(row): row for row in rows}.values())


def _select_comparable(
    rows: list[LeaderboardRow], references: list[LeaderboardRow]
) -> tuple[list[LeaderboardRow], dict[LeaderboardRow, str]]:
    """Return the rows comparable with `references` and each other, and each rejected row's conflict."""
    references = list(references)
    conflicts: dict[tuple[str, ...], str | None] = {}
    for row in sorted(_deduplicate_by_conditions(rows), key=lambda row: row.suite == CLEAN):
        conflict = next(filter(None, (reference.find_conflict(row) for reference in references)), None)
        conflicts[_get_comparability_key(row)] = conflict
        if conflict is None and row.suite != CLEAN:
            references.append(row)
    rejected = {row: reason for row in rows if (reason := conflicts[_get_comparability_key(row)])}
    return [row for row in rows if row not in rejected], rejected


def _reject_conflicting_duplicates(rows: Iterable[LeaderboardRow]) -> None:
    """Raise InputError if a user-written source has two different values for one result."""
    percent_by_key: dict[tuple[object, ...], float] = {}
    for row in rows:
        key = (row.model, row.source, row.suite, row.attack)
        if not row.model_fingerprint and percent_by_key.setdefault(key, row.percent) != row.percent:
            raise InputError(f"{row.source} gives {row.model} two figures for {row.suite}")


def get_column(row: LeaderboardRow) -> str:
    return AUTOATTACK if row.attack == AUTOATTACK else row.suite


def _group_by_model(rows: Iterable[LeaderboardRow]) -> RowsByModel:
    """Group `rows` by model and column. Of duplicate results, keep the one measured on more images."""
    models: RowsByModel = {}
    for row in rows:
        model, column = models.setdefault(row.model_key, {}), get_column(row)
        if column not in model or int(row.images or 0) >= int(model[column].images or 1):
            model[column] = row
    return models


def _apply_overrides(models: RowsByModel, overrides: RowsByModel) -> list[str]:
    """Update `models` in place, and return a note for each model that had a result replaced."""
    notes = []
    for key, override_rows in overrides.items():
        model = models.setdefault(key, {})
        if columns := [column for column, row in override_rows.items() if model.get(column, row) != row]:
            notes.append(f"{key[0]}: your figures replace the leaderboard's under {', '.join(columns)}.")
        model.update(override_rows)
    return notes


def _describe_omissions(
    rows: Iterable[LeaderboardRow], conflicts: dict[LeaderboardRow, str], models: RowsByModel
) -> list[str]:
    """Describe the results of `models` that are superseded (`rows`) or incomparable (`conflicts`)."""
    notes = []
    for row in rows:
        shown = models.get(row.model_key, {}).get(column := get_column(row), row)
        if column != CLEAN and (shown.percent, shown.images) != (row.percent, row.images):
            notes.append(
                f"{row.model} was measured twice under {column}: {shown.percent:.1f} on {shown.images} "
                f"images supersedes {row.percent:.1f} on {row.images}."
            )
    notes += [
        f"The leaderboard's {get_column(row)} figures are left out: they have other {conflict}."
        for row, conflict in conflicts.items()
        if row.model_key in models and get_column(row) not in models[row.model_key]
    ]
    return list(dict.fromkeys(notes))


def _add_best_known_fallback(model: ModelRows) -> ModelRows:
    """Use RobustBench's best known accuracy for a RobustBench model that has no AutoAttack result."""
    clean = model.get(CLEAN)
    if AUTOATTACK in model or clean is None or not clean.id:
        return model
    published = {
        row.attack: row
        for row in read_bundled_leaderboard("robustbench")
        if row.id == clean.id
        and row.epsilon == clean.epsilon
        and row.get_image_size() == clean.get_image_size()
        and row.get_channel_count() == clean.get_channel_count()
    }
    if (
        BEST_KNOWN not in published
        or published[BEST_KNOWN].extra_components != max(row.extra_components for row in model.values())
        or abs(published[""].percent - clean.percent) > _MAX_CLEAN_ACCURACY_DIFFERENCE
    ):
        return model
    return model | {AUTOATTACK: published[BEST_KNOWN]}


def _select_suite_columns(models: list[ModelRows], requested: Sequence[str]) -> list[str]:
    available = list(
        dict.fromkeys(name for model in models for name in model if name not in (CLEAN, AUTOATTACK))
    )
    if requested:
        return list(dict.fromkeys(resolve_name(name, available, "suite") for name in requested))
    # A model with no composite suite would have an empty row without its single-component suites.
    single_suite_models = [model for model in models if model.keys() <= {CLEAN, AUTOATTACK, *SINGLE_SUITES}]
    return [
        name for name in available if name not in SINGLE_SUITES or any(name in m for m in single_suite_models)
    ]
