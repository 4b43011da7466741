"""Reads a CSV file of image paths and labels, as spreadsheet applications save it."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from caabench.data.columns import LABEL_COLUMNS, encode_labels, find_columns
from caabench.data.directories import FileDataset, is_image_name, set_benchmark_from_names
from caabench.errors import InputError, wrap_input_errors

MAX_CSV_BYTES = 256 * 2**20
_HEADER_SEARCH_ROWS = 50
_PATH_COLUMNS = (
    ("path", "file_path", "image_path", "img_path"),
    ("file", "file_name", "image", "img", "image_file", "image_name"),
)
_NUMBER = re.compile(r"'?\+?(?![1-9]\d*[.,]000$)(\d+([.,]\d*)?([eE][-+]?\d+)?)")
"""A non-negative number, except for 1,000 and 1.000, whose separators are ambiguous."""
_INVALID_LABEL = re.compile(r"[-+\u2212]?[\d.,]+(e[-+]?\d+)?|#[A-Z/0]+[!?]?|n/a|nan|null", re.IGNORECASE)

_Row = tuple[int, list[str]]
"""A line number and its cells."""


def read_label_table(path: Path, image_directory: Path | None) -> FileDataset:
    """Read `path`. Relative paths start at its directory or, if the images are there, `image_directory`."""
    rows, path_index, label_index = _read_table(path)
    files: list[str] = []
    labels: list[str] = []
    first_rows: dict[str, tuple[int, str]] = {}
    root = path.parent
    for line, cells in rows:
        location = f"{path}, line {line}"
        file, label = cells[path_index].replace("\\", "/"), _normalize_label(cells[label_index], location)
        if not file or not label:
            raise InputError(f"{location}: the {'label' if file else 'path'} is missing")
        with wrap_input_errors(location):
            if not files and image_directory and (image_directory / file).is_file():
                root = image_directory
            if not (root / file).is_file():
                raise InputError(
                    f"{location}: there is no file {root / file}. "
                    "Relative paths start at the directory of the CSV file, or at --data-dir"
                )
        first_line, first_label = first_rows.setdefault(file, (line, label))
        if first_label != label:
            raise InputError(
                f"{location}: {file} has the label {label}, but {first_label} on line {first_line}"
            )
        files.append(file)
        labels.append(label)
    _validate_label_spellings(path, labels, [line for line, _ in rows])
    indices, names = encode_labels(labels, path.name)
    dataset = FileDataset(path.name, root, files, indices, names)
    set_benchmark_from_names(dataset)
    return dataset


def _read_table(path: Path) -> tuple[list[_Row], int, int]:
    """Return the data rows, the index of the path column and the index of the label column."""
    with wrap_input_errors(f"{path} cannot be read as a CSV file in UTF-8"):
        if path.stat().st_size > MAX_CSV_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_CSV_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            all_rows = ((reader.line_num, [_strip_cell(cell) for cell in cells]) for cells in reader)
            rows = (row for row in all_rows if any(row[1]))
            for _, (line, cells) in zip(range(_HEADER_SEARCH_ROWS), rows, strict=False):
                if columns := _find_header_columns(path, cells):
                    header = [cell.lower() for cell in cells]
                    data_rows = [row for row in rows if [cell.lower() for cell in row[1]] != header]
                    return _pad_rows(path, data_rows, cells), *columns
                if any(map(is_image_name, cells)):
                    if sum(map(bool, cells)) == 2 and all(cells[:2]):  # no header
                        path_index = int(not is_image_name(cells[0]))
                        return _pad_rows(path, [(line, cells), *rows], cells), path_index, 1 - path_index
                    break
    raise InputError(f"{path} needs a header row with the columns path and label, or only those two columns")


def _find_header_columns(path: Path, cells: list[str]) -> tuple[int, int] | None:
    path_columns, label_columns = find_columns(cells, _PATH_COLUMNS), find_columns(cells, LABEL_COLUMNS)
    if not path_columns or not label_columns:
        return None
    for columns in (path_columns, label_columns):
        if len(columns) > 1:
            raise InputError(f"{path} has both the columns {' and '.join(columns)}; rename all but one")
    return cells.index(path_columns[0]), cells.index(label_columns[0])


def _pad_rows(path: Path, rows: list[_Row], header: list[str]) -> list[_Row]:
    width = max(index for index, cell in enumerate(header) if cell) + 1
    for line, cells in rows:
        if any(cells[width:]):
            raise InputError(f"{path}, line {line}: more than {width} cells. Is a delimiter unquoted?")
        cells.extend([""] * (width - len(cells)))
    return rows


def _strip_cell(cell: str) -> str:
    return cell.replace("\ufeff", "").replace("\u200b", "").strip()


def _normalize_label(cell: str, location: str) -> str:
    """Return a whole number or a Boolean as plain digits, and a class name with single spaces."""
    if cell.lower() in ("false", "true"):
        return str(int(cell.lower() == "true"))
    number = _NUMBER.fullmatch(cell)
    if number and (value := float(number[1].replace(",", "."))).is_integer():
        return str(int(value))
    if _INVALID_LABEL.fullmatch(cell):
        raise InputError(f"{location}: the label {cell} is neither a class name nor a whole number from 0")
    return " ".join(unicodedata.normalize("NFC", cell).split())


def _validate_label_spellings(path: Path, labels: list[str], lines: list[int]) -> None:
    """Reject labels that would silently become additional classes."""
    has_mostly_numbers = sum(map(str.isdecimal, labels)) > 0.75 * len(labels)
    spellings: dict[str, str] = {}
    for line, label in zip(lines, labels, strict=True):
        if has_mostly_numbers and not label.isdecimal():
            raise InputError(f"{path}, line {line}: the label {label} is not a number, unlike the others")
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise InputError(f"{path}, line {line}: the label {label} is spelled {other} on earlier lines")
