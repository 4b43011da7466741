"""Argument parsing, input loading and timing for the benchmarks."""

import argparse
import platform
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from caabench.inputs.loading import load_inputs
from caabench.inputs.options import InputOptions
from caabench.runtime.devices import has_native_bfloat16

CAABENCH = [sys.executable, "-m", "caabench"]


def create_parser(description: str | None, limit: int | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--model", default="demo", help="as for caabench evaluate")
    parser.add_argument("--data", help="as for caabench evaluate")
    if limit:
        parser.add_argument("--limit", type=int, default=limit, help="images")
    parser.add_argument("--offset", type=int, default=0)
    return parser


def load_model_and_data(arguments: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """Return the model with its normalisation, and images and labels on its device."""
    with load_inputs(arguments.model, arguments.data, InputOptions()) as inputs:
        ids, device = inputs.dataset.select(arguments.offset, arguments.limit), inputs.classifier.device
        images, labels = inputs.dataset.load(ids), torch.from_numpy(inputs.labels[ids])
    bfloat16 = "native" if has_native_bfloat16(device) else "no"
    print(
        f"{inputs.model.name}, {len(ids)} images; {device} ({platform.machine()}, {bfloat16} bfloat16), "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    return inputs.classifier.module.eval(), images.to(device), labels.to(device)


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def build_evaluate_arguments(arguments: argparse.Namespace, run: str, options: list[str]) -> list[str]:
    values = {
        "model": arguments.model,
        "data": arguments.data,
        "limit": arguments.limit,
        "offset": arguments.offset,
        "out": run,
    }
    return ["evaluate", *(f"--{name}={value}" for name, value in values.items() if value), *options]


# Runs in an intermediate process: a child inherits its parent's peak RSS, which torch inflates here.
_MEASURE = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024 ** (1 + (sys.platform == "darwin")))
sys.exit(status)
"""


def measure_command(command: list[str]) -> tuple[float, float]:
    """Run `command` and return its wall time in seconds and peak RSS in megabytes. Exit if it fails."""
    process, seconds = time_call(
        lambda: subprocess.run([sys.executable, "-c", _MEASURE, *command], capture_output=True, text=True)
    )
    if process.returncode:
        sys.exit(process.stderr)
    return seconds, float(process.stdout)
