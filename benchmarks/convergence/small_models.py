"""Two small CIFAR-10 networks that the convergence benchmark attacks. Run this file to train them again."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.intervals import build_components

DIRECTORY = Path(__file__).parent
BATCH_SIZE, EPOCHS = 100, 6


def build_silu_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 24, 4, 2, 1), nn.BatchNorm2d(24), nn.SiLU()),
        *(nn.Conv2d(24, 48, 3, 2, 1), nn.BatchNorm2d(48), nn.SiLU()),
        *(nn.Conv2d(48, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(1024, 10)),
    )


def build_pooling_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 1, 1), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, 1, 1), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 1, 1), nn.MaxPool2d(4), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )


def load_weights(network: nn.Module, name: str) -> nn.Module:
    network.load_state_dict(load_file(DIRECTORY / f"{name}.safetensors"))
    return network.eval()


def silu_cnn() -> nn.Module:
    return load_weights(build_silu_cnn(), "silu_cnn")


def pooling_cnn() -> nn.Module:
    return load_weights(build_pooling_cnn(), "pooling_cnn")


def train_network(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    """Train with random semantic chains as augmentation, and no attack."""
    threat = ThreatModel(item for item in build_components(0, {}).values() if not item.is_per_pixel)
    random = np.random.default_rng(0)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, EPOCHS * len(images) // BATCH_SIZE)
    for _ in range(EPOCHS):
        for rows in random.permutation(len(images)).reshape(-1, BATCH_SIZE):
            keys, fractions = random.random((2, BATCH_SIZE, len(threat)))
            batch = threat.apply(images, Chains(keys.argsort(1), threat.denormalize_values(fractions)), rows)
            optimizer.zero_grad()
            F.cross_entropy(
                network(batch.contiguous(memory_format=torch.channels_last)), labels[rows]
            ).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10 training images, as an .npz file")
    arrays = np.load(parser.parse_args().data)
    images = torch.from_numpy(arrays["images"]).permute(0, 3, 1, 2).contiguous() / 255
    for name, build in (("silu_cnn", build_silu_cnn), ("pooling_cnn", build_pooling_cnn)):
        torch.manual_seed(0)
        train_network(network := build(), images, torch.from_numpy(arrays["labels"]).long())
        save_file(network.state_dict(), DIRECTORY / f"{name}.safetensors")


if __name__ == "__main__":
    main()
