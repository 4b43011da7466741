"""Estimating the remaining work, to warn about long runs and to decide on torch.compile."""

import time
from functools import cached_property

import torch
from torch import Tensor

from caabench.engine.search_model import SearchModel
from caabench.runtime.progress import Progress

_LONG_RUN_SECONDS = 300
_MIN_FLOPS_TO_COMPILE = {"cpu": 5e14, "cuda": 5e16}
"""About half an hour of work per device type. In FLOPs, not seconds, so that it is deterministic."""


class WorkForecast:
    """Tracks work, measured in model passes: each image counts as the `typical_passes` of its attack."""

    def __init__(self, search_model: SearchModel, sample: Tensor, work: float, progress: Progress) -> None:
        self._search_model, self._sample, self._progress = search_model, sample, progress
        self._total_work, self.completed_work, self._pass_count = work, 0.0, 0
        if not work:
            progress.message("Every outcome is already in the run directory; nothing is attacked again.")
        elif (seconds := work * self._measure_seconds_per_pass()) > _LONG_RUN_SECONDS:
            duration = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"
            progress.message(
                f"This may take about {duration}, or less if attacks succeed early. For a first estimate use "
                "a smaller --limit; a later, larger run resumes from it."
            )

    def record_work(self, work: float, pass_count: int) -> None:
        self.completed_work += work
        self._pass_count += pass_count

    def compile_if_worthwhile(self) -> None:
        """Compile the model if enough work remains. Call it after all attacks on a chunk have run."""
        if not self.completed_work:
            return
        remaining_passes = self._pass_count * (self._total_work / self.completed_work - 1)
        threshold = _MIN_FLOPS_TO_COMPILE.get(self._sample.device.type)
        if threshold and self._search_model.can_compile and remaining_passes > 1e4:  # noqa: SIM102
            if remaining_passes * self._flops_per_pass > threshold:
                self._progress.message("Compiling the model, since the remaining work outweighs the cost.")
                self._search_model.compile()

    def _measure_seconds_per_pass(self) -> float:
        """Time a forward pass, and double it to include the backward pass."""
        start = time.perf_counter()
        self._search_model.search(self._sample, torch.zeros(len(self._sample)), None)
        return 2 * (time.perf_counter() - start) / len(self._sample)

    @cached_property
    def _flops_per_pass(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode  # imports triton

        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            self._search_model.classifier(self._sample[:1])
        return float(counter.get_total_flops())
