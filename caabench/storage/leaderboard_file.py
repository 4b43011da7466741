"""The schema of a leaderboard CSV file, and the leaderboards that ship with the package.

The long layout, which caabench writes, has one row for each accuracy. The wide layout, which it only reads,
has one row for each model. Format 1 lacks `image_size`, `image_indices` and `image_channels`. Only a file
with a curve has `area_interval` and `curve`.
"""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from filelock import FileLock

from caabench.errors import InputError, wrap_input_errors
from caabench.registry.attacks import CURVE
from caabench.registry.settings import CURVE_INTERVAL_COUNT, AttackSettings
from caabench.registry.suites import COMPOSITE_SUITES, SINGLE_SUITES
from caabench.runtime.files import write_text
from caabench.storage.csv_files import read_csv_rows, to_csv
from caabench.storage.image_sets import MAX_INDEX, decode_image_set
from caabench.storage.leaderboard_row import AUTOATTACK, CLEAN, LeaderboardRow, format_epsilon
from caabench.storage.schema import Key, Schema, omit_keys

_FORMAT = 2
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the directory inside the package; a checkout has it beside the package.
LEADERBOARD_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "leaderboards").is_dir() else _PACKAGE_DIRECTORY.parent
) / "leaderboards"
_BUNDLED_FILE_NAMES = {
    "paper": "composite-paper.csv",
    "measured": "measured.csv",
    "robustbench": "robustbench.csv",
}
RANKED_ATTACKS = ("strong", "scheduled", "random", "fixed", "joint", "grid")


def _define_percents_key(name: str, count: int) -> Key:
    """Return the key of a cell that is empty or has `count` space-separated percentages."""

    def parse_percents(text: str) -> tuple[float, ...]:
        percents = tuple(map(float, text.split()))
        if len(percents) not in (0, count) or not all(0 <= percent <= 100 for percent in percents):
            raise ValueError(f"{name} must be {count} numbers from 0 to 100, not {text!r}")
        return percents

    return Key(name, lambda percents: " ".join(map(str, percents)), parse_percents)


_SCHEMA = Schema(
    LeaderboardRow,
    dataset="dataset",
    model="model",
    id="id",
    suite="suite",
    attack="attack",
    percent="percent",
    epsilon="epsilon",
    intervals="intervals",
    source="source",
    images="images",
    settings="settings",
    caveat="caveat",
    revision="revision",
    precision="precision",
    seeds="seeds",
    version="version",
    model_fingerprint="model_fingerprint",
    data_fingerprint="data_fingerprint",
    image_size="image_size",
    image_indices="image_indices",
    image_channels="image_channels",
    area_interval=_define_percents_key("area_interval", 2),
    curve_percents=_define_percents_key("curve", CURVE_INTERVAL_COUNT + 1),
)
_COLUMNS = list(_SCHEMA.attributes_by_key)
_FORMAT_1_COLUMNS = _COLUMNS[: _COLUMNS.index("image_size")]
_COLUMNS_WITHOUT_CURVES = _COLUMNS[: _COLUMNS.index("area_interval")]
_MEASUREMENT_COLUMNS = (
    "area_interval",
    "curve",
    "percent",
    "images",
    "image_size",
    "image_indices",
    "image_channels",
    "seeds",
    "version",
    "precision",
    "caveat",
)
_ACCURACY_PATTERN = re.compile(
    r"\+?(\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|[.,]\d+) ?(%?)(?: ?(?:±|\+/-) ?[\d.,]+ ?(%?))?", re.I
)
_MISSING_VALUES = ("", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null", "none")
_IGNORED_HEADER_WORDS = ("acc", "accuracy", "robust", "ra", "caa", "attack", "attacks")
_SYNONYMS = {"aa": AUTOATTACK, "rand": "random", "sched": "scheduled"}
_AGGREGATE_ROW_NAMES = ("total", "sum", "mean", "average", "median", "grand total")

_NumberedRow = tuple[int, dict[str, str]]


@cache
def read_bundled_leaderboard(name: str) -> tuple[LeaderboardRow, ...]:
    return tuple(read_leaderboard(LEADERBOARD_DIRECTORY / _BUNDLED_FILE_NAMES[name]))


def list_robustbench_ids() -> list[str]:
    """List the models as DATASET/THREAT/ID, without importing the robustbench package."""
    return list(
        dict.fromkeys(row.id for row in read_bundled_leaderboard("robustbench") if row.suite == CLEAN)
    )


def get_published_clean_accuracy(zoo_id: str) -> float | None:
    rows = (*read_bundled_leaderboard("paper"), *read_bundled_leaderboard("robustbench"))
    return {row.id: row.percent / 100 for row in rows if row.suite == CLEAN}.get(zoo_id)


def read_leaderboard(path: Path, notes: list[str] | None = None) -> list[LeaderboardRow]:
    """Read the long or the wide layout. Append a note on ignored columns to `notes`."""
    rows = read_csv_rows(path, "model")
    if any(row.get("format", "") not in ("", "1", str(_FORMAT)) for _, row in rows):
        raise InputError(f"{path} is not in leaderboard format 1 or {_FORMAT}; a newer caabench may read it")
    is_long_layout = rows and "suite" in rows[0][1]
    parsed_rows = list(
        _parse_long_layout(path, rows)
        if is_long_layout
        else _parse_wide_layout(path, rows, [] if notes is None else notes)
    )
    if not parsed_rows:
        raise InputError(f"{path} contains no accuracies")
    return parsed_rows


def add_to_leaderboard(path: Path, new_rows: list[LeaderboardRow]) -> None:
    """Add `new_rows` to `path`, migrating a file in format 1.

    Of two rows for the same measurement, the one with more images is kept, or the new one on a tie.
    """
    with wrap_input_errors(f"cannot write {path}"), FileLock(path.with_name(f".{path.name}.lock")):
        rows = read_csv_rows(path, "model") if path.exists() else []
        headers = [["format", *names] for names in (_COLUMNS, _COLUMNS_WITHOUT_CURVES, _FORMAT_1_COLUMNS)]
        if rows and list(rows[0][1]) not in headers:
            raise InputError(f"{path} has other columns than a measured leaderboard, and is left as it is")
        merged_rows = read_leaderboard(path) if rows else []
        for new_row in new_rows:
            index = next(
                (i for i, stored in enumerate(merged_rows) if _is_same_measurement(stored, new_row)), None
            )
            if index is None:
                merged_rows.append(new_row)
            elif int(new_row.images or 0) >= int(merged_rows[index].images or 0):
                merged_rows[index] = new_row
        columns = _COLUMNS if any(row.is_area for row in merged_rows) else _COLUMNS_WITHOUT_CURVES
        cells = ([_FORMAT, *(row[name] for name in columns)] for row in map(_SCHEMA.encode, merged_rows))
        write_text(path, to_csv([["format", *columns], *cells]))


def _is_same_measurement(first: LeaderboardRow, second: LeaderboardRow) -> bool:
    # `model_fingerprint` depends on the image size, so it distinguishes sizes in format 1 too.
    first_key, second_key = (omit_keys(_SCHEMA.encode(row), *_MEASUREMENT_COLUMNS) for row in (first, second))
    is_same_channel_count = first.get_channel_count() == second.get_channel_count()
    return first_key == second_key and is_same_channel_count and not first.find_index_conflict(second)


def _parse_long_layout(path: Path, rows: list[_NumberedRow]) -> Iterator[LeaderboardRow]:
    if "percent" not in rows[0][1]:
        raise InputError(f"{path} has a column named suite, so it needs one named percent too")
    for line, row in rows:
        percent = _parse_accuracy(path, line, row["percent"])
        if percent is not None and row.get("metric", "") in ("", "accuracy"):
            yield _parse_row(path, line, row, percent)


def _parse_wide_layout(path: Path, rows: list[_NumberedRow], notes: list[str]) -> Iterator[LeaderboardRow]:
    metadata_columns = (*_COLUMNS_WITHOUT_CURVES, "format")
    names = [name for name in (rows[0][1] if rows else ()) if name not in metadata_columns]
    columns = {name: column_values for name in names if (column_values := _parse_column_header(name))}
    if not columns.keys() - {CLEAN}:
        raise InputError(f"{path} has no column of accuracies, such as `autoattack` or `full scheduled`")
    if ignored_columns := [
        n for n in names if n not in columns and any(_ACCURACY_PATTERN.fullmatch(row[n]) for _, row in rows)
    ]:
        notes.append(f"Columns of {path.name} that are left out: {', '.join(ignored_columns)}.")
    parsed = (
        (line, row, name, _parse_accuracy(path, line, row[name])) for line, row in rows for name in columns
    )
    accuracies = [(line, row, name, value) for line, row, name, value in parsed if value is not None]
    percent_columns = {name for _, row, name, _ in accuracies if "%" in row[name] + name}
    unitless_values = [(name, value) for _, _, name, value in accuracies if name not in percent_columns]
    is_fractional = all(value <= 1 for _, value in unitless_values)
    # Composite accuracies may all be below 1%, so only a clean or linf column implies fractions.
    is_unit_certain = any(columns[name]["suite"] in (CLEAN, "linf") for name, _ in unitless_values)
    for line, row, name, value in accuracies:
        is_ambiguous = name in percent_columns or (
            not is_unit_certain if is_fractional else columns[name]["suite"] == CLEAN
        )
        if is_ambiguous and "%" not in row[name] + name and 0 < value <= 1:
            raise InputError(f"{path}, line {line}: is {row[name]} a fraction or a percentage? Add a % sign")
        percent = round(100 * value, 6) if is_fractional and name not in percent_columns else value
        yield _parse_row(
            path, line, row | {key: text for key, text in columns[name].items() if text}, percent
        )


def _parse_column_header(header: str) -> dict[str, str] | None:
    """Parse clean, autoattack, SUITE, SUITE ATTACK or SUITE ATTACK (SETTING=VALUE)."""
    settings = " ".join(re.findall(r"\w+=\w+", header))
    words = re.findall(r"[a-z\d+]+", re.sub(r"\w+=\w+", "", header))
    words = [_SYNONYMS.get(word, word) for word in words if word not in _IGNORED_HEADER_WORDS]
    if words in ([AUTOATTACK], ["auto"]):
        words = ["linf", AUTOATTACK]
    suite, attack = words[0] if words else "", " ".join(words[1:])
    is_suite = suite in (CLEAN, *COMPOSITE_SUITES) or set(suite.split("+")) <= set(SINGLE_SUITES)
    is_attack = attack in ("", AUTOATTACK, *RANKED_ATTACKS)
    return {"suite": suite, "attack": attack, "settings": settings} if is_suite and is_attack else None


def _parse_row(path: Path, line: int, row: dict[str, str], percent: float) -> LeaderboardRow:
    if not row["model"] or row["model"].lower() in _AGGREGATE_ROW_NAMES:
        raise InputError(f"{path}, line {line}: {row['model'] or 'a row with no name'} is not a model")
    text = {name: row[name] for name in _COLUMNS if name in row and name != "percent"}
    text |= {"suite": row["suite"].lower(), "source": row.get("source") or path.name}
    text["attack"] = "" if text["suite"] == CLEAN else row.get("attack", "").lower()
    with wrap_input_errors(f"{path}, line {line}: epsilon and images must be numbers"):
        if row.get("epsilon"):
            numerator, slash, denominator = row["epsilon"].replace(",", ".").partition("/")
            text["epsilon"] = format_epsilon(float(numerator) / float(denominator if slash else 1))
        if not 0 <= int(row.get("images") or 0) <= MAX_INDEX:
            raise ValueError(f"images is outside 0 to {MAX_INDEX:,}")
    with wrap_input_errors(f"{path}, line {line}: invalid image_indices"):
        decode_image_set(row.get("image_indices", ""))
    if size_text := row.get("image_size"):
        if (size := re.fullmatch(r"(\d+)(?: ?[x×] ?(\d+))?", size_text, re.I)) is None:
            raise InputError(f"{path}, line {line}: image_size must be N or HEIGHTxWIDTH, not {size_text!r}")
        text["image_size"] = f"{size[1]}x{size[2] or size[1]}"
    if channel_text := row.get("image_channels"):
        if (channels := re.fullmatch(r"([13])(?:[.,]0*)?", channel_text)) is None:
            raise InputError(f"{path}, line {line}: image_channels must be 1 or 3, not {channel_text!r}")
        text["image_channels"] = channels[1]
    with wrap_input_errors(f"{path}, line {line}: invalid curve"):
        is_area = text["attack"] == CURVE
        parsed = _SCHEMA.decode(
            {**(text if is_area else omit_keys(text, "area_interval", "curve")), "percent": percent}
        )
        if is_area:
            AttackSettings(max_scale=parsed.max_scale)  # validates the range
        return parsed


def _parse_accuracy(path: Path, line: int, cell: str) -> float | None:
    if cell.lower() in _MISSING_VALUES:
        return None
    match = _ACCURACY_PATTERN.fullmatch(cell)
    if match is None or (value := float(match[1].replace(",", "."))) > 100:
        raise InputError(f"{path}, line {line}: {cell!r} is not an accuracy from 0 to 100")
    return value
