"""A filter's scoring network in float32, and the detector that applies its threshold."""

from typing import cast

from torch import Tensor, nn

from caabench.engine.float32_model import Float32Model
from caabench.engine.search_model import SearchModel
from caabench.errors import InputError
from caabench.filters.scores import gather_class_scores, reshape_filter_scores
from caabench.models.outputs import ScoreReader

_MIN_SCORE = -1e30  # replaces -inf, so that differences of scores stay finite


class _FilterScoreReader(ScoreReader):
    """Reads a single tensor with one score for each image, or one for each image and class."""

    def select_scores(self, output: object) -> Tensor:
        return cast(Tensor, output)

    def convert_to_logits(self, scores: Tensor, image_count: int) -> Tensor:
        return reshape_filter_scores(scores, image_count).clamp_min(_MIN_SCORE)


class FilterScorer(Float32Model):
    """A model whose outputs are anomaly scores, with one column or one for each class."""

    role = "filter"

    def __init__(self, module: nn.Module, sample: Tensor, batch_size: int) -> None:
        super().__init__(module, sample, batch_size, _FilterScoreReader())
        if self.is_random:
            raise InputError(
                "the filter is not deterministic: it returns different scores for the same image, so its "
                "results could not be verified"
            )

    def select_classes(self, outputs: Tensor) -> Tensor:
        return outputs.argmin(1)

    def compute_margins(self, outputs: Tensor, classes: Tensor) -> Tensor:
        return -gather_class_scores(outputs, classes)

    def compute_scale(self, outputs: Tensor) -> float:
        """Return the mean absolute score plus 1, which keeps tolerances positive for scores near zero."""
        return 1 + float(outputs.abs().where(outputs > _MIN_SCORE, 0).mean())


def compute_filter_loss(scores: Tensor, classes: Tensor) -> Tensor:
    """Return each row's score for its target class, `classes[:, 1]`."""
    return gather_class_scores(scores, classes[:, 1])


class Detector:
    """A filter as attacks query it. A detector margin is score minus threshold: negative means accepted."""

    def __init__(self, scorer: FilterScorer, threshold: float, sample: Tensor, *, optimize: bool) -> None:
        self._threshold, self._search_model = threshold, SearchModel(scorer, sample, optimize=optimize)

    @property
    def margin_tolerance(self) -> float:
        """An approximate detector margin below this value may be negative in float32."""
        return 2 * self._search_model.margin_tolerance

    @property
    def masks_gradients(self) -> bool:
        return self._search_model.masks_gradients

    @property
    def notes(self) -> list[str]:
        note = (
            "The filter's gradients are masked, so HD-Acc may be too high. `strong` also searches without "
            "them. If its score comes out of a sigmoid, give the logit instead."
        )
        return [note] if self.masks_gradients else []

    def predict_float32(self, images: Tensor, predictions: Tensor) -> Tensor:
        """Return the exact detector margins for the classes in `predictions`, on the CPU."""
        scores = gather_class_scores(self._search_model.predict_float32(images), predictions)
        if not scores.isfinite().all():
            raise InputError("the filter returns NaN or infinity for an image")
        return scores.double() - self._threshold

    def search(
        self, images: Tensor, target_classes: Tensor, *, gradients: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return approximate detector margins, (images, columns), on the CPU.

        If `gradients` is set, also return the input gradient of each row's score for its target class.
        """
        classes = target_classes.to(images.device)[:, None].expand(-1, 2)
        search_model = self._search_model.with_best_gradient if gradients else self._search_model
        scores, gradient = search_model.search(images, classes, compute_filter_loss if gradients else None)
        return scores - self._threshold, gradient
