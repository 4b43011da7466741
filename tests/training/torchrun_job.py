"""Run under torchrun by test_training_loop.py: trains, and saves the final weights of each process."""

import itertools
import os
from types import SimpleNamespace

import torch
import toys
from torch import nn

import caabench
from caabench.training import command, loop
from caabench.training.loop import TrainingLoop


def train_linear(directory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 10))
    options = {"recipe": "standard", "augment": "none", "precision": "float32", "batch_size": 15}
    caabench.train_gat(model, toys.data(60), out=directory, epochs=2, **options)


def run_and_save(self, run=TrainingLoop.run):
    rows = run(self)
    torch.save(self._objective.network.state_dict(), f"{self._directory.path}-{os.environ['RANK']}.pt")
    return rows


if __name__ == "__main__":
    TrainingLoop.run = run_and_save
    torch.distributed.init_process_group("gloo")
    # Fake clocks that advance on each read, and that differ between the processes.
    ticks = itertools.count(0, 0.5 + int(os.environ["RANK"]))
    loop.time = command.time = SimpleNamespace(monotonic=lambda: next(ticks))
    caabench.train_gat(toys.small_cnn(), toys.data(60), out="fast", minutes=0.5, batch_size=16)
    caabench.train_gat(
        toys.small_cnn(), toys.data(60), out="gat-fs", epochs=2, recipe="gat-fs", batch_size=16
    )
    train_linear("linear")
