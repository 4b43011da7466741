"""The base class for user modules whose float32 outputs decide every reported result."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from caabench.errors import InputError, wrap_input_errors
from caabench.models.outputs import ScoreReader
from caabench.runtime.batching import AdaptiveBatcher, call_with_padded_batch, estimate_batch_size
from caabench.runtime.devices import force_float32

_DETERMINISM_CHECK_CALLS = 12
_ROUNDING_TOLERANCE, _MAX_BATCH_DEPENDENCE = 1e-4, 0.05  # as fractions of the output scale


def describe_forward_failure(role: str, images: Tensor) -> str:
    return f"the {role} fails on input of shape {tuple(images.shape)}"


class Float32Model(ABC):
    """Runs a module in float32 batches, from (images, channels, height, width) to (images, column_count)."""

    role: ClassVar[str]
    """The module's name in error messages."""

    def __init__(
        self, module: nn.Module, sample: Tensor, batch_size: int | None, reader: ScoreReader
    ) -> None:
        """Check on `sample` whether the module is deterministic, batch-independent and differentiable."""
        self.module, self.device, self.batcher = module, sample.device, AdaptiveBatcher(len(sample))
        self.reader, self.is_differentiable = reader, True
        with torch.no_grad(), wrap_input_errors(describe_forward_failure(self.role, sample)):
            first_outputs, second_outputs = (torch.cat(self.batcher.map(self, sample)) for _ in range(2))
            # Repeated, because a randomised defence may choose between only two variants on each call.
            unbatched = torch.cat([self(sample[:1]) for _ in range(_DETERMINISM_CHECK_CALLS)])
        self.column_count, self.reader = first_outputs.shape[1], self._calibrate_reader(first_outputs)
        first_outputs, second_outputs, unbatched = (
            self.reader.convert_to_logits(scores, len(scores))
            for scores in (first_outputs, second_outputs, unbatched)
        )
        scale, differences = (
            self.compute_scale(first_outputs),
            torch.cat([first_outputs - second_outputs, unbatched - unbatched[0]]),
        )
        self.is_random = bool(differences.abs().max() > _ROUNDING_TOLERANCE * scale)
        batch_dependence = 0 if self.is_random else float((first_outputs[0] - unbatched[0]).abs().max())
        # Dynamic int8 layers take their scale from the whole batch, so only unbatched outputs are repeatable.
        self._requires_unbatched_calls = batch_dependence > _ROUNDING_TOLERANCE * scale
        if batch_dependence > _MAX_BATCH_DEPENDENCE * scale:
            raise InputError(
                f"the {self.role}'s output for an image depends on the rest of its batch, even in eval mode, "
                "so per-image results are undefined. Does it normalise by batch statistics?"
            )
        try:
            image = sample[:1].clone().requires_grad_()
            self.batcher.map(lambda batch: torch.autograd.grad(self(batch).sum(), batch), image)
        except RuntimeError:  # it detaches its input, converts it to NumPy, or has a non-differentiable layer
            self.is_differentiable = False
        max_batch_size = self.batcher.size if self.batcher.size < len(sample) else math.inf
        self.batcher.size = int(min(batch_size or estimate_batch_size(self, sample), max_batch_size))

    @abstractmethod
    def select_classes(self, outputs: Tensor) -> Tensor:
        """Return each row's predicted column: the highest logit, or the lowest anomaly score."""

    @abstractmethod
    def compute_margins(self, outputs: Tensor, classes: Tensor) -> Tensor:
        """Return the per-row value that an attack maximizes. `classes` is from `select_classes`."""

    @abstractmethod
    def compute_scale(self, outputs: Tensor) -> float:
        """Return the typical magnitude of `outputs`, to which numerical tolerances are relative."""

    def _calibrate_reader(self, scores: Tensor) -> ScoreReader:
        """Return the reader for all later calls, given the `scores` of the sample."""
        return self.reader

    @property
    def batch_size(self) -> int:
        return self.batcher.size

    @torch.no_grad()
    def predict_float32(self, images: Tensor) -> Tensor:
        """Return reproducible outputs on the CPU, which do not depend on the batch."""
        if self._requires_unbatched_calls and len(images):
            return torch.cat([self(image[None]) for image in images]).cpu()
        return self.compute_outputs(images).cpu()

    @torch.no_grad()
    def compute_outputs(self, images: Tensor) -> Tensor:
        """Return the outputs of one batched pass, on the module's device."""
        return torch.cat(
            self.batcher.map(lambda batch: call_with_padded_batch(self, batch, self.batch_size), images)
        )

    def __call__(self, images: Tensor) -> Tensor:
        """Run one forward pass, with gradients if the module supports them."""
        with (
            force_float32(self.device),
            torch.set_grad_enabled(torch.is_grad_enabled() and self.is_differentiable),
        ):
            # Cloned, because some modules normalise their input in place.
            return self.reader(self.module(images.clone(memory_format=torch.contiguous_format)), len(images))
