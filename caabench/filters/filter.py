"""The filter type, and a module that combines a filter with a classifier."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from caabench.errors import InputError
from caabench.filters.scores import gather_class_scores, reshape_filter_scores
from caabench.models.binary import adapt_binary_output
from caabench.models.callables import convert_to_module
from caabench.models.outputs import ScoreReader, describe_outputs, find_score_candidates

ABSTAIN = -1


@dataclass(frozen=True)
class Filter:
    """Accepts an image whose score is under the threshold.

    `scorer` takes the classifier's [0, 1] NCHW images. It returns a score for each image, or one for each
    image and class, in which case the predicted class's score is compared with `threshold`.
    """

    scorer: nn.Module
    threshold: float
    name: str = "filter"
    image_size: tuple[int, int] | None = None
    """The (height, width) for which the threshold was calibrated."""
    source: dict[str, str] = field(default_factory=dict)
    """The command-line option that reloads this filter."""
    validate_classifier: Callable[[nn.Module], object] | None = None
    """For a filter fitted to one classifier: raises InputError for any other."""

    def __post_init__(self) -> None:
        if not isinstance(self.scorer, nn.Module) or not math.isfinite(self.threshold):
            raise InputError("a filter needs a torch.nn.Module as its scorer, and a finite threshold")
        object.__setattr__(self, "threshold", float(self.threshold))

    def validate_image_size(self, images: Tensor) -> None:
        if (size := self.image_size) and tuple(size) != images.shape[2:]:
            actual = f"{images.shape[3]}×{images.shape[2]}"
            raise InputError(f"the filter {self.name} is for {size[1]}×{size[0]} images, not {actual}")


def validate_score_columns(column_count: int, class_count: int) -> None:
    if column_count not in (1, class_count):
        raise InputError(
            f"the filter must return 1 score per image, or 1 per class ({class_count}), not {column_count}"
        )


class Decision(NamedTuple):
    classes: Tensor
    """The predicted class, or ABSTAIN (-1) where the filter rejects the image."""
    logits: Tensor
    scores: Tensor


class Guarded(nn.Module):
    """A classifier behind a filter: it predicts or abstains.

    `model_output` is the index or key of the class scores, for a classifier that returns several tensors.
    """

    def __init__(
        self, classifier: Callable[[Tensor], object], filter: Filter, model_output: str | int | None = None
    ) -> None:
        super().__init__()
        classifier = convert_to_module(classifier)
        self._reader = ScoreReader(None if model_output is None else str(model_output))
        if filter.validate_classifier:
            filter.validate_classifier(classifier)
        self.classifier, self.scorer, self.filter = classifier, filter.scorer, filter
        self._binary_adapters: tuple[nn.Module, ...] = ()  # a tuple keeps it out of the state dict

    def forward(self, images: Tensor) -> Decision:
        self.filter.validate_image_size(images)
        output = self.classifier(images.clone())
        if self._reader.output_key is None and len(candidates := find_score_candidates(output)) > 1:
            raise InputError(
                f"the classifier returns {describe_outputs(candidates)}. Give Guarded the one that holds "
                "the class scores as model_output"
            )
        if self._reader.select_scores(output).numel() == len(images):
            self._binary_adapters = self._binary_adapters or (
                adapt_binary_output(self.classifier, images.detach(), self._reader.output_key),
            )
            logits = self._binary_adapters[0](images.clone())
        else:
            logits = self._reader(output, len(images))
        classes, columns = logits.argmax(1), reshape_filter_scores(self.scorer(images.clone()), len(images))
        validate_score_columns(columns.shape[1], logits.shape[1])
        scores = gather_class_scores(columns, classes)
        is_accepted = (scores.cpu().double() < self.filter.threshold).to(scores.device)  # MPS has no float64
        return Decision(torch.where(is_accepted, classes, ABSTAIN), logits, scores)
