"""A model that is being trained, as attacks query it: its own weights, never a copy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caabench.engine.classifier import Classifier
from caabench.engine.float32_model import describe_forward_failure
from caabench.engine.optimization import compute_input_gradient
from caabench.engine.search_model import Loss, SearchModel
from caabench.errors import InputError, wrap_input_errors
from caabench.models.binary import BinaryLogits, adapt_binary_output
from caabench.models.outputs import ScoreReader
from caabench.runtime.batching import AdaptiveBatcher, call_with_padded_batch


@contextmanager
def isolate_from_training(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode and bypass its DDP and torch.compile wrappers; restore it on exit.

    DDP's forward communicates, and ranks make different numbers of calls. A compiled module would be
    recompiled for eval mode and for each batch size.
    """
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            # Not `eval()`, which may be overridden. cuDNN differentiates an RNN only in training mode.
            module.training = isinstance(module, nn.RNNBase) and not module.dropout
            if isinstance(is_observing := getattr(module, "observer_enabled", None), Tensor):
                # The observers of quantization-aware training also update in eval mode.
                stack.callback(is_observing.copy_, is_observing.clone())
                is_observing.zero_()
            child_name = "module" if isinstance(module, DistributedDataParallel) else "_orig_mod"
            if (wrapped := dict(module.named_children()).get(child_name)) is not None:
                stack.enter_context(patch.object(module, "forward", wrapped.__call__))
        yield


class CallerPrecision(nn.Module):
    """Calls `model` with the dtype, memory format and autocast state of the training loop."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def record_settings(self, images: Tensor) -> None:
        device_type = images.device.type
        self._dtype, self._autocast_dtype = images.dtype, torch.get_autocast_dtype(device_type)
        self._is_autocast_enabled = torch.is_autocast_enabled(device_type)
        is_channels_last = not images.is_contiguous() and images.is_contiguous(
            memory_format=torch.channels_last
        )
        self._memory_format = torch.channels_last if is_channels_last else torch.contiguous_format

    def forward(self, images: Tensor) -> object:
        # A weight that autocast cached under no_grad would get no gradient in the caller's forward pass.
        with torch.autocast(
            images.device.type, self._autocast_dtype, self._is_autocast_enabled, cache_enabled=False
        ):
            # Copied, because some modules normalise their input in place.
            return self.model(images.to(self._dtype, copy=True, memory_format=self._memory_format))


class _LiveClassifier(Classifier):
    """Skips the checks of `Classifier` and does not force float32, since it confirms no result."""

    def __init__(self, module: nn.Module, sample: Tensor, output_key: str | None) -> None:
        with wrap_input_errors(describe_forward_failure(self.role, sample)):
            self.module = adapt_binary_output(module, sample, output_key)
            self.reader = ScoreReader(None if isinstance(self.module, BinaryLogits) else output_key)
            scores = self(sample.clone().requires_grad_())
        if not scores.requires_grad:
            raise InputError("the model's output has no gradient, which the attack needs")
        self.reader, self.classes = self._calibrate_reader(scores), scores.shape[1]
        self.device, self.batcher, self.is_random = sample.device, AdaptiveBatcher(len(sample)), False

    def __call__(self, images: Tensor) -> Tensor:
        return self.reader(self.module(images), len(images))


class LiveSearchModel(SearchModel):
    def __init__(self, module: nn.Module, sample: Tensor, output_key: str | None = None) -> None:
        """`sample` (N, C, H, W) determines the format of the model's output."""
        super().__init__(_LiveClassifier(module, sample, output_key), sample, optimize=False)

    def _run_pass(self, images: Tensor, classes: Tensor, loss: Loss | None) -> tuple[Tensor, Tensor]:
        if loss is None:
            return super()._run_pass(images, classes, loss)
        images = images.detach().clamp(0, 1).requires_grad_()
        logits = call_with_padded_batch(self.model, images, self.model.batch_size)
        # Loss scaling for each image: a confident prediction's gradient would underflow in float16.
        leaf_logits = logits.detach().requires_grad_()
        logit_gradients = compute_input_gradient(loss(leaf_logits, classes), leaf_logits)
        scales = logit_gradients.abs().amax(1, keepdim=True).clamp_min(torch.finfo().tiny)
        gradients = compute_input_gradient(logits * (logit_gradients / scales), images)
        return logits.detach(), gradients * scales[..., None, None]
