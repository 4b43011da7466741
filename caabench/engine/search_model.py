"""The model that attacks query: an optimized copy or a surrogate, backed by the float32 original."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from caabench.engine.classifier import PREDICTION_DRAWS, Classifier
from caabench.engine.float32_model import Float32Model
from caabench.engine.optimization import ModelOptimizer, compute_input_gradient
from caabench.engine.surrogates.selection import GradientChoice, select_gradient
from caabench.engine.surrogates.surrogate import Surrogate
from caabench.runtime.batching import call_with_padded_batch
from caabench.runtime.devices import force_float32, fork_random_state
from caabench.runtime.tensors import concatenate

Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps outputs and (label, target class) pairs to the per-row value that an attack maximizes."""

SEARCH_DRAWS = 8
"""A randomised model's logits and gradients are averaged over this many draws."""


class SearchModel:
    def __init__(
        self, model: Float32Model, sample: Tensor, *, optimize: bool, surrogate: Surrogate | None = None
    ) -> None:
        """Query `surrogate` if given, else an optimized copy if `optimize`. `model` confirms results."""
        self.model, self._network, self._sample = model, surrogate or model, sample
        self.passes_per_query = SEARCH_DRAWS if model.is_random else 1
        with fork_random_state(0, sample.device), torch.no_grad():
            self.logit_scale = model.compute_scale(torch.cat(model.batcher.map(self._network, sample))) or 1.0
        can_optimize = optimize and surrogate is None and not model.is_random
        self._optimizer = ModelOptimizer(model, sample) if can_optimize else None
        self._optimized = self._optimizer.optimize() if self._optimizer else None
        self.can_compile = self._optimized is not None

    @cached_property
    def classifier(self) -> Classifier:
        """The model, for attacks that require a classifier."""
        assert isinstance(self.model, Classifier)
        return self.model

    def with_class_count(self, class_count: int) -> "SearchModel":
        """Return a view that reports `class_count` classes, for an engine that converts the logits."""
        view = copy.copy(self)
        view.classifier = copy.copy(self.classifier)
        view.classifier.classes = class_count
        return view

    @cached_property
    def _gradient_choice(self) -> GradientChoice:
        return select_gradient(self.model, self._sample)

    @cached_property
    def _surrogate_search_model(self) -> "SearchModel | None":
        surrogate = self._gradient_choice.surrogate
        return (
            SearchModel(self.model, self._sample, optimize=False, surrogate=surrogate) if surrogate else None
        )

    @property
    def with_best_gradient(self) -> "SearchModel":
        """The search model of the surrogate that `select_gradient` chose, or `self` if it chose none."""
        return self._surrogate_search_model or self

    @property
    def masks_gradients(self) -> bool:
        return self._gradient_choice.is_masked

    @property
    def matches_float32_model(self) -> bool:
        """Whether its margins differ from those of the float32 model by rounding errors only."""
        return self._network is self.model and not self.model.is_random and not self.masks_gradients

    @property
    def surrogate_name(self) -> str | None:
        return surrogate.name if (surrogate := self._gradient_choice.surrogate) else None

    @property
    def optimizations(self) -> tuple[str, ...]:
        return self._optimized.optimizations if self._optimized else ()

    @property
    def uses_bfloat16(self) -> bool:
        return "bfloat16" in self.optimizations

    @property
    def margin_tolerance(self) -> float:
        """An approximate margin this close to zero may have the opposite sign in float32."""
        return 2 * self._optimized.margin_error if self._optimized else 0.0

    @property
    def notes(self) -> list[str]:
        """Caveats about this model, for the report."""
        notes = []
        if self.model.is_random:
            notes.append(
                f"The model is randomised: gradients are means of {SEARCH_DRAWS} draws, and its prediction "
                f"is the class given most often in {PREDICTION_DRAWS}."
            )
        if self.masks_gradients and self.surrogate_name:
            notes.append(
                "The model's gradients are masked. Every built-in attack but `autoattack`, which runs as "
                f"published, uses a surrogate: {self.surrogate_name}."
            )
        elif self.masks_gradients:
            notes.append(
                "The model's gradients are masked, and no surrogate recovers them. `strong` searches without "
                "them, which can miss breaks by noise; the gradient attacks overstate its robustness."
            )
        return notes

    def compile(self) -> None:
        """Apply torch.compile to the optimized copy, if the result passes validation."""
        if self._optimizer and self._optimized:
            self._optimized = self._optimizer.compile(self._optimized) or self._optimized
        self.can_compile = False

    def sync_weights(self) -> None:
        """Update the optimized copy after the model's weights have changed."""
        if self._optimizer and self._optimized:
            self._optimizer.sync_weights(self._optimized)

    @contextmanager
    def disable_optimizations(self) -> Iterator[None]:
        """Search on the original model inside the context."""
        optimized, self._optimized = self._optimized, None
        try:
            yield
        finally:
            self._optimized = optimized

    def get_float32_network(self) -> Callable[[Tensor], Tensor]:
        """Return the model with only those optimizations that keep float32 precision."""
        if self.surrogate_name and not self.masks_gradients:
            return self.with_best_gradient._network
        optimized = self._optimizer.optimize(keep_float32=True) if self._optimizer else None
        return force_float32(self._sample.device)(optimized) if optimized else self.model

    def predict_float32(self, images: Tensor) -> Tensor:
        return self.model.predict_float32(images)

    def search(self, images: Tensor, classes: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor | None]:
        """Return approximate outputs on the CPU and, if `loss` is given, its input gradient."""
        outputs, gradients = self.run_passes(images, classes, loss)
        return outputs.cpu(), gradients

    def run_passes(self, images: Tensor, classes: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor | None]:
        """As `search`, but the outputs stay on the device, so the host does not wait for them."""
        with torch.set_grad_enabled(loss is not None):
            parts = self.model.batcher.map(partial(self._average_passes, loss=loss), images.detach(), classes)
        outputs, gradients = zip(*parts, strict=True)
        return concatenate(outputs), concatenate(gradients) if loss else None

    def _average_passes(self, images: Tensor, classes: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor]:
        draws = [self._run_pass(images, classes, loss) for _ in range(self.passes_per_query)]
        if len(draws) == 1:
            return draws[0]
        outputs, gradients = zip(*draws, strict=True)
        return torch.stack(outputs).mean(0), torch.stack(gradients).mean(0)

    def _run_pass(self, images: Tensor, classes: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor]:
        images = images.detach().clamp(0, 1).requires_grad_(loss is not None)  # rounding can exceed 1
        outputs = call_with_padded_batch(self._optimized or self._network, images, self.model.batch_size)
        gradient = compute_input_gradient(loss(outputs, classes), images) if loss else images[:0]
        return outputs.detach(), gradient
