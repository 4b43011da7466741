"""Tracking of the best chain found for each image."""

import numpy as np
import torch

from caabench.attacks.strong.candidates import SobolSampler
from caabench.engine.query_engine import QueryEngine, QueryResult
from caabench.engine.search_model import Loss
from caabench.runtime.arrays import FloatArray, IntArray, get_best_index_per_row
from caabench.threats.chains import Chains

UNTARGETED_RANK = 0
"""The rank that selects the untargeted loss."""


class BestCandidates:
    """Forwards queries to the engine, and records each image's best chain and range of margins."""

    def __init__(self, engine: QueryEngine, *, is_filter_aware: bool = False) -> None:
        self.engine, self.threat, self.is_filter_aware = engine, engine.state.threat, is_filter_aware
        self.best = self.threat.create_chains(engine.state.images)
        self.sampler = SobolSampler(engine.state)
        self.pass_counts = np.zeros(len(engine.state), np.int64)
        """The forward and backward queries of each image."""
        self.best_objectives = np.full(len(engine.state), -np.inf, np.float32)
        self.min_margins = np.full(len(engine.state), np.inf, np.float32)
        self.has_noise_gradient = np.zeros(len(engine.state), bool)
        """Whether any query has returned a nonzero noise gradient for the image."""
        self.max_class_margins = torch.full(
            (len(engine.state), engine.search_model.classifier.classes), -torch.inf
        )

    def query(
        self, rows: IntArray, chains: Chains, loss: Loss | None = None, target_classes: IntArray | None = None
    ) -> QueryResult:
        result = self.engine.query(
            rows, chains, loss, target_classes=target_classes, is_filter_aware=self.is_filter_aware
        )
        np.fmin.at(self.min_margins, rows, result.margins)
        np.add.at(self.pass_counts, rows, 1 if loss is None else 2)
        gradients = (result.filter or result).noise_gradients
        if gradients is not None and not self.has_noise_gradient[rows].all():
            self.has_noise_gradient[rows[gradients.flatten(1).any(1).cpu().numpy()]] = True
        class_margins = self.compute_class_margins(rows, result)
        row_indices = torch.from_numpy(rows)[:, None].expand_as(class_margins)
        self.max_class_margins.scatter_reduce_(0, row_indices, class_margins, "amax")

        objectives = self.compute_objective(result)
        indices = get_best_index_per_row(rows, objectives)
        indices = indices[objectives[indices] >= self.best_objectives[rows[indices]]]
        self.best_objectives[rows[indices]] = objectives[indices]
        self.best[rows[indices]] = chains[indices]
        return result

    def requery_best(self, rows: IntArray) -> None:
        """Measure the best chains of `rows` again, after the search model's precision has changed."""
        self.best_objectives[rows] = -np.inf
        self.query(rows, self.best[rows])

    def compute_objective(self, result: QueryResult) -> FloatArray:
        """Return the margins, with a penalty for rejected images if the search is filter-aware."""
        if not self.is_filter_aware:
            return result.margins
        return _penalize_rejected(
            torch.from_numpy(result.margins), torch.from_numpy(result.detector_margins)
        ).numpy()

    def compute_class_margins(self, rows: IntArray, result: QueryResult) -> torch.Tensor:
        """Return each logit minus the label's logit, with shape (rows, classes) and -inf at the label."""
        labels = torch.from_numpy(self.engine.state.labels[rows])[:, None]
        class_margins = result.logits - result.logits.gather(1, labels)
        if result.filter is not None:
            class_margins = _penalize_rejected(class_margins, result.filter.logits)
        return class_margins.nan_to_num(torch.finfo().min).scatter_(1, labels, -torch.inf)

    def get_target_classes(self, rows: IntArray, ranks: IntArray) -> IntArray:
        """Return the wrong classes with the given 1-based margin ranks, with shape (rows, ranks).

        For UNTARGETED_RANK the result is the label.
        """
        wrong_class_count = self.max_class_margins.shape[1] - 1
        top_classes = (
            self.max_class_margins[rows].topk(min(int(ranks.max()) + 1, wrong_class_count)).indices.numpy()
        )
        return np.where(
            ranks == UNTARGETED_RANK,
            self.engine.state.labels[rows, None],
            top_classes[:, (ranks - 1) % top_classes.shape[1]],
        )


def _penalize_rejected(class_margins: torch.Tensor, detector_margins: torch.Tensor) -> torch.Tensor:
    """Where the detector rejects, cap the margins at zero and subtract the detector margin."""
    return class_margins.where(detector_margins < 0, class_margins.clamp_max(0) - detector_margins)
