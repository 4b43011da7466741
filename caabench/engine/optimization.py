"""Builds faster copies of a model, and validates their margins and gradients against the original."""

import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from caabench.engine.batch_norm_folding import compute_folded_weights, find_foldable_layers, fold_batch_norm
from caabench.engine.float32_model import Float32Model
from caabench.models.outputs import ScoreReader
from caabench.runtime.devices import has_native_bfloat16

log = logging.getLogger(__name__)

_MAX_MARGIN_ERROR = 0.03  # as a fraction of the output scale
_MIN_GRADIENT_COSINE = 0.9


@dataclass(frozen=True)
class OptimizedModel:
    module: Callable[[Tensor], object]
    reader: ScoreReader
    optimizations: tuple[str, ...]
    margin_error: float = 0.0
    """The root mean square difference between its margins and the original model's."""

    def __call__(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if "channels-last" in self.optimizations else torch.contiguous_format
        with torch.autocast(images.device.type, torch.bfloat16, enabled="bfloat16" in self.optimizations):
            output = self.module(images.clone(memory_format=layout))
        return self.reader(output, len(images))


class ModelOptimizer:
    def __init__(self, model: Float32Model, sample: Tensor) -> None:
        self._model, self._sample = model, sample
        outputs = model.predict_float32(sample).to(sample.device)
        self._classes, self._scale = model.select_classes(outputs), model.compute_scale(outputs)
        self._margins, self._gradient = compute_margin_gradients(model, model, sample, self._classes)

    def optimize(self, *, keep_float32: bool = False) -> OptimizedModel | None:
        """Return the copy with the most optimizations that passes validation, or None."""
        precisions = (
            (True, False) if not keep_float32 and has_native_bfloat16(self._sample.device) else (False,)
        )
        for bfloat16, channels_last, fold in product(precisions, (True, False), (True, False)):
            build = partial(self._build_copy, fold, channels_last, bfloat16)
            if (bfloat16 or channels_last or fold) and (optimized := self._build_and_validate(build)):
                return optimized
        return None

    def compile(self, optimized: OptimizedModel) -> OptimizedModel | None:
        optimizations = (*optimized.optimizations, "torch.compile")
        return self._build_and_validate(
            lambda: replace(
                optimized, module=torch.compile(optimized.module, dynamic=True), optimizations=optimizations
            )
        )

    @torch.no_grad()
    def sync_weights(self, optimized: OptimizedModel) -> None:
        """Copy the model's current weights into `optimized`, which is much faster than rebuilding it."""
        assert isinstance(optimized.module, nn.Module)
        original = self._model.module
        weights = dict(_list_named_tensors(original))
        if "folded batch norm" in optimized.optimizations:
            for name, layer in original.named_modules(remove_duplicate=False):
                if (norm := self._norms_by_layer.get(layer)) is not None:
                    weights[f"{name}.weight"], weights[f"{name}.bias"] = compute_folded_weights(layer, norm)
        for name, tensor in _list_named_tensors(optimized.module):
            tensor.copy_(weights.get(name, tensor))  # tracing turns other constants into buffers

    @cached_property
    def _norms_by_layer(self) -> dict[nn.Module, nn.Module]:
        return find_foldable_layers(self._model.module)

    def _build_copy(self, fold: bool, channels_last: bool, bfloat16: bool) -> OptimizedModel:
        original = self._model.module
        module = (fold_batch_norm(original) if fold else copy.deepcopy(original)).requires_grad_(False)
        for layer in module.modules():
            if channels_last and isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
            if bfloat16 and isinstance(layer, nn.Conv2d | nn.Linear):
                layer.bfloat16()  # autocast would repeat this cast on every call
        flags = {"folded batch norm": fold, "channels-last": channels_last, "bfloat16": bfloat16}
        optimizations = tuple(name for name, is_used in flags.items() if is_used)
        return OptimizedModel(module, self._model.reader, optimizations)

    def _build_and_validate(self, build: Callable[[], OptimizedModel]) -> OptimizedModel | None:
        try:
            optimized = build()
            optimized_margins, gradient = compute_margin_gradients(
                self._model, optimized, self._sample, self._classes
            )
        except Exception:  # user code may raise anything when copied, traced or run in another format
            log.debug("an optimized copy of the model failed", exc_info=True)
            return None
        error = float((optimized_margins - self._margins).square().mean().sqrt())
        cosines = F.cosine_similarity(gradient.flatten(1), self._gradient.flatten(1), eps=1e-30)
        is_aligned = cosines.where(self._gradient.flatten(1).any(1), 1).mean() >= _MIN_GRADIENT_COSINE
        is_equivalent = error <= _MAX_MARGIN_ERROR * self._scale and is_aligned
        return replace(optimized, margin_error=error) if is_equivalent else None


def _list_named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(
        module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)
    )


def compute_margin_gradients(
    model: Float32Model, network: Callable[[Tensor], Tensor], images: Tensor, classes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the margins of `network`, which is `model` or a variant of it, and their input gradients."""

    def process_batch(batch: Tensor, batch_classes: Tensor) -> tuple[Tensor, Tensor]:
        margins = model.compute_margins(network(batch := batch.clone().requires_grad_()), batch_classes)
        return margins.detach(), compute_input_gradient(margins, batch)

    margins, gradients = zip(*model.batcher.map(process_batch, images, classes), strict=True)
    return torch.cat(margins), torch.cat(gradients)


def compute_input_gradient(losses: Tensor, images: Tensor) -> Tensor:
    """Return the gradient of `losses` for `images` only, with zeros where it is missing or not finite."""
    if not losses.requires_grad:
        return torch.zeros_like(images)
    return torch.autograd.grad(losses.sum(), images, materialize_grads=True)[0].nan_to_num(0, 0, 0)
