"""Converts a classifier's output to logits and computes margins from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from caabench.errors import InputError

_MASKED_LOGIT = -1e30  # replaces -inf, which models use to mask classes, so that differences stay finite


@dataclass(frozen=True)
class ScoreReader:
    """Selects the class scores in a model's output and converts them to (N, classes) logits."""

    output_key: str | None = None
    """A key of `flatten_output`. None selects the first tensor that is shaped like class scores."""
    outputs_probabilities: bool = False

    def __call__(self, output: object, image_count: int) -> Tensor:
        return self.convert_to_logits(self.select_scores(output), image_count)

    def select_scores(self, output: object) -> Tensor:
        tensors = find_score_candidates(output) if self.output_key is None else flatten_output(output)
        scores = next(iter(tensors.values()), output) if self.output_key is None else tensors[self.output_key]
        if not isinstance(scores, Tensor) or not scores.is_floating_point():
            actual_type = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
            raise InputError(f"the model must return floating-point logits, but returned {actual_type}")
        return scores

    def convert_to_logits(self, scores: Tensor, image_count: int) -> Tensor:
        scores = _reshape_scores(scores, image_count)
        if self.outputs_probabilities:
            return scores.clamp_min(torch.finfo(torch.float32).tiny).log()
        return scores.clamp_min(_MASKED_LOGIT)


def flatten_output(output: object, key: str = "") -> dict[str, Tensor]:
    """Return every tensor in nested tuples, mappings and objects, under keys such as `1` or `heads.0`."""
    if isinstance(output, Tensor):
        return {key: output}
    items: Iterable[tuple[object, object]]
    if isinstance(output, Mapping):
        items = output.items()
    elif isinstance(output, tuple | list):
        items = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    else:
        attributes = {**getattr(output, "__dict__", {}), "logits": getattr(output, "logits", None)}
        items = [(name, value) for name, value in attributes.items() if isinstance(value, Tensor)]
    nested = (flatten_output(value, f"{key}.{name}" if key else str(name)) for name, value in items)
    return {path: tensor for tensors in nested for path, tensor in tensors.items()}


def find_score_candidates(output: object, *, is_binary: bool = False) -> dict[str, Tensor]:
    """Return the tensors that may be class scores; only the one named `logits`, if it exists.

    If `is_binary`, a tensor of shape (N,) is a candidate too.
    """
    tensors = flatten_output(output)
    if "logits" in tensors:
        return {"logits": tensors["logits"]}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if len(tensors) == 1
        or (
            tensor.is_floating_point()
            and tensor.ndim >= (1 if is_binary else 2)
            and tensor.shape[2:].numel() == 1
        )
    }


def describe_outputs(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"output {key} of shape {tuple(tensor.shape)}" for key, tensor in tensors.items())


def _reshape_scores(scores: Tensor, image_count: int) -> Tensor:
    if image_count == 1 and scores.ndim == 1:  # the model squeezed its batch of one
        scores = scores[None]
    if scores.ndim < 2 or len(scores) != image_count or scores.shape[1] < 2 or scores.shape[2:].numel() != 1:
        raise InputError(
            f"the model must return one score per image, or one per image and class, but gave shape "
            f"{tuple(scores.shape)} for {image_count} images"
        )
    return scores.flatten(1).float()


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


def compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the top wrong logit minus the true logit, shape (N,). It is positive if misclassified."""
    label_indices = labels[:, None]
    return logits.scatter(1, label_indices, -torch.inf).amax(1) - logits.gather(1, label_indices)[:, 0]


def get_top_wrong_class(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.scatter(1, labels[:, None], -torch.inf).argmax(1)


def compute_logit_scale(logits: Tensor) -> float:
    """Return the mean range of the top five unmasked logits, the scale for numerical tolerances."""
    top_logits = logits.detach().topk(min(5, logits.shape[1])).values
    return float((top_logits[:, :1] - top_logits).where(top_logits > _MASKED_LOGIT, 0).amax(1).mean())
