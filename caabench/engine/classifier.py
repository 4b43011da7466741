"""The user's classifier in float32, which alone decides whether an image is misclassified."""

import copy

import torch
from torch import Tensor, nn

from caabench.engine.float32_model import Float32Model, describe_forward_failure
from caabench.errors import InputError, wrap_input_errors
from caabench.models.binary import BinaryLogits, adapt_binary_output
from caabench.models.outputs import ScoreReader, are_probabilities, compute_logit_scale, compute_margins
from caabench.runtime.devices import fork_random_state

PREDICTION_DRAWS = 33
"""A randomised model's prediction is the majority class over this many seeded forward passes."""


class Classifier(Float32Model):
    """A model whose outputs are logits, with one column for each class."""

    role = "model"

    def __init__(
        self, module: nn.Module, sample: Tensor, batch_size: int | None = None, output_key: str | None = None
    ) -> None:
        with wrap_input_errors(describe_forward_failure(self.role, sample)):
            module = adapt_binary_output(module, sample, output_key)
        reader = ScoreReader(None if isinstance(module, BinaryLogits) else output_key)
        super().__init__(module, sample, batch_size, reader)
        self.classes = self.column_count
        self.passes_per_prediction = PREDICTION_DRAWS if self.is_random else 1

    def select_classes(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def compute_margins(self, outputs: Tensor, classes: Tensor) -> Tensor:
        return compute_margins(outputs, classes)

    def compute_scale(self, outputs: Tensor) -> float:
        return compute_logit_scale(outputs)

    def _calibrate_reader(self, scores: Tensor) -> ScoreReader:
        outputs_probabilities = are_probabilities(scores) and not isinstance(self.module, BinaryLogits)
        return ScoreReader(self.reader.output_key, outputs_probabilities)

    @torch.no_grad()
    def predict_float32(self, images: Tensor) -> Tensor:
        """Return CPU scores whose argmax is the prediction: logits, or vote fractions if randomised."""
        if self.is_random:
            return torch.stack([self._compute_vote_fractions(image) for image in images]).cpu()
        return super().predict_float32(images)

    def predict(self, images: Tensor) -> Tensor:
        """Return the predicted classes of one forward pass, on the CPU."""
        return self.compute_outputs(images).argmax(1).cpu()

    def with_module(self, module: nn.Module) -> "Classifier":
        """Return a copy that runs `module`, which must have the same output format."""
        variant = copy.copy(self)
        variant.module = self.module.with_module(module) if isinstance(self.module, BinaryLogits) else module
        return variant

    def _compute_vote_fractions(self, image: Tensor) -> Tensor:
        # A fixed seed and a batch of one make the prediction reproducible. Each draw is a separate call,
        # because many defences sample once for a whole batch.
        with fork_random_state(0, self.device):
            logits = torch.cat([self(image[None]) for _ in range(PREDICTION_DRAWS)])
        fractions = logits.argmax(1).bincount(minlength=self.classes) / PREDICTION_DRAWS
        return fractions.where(logits.isfinite().all(), torch.nan)


def validate_finite_scores(scores: Tensor, image_ids: list[int], context: str) -> None:
    """Raise InputError for the first image with a non-finite score. `context` ends the message."""
    if not (is_finite := scores.isfinite().all(1)).all():
        image_id = image_ids[int(is_finite.int().argmin())]
        raise InputError(f"the model returns NaN or infinity for image {image_id} {context}")
