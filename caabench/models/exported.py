"""Programs saved by torch.export."""

import os
from pathlib import Path
from typing import Self
from unittest.mock import patch

import torch
from torch import Tensor, nn

from caabench.errors import wrap_input_errors
from caabench.models.model import Model
from caabench.models.outputs import find_score_candidates


class _BatchSizeAdapter(nn.Module):
    """Splits and pads batches to the batch size range that a program was exported for."""

    def __init__(self, program: nn.Module, min_batch_size: int, max_batch_size: int) -> None:
        super().__init__()
        # The attribute is `module`, as in DataParallel, so checkpoint matching strips it from the keys.
        self.module, self.min_batch_size, self.max_batch_size = program, min_batch_size, max_batch_size

    def train(self, mode: bool = True) -> Self:
        """Do nothing: the mode of an exported graph is fixed at export time."""
        return self

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        batch_outputs = [self._run_padded(batch) for batch in images.split(self.max_batch_size)]
        outputs = {key: torch.cat([part[key] for part in batch_outputs]) for key in batch_outputs[0]}
        return outputs.get("", outputs)  # "" is the key of an output that is a single tensor

    def _run_padded(self, images: Tensor) -> dict[str, Tensor]:
        padding_count = max(self.min_batch_size - len(images), 0)
        padded = torch.cat([images, images.new_zeros(padding_count, *images.shape[1:])]).contiguous()
        candidates = find_score_candidates(self.module(padded))
        return {
            key: (scores if scores.ndim > 1 else scores.reshape(len(padded), -1))[: len(images)]
            for key, scores in candidates.items()
        }


def load_exported_program(path: Path) -> Model:
    # Without this variable, torch falls back to unrestricted unpickling of the archive's tensors.
    force_weights_only = patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1")
    with wrap_input_errors(f"{path} cannot be read as a torch.export program"), force_weights_only:
        program = torch.export.load(path)
        (input_name,) = program.graph_signature.user_inputs
        batch_dimension, channel_count, *image_shape = (
            next(node for node in program.graph.nodes if node.name == input_name).meta["val"].shape
        )
        if isinstance(batch_dimension, int):
            min_batch_size = max_batch_size = batch_dimension
        else:
            bounds = program.range_constraints[batch_dimension.node.expr]
            min_batch_size, max_batch_size = int(bounds.lower), int(min(bounds.upper, 2**16))
        size = (
            (image_shape[0], image_shape[1])
            if all(isinstance(length, int) for length in image_shape)
            else None
        )
        network = _BatchSizeAdapter(program.module(), min_batch_size, max_batch_size)
        is_static = isinstance(channel_count, int) and channel_count in (1, 3)
        return Model(path.stem, network, channel_count=channel_count if is_static else None, size=size)
