"""Splitting the missing outcomes of a run into assignments for the workers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from caabench.runtime.arrays import IntArray
from caabench.storage.manifest import AttackSpec, Manifest

_ROUND_FRACTION = 2 / 3  # the fraction of the remaining images that one round assigns
_LAST_ROUND_FRACTION = 1 / 8  # last round size limit, relative to min(image count, two full rounds)
_STORED_COLUMNS = [
    "suite",
    "attack",
    "seed",
    "image",
    "checksum",
    "label",
    "clean_prediction",
    "clean_excess",
]


@dataclass(frozen=True)
class Assignment:
    """A chunk of images that one worker processes."""

    image_ids: IntArray
    stored: pd.DataFrame
    """The outcomes that are already stored for these images."""

    def get_missing_indices(self, attack_spec: AttackSpec, seed: int) -> IntArray:
        """Return the indices into `image_ids` that have no stored outcome for `attack_spec` and `seed`."""
        if (rows := self.stored).empty:
            return np.arange(len(self.image_ids))
        stored_ids = rows.image[
            (rows.suite == attack_spec.suite) & (rows.attack == attack_spec.attack) & (rows.seed == seed)
        ]
        return np.flatnonzero(~np.isin(self.image_ids, stored_ids))


def build_assignments(
    manifest: Manifest, image_ids: IntArray, stored: pd.DataFrame, max_size: int, worker_count: int
) -> list[Assignment]:
    """Split the `image_ids` that lack an outcome into assignments of at most `max_size` images."""
    outcome_counts = manifest.select_outcomes(stored).image.value_counts()
    finished_ids = outcome_counts.index[outcome_counts == len(manifest.attack_specs) * len(manifest.seeds)]
    chunks = split_into_chunks(image_ids[~np.isin(image_ids, finished_ids)], max_size, worker_count)
    stored_columns, row_indices, no_rows = (
        stored[_STORED_COLUMNS],
        stored.groupby("image").indices,
        image_ids[:0],
    )
    return [
        Assignment(
            chunk,
            stored_columns.iloc[
                np.concatenate([row_indices.get(image, no_rows) for image in chunk.tolist()])
            ],
        )
        for chunk in chunks
    ]


def split_into_chunks(image_ids: IntArray, max_size: int, worker_count: int) -> list[IntArray]:
    """Split `image_ids` into chunks of at most `max_size`.

    With several workers, each round gives one chunk to each worker, and the chunks shrink from round to
    round: large ones keep batches full, and small ones let the workers finish together.
    """
    if worker_count == 1:
        return np.array_split(image_ids, -(-len(image_ids) // max_size)) if len(image_ids) else []
    chunks: list[IntArray] = []
    last_round_size = max(
        _LAST_ROUND_FRACTION * min(len(image_ids), 2 * max_size * worker_count), worker_count
    )
    while len(image_ids):
        round_size = (
            len(image_ids)
            if len(image_ids) <= last_round_size
            else min(round(_ROUND_FRACTION * len(image_ids)), max_size * worker_count)
        )
        # Shuffle, so that contiguous or periodic slow images do not all go to one worker.
        round_ids = np.random.default_rng(0).permutation(image_ids[:round_size])
        chunks += map(np.sort, np.array_split(round_ids, min(worker_count, round_size)))
        image_ids = image_ids[round_size:]
    return chunks
