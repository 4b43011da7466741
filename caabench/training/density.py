"""Fits the kernel density filter, with forward passes only."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from caabench.errors import InputError
from caabench.filters.scorers import KernelDensity, remove_last_layer
from caabench.filters.scores import gather_class_scores
from caabench.inputs.loading import ModelAndData
from caabench.runtime.arrays import IntArray
from caabench.runtime.devices import force_float32

_MAX_CENTRES = 10_000
# Candidate bandwidths, as multiples of the mean distance of the validation features from their centroid.
_BANDWIDTH_FACTORS = 2.0 ** np.arange(-6, 1.1, 0.25)
_PADDING_LOG_WEIGHT = -1e4


@torch.no_grad()
def fit_density(inputs: ModelAndData, ids: IntArray, validation_ids: IntArray) -> KernelDensity:
    """Fit on the images `ids`, with the bandwidth that maximizes the likelihood of `validation_ids`."""
    feature_extractor, class_count = (
        remove_last_layer(inputs.classifier.module, inputs.sample),
        inputs.classifier.classes,
    )
    ids_by_class = [
        ids[inputs.labels[ids] == label][: max(_MAX_CENTRES // class_count, 1)]
        for label in range(class_count)
    ]
    validation_features = _extract_features(inputs, feature_extractor, validation_ids)
    centres = validation_features.new_zeros(
        class_count, max(map(len, ids_by_class)), validation_features.shape[1]
    )
    log_weights = validation_features.new_full(centres.shape[:2], _PADDING_LOG_WEIGHT)
    for label, class_ids in enumerate(ids_by_class):
        if len(class_ids):
            centres[label, : len(class_ids)] = _extract_features(inputs, feature_extractor, class_ids)
            log_weights[label, : len(class_ids)] = -math.log(len(class_ids))
    if (
        not (mean_distance := float((validation_features - validation_features.mean(0)).norm(dim=1).mean()))
        > 0
    ):
        raise InputError(f"the last hidden layer of {inputs.model.name} is the same for every image")
    labels = torch.from_numpy(inputs.labels[validation_ids]).to(validation_features.device)

    def compute_negative_log_likelihood(density: KernelDensity) -> float:
        scores = torch.cat(
            [density.score_features(part) for part in validation_features.split(inputs.classifier.batch_size)]
        )
        return float(
            gather_class_scores(scores, labels).mean()
            + validation_features.shape[1] * density.bandwidth.log()
        )

    candidates = (
        KernelDensity(
            feature_extractor, centres, log_weights, validation_features.new_tensor(mean_distance * factor)
        )
        for factor in _BANDWIDTH_FACTORS
    )
    return min(candidates, key=compute_negative_log_likelihood).eval()


def _extract_features(inputs: ModelAndData, hidden: nn.Module, ids: IntArray) -> Tensor:
    parts = np.array_split(ids, -(-len(ids) // inputs.classifier.batch_size))
    with force_float32(inputs.classifier.device):
        return torch.cat(
            [hidden(images.to(inputs.classifier.device)) for images in inputs.dataset.stream(parts)]
        )
