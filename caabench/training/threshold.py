"""Calibrates a filter's threshold on natural validation images."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caabench.data.dataset import Dataset
from caabench.engine.classifier import Classifier
from caabench.engine.filter_scorer import FilterScorer
from caabench.filters.scores import gather_class_scores
from caabench.runtime.arrays import IntArray
from caabench.runtime.distributed.worker_group import WorkerGroup


@dataclass(frozen=True)
class ValidationSet:
    dataset: Dataset
    ids: IntArray
    labels: IntArray
    """The labels of the whole data set, indexed by image id."""
    sample: Tensor
    batch_size: int
    classifier: Classifier | None = None
    """For per-class scores: the classifier whose prediction selects the column."""

    def iterate_batches(
        self, workers: WorkerGroup, max_count: int | None = None
    ) -> Iterator[tuple[IntArray, Tensor]]:
        """Yield this worker's (ids, images) batches, from at most `max_count` evenly spaced images."""
        ids = self.ids[:: -(-len(self.ids) // (max_count or len(self.ids)))]
        ids = ids[workers.rank :: workers.count]
        for start in range(0, len(ids), self.batch_size):
            batch_ids = ids[start : start + self.batch_size]
            yield batch_ids, self.dataset.load(batch_ids).to(self.sample.device)

    def iterate_scores(self, scorer: FilterScorer, workers: WorkerGroup) -> Iterator[NDArray[np.float32]]:
        """Yield the float32 scores of this worker's batches."""
        for ids, images in self.iterate_batches(workers):
            classes = (
                self.classifier.predict_float32(images).argmax(1)
                if self.classifier
                else torch.zeros(len(ids))
            )
            yield gather_class_scores(scorer.predict_float32(images), classes.long()).numpy()

    def compute_scores(self, scorer: FilterScorer) -> NDArray[np.float32]:
        """Return the scores of all validation images, computed in this process alone."""
        return np.concatenate(list(self.iterate_scores(scorer, WorkerGroup())))


def compute_threshold(natural_scores: NDArray[np.float32], false_rejection_rate: float) -> float:
    """Return the lowest threshold that rejects at most `false_rejection_rate` of `natural_scores`."""
    max_accepted_score = np.sort(natural_scores)[-1 - int(false_rejection_rate * len(natural_scores))]
    return float(np.nextafter(max_accepted_score, np.inf))
