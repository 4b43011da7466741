"""The training loop: steps, validation, checkpoints and resuming, in one process or under torchrun."""

import math
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caabench.errors import DivergedError, InputError, wrap_input_errors
from caabench.models.module_state import set_mode
from caabench.runtime.batching import AdaptiveBatcher
from caabench.runtime.devices import fork_random_state
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.runtime.progress import Progress
from caabench.training.directory import TrainingDirectory
from caabench.training.objective import Batch, MetricsRow, Objective, get_metric_names
from caabench.training.plan import TrainingPlan

# Printed as "at most", since a pretrained model may have seen the validation images.
_UPPER_BOUND_METRICS = ("semantic_accuracy", "robust_accuracy")
_MAX_TIMED_VALIDATIONS = 10
_MAX_VALIDATION_TIME_FRACTION = 0.08  # of a run with --minutes
_MIN_TRAINING_TIME_FRACTION = 0.25
_SECONDS_BETWEEN_CHECKPOINTS = 30.0
_MAX_CHECKPOINT_TIME_FRACTION = 0.02
# Buffers are broadcast once per step, after the update. torch 2.13 renamed the option.
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False
}


@dataclass
class TrainingState:
    step: int = 0
    seconds: float = 0.0
    progress_fraction: float = 0.0
    setup_seconds: float = 0.0
    last_validation_seconds: float = 0.0
    next_validation_seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    """The loss of each step since the last validation."""
    rows: list[MetricsRow] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the checkpoint entry. Its keys are a released format, independent of the field names."""
        return {
            "step": self.step,
            "seconds": self.seconds,
            "share_done": self.progress_fraction,
            "setup_seconds": self.setup_seconds,
            "last_validation_seconds": self.last_validation_seconds,
            "next_validation_seconds": self.next_validation_seconds,
            "losses": self.losses,
            "rows": self.rows,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            step=stored["step"],
            seconds=stored["seconds"],
            progress_fraction=stored["share_done"],
            setup_seconds=stored["setup_seconds"],
            last_validation_seconds=stored["last_validation_seconds"],
            next_validation_seconds=stored["next_validation_seconds"],
            losses=stored["losses"],
            rows=stored["rows"],
        )


class TrainingLoop:
    def __init__(
        self,
        objective: Objective,
        plan: TrainingPlan,
        directory: TrainingDirectory,
        workers: WorkerGroup,
        progress: Progress,
        start_time: float,
    ) -> None:
        """`start_time` is `time.monotonic()` at the start of the command: --minutes includes loading."""
        if plan.batch_size < 2 * workers.count:
            raise InputError(
                f"--batch-size {plan.batch_size} leaves fewer than two images for each "
                f"of {workers.count} processes"
            )
        self._objective, self._plan, self._directory = objective, plan, directory
        self._workers, self._progress, self._start_time = workers, progress, start_time
        self._device = next(objective.network.parameters()).device
        self._peak_learning_rates = [group["lr"] for group in self._parameter_groups]
        self._state, self._batcher = TrainingState(), AdaptiveBatcher(objective.micro_batch_size)
        self._is_synchronizing = False
        self._next_checkpoint_time = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def run(self) -> list[MetricsRow]:
        if checkpoint := self._workers.run_on_main(self._directory.read_checkpoint):
            self._resume(checkpoint)
        network = self._objective.network
        if self._workers.count > 1:
            # Some published networks have layers that they never call.
            network = DistributedDataParallel(network, find_unused_parameters=True, **_NO_BUFFER_SYNC)
        if not checkpoint:
            self._validate()
        state, batches = self._state, self._plan.iterate_batches(self._state.step, self._workers)
        while state.progress_fraction < 1:
            ids, images = next(batches)
            seed = (self._plan.seed, state.step)
            self._run_step(
                network,
                Batch(ids, images.to(self._device), seed, state.progress_fraction, self._workers.rank),
            )
            self._progress.trained(
                state.progress_fraction,
                f"epoch {self._get_epoch():.2f}, loss {np.mean(state.losses[-20:]):.3f}",
            )
            if self._is_validation_due():
                self._validate()
            elif time.monotonic() > self._next_checkpoint_time:
                self._save_checkpoint()
        return state.rows

    @property
    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._objective.optimizers for group in optimizer.param_groups]

    def _run_step(self, network: nn.Module, batch: Batch) -> None:
        objective, state = self._objective, self._state
        for group, peak_learning_rate in zip(self._parameter_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * objective.schedule.get_learning_rate_factor(
                batch.progress_fraction
            )
        seed = int(batch.create_worker_rng(purpose=2).integers(2**32))
        with fork_random_state(seed, self._device):  # for dropout and other stochastic layers
            examples = objective.generate_examples(batch)
            set_mode(network, training=True)
            loss = self._accumulate_gradient(network, examples)
            set_mode(network, training=False)
        loss, seconds = self._workers.sum(
            [loss, self._get_elapsed_seconds() if self._workers.is_main else 0]
        ).tolist()
        if not math.isfinite(loss):
            raise self._create_diverged_error()
        for optimizer in objective.optimizers:
            optimizer.step()
        network.zero_grad()
        self._workers.broadcast_tensors(network.buffers())
        state.step, state.seconds, step_seconds = state.step + 1, seconds, seconds - state.seconds
        state.losses.append(loss)
        state.progress_fraction = min(
            max(self._compute_progress_fraction(step_seconds), state.progress_fraction), 1
        )

    def _accumulate_gradient(self, network: nn.Module, examples: tuple[Tensor, ...]) -> float:
        """Backpropagate in micro-batches that fit in memory. Return this worker's term of the mean loss."""
        count = len(examples[0])
        while True:
            micro_batch_count = math.ceil(count / self._batcher.size)
            try:
                return self._backpropagate(network, examples, micro_batch_count)
            except (RuntimeError, MemoryError) as error:
                self._batcher.reduce_batch_size(error, math.ceil(count / micro_batch_count))
                if self._is_synchronizing:  # DistributedDataParallel cannot restart an all-reduce
                    raise MemoryError(
                        "out of memory during gradient synchronization. Use a smaller --batch-size"
                    ) from error
            network.zero_grad()
            self._progress.message(
                f"Out of memory: retrying with micro-batches of {self._batcher.size} images."
            )

    def _backpropagate(
        self, network: nn.Module, examples: tuple[Tensor, ...], micro_batch_count: int
    ) -> float:
        total_loss = torch.zeros((), device=self._device)
        micro_batches = zip(*(rows.tensor_split(micro_batch_count) for rows in examples), strict=True)
        for number, micro_batch in enumerate(micro_batches, 1):
            skips_sync = isinstance(network, DistributedDataParallel) and number < micro_batch_count
            with network.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
                loss = self._objective.compute_loss(network, *micro_batch) * (
                    len(micro_batch[0]) / self._plan.batch_size
                )
                self._is_synchronizing = self._workers.count > 1 and not skips_sync
                (loss * self._workers.count).backward()  # DistributedDataParallel takes the mean
                self._is_synchronizing = False
            total_loss += loss.detach()
        return float(total_loss)

    def _compute_progress_fraction(self, step_seconds: float) -> float:
        plan, state = self._plan, self._state
        if plan.minutes is None:
            return state.step / ((plan.epochs or 1) * plan.steps_per_epoch)
        # Reserve the time of one more step, so that the run does not exceed --minutes.
        return (state.seconds + step_seconds - state.setup_seconds) / max(
            self._get_training_budget_seconds(), 1e-9
        )

    def _get_training_budget_seconds(self) -> float:
        """Return --minutes in seconds, minus the setup time and a reserve for the final validation."""
        return (
            60 * (self._plan.minutes or 0)
            - self._state.setup_seconds
            - 2 * self._state.last_validation_seconds
        )

    def _is_validation_due(self) -> bool:
        if self._plan.minutes is None:
            return self._state.step % self._plan.steps_per_epoch == 0
        return self._state.progress_fraction == 1 or (
            self._state.seconds >= self._state.next_validation_seconds
            and self._state.progress_fraction < 0.95
        )

    def _validate(self) -> None:
        state, start = self._state, self._get_elapsed_seconds()
        self._check_finite_weights()
        with fork_random_state(self._plan.seed, self._device):
            metrics = self._objective.validate()
        start, state.seconds = self._workers.run_on_main(lambda: (start, self._get_elapsed_seconds()))
        state.last_validation_seconds = state.seconds - start
        if not state.rows:
            state.setup_seconds, minutes = state.seconds, self._plan.minutes
            if minutes and self._get_training_budget_seconds() < 60 * minutes * _MIN_TRAINING_TIME_FRACTION:
                raise InputError(
                    f"loading and one validation took {state.seconds:.0f} s, which leaves too little of "
                    f"--minutes {minutes:g} to train. Increase --minutes or reduce --validation"
                )
        state.next_validation_seconds = start + max(
            60 * (self._plan.minutes or 0) / _MAX_TIMED_VALIDATIONS,
            state.last_validation_seconds / _MAX_VALIDATION_TIME_FRACTION,
        )
        state.rows.append(
            {
                "step": state.step,
                "epoch": self._get_epoch(),
                "minutes": state.seconds / 60,
                "loss": float(np.mean(state.losses)) if state.losses else math.nan,
                **metrics,
            }
        )
        state.losses.clear()
        self._save_checkpoint()
        self._write_results()
        self._progress.message(f"Epoch {self._get_epoch():.3g}: {format_metrics(state.rows[-1])}")

    def _save_checkpoint(self) -> None:
        if not self._workers.is_main:
            return
        self._check_finite_weights()
        objective, start = self._objective, time.monotonic()
        self._directory.write_checkpoint(
            {
                "tally": self._state.to_dict(),
                "network": objective.network.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in objective.optimizers],
                "objective": objective.state_dict(),
            }
        )
        now = time.monotonic()
        self._next_checkpoint_time = now + max(
            _SECONDS_BETWEEN_CHECKPOINTS, (now - start) / _MAX_CHECKPOINT_TIME_FRACTION
        )

    def _write_results(self) -> None:
        """Write the metrics, and export the weights if the current step has the best validation so far.

        This runs after each validation's checkpoint and again on resuming, in case the process was killed
        between writing the checkpoint and the results.
        """
        if not self._workers.is_main:
            return
        rows, result_path = self._state.rows, self._directory.path / self._objective.result_name
        if len(rows) > 1 and select_best_row(self._objective, rows)["step"] == self._state.step:
            self._objective.export(result_path)
        # Before the last step a missing file is not an error, since a later validation may write it again.
        elif self._state.progress_fraction == 1 and not result_path.exists():
            raise InputError(
                f"{result_path} is missing, and the checkpoint is of a later step. Restore the file"
            )
        self._directory.write_metrics(rows)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        with wrap_input_errors(f"the checkpoint in {self._directory.path} is damaged"):
            self._state = TrainingState.from_dict(checkpoint["tally"])
            self._objective.network.load_state_dict(checkpoint["network"])
            for optimizer, optimizer_state in zip(
                self._objective.optimizers, checkpoint["optimizers"], strict=True
            ):
                optimizer.load_state_dict(optimizer_state)
            self._objective.load_state_dict(checkpoint["objective"])
        self._start_time -= self._state.seconds
        self._state.seconds = self._workers.run_on_main(self._get_elapsed_seconds)
        self._workers.run_on_main(self._write_results)
        self._progress.message(
            f"{self._directory.path} is already finished."
            if self._state.progress_fraction == 1
            else f"Resuming at epoch {self._get_epoch():.3g}."
        )

    def _check_finite_weights(self) -> None:
        network = self._objective.network
        # Buffers may hold infinities on purpose, as attention masks do.
        variances = (tensor for name, tensor in network.named_buffers() if name.endswith("running_var"))
        if not all(tensor.isfinite().all() for tensor in chain(network.parameters(), variances)):
            raise self._create_diverged_error()

    def _create_diverged_error(self) -> DivergedError:
        return DivergedError(
            f"training diverged to NaN or infinity at step {self._state.step + 1}. The last good "
            f"checkpoint is kept in {self._directory.path}. Try a lower --learning-rate with another "
            "--out"
        )

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def _get_epoch(self) -> float:
        return self._state.step / self._plan.steps_per_epoch


def select_best_row(objective: Objective, rows: list[MetricsRow]) -> MetricsRow:
    """Return the best validation, excluding the first row, which is from before training."""
    best_indices = (
        index for index in range(len(rows) - 1, 1, -1) if objective.is_best(rows[index], rows[1:index])
    )
    return rows[next(best_indices, 1)]


def format_metrics(row: MetricsRow) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {'at most ' * (name in _UPPER_BOUND_METRICS)}{row[name]:.1%}"
        for name in get_metric_names(row)
    )
