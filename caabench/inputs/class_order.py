"""Selecting the order of numbered class directories that a model agrees with."""

import math

import numpy as np

from caabench.data.class_names import CLASS_ORDERS, NUMERIC, map_numbered_names
from caabench.data.dataset import Dataset
from caabench.engine.classifier import Classifier
from caabench.errors import InputError
from caabench.runtime.arrays import IntArray

_CHUNK_SIZE, _MAX_IMAGES = 32, 2048
_MIN_Z_SCORE = 3.0
_MAX_CHANCE_AGREEMENT = 0.01


def select_class_order(dataset: Dataset, classifier: Classifier, fallback_order: str | None) -> list[str]:
    """Set `dataset.class_order` if it is None, and return notes that describe the selected order.

    If the predictions are inconclusive, use `fallback_order`, or raise InputError if it is None.
    """
    if not dataset.numbered_names:
        return []
    reason = "as stated"
    if dataset.class_order is None:
        candidates = _list_candidates(dataset, classifier.classes)
        dataset.class_order, reason = next(iter(candidates), NUMERIC), "as no other fits the model's outputs"
        if len(candidates) > 1:
            dataset.class_order, reason = _compare_candidates(dataset, classifier, candidates, fallback_order)
        elif dataset.class_order == NUMERIC:
            reason = ""
    dataset.source["class_order"] = dataset.class_order
    description = f"--class-order {dataset.class_order} ({CLASS_ORDERS[dataset.class_order]})"
    return [f"The class directories of {dataset.name} are read with {description}, {reason}."] * bool(reason)


def _list_candidates(dataset: Dataset, class_count: int) -> dict[str, IntArray]:
    """Return the image labels under each order that fits `class_count` and differs from earlier orders."""
    candidates: dict[str, IntArray] = {}
    for class_order in CLASS_ORDERS:
        if mapping := map_numbered_names(dataset.numbered_names, class_order, class_count):
            labels = np.array(mapping)[dataset.labels]
            if labels.max() < class_count and not any(np.array_equal(labels, c) for c in candidates.values()):
                candidates[class_order] = labels
    return candidates


def _compare_candidates(
    dataset: Dataset, classifier: Classifier, candidates: dict[str, IntArray], fallback_order: str | None
) -> tuple[str, str]:
    """Classify images on which the orders differ until one order wins. Returns it and the reason."""
    all_ids, predictions = dataset.select(), np.full(len(dataset), -1)
    ids = all_ids[:_CHUNK_SIZE]
    while len(ids):
        predictions[ids] = classifier.predict(dataset.load(ids).to(classifier.device)).numpy()
        is_predicted = predictions >= 0
        match_counts = {name: int((labels == predictions).sum()) for name, labels in candidates.items()}
        best_order, *other_orders = sorted(candidates, key=lambda name: -match_counts[name])
        is_informative = np.zeros(len(dataset), bool)
        for other_order in other_orders:
            is_different = candidates[best_order] != candidates[other_order]
            matches = [(candidates[name] == predictions)[is_different] for name in (best_order, other_order)]
            sample_size = int((is_different & is_predicted).sum())
            if not _is_decisive(matches[0].sum(), matches[1].sum(), sample_size, classifier.classes):
                is_informative |= is_different
        summary = ", ".join(f"{match_counts[name]} with {name}" for name in (best_order, *other_orders))
        summary = f"of {is_predicted.sum()} images the model classifies correctly {summary}"
        if not is_informative.any():
            return best_order, f"since {summary}"
        pending_ids = all_ids[(is_informative & ~is_predicted)[all_ids]]
        ids = pending_ids[: min(_CHUNK_SIZE, _MAX_IMAGES - int(is_predicted.sum()))]
    if fallback_order is not None:
        class_order = fallback_order if fallback_order in candidates else next(iter(candidates))
        return class_order, "the order used for training"
    choices = "; ".join(f"{name}: {CLASS_ORDERS[name]}" for name in candidates)
    raise InputError(
        f"the labels of the numbered directories in {dataset.name} are ambiguous: {summary}. ImageFolder "
        f"sorts names as text (0, 1, 10, 11, 2). State the training order with --class-order ({choices}). "
        "If every count is low, check --normalize too"
    )


def _is_decisive(best_count: int, other_count: int, sample_size: int, class_count: int) -> bool:
    """Return whether `best_count` significantly exceeds both `other_count` and chance.

    Each counts the predictions that match one class order, among `sample_size` images whose labels differ.
    """
    if best_count <= sample_size * min(2 / class_count, 0.5):  # near chance
        return False
    # A sign test needs nine images; fewer suffice if chance cannot explain a one-sided majority.
    is_one_sided = other_count == 0 and best_count > sample_size / 2
    if is_one_sided and (1 / class_count) ** best_count <= _MAX_CHANCE_AGREEMENT * (1 + 1e-9):
        return True
    return best_count - other_count >= _MIN_Z_SCORE * math.sqrt(best_count + other_count)
