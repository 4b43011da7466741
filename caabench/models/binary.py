"""Converts the single output of a binary classifier, a logit or a probability, to two logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from caabench.errors import InputError
from caabench.models.outputs import ScoreReader, are_probabilities
from caabench.runtime.devices import force_float32, fork_random_state

_PROBABILITY_TOLERANCE = 1e-5


def adapt_binary_output(module: nn.Module, sample: Tensor, output_key: str | None = None) -> nn.Module:
    """Return a BinaryLogits for `module` if it has one output per image, else `module` itself."""
    reader = ScoreReader(output_key)
    with torch.no_grad(), fork_random_state(0, sample.device), force_float32(sample.device):
        if reader.select_scores(module(sample[:1].clone())).numel() != 1:
            return module
        return BinaryLogits(module, reader, is_probability=_outputs_probability(module, reader, sample))


class BinaryLogits(nn.Module):
    """Returns the (N, 2) logits [0, z], where z is the log-odds of class 1. A tie selects class 0."""

    def __init__(self, module: nn.Module, reader: ScoreReader, *, is_probability: bool) -> None:
        super().__init__()
        self.module, self.reader, self.is_probability = module, reader, is_probability
        self.training = module.training

    def with_module(self, module: nn.Module) -> "BinaryLogits":
        return BinaryLogits(module, self.reader, is_probability=self.is_probability)

    def forward(self, images: Tensor) -> Tensor:
        if not self.is_probability:
            scores = self.reader.select_scores(self.module(images)).reshape(len(images), -1).float()
        else:
            with _LogOddsRecorder() as recorder:
                output = self.module(images)
            scores = recorder.compute_log_odds(self.reader.select_scores(output).reshape(len(images), -1))
        # There are several columns if a kde filter has removed the last layer.
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def _outputs_probability(module: nn.Module, reader: ScoreReader, sample: Tensor) -> bool:
    """Return whether the output stays in [0, 1] on varied images and is not that of a linear layer."""
    noise = torch.rand_like(sample[:2])
    probes = [sample, 1 - sample[:2], noise, noise.round(), torch.zeros_like(noise), torch.ones_like(noise)]
    for image in torch.cat(probes):
        with _LinearOutputRecorder() as recorder:
            output = module(image[None].clone())
        score = reader.select_scores(output)
        # An untrained network's logit may be small and positive for every image.
        if _exceeds_unit_range(score) or recorder.is_last_output(score):
            return False
    return True


def _exceeds_unit_range(scores: Tensor) -> bool:
    return bool(((scores - 0.5).abs() > 0.5 + _PROBABILITY_TOLERANCE).any())


def _get_operator_name(function: Any) -> str:
    """Return one name for an operator's function, in-place method and ATen overload."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


class _LinearOutputRecorder(TorchFunctionMode):
    """Records the output of the last linear layer or convolution, unless it combines class probabilities."""

    _output: Tensor | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and _get_operator_name(function) in ("linear", "conv2d"):
            self._output = None if are_probabilities(args[0].reshape(1, -1)) else result.clone()
        return result

    def is_last_output(self, score: Tensor) -> bool:
        """Return whether `score` is that output, or its spatial mean."""
        return self._output is not None and bool(torch.isclose(self._output.mean().to(score), score))


class _LogOddsRecorder(TorchFunctionMode):
    """Records the inputs of sigmoid and two-class softmax calls.

    In float32 a sigmoid is exactly 1 from a logit of 17, where its gradient is 0 and attacks would stall.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Tensor, Tensor]] = []  # log-odds and probabilities, both (N, columns)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_operator_name(function)
        if name not in ("sigmoid", "special_expit", "softmax") or not args or args[0].shape[2:].numel() != 1:
            return function(*args, **(kwargs or {}))
        # Cloned, since the call may be in place.
        logits = args[0].clone().reshape(-1, args[0].shape[1:].numel()).float()
        result = function(*args, **(kwargs or {}))
        probabilities = result.detach().reshape(logits.shape).clone()
        if name != "softmax":
            self._calls.append((logits, probabilities))
        elif logits.shape[1] == 2:
            self._calls.append((logits.diff(), probabilities[:, 1:]))
        return result

    def compute_log_odds(self, probabilities: Tensor) -> Tensor:
        """Return the recorded log-odds of `probabilities` (N, columns), or else compute them."""
        candidates = [call for call in self._calls if call[0].shape[1] == probabilities.shape[1]]
        if len(candidates) > 1:  # the model may split its batch
            log_odds, results = (torch.cat(tensors) for tensors in zip(*candidates, strict=True))
            candidates.insert(0, (log_odds, results))
        for log_odds, results in reversed(candidates):
            # Sliced, since an exported program pads its batch.
            if torch.equal(results[: len(probabilities)].to(probabilities), probabilities):
                return log_odds[: len(probabilities)].to(probabilities.device)
        if _exceeds_unit_range(probabilities):
            raise InputError(
                "the model's single output was within [0, 1] on the first images, so it was read as a "
                "probability, but it is outside that range on others. If it is a logit, return its sigmoid"
            )
        probabilities, tiny = probabilities.float(), torch.finfo(torch.float32).tiny
        return probabilities.clamp_min(tiny).log() - (1 - probabilities).clamp_min(tiny).log()
