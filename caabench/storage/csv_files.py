"""Reads and writes CSV that is compatible with spreadsheet applications."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from caabench.errors import InputError, wrap_input_errors

_MAX_CSV_BYTES = 20 * 2**20
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows`, with a quote before any text that a spreadsheet would evaluate as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{c}" if isinstance(c, str) and c.lstrip().startswith(_FORMULA_PREFIXES) else c for c in row]
        for row in rows
    )
    return text.getvalue()


def read_csv_rows(path: Path, key: str) -> list[tuple[int, dict[str, str]]]:
    """Return (line number, row) pairs. The header is the first line with a column `key`, ignoring case."""
    with wrap_input_errors(f"{path} cannot be read as a CSV file in UTF-8"):
        if path.stat().st_size > _MAX_CSV_BYTES:
            raise InputError(f"{path} is larger than the limit of {_MAX_CSV_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CSV_BYTES))  # image_indices can exceed 128 KiB
        for delimiter in ",;\t":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            lines = [(reader.line_num, [_normalize_cell(cell) for cell in row]) for row in reader]
            for start, (_, cells) in enumerate(lines):
                if key in (header := [cell.lower() for cell in cells]) and sum(map(bool, header)) > 1:
                    return _parse_records(path, header, lines[start + 1 :])
    raise InputError(f"{path} has no header row with a column named {key}")


def _parse_records(
    path: Path, header: list[str], lines: list[tuple[int, list[str]]]
) -> list[tuple[int, dict[str, str]]]:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]}")
    while not header[-1]:
        header = header[:-1]
    rows = []
    for line, cells in lines:
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: more cells than the header has. Is a comma unquoted?")
        if any(cells) and [cell.lower() for cell in cells[: len(header)]] != header:
            padded = [*cells, *[""] * len(header)]
            rows.append((line, {name: cell for name, cell in zip(header, padded, strict=False) if name}))
    return rows


def _normalize_cell(cell: str) -> str:
    cell = " ".join(cell.replace("\ufeff", "").replace("\u200b", "").split())
    return re.sub(r"^'(?=[-=+@\d])", "", cell)
