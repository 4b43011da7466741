"""Choosing which of a model's several outputs holds the class scores."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from caabench.data.dataset import Dataset
from caabench.engine.float32_model import describe_forward_failure
from caabench.errors import InputError, resolve_name, wrap_input_errors
from caabench.models.outputs import are_probabilities, describe_outputs, find_score_candidates, flatten_output
from caabench.runtime.batching import AdaptiveBatcher
from caabench.runtime.devices import force_float32

_TRIAL_IMAGE_COUNT = 96
_MIN_Z_SCORE = 3  # of the paired difference in accuracy


def select_output_key(
    module: nn.Module, dataset: Dataset, sample: Tensor, requested: str | int | None
) -> str | None:
    """Return the key of the class scores, or None if only one output can hold them."""
    (output, *_) = _run_model(module, sample[:2])
    if requested is not None:
        keys = [key or "0" for key in flatten_output(output)]
        key = resolve_name(str(requested), keys, "--model-output")
        return None if isinstance(output, Tensor) else key
    shapes = find_score_candidates(output, is_binary=dataset.class_count <= 2)
    if len(shapes) < 2:
        return None
    ids = dataset.select(0, _TRIAL_IMAGE_COUNT)
    outputs = _run_model(module, dataset.load(ids).to(sample.device), len(sample))
    scores, is_correct = {}, {}
    for key in shapes:
        parts = [flatten_output(part)[key].reshape(-1, shapes[key].shape[1:].numel()) for part in outputs]
        scores[key] = _expand_single_column(torch.cat(parts))
        column_count = scores[key].shape[1]
        with suppress(InputError):  # raised if the class directories cannot map to `column_count` classes
            labels = dataset.get_labels(column_count)
            if len(scores[key]) == len(ids) and column_count > max(int(labels.max()), 1):
                is_correct[key] = scores[key].argmax(1).cpu().numpy() == labels[ids]

    keys = [
        key
        for key in is_correct
        if not any(_is_clearly_worse(is_correct[key], o) for o in is_correct.values())
    ]
    # With few images or an untrained model several keys remain, so prefer those with `class_count` columns.
    keys = [key for key in keys if scores[key].shape[1] == dataset.class_count] or keys
    keys.sort(key=lambda key: are_probabilities(scores[key]))
    if keys and all(_are_equivalent(scores[keys[0]], scores[key]) for key in keys):
        return keys[0]
    raise InputError(
        f"the model returns {describe_outputs(shapes)}, and the labels of {dataset.name} do not show which "
        f"holds the class scores. Name it, as in --model-output {next(iter(keys or shapes))}"
    )


def _run_model(module: nn.Module, images: Tensor, batch_size: int = 2) -> list[object]:
    error_prefix = describe_forward_failure("model", images[:batch_size])
    with torch.no_grad(), force_float32(images.device), wrap_input_errors(error_prefix):
        return AdaptiveBatcher(batch_size).map(lambda batch: module(batch.clone()), images)


def _expand_single_column(scores: Tensor) -> Tensor:
    """Prepend the decision threshold to a binary model's output, so that argmax gives its prediction."""
    if scores.shape[1] > 1:
        return scores
    is_probability = bool(((scores >= 0) & (scores <= 1)).all())
    return torch.cat([1 - scores if is_probability else torch.zeros_like(scores), scores], 1)


def _is_clearly_worse(is_correct: np.ndarray, other_is_correct: np.ndarray) -> bool:
    lost, gained = int((other_is_correct & ~is_correct).sum()), int((is_correct & ~other_is_correct).sum())
    return bool(lost - gained > _MIN_Z_SCORE * (lost + gained) ** 0.5)


def _are_equivalent(scores: Tensor, other: Tensor) -> bool:
    """Return whether both rank the top classes of every image alike, as logits and their softmax do."""
    count = min(scores.shape[1], 3)
    if scores.shape != other.shape:
        return False
    ordered = other.gather(1, scores.topk(count).indices)
    return bool((ordered == other.topk(count).values).all())
