"""The training loop: gradient accumulation, time budgets, resuming and torchrun."""

import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchrun_job
import toys
from gat_helpers import CNN, are_weights_equal, create_train_command, read_checkpoint_weights, read_metrics
from safetensors.torch import load_file
from torch import nn

import caabench
from caabench.data.arrays import ArrayDataset
from caabench.data.loading import load_data
from caabench.runtime.downloads import count_download_time
from caabench.training.plan import split_dataset

pytestmark = pytest.mark.usefixtures("device")
# Child processes import `toys` and the same caabench as this process.
PYTHON_PATH = os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, caabench.__file__))
SINGLE_THREAD_ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": PYTHON_PATH}


@pytest.fixture
def train(cli):
    return create_train_command(cli)


def test_directory_named_tensorboard_is_not_imported_as_the_library(train, monkeypatch):
    Path("tensorboard").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    assert train("--epochs", 1).status == 0


def test_training_continues_when_an_early_result_is_deleted(monkeypatch):
    scores = iter([0.0, 0.5, 0.1, 0.9])

    def validate(_):
        Path("run/model.safetensors").unlink(missing_ok=True)
        return {"clean_accuracy": 0.9, "robust_accuracy": next(scores)}

    monkeypatch.setattr("caabench.training.gat_objective.GatObjective.validate", validate)
    trained = caabench.train_gat(toys.small_cnn(), toys.data(140), epochs=3, validation=100, out="run")
    assert trained.best["epoch"] == 3 and trained.path.exists()


def test_batch_norm_counts_only_the_training_passes():
    trained = caabench.train_gat(toys.small_cnn(), toys.data(40), recipe="gat-f", epochs=2, batch_size=12)
    before = toys.small_cnn().state_dict()["1.num_batches_tracked"]
    assert read_checkpoint_weights(trained.path.parent)["1.num_batches_tracked"] - before == 2 * (36 // 12)


@pytest.mark.parametrize("max_batch_size", [math.inf, 50])
def test_gradient_accumulation_matches_the_full_batch_gradient(max_batch_size):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limit_memory(layer, _, output):
        if layer.training and len(output) > max_batch_size:  # once the last layer has its gradient
            output.register_hook(raise_out_of_memory)

    images, labels = toys.data(300)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10), nn.Linear(10, 10)).eval()
    model[1].register_forward_hook(limit_memory)
    options = {"recipe": "standard", "augment": "none", "precision": "float32", "learning_rate": 5.0}
    trained = caabench.train_gat(model, (images, labels), epochs=1, **options)
    ids, _ = split_dataset(ArrayDataset(images, labels), 30)
    nn.functional.cross_entropy(model(images[ids]), labels[ids]).backward()
    for name, weight in model.named_parameters():
        expected = weight - 5.0 * 0.02 * (weight.grad + 2e-4 * weight)  # warm-up starts at 2%
        assert torch.allclose(load_file(trained.path)[name], expected, atol=1e-6)


def test_minutes_limits_the_wall_clock_time(monkeypatch):
    clock = iter(np.arange(10**5) * 0.5)
    for module in ("loop", "command"):
        monkeypatch.setattr(
            f"caabench.training.{module}.time", SimpleNamespace(monotonic=lambda: next(clock))
        )
    trained = caabench.train_gat(toys.small_cnn(), toys.data(40), minutes=0.5, recipe="standard")
    assert 0.4 < trained.metrics[-1]["minutes"] <= 0.5


def test_download_time_does_not_count_against_minutes(monkeypatch):
    now = [0.0]

    def read_clock():
        now[0] += 0.5
        return now[0]

    def load_slowly(*arguments, **options):
        with count_download_time():
            now[0] += 3600
        return load_data(*arguments, **options)

    for module in ("training.loop", "training.command", "runtime.downloads"):
        monkeypatch.setattr(f"caabench.{module}.time", SimpleNamespace(monotonic=read_clock))
    monkeypatch.setattr("caabench.inputs.loading.load_data", load_slowly)
    trained = caabench.train_gat(toys.small_cnn(), toys.data(40), minutes=0.5, recipe="standard")
    assert 0.4 < trained.metrics[-1]["minutes"] <= 0.5


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train):
    result = train("--recipe", "standard", "--epochs", 30, "--learning-rate", 1e30, "--batch-size", 8)
    assert result.status == 3
    assert "NaN" in result.err and "Traceback" not in result.err
    assert all(tensor.isfinite().all() for tensor in read_checkpoint_weights("run").values())


def build_arguments(directory, *arguments, model=CNN):
    options = ["--model", model, "--data", "toy.npz", "--out", directory, "--precision", "float32"]
    return ["train-gat", *options, *map(str, arguments)]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(train):
    def start_training(directory):
        arguments = build_arguments(
            directory, "--epochs", 6, "--batch-size", 16, "--recipe", "gat-fs", "--steps", 2
        )
        return subprocess.Popen([sys.executable, "-m", "caabench", *arguments], env=SINGLE_THREAD_ENVIRONMENT)

    uninterrupted, killed = start_training("uninterrupted"), start_training("killed")
    while not (Path("killed/metrics.csv").exists() and len(read_metrics("killed")) > 1):
        assert killed.poll() is None
        time.sleep(0.01)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL and len(read_metrics("killed")) < 7
    assert start_training("killed").wait() == uninterrupted.wait() == 0
    assert are_weights_equal(read_checkpoint_weights("killed"), read_checkpoint_weights("uninterrupted"))
    assert are_weights_equal(
        load_file("killed/model.safetensors"), load_file("uninterrupted/model.safetensors")
    )


@pytest.mark.parametrize("recipe", ["fast", "gat-fs"])
def test_a_run_stopped_within_an_epoch_resumes_to_the_same_weights(monkeypatch, recipe):
    class InterruptingProgress(caabench.Progress):
        def trained(self, progress_fraction, status):
            if progress_fraction > 0.4:
                raise KeyboardInterrupt

    def train_model(directory, **overrides):
        model = nn.Sequential(toys.small_cnn(), nn.Dropout(0.2))
        options = {"epochs": 3, "batch_size": 8, "precision": "float32", "recipe": recipe, "steps": 2}
        return caabench.train_gat(model, toys.data(60), out=directory, **options, **overrides)

    monkeypatch.setattr("caabench.training.loop._SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr("caabench.training.loop._MAX_CHECKPOINT_TIME_FRACTION", math.inf)
    with pytest.raises(KeyboardInterrupt):
        train_model("stopped", progress=InterruptingProgress())
    assert torch.load("stopped/checkpoint.pt")["tally"]["step"] == 7
    resumed, uninterrupted = train_model("stopped"), train_model("uninterrupted")
    assert are_weights_equal(read_checkpoint_weights("stopped"), read_checkpoint_weights("uninterrupted"))
    assert [row["loss"] for row in resumed.metrics[1:]] == [row["loss"] for row in uninterrupted.metrics[1:]]


@pytest.mark.slow
def test_two_processes_have_equal_weights_and_match_a_single_process(train, torchrun):
    subprocess.run([*torchrun, torchrun_job.__file__], env=SINGLE_THREAD_ENVIRONMENT, check=True, timeout=200)
    for name in ("fast", "gat-fs", "linear"):
        first, second = (torch.load(f"{name}-{rank}.pt") for rank in (0, 1))
        assert are_weights_equal(first, second)
        assert are_weights_equal(first, read_checkpoint_weights(name))
    assert not are_weights_equal(read_checkpoint_weights("fast"), toys.small_cnn().state_dict())

    torchrun_job.train_linear("one")
    assert torch.allclose(
        read_checkpoint_weights("one")["1.weight"], read_checkpoint_weights("linear")["1.weight"], atol=1e-6
    )


def test_resuming_with_different_settings_is_rejected(train):
    assert train("--epochs", 1).status == 0
    before = Path("run/checkpoint.pt").read_bytes()
    train("--epochs", 2).assert_rejected("another length", "1 epochs")
    train("--epochs", 1, "--epsilon", "4/255").assert_rejected("another threat model")
    train("--epochs", 1, model=f"{toys.__file__}:other_cnn").assert_rejected("another model")
    assert "already finished" in train("--epochs", 1).err
    assert Path("run/checkpoint.pt").read_bytes() == before
    Path("run/checkpoint.pt").unlink()
    train("--epochs", 1).assert_rejected("no checkpoint")


def test_directory_with_unrelated_files_is_not_modified(train):
    Path("run").mkdir()
    Path("run/model.safetensors").write_text("mine")
    train("--epochs", 1).assert_rejected("is not a training directory")
    assert [path.name for path in Path("run").iterdir()] == ["model.safetensors"]


def test_resuming_with_equal_weights_but_different_outputs_is_rejected():
    variant = toys.small_cnn()
    variant[2] = nn.SiLU()
    caabench.train_gat(toys.small_cnn(), toys.data(40), epochs=1)
    with pytest.raises(caabench.InputError, match="other outputs"):
        caabench.train_gat(variant, toys.data(40), epochs=1)


def test_too_few_minutes_are_rejected_and_leave_the_directory_reusable(train):
    train("--minutes", 0.0001).assert_rejected("too little of --minutes")
    assert train("--epochs", 1).status == 0
