"""The length of a training run, its batches and its validation split."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from caabench.data.class_names import NUMERIC
from caabench.data.dataset import Dataset
from caabench.errors import InputError
from caabench.runtime.arrays import IntArray
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.training.optimizers import Schedule
from caabench.training.options import TrainingOptions


@dataclass(frozen=True)
class TrainingPlan:
    """How long to train, and on which images. One of `epochs` and `minutes` is set."""

    dataset: Dataset
    ids: IntArray
    batch_size: int
    seed: int
    epochs: int | None
    minutes: float | None

    @classmethod
    def from_options(
        cls, dataset: Dataset, ids: IntArray, options: TrainingOptions, schedule: Schedule
    ) -> "TrainingPlan":
        """Create a plan with the length and batch size of `options`, or else those of `schedule`."""
        return cls(
            dataset,
            ids,
            batch_size=min(options.batch_size or schedule.batch_size, len(ids)),
            seed=options.seed,
            epochs=None if options.minutes else options.epochs or schedule.epochs,
            minutes=options.minutes,
        )

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "data": self.dataset.fingerprint,
            # Defaults are stored as None, so that a training.json without these two keys still matches.
            "class_order": None if self.dataset.class_order == NUMERIC else self.dataset.class_order,
            "exif": None if self.dataset.applies_exif else "ignore",
            "image_size": list(self.dataset.load(self.ids[:1]).shape[2:]),
            "validation_size": len(self.dataset) - len(self.ids),
            "length": f"{self.epochs} epochs" if self.epochs else f"{self.minutes!r} minutes",
            "batch_size": self.batch_size,
            "seed": self.seed,
        }

    @property
    def steps_per_epoch(self) -> int:
        return len(self.ids) // self.batch_size

    def iterate_batches(self, first_step: int, workers: WorkerGroup) -> Iterator[tuple[IntArray, Tensor]]:
        """Yield the ids and images of this worker's shard of every batch, starting at `first_step`."""
        first_epoch, skipped_steps = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            shuffled = np.random.default_rng((self.seed, epoch, 3)).permutation(self.ids)
            batch_ids = shuffled[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
            shards = list(
                batch_ids[skipped_steps if epoch == first_epoch else 0 :, workers.rank :: workers.count]
            )
            yield from zip(shards, self.dataset.stream(shards), strict=True)


def split_dataset(dataset: Dataset, validation_size: int) -> tuple[IntArray, IntArray]:
    """Return the training and validation ids. The split ignores the seed, so that runs are comparable."""
    count = max(validation_size, 1)
    if len(dataset) - count < 2:
        raise InputError(
            f"{dataset.name} has {len(dataset):,} images: too few to hold out {count:,} and train"
        )
    ids = np.random.RandomState(0).permutation(len(dataset))
    return np.sort(ids[count:]), np.sort(ids[:count])
