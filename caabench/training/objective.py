"""The interface between the training loop and the network that it trains."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from caabench.runtime.arrays import BoolArray, IntArray
from caabench.training.optimizers import Schedule

MIN_MICRO_BATCH_SIZE = 32  # batch norm statistics are too noisy on fewer images

MetricsRow = dict[str, float]
"""One row of metrics.csv, by column name."""


@dataclass(frozen=True)
class Batch:
    """One worker's shard of a step. All randomness derives from `seed`, so a resumed run reproduces it."""

    ids: IntArray
    images: Tensor
    seed: tuple[int, int]
    progress_fraction: float
    rank: int = 0
    is_flipped: BoolArray | None = None
    is_held_out: bool = False

    def create_worker_rng(self, purpose: int = 0) -> np.random.Generator:
        return np.random.default_rng((*self.seed, 1, self.rank, purpose))

    def create_shared_rng(self) -> np.random.Generator:
        """Return a generator that yields the same values on every worker."""
        return np.random.default_rng((*self.seed, 2))


class Objective(ABC):
    network: nn.Module
    schedule: Schedule
    optimizers: list[Optimizer]
    settings: dict[str, Any]
    """The settings that must match for a run to be resumed."""
    result_name: str
    """The name of the file that holds the trained network."""
    micro_batch_size: int
    """The maximum number of examples per forward pass. A larger batch uses gradient accumulation."""

    @abstractmethod
    def generate_examples(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return the `examples` of `compute_loss`, with one row per image. The network is in eval mode."""

    @abstractmethod
    def compute_loss(self, network: nn.Module, *examples: Tensor) -> Tensor:
        """Return the mean loss of a micro-batch. `network` is in training mode, and may be wrapped in DDP."""

    @abstractmethod
    def validate(self) -> MetricsRow:
        """Return the metrics on the validation images, identical on every worker."""

    @abstractmethod
    def is_best(self, row: MetricsRow, earlier: list[MetricsRow]) -> bool:
        """Return whether `row` is better than the `earlier` validations, of which there is at least one."""

    @abstractmethod
    def export(self, path: Path) -> None:
        """Write the current weights to `path`."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint besides the network and the optimizers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the result of `state_dict`."""


def get_metric_names(row: MetricsRow) -> list[str]:
    """Return the names of the columns that `Objective.validate` produced."""
    return [name for name in row if name not in ("step", "epoch", "minutes", "loss")]
