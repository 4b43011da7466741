"""Streams Hugging Face style parquet files: a column of encoded images and a label column."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from caabench.data.columns import IMAGE_COLUMNS, LABEL_COLUMNS, encode_labels, select_column
from caabench.data.dataset import Dataset, Decoder
from caabench.data.image_files import decode_image
from caabench.data.spool import Spool
from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.arrays import IntArray
from caabench.runtime.files import compute_digest

MAX_ROW_GROUP_BYTES = 4 * 2**30
_READ_BATCH_ROWS = 64


@dataclass(frozen=True)
class _Shard:
    path: Path
    metadata: Any
    image_column: str
    labels: np.ndarray
    class_names: list[str] | None


class ParquetDataset(Dataset):
    """The rows of `paths`, concatenated.

    Parquet has no random access within a row group. So the first read of a group copies its selected
    images to a temporary file, and a run in any order reads each group once.
    """

    def __init__(self, name: str, paths: Sequence[Path]) -> None:
        shards = [_read_shard(path) for path in paths]
        if other := next((shard for shard in shards if shard.class_names != shards[0].class_names), None):
            raise InputError(f"{shards[0].path} and {other.path} have different class names")
        values = [value for shard in shards for value in shard.labels]
        if shards[0].class_names and values and all(value == -1 for value in values):
            raise InputError(
                f"{name} has no labels: all are -1. Select another split, as in --data 'DIR/val*.parquet'"
            )
        labels, sorted_names = encode_labels(values, name)
        digests = [compute_digest(path) for path in paths]
        fingerprint = digests[0] if len(paths) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        super().__init__(name, labels, fingerprint)
        self.set_class_names(sorted_names, shards[0].class_names)
        self._groups = [(shard, index) for shard in shards for index in range(shard.metadata.num_row_groups)]
        row_counts = (shard.metadata.row_group(index).num_rows for shard, index in self._groups)
        self._group_starts = np.cumsum([0, *row_counts])
        self._is_selected = np.zeros(len(labels), bool)
        self._spool, self._spool_lock = Spool(), Lock()
        self._spool_ranges = np.full((len(labels), 2), -1)

    def select(self, offset: int = 0, limit: int | None = None) -> IntArray:
        ids = super().select(offset, limit)
        self._is_selected[ids] = True
        return ids

    def read_images(self, ids: IntArray) -> Iterator[Decoder]:
        for image_id in ids.tolist():
            with self._spool_lock:  # the prefetch thread reads too
                if self._spool_ranges[image_id, 0] < 0:
                    self._spool_row_group(image_id)
            yield partial(self._decode, image_id)

    def _decode(self, image_id: int) -> Any:
        description = self.describe_image(image_id)
        if not (encoded := self._spool.read(*self._spool_ranges[image_id])):
            raise InputError(f"{description} has no bytes; the images must be in the file itself")
        return decode_image(io.BytesIO(encoded), description, self.applies_exif)

    def _spool_row_group(self, requested_id: int) -> None:
        group_index = int(np.searchsorted(self._group_starts, requested_id, side="right")) - 1
        (shard, index), first_id = self._groups[group_index], int(self._group_starts[group_index])
        copies_all_rows = not self._is_selected[requested_id]
        with (
            wrap_input_errors(f"{shard.path} is damaged"),
            pq.ParquetFile(shard.path, metadata=shard.metadata, buffer_size=2**20, pre_buffer=False) as file,
        ):
            batches = file.iter_batches(_READ_BATCH_ROWS, [index], [shard.image_column])
            for image_id, cell in enumerate(
                (cell for batch in batches for cell in batch.column(0)), first_id
            ):
                if self._spool_ranges[image_id, 0] < 0 and (copies_all_rows or self._is_selected[image_id]):
                    value = cell.as_py()
                    encoded = value.get("bytes") if isinstance(value, dict) else value
                    self._spool_ranges[image_id] = self._spool.append(encoded or b"")


def _read_shard(path: Path) -> _Shard:
    with wrap_input_errors(f"{path} cannot be read as a parquet file"), pq.ParquetFile(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {
            name: value for name, value in info.get("features", {}).items() if isinstance(value, dict)
        }
        image_column, label_column = select_feature_columns(schema.names, features, str(path))
        column_type = schema.field(image_column).type
        if not (pa.types.is_struct(column_type) or column_type in (pa.binary(), pa.large_binary())):
            raise InputError(f"{path}: the column {image_column} must hold encoded images, not {column_type}")
        labels = file.read([label_column]).column(0).to_numpy()
    group_sizes = (metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    if (max_group_bytes := max(group_sizes, default=0)) > MAX_ROW_GROUP_BYTES:
        raise InputError(
            f"{path} has a row group of {max_group_bytes / 2**30:.1f} GiB, which would be read whole; "
            f"the limit is {MAX_ROW_GROUP_BYTES / 2**30:g} GiB. Write it with row_group_size=1000"
        )
    return _Shard(path, metadata, image_column, labels, features.get(label_column, {}).get("names"))


def select_feature_columns(columns: list[str], features: dict[str, Any], source: str) -> tuple[str, str]:
    """Return the image and label columns, given the serialized Hugging Face `features` of some columns."""
    image_column, label_column = (
        select_column(columns, names, source, [key for key in features if features[key].get("_type") == kind])
        for names, kind in ((IMAGE_COLUMNS, "Image"), (LABEL_COLUMNS, "ClassLabel"))
    )
    return image_column, label_column
