"""A wrapper that keeps a model's predictions and takes its gradients from a `ShadowGraph`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caabench.engine.float32_model import Float32Model
from caabench.engine.surrogates.preprocessing import LinearMap, find_group_count, split_by_image
from caabench.engine.surrogates.rules import SMOOTHING_RULES, STRAIGHT_THROUGH_RULES
from caabench.engine.surrogates.shadow_graph import ShadowGraph
from caabench.runtime.devices import force_float32, fork_random_state

_PREDICTION_MARGIN = 1e-3  # as a fraction of the gap between the top two logits, or of 1 if larger


@dataclass(frozen=True)
class Surrogate:
    model: Float32Model
    smooths_steps: bool = False
    linear_maps: Sequence[LinearMap] = ()
    """One for each learned layer that no other precedes. They replace the preprocessing gradient."""
    score_group_counts: Sequence[int] = ()
    """The `find_group_count` result for each tensor of `ShadowGraph.class_scores`.

    If not empty, these inner scores (before a softmax, argmax or vote) replace the model's output.
    """

    @property
    def name(self) -> str:
        parts = {
            "straight-through operators": True,
            "smoothed step functions": self.smooths_steps,
            "a linear fit of the preprocessing": self.linear_maps,
            "the class scores before the output step": self.score_group_counts,
        }
        return ", ".join(part for part, is_used in parts.items() if is_used)

    def __call__(self, images: Tensor) -> Tensor:
        if not (images.requires_grad or self.score_group_counts):
            return self.model(images)
        logits, graph = self.trace(images)
        if not self.score_group_counts:
            return logits
        recorded = zip(graph.class_scores, self.score_group_counts, strict=True)
        member_logits = torch.cat(
            [split_by_image(scores, len(images), count) for scores, count in recorded], 1
        )
        inner_logits = _compute_soft_median(member_logits.float().unflatten(1, (-1, self.model.column_count)))
        return _align_prediction(inner_logits, logits.argmax(1, keepdim=True))

    def trace(self, images: Tensor) -> tuple[Tensor, ShadowGraph]:
        """Return the model's outputs and the shadow graph of that forward pass."""
        linear_maps = iter(self.linear_maps)

        def map_images(first_layer_input: Tensor) -> Tensor | None:
            with torch.enable_grad():
                return (
                    linear_map.apply(images, first_layer_input)
                    if (linear_map := next(linear_maps, None))
                    else None
                )

        rules = SMOOTHING_RULES if self.smooths_steps else STRAIGHT_THROUGH_RULES
        graph, reader = ShadowGraph(rules, self.model.column_count, map_images), self.model.reader
        with force_float32(images.device):
            scores = reader.select_scores(graph.run(self.model.module, images.contiguous()))
        return reader.convert_to_logits(graph.get_shadow(scores), len(images)), graph

    def find_score_group_counts(self, image: Tensor) -> list[int]:
        """Return `find_group_count` for each tensor of `ShadowGraph.class_scores`, if there are any."""

        def record_scores(second_image: Tensor) -> list[Tensor]:
            with fork_random_state(0, image.device), torch.no_grad():
                return self.trace(torch.stack([image, second_image]))[1].class_scores

        scores = record_scores(image)
        return list(map(find_group_count, scores, record_scores(1 - image))) if scores else []


def _compute_soft_median(member_logits: Tensor) -> Tensor:
    """Reduce (images, ensemble members, classes) to a soft median, which approximates majority vote."""
    if member_logits.shape[1] == 1:
        return member_logits[:, 0]
    log_probabilities = member_logits.log_softmax(2)
    distances = (log_probabilities - log_probabilities.quantile(0.5, 1, keepdim=True)).detach().abs()
    weights = (-distances / (distances.mean(1, keepdim=True) + 1e-30)).softmax(1)
    return (weights * log_probabilities).sum(1)


def _align_prediction(logits: Tensor, predictions: Tensor) -> Tensor:
    """Raise the predicted class just above the others, so that margins have the original model's sign."""
    values = logits.detach()
    margin = _PREDICTION_MARGIN * values.topk(2).values.diff().abs().clamp_min(1)
    deficit = values.amax(1, keepdim=True) - values.gather(1, predictions)
    return logits.scatter_add(1, predictions, (deficit + margin).where(deficit > 0, 0))
