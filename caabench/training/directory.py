"""A training directory: the settings of the run, its last checkpoint and its metrics."""

import json
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch

from caabench.errors import wrap_input_errors
from caabench.runtime.arrays import are_responses_close
from caabench.runtime.files import lock_directory, write_atomically, write_bytes, write_text
from caabench.storage.csv_files import to_csv
from caabench.storage.training_files import (
    CHECKPOINT_FILE,
    METRICS_FILE,
    SETTINGS_FILE,
    TRAINING_FORMAT,
    encode_settings,
    read_recorded_settings,
)
from caabench.training.objective import MetricsRow, get_metric_names


class TrainingDirectory:
    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        """`identity` contains the settings that must match for a command to resume the run."""
        self.path, self._identity = path, json.loads(json.dumps(identity))
        self._settings_path, self._checkpoint_path = path / SETTINGS_FILE, path / CHECKPOINT_FILE

    def lock(self) -> AbstractContextManager[None]:
        return lock_directory(self.path, self._find_conflict)

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint_path.exists():
            return None
        with wrap_input_errors(f"{self._checkpoint_path} is damaged"):
            checkpoint: dict[str, Any] = torch.load(self._checkpoint_path, "cpu", weights_only=True)
        return checkpoint

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Write `checkpoint`, and training.json if missing. A run that fails earlier records no settings."""
        if not self._settings_path.exists():
            write_text(self._settings_path, encode_settings(self._identity))
        # Pass torch.save a file object instead of a path, so that a full disk raises OSError with ENOSPC.
        with write_atomically(self._checkpoint_path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)

    def write_metrics(self, rows: list[MetricsRow]) -> None:
        from caabench.reports import plots

        values = [["" if math.isnan(value) else round(value, 6) for value in row.values()] for row in rows]
        write_text(self.path / METRICS_FILE, to_csv([list(rows[0]), *values]))
        with plots.use_style():
            figure = plots.plot_training_curves(rows, get_metric_names(rows[0]))
            write_bytes(self.path / "curves.png", plots.render_figure(figure, "png"))
        with suppress(ImportError):  # TensorBoard is optional
            self._log_to_tensorboard(rows[-1])

    def _log_to_tensorboard(self, row: MetricsRow) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step drops what a killed run had logged from this step on.
        with SummaryWriter(str(self.path / "tensorboard"), purge_step=int(row["step"])) as writer:
            for name in ("loss", *get_metric_names(row)):
                if not math.isnan(row[name]):
                    writer.add_scalar(name, row[name], int(row["step"]))

    def _find_conflict(self) -> str | None:
        if not self._settings_path.exists():
            return "is not empty and is not a training directory" if any(self.path.glob("[!.]*")) else None
        with wrap_input_errors(f"{self._settings_path} is damaged"):
            stored = read_recorded_settings(self.path)
            if stored["format"] > TRAINING_FORMAT:
                return "was written by a newer caabench"
        for name, value in self._identity.items():
            if name == "response" and value:
                if not are_responses_close(stored.get(name) or [], value):
                    return "holds a run with another model (the same weights, but other outputs)"
            elif stored.get(name) != value:
                detail = "" if name in ("model", "data") else f" ({stored.get(name)}, not {value})"
                return f"holds a run with another {name.replace('_', ' ')}{detail}"
        if not self._checkpoint_path.exists() and any(self.path.glob("*.safetensors")):
            return "holds a trained network, but no checkpoint to resume from"
        return None
