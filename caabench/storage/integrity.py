"""Checks of a run's outcome files and rows that need no model. Each yields one message for each defect."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from caabench.registry.attacks import CURVE
from caabench.runtime.files import compute_digest
from caabench.storage.manifest import Manifest
from caabench.storage.run_index import RunIndex, find_incomplete_specs

ROW_KEY = ["suite", "attack", "seed", "image"]
_REQUIRED_COLUMNS = [*ROW_KEY, "checksum", "label", "clean_prediction", "prediction", "robust"]


def find_altered_files(paths: Iterable[Path], index: RunIndex) -> Iterator[str]:
    if index.outcome_digests is None:
        return
    for path in paths:
        if path.name not in index.outcome_digests:
            yield f"outcomes/{path.name} is not listed in run.json, so its rows are foreign or stored twice"
        elif compute_digest(path) != index.outcome_digests[path.name]:
            yield f"outcomes/{path.name} was altered or damaged: its SHA-256 differs from that in run.json"


def find_deleted_files(outcomes_directory: Path, index: RunIndex) -> Iterator[str]:
    names = list(index.outcome_digests or ())
    if not all(request.is_finished for request in index.requests):
        names = names[:-1]  # a digest is written before its file, and the process may be killed in between
    for name in names:
        if not (outcomes_directory / name).exists():
            yield f"outcomes/{name} is listed in run.json but was deleted"


def find_invalid_rows(outcomes: pd.DataFrame) -> Iterator[str]:
    for column in _REQUIRED_COLUMNS:
        if null_count := outcomes[column].isna().sum():
            yield f"the column {column} is null in {null_count:,} rows"
    is_scale_required = (outcomes.attack == CURVE) & outcomes.components.notna()
    if invalid_count := (is_scale_required != outcomes.scale.notna()).sum():
        yield f"the column scale is set without a curve's witness or null with one in {invalid_count:,} rows"
    if duplicate_count := outcomes.duplicated(ROW_KEY).sum():
        yield f"{duplicate_count:,} rows are stored twice"


def find_missing_rows(manifest: Manifest, index: RunIndex, outcomes: pd.DataFrame) -> Iterator[str]:
    """Check the rows of every finished request. An interrupted request may lack some."""
    unique_outcomes = outcomes.drop_duplicates(ROW_KEY)
    for request in index.requests:
        requested = request.restrict_manifest(manifest)
        for spec in find_incomplete_specs(requested, unique_outcomes) if request.is_finished else ():
            yield f"{' '.join(spec.key)} lacks rows of a finished command on {describe_scope(requested)}"


def describe_scope(manifest: Manifest) -> str:
    return f"{len(manifest.image_ids):,} images with seed {', '.join(map(str, manifest.seeds))}"
