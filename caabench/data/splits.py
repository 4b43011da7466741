"""Selects one split from a source that has several, such as a directory of parquet shards."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from caabench.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
_SPLIT_NAMES = {
    "test": ("test", "testing", "validation", "valid", "val", "eval", "evaluation", "dev"),
    "train": ("train", "training"),
}
_SHARD_NAME = re.compile(r"(?P<split>.+)-\d+-of-(?P<count>\d+)(-\w+)?")


def select_split(names: Collection[str], split: str, source: str, advice: str) -> str:
    """Return the only entry of `names`, or the one that is meant for `split`: "train" or "test"."""
    matches = list(names) if len(names) == 1 else [name for name in _SPLIT_NAMES[split] if name in names]
    if not matches:
        raise InputError(
            f"{source} holds the splits {', '.join(sorted(names))}, but no {split} split. {advice}"
        )
    return matches[0]


def match_shards(pattern: Path) -> list[Path]:
    """Return the parquet files that match the glob `pattern`, with numbers in their names sorted by value."""
    paths = (Path(name) for name in glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return sorted(
        (path for path in paths if path.suffix.lower() in PARQUET_SUFFIXES and not path.is_dir()),
        key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path.as_posix()),
    )


def has_numbered_shards(directory: Path) -> bool:
    """Return whether `directory` has the layout of a Hugging Face repository, which may include pictures."""
    return any(any(parent.glob("*-of-*.parquet")) for parent in (directory, directory / "data"))


def find_split_shards(directory: Path, split: str) -> tuple[str, list[Path]]:
    """Return a name for the selected split under `directory`, and its parquet files, if there are any."""
    shards_by_split = defaultdict(list)
    for path in match_shards(Path(glob.escape(str(directory)), "**", "*")):
        shards_by_split[_get_split_name(path.relative_to(directory))].append(path)
    if not shards_by_split:
        return directory.name, []
    advice = f"Select files with a pattern, such as --data '{directory}/**/NAME-*.parquet'"
    selected = select_split(shards_by_split, split, str(directory), advice)
    shards = shards_by_split[selected]
    if len(parents := sorted({str(path.parent) for path in shards if "=" not in path.parent.name})) > 1:
        raise InputError(f"{directory} holds several data sets: {', '.join(parents[:5])}. Give one of them")
    if (match := _SHARD_NAME.fullmatch(shards[0].stem)) and int(match["count"]) != len(shards):
        raise InputError(
            f"{directory} has {len(shards)} of the {int(match['count'])} shards of {selected}. {advice}"
        )
    return directory.name + f" ({selected})" * (len(shards_by_split) > 1), shards


def _get_split_name(path: Path) -> str:
    if match := _SHARD_NAME.fullmatch(path.stem):
        known_names = _find_split_names(path.parent.as_posix())
        return match["split"].lower() if not known_names else known_names[-1]
    return (_find_split_names(path.as_posix()) or ["unnamed"])[-1]


def _find_split_names(text: str) -> list[str]:
    words = re.findall("[a-z]+", text.lower())
    return [word for word in words if any(word in names for names in _SPLIT_NAMES.values())]
