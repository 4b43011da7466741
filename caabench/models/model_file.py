"""Reads and writes model files: safetensors weights, with a ModelCard in the file's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch import nn

from caabench.errors import wrap_input_errors
from caabench.runtime.files import write_atomically
from caabench.storage.cards import MODEL_CARD_FORMAT, ModelCard


@dataclass(frozen=True)
class BundledModel:
    name: str
    summary: str
    benchmark: str

    @property
    def path(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.safetensors")


BUNDLED = {
    model.name: model
    for model in (
        BundledModel("demo", "a small ResNet for the synthetic road signs", "demo"),
        BundledModel(
            "gat-resnet20", "a ResNet-20 for CIFAR-10, trained from scratch by train-gat", "cifar10"
        ),
        BundledModel(
            "gat-invariant-resnet20",
            "a ResNet-20 for CIFAR-10, fine-tuned by train-gat --color-invariant",
            "cifar10",
        ),
    )
}


def write_model_file(path: Path, module: nn.Module, card: ModelCard) -> None:
    write_weights(path, module.state_dict(), MODEL_CARD_FORMAT.build_metadata(card))


def write_weights(path: Path, state: Mapping[str, object], metadata: dict[str, str]) -> None:
    # Copy, since safetensors rejects tied weights and non-contiguous tensors.
    weights = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor)
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(weights, metadata))


def read_model_card(path: Path) -> ModelCard | None:
    """Return the card, or None for a weights file that caabench did not write."""
    if path.suffix.lower() != ".safetensors":
        return None
    with wrap_input_errors(f"{path} is damaged"):
        return MODEL_CARD_FORMAT.read_from_file(path)
