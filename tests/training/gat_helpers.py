"""Helpers for the tests of train-gat."""

import csv
from pathlib import Path

import numpy as np
import torch
import toys

CNN = f"{toys.__file__}:small_cnn"


def read_metrics(directory="run"):
    with Path(directory, "metrics.csv").open() as file:
        return [{name: float(value or "nan") for name, value in row.items()} for row in csv.DictReader(file)]


def read_checkpoint_weights(directory):
    return torch.load(Path(directory, "checkpoint.pt"), weights_only=True)["network"]


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def create_train_command(cli):
    """Write a toy data set, and return a function that runs train-gat on it."""
    images, labels = toys.data(80)
    np.savez("toy.npz", images=images.numpy(), labels=labels.numpy())

    def run_train_gat(*arguments, model=CNN):
        return cli("train-gat", "--model", model, "--data", "toy.npz", "--out", "run", *arguments)

    return run_train_gat
