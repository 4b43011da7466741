"""The schema of a training directory: its file names, and the contents of training.json."""

import json
from pathlib import Path
from typing import Any

from caabench.errors import wrap_input_errors

TRAINING_FORMAT = 1
SETTINGS_FILE, CHECKPOINT_FILE, METRICS_FILE = "training.json", "checkpoint.pt", "metrics.csv"


def encode_settings(settings: dict[str, Any]) -> str:
    return json.dumps({"format": TRAINING_FORMAT, **settings}, indent=1) + "\n"


def read_recorded_settings(directory: Path) -> dict[str, Any]:
    """Return the contents of training.json, or an empty dict if `directory` has no run yet."""
    path = directory / SETTINGS_FILE
    with wrap_input_errors(f"{path} is damaged"):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
