"""The setup common to train-gat and train-filter: the processes, the directory and the result."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from caabench.data.class_names import NUMERIC
from caabench.data.dataset import Dataset
from caabench.errors import InputError
from caabench.inputs.loading import ModelAndData
from caabench.inputs.options import InputOptions
from caabench.registry.benchmarks import TEST_SETS_BY_FINGERPRINT
from caabench.runtime.devices import use_cuda_device
from caabench.runtime.distributed.environment import get_local_device
from caabench.runtime.distributed.worker_group import WorkerGroup, open_worker_group
from caabench.runtime.downloads import get_download_seconds
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress, SilentProgress
from caabench.storage.training_files import read_recorded_settings
from caabench.training.directory import TrainingDirectory
from caabench.training.loop import TrainingLoop, select_best_row
from caabench.training.objective import MetricsRow, Objective
from caabench.training.options import TrainingOptions
from caabench.training.plan import TrainingPlan


@dataclass(frozen=True)
class Trained:
    """The result of `train_gat` or `train_filter`."""

    path: Path
    """The file with the trained weights."""
    best: MetricsRow
    """The validation metrics of those weights."""
    metrics: list[MetricsRow]
    """The metrics of every validation, as in metrics.csv. The first row is from before training."""
    is_written_here: bool
    """Whether this process wrote the file. Under torchrun, only rank 0 does."""


@dataclass(frozen=True)
class TrainingCommand:
    """The context of one training call in one process."""

    name: str
    input_options: InputOptions
    """The options that load the model and the data on this process's device."""
    out: Path
    workers: WorkerGroup
    progress: Progress
    start_time: float
    initial_download_seconds: float
    recorded_settings: Mapping[str, Any]
    """The settings of the resumed run in `out`. Empty for a new run."""

    def train(
        self, objective: Objective, plan: TrainingPlan, fingerprint: str | None, response: list[float] | None
    ) -> Trained:
        run_settings = {
            "model": fingerprint,
            "response": response,
            "precision": self.input_options.precision,
            **plan.settings,
            **objective.settings,
        }
        with self.lock(plan.dataset, run_settings) as directory:
            download_seconds = self.workers.gather(get_download_seconds() - self.initial_download_seconds)
            start_time = self.start_time + max(download_seconds)  # all workers wait for the slowest download
            rows = TrainingLoop(objective, plan, directory, self.workers, self.progress, start_time).run()
        return Trained(
            directory.path / objective.result_name,
            select_best_row(objective, rows),
            rows,
            self.workers.is_main,
        )

    @contextmanager
    def lock(self, dataset: Dataset, identity: Mapping[str, Any]) -> Iterator[TrainingDirectory]:
        if name := TEST_SETS_BY_FINGERPRINT.get(dataset.fingerprint):
            raise InputError(
                f"{dataset.name} is the test set of {name}. Training on it would invalidate every later "
                f"evaluation; use --data {name} for the training images"
            )
        directory = TrainingDirectory(self.out, {"command": self.name, **identity})
        with ExitStack() as stack:
            self.workers.run_on_main(lambda: stack.enter_context(directory.lock()))
            yield directory


def validate_trainable(inputs: ModelAndData) -> None:
    """Reject a model without parameters on the training device, as a plain function may be."""
    name, device = inputs.model.name, inputs.classifier.device
    if (parameter := next(inputs.network.parameters(), None)) is None:
        raise InputError(
            f"{name} cannot be trained: it has no parameters. Give the torch.nn.Module that holds them"
        )
    if parameter.device != device:
        raise InputError(
            f"{name} is a function whose parameters are on {parameter.device}, so it cannot be trained on "
            f"{device}. Move them, or give --device {parameter.device}"
        )


@contextmanager
def open_training_command(
    name: str, options: TrainingOptions, out: PathLike, progress: Progress | None
) -> Iterator[TrainingCommand]:
    start_time = time.monotonic()
    input_options = replace(options.input_options, device=get_local_device(options.device))
    with open_worker_group() as workers, use_cuda_device(input_options.device):
        worker_progress = (progress or Progress()) if workers.is_main else SilentProgress()
        directory = Path(out).expanduser()
        recorded_settings = workers.run_on_main(lambda: read_recorded_settings(directory))
        if recorded_settings:  # a resumed run keeps its class order and EXIF handling
            input_options = replace(
                input_options,
                class_order=input_options.class_order or recorded_settings.get("class_order") or NUMERIC,
                exif=input_options.exif or recorded_settings.get("exif") or "apply",
            )
        yield TrainingCommand(
            name,
            input_options,
            directory,
            workers,
            worker_progress,
            start_time,
            get_download_seconds(),
            recorded_settings,
        )
