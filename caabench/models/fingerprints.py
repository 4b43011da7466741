"""Identifies a network by its weights and by its output on a fixed input."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from caabench.models.binary import adapt_binary_output
from caabench.models.outputs import ScoreReader
from caabench.runtime.devices import force_float32, fork_random_state


def compute_weights_fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, Tensor):
            dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            digest.update(dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_response(network: Callable[[Tensor], Tensor], sample: Tensor) -> list[float]:
    """Return up to 10 outputs for a fixed random image shaped like those of `sample` (N, C, H, W).

    They distinguish networks that have equal weights but different code.
    """
    random_image = np.random.RandomState(0).random_sample((1, *sample.shape[1:])).astype(np.float32)
    with torch.no_grad(), fork_random_state(0, sample.device), force_float32(sample.device):
        outputs = network(torch.from_numpy(random_image).to(sample.device))
    return outputs[0, :10].nan_to_num(0).clamp(-1e6, 1e6).tolist()


def compute_module_response(module: nn.Module, sample: Tensor) -> list[float]:
    def compute_logits(images: Tensor) -> Tensor:
        return ScoreReader()(adapt_binary_output(module, images)(images), 1)

    return compute_response(compute_logits, sample)
