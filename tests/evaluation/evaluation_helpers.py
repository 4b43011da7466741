"""Options and helper functions shared by the evaluation tests."""

import os
from functools import cache
from pathlib import Path

import pytest
import toys

import caabench
from caabench.storage.run_directory import RunDirectory

QUICK = ("--suite", "rotation+linf", "--attack", "random", "--epsilon", "1/255")
OPTIONS = {"suite": "saturation+linf", "epsilon": "1/255", "attack": "random,strong", "precision": "float32"}
ARGUMENTS = [*(f"--{name}={value}" for name, value in OPTIONS.items()), "--batch-size=1", "--out=run"]
SINGLE_THREAD_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def get_robust_flags(outcomes):
    return sorted(zip(outcomes.attack, outcomes.image, outcomes.robust, strict=True))


def read_stored_flags():
    return get_robust_flags(RunDirectory(Path("run")).read_outcomes())


def build_arguments(model, *extra_arguments):
    return [
        "evaluate",
        "--model",
        f"{toys.__file__}:{model}",
        "--data",
        "toy.npz",
        *ARGUMENTS,
        *extra_arguments,
    ]


@pytest.fixture(scope="module")
def expected_outcomes():
    return compute_expected_outcomes()


@cache
def compute_expected_outcomes():
    """Return the outcomes of an uninterrupted single-process run with OPTIONS."""
    outcomes = caabench.evaluate(toys.small_cnn(), toys.data(40), **OPTIONS).outcomes
    assert 0 < outcomes.robust.mean() < 1
    return outcomes


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("caabench.evaluation.runner._CHUNK_BATCH_PASSES", 600)  # ten batches per chunk
