"""The adversaries of the published recipes. They run the attacks of `evaluate` on the current weights."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caabench.attacks.composite.ordering import (
    compute_schedule_gradients,
    initialize_schedule,
    update_schedule,
)
from caabench.attacks.training_examples import UnconfirmedQueryEngine, generate_training_examples
from caabench.engine.attack_state import AttackState
from caabench.engine.query_engine import QueryEngine
from caabench.engine.search_model import SearchModel
from caabench.inputs.loading import ModelAndData
from caabench.runtime.arrays import FloatArray, IntArray
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.threats.chains import NO_STEP, Chains, ThreatModel
from caabench.training.objective import Batch


class TrainingQueryEngine(UnconfirmedQueryEngine):
    """The engine for one batch, whose random streams derive from the batch's seed and image ids."""

    def __init__(
        self, search_model: SearchModel, threat: ThreatModel, images: Tensor, labels: IntArray, batch: Batch
    ) -> None:
        super().__init__(
            search_model, AttackState(threat, images, labels, batch.ids, batch.seed, early_stop=False)
        )


class Adversary(ABC):
    def __init__(self, threat: ThreatModel, steps: int, workers: WorkerGroup, inputs: ModelAndData) -> None:
        """`inputs` holds the data set and the model before training."""
        self.threat, self.steps, self.workers = threat, steps, workers

    def prepare_images(self, batch: Batch) -> Tensor:
        """Return the natural images (N, C, H, W), before augmentation."""
        return batch.images

    @abstractmethod
    def attack(self, engine: QueryEngine, batch: Batch) -> Tensor:
        """Return the adversarial images (N, C, H, W) to train on."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the result of `state_dict`."""


class NoAttack(Adversary):
    def attack(self, engine: QueryEngine, batch: Batch) -> Tensor:
        return engine.state.images


class ShuffledCompPgd(Adversary):
    """GAT-f: one round of Comp-PGD, in one random order for the whole batch."""

    def attack(self, engine: QueryEngine, batch: Batch) -> Tensor:
        return generate_training_examples(
            engine,
            lambda rows, chains: self._choose_order(engine, chains, batch.create_shared_rng()),
            self.steps,
        )

    def _choose_order(self, engine: QueryEngine, chains: Chains, random: np.random.Generator) -> IntArray:
        return random.permutation(len(self.threat))


class ScheduledCompPgd(ShuffledCompPgd):
    """GAT-fs: the order comes from one schedule matrix (the paper's Z), updated once per batch."""

    def __init__(self, threat: ThreatModel, steps: int, workers: WorkerGroup, inputs: ModelAndData) -> None:
        super().__init__(threat, steps, workers, inputs)
        self._schedule_matrix = np.empty((0, len(threat), len(threat)))
        self._last_order = np.full((1, len(threat)), NO_STEP)

    def state_dict(self) -> dict[str, Any]:
        return {"z": torch.from_numpy(self._schedule_matrix), "order": torch.from_numpy(self._last_order)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._schedule_matrix, self._last_order = state["z"].numpy(), state["order"].numpy()

    def _choose_order(self, engine: QueryEngine, chains: Chains, random: np.random.Generator) -> IntArray:
        if (size := len(self.threat)) == 1:
            return super()._choose_order(engine, chains, random)

        def draw_uniform(_: object = None) -> FloatArray:
            return random.random((1, size, size), np.float32)

        matrix = self._schedule_matrix if len(self._schedule_matrix) else initialize_schedule(draw_uniform())
        gradients = compute_schedule_gradients(
            engine, engine.state.get_active_rows(), chains, matrix.repeat(len(engine.state), 0)
        )
        mean_gradient = self.workers.sum(gradients.mean(0)) / self.workers.count
        self._schedule_matrix, self._last_order = update_schedule(
            matrix, mean_gradient, self._last_order, draw_uniform
        )
        return self._last_order


class RandomSemantics(ShuffledCompPgd):
    """RSP: each image has one fixed random semantic chain, and only the noise is optimized."""

    def __init__(self, threat: ThreatModel, steps: int, workers: WorkerGroup, inputs: ModelAndData) -> None:
        noise_components = [component for component in threat.components if component.is_per_pixel]
        super().__init__(
            ThreatModel(noise_components) if noise_components else threat, steps, workers, inputs
        )
        self._full_threat = threat

    def prepare_images(self, batch: Batch) -> Tensor:
        generators = (np.random.default_rng((image_id, batch.seed[0])) for image_id in batch.ids.tolist())
        order_keys, fractions = np.stack(
            [generator.random((2, len(self._full_threat))) for generator in generators], 1
        )
        return self._full_threat.apply(
            batch.images, Chains(order_keys.argsort(1), self._full_threat.denormalize_values(fractions))
        )

    def attack(self, engine: QueryEngine, batch: Batch) -> Tensor:
        return engine.state.images if self.threat.noise_index is None else super().attack(engine, batch)
