"""Device selection, float32 precision settings and random state."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from caabench.errors import wrap_input_errors


def select_device(name: str | torch.device | None, model: nn.Module) -> torch.device:
    """Return the named device; else the accelerator that holds `model`; else the default device."""
    if name is not None and name != "auto":
        with wrap_input_errors(f"device {str(name)!r} cannot be used"):
            probe = torch.zeros(1, device=name)
            probe.item()
            return probe.device
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.device.type != "cpu":
            return tensor.device
    return get_default_device()


def get_default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps", 0) if _mps_can_rotate() else torch.device("cpu")


def _mps_can_rotate() -> bool:
    """Return whether MPS has the gradient of grid_sample, which rotation needs and older torch lacks."""
    if not torch.backends.mps.is_available():
        return False
    grid = torch.zeros(1, 1, 1, 2, device="mps", requires_grad=True)
    try:
        nn.functional.grid_sample(torch.ones(1, 1, 2, 2, device="mps"), grid, align_corners=False).backward()
    except NotImplementedError:
        return False
    return True


def has_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so mere support is not enough."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def use_cuda_device(device: str | torch.device | None) -> AbstractContextManager[object]:
    """Make `device` the current GPU if it is "cuda:N", for a model factory that calls .cuda()."""
    _, _, index = str(device).partition("cuda:")
    is_present = index.isdecimal() and int(index) < torch.cuda.device_count()
    return torch.cuda.device(int(index)) if is_present else nullcontext()


@contextmanager
def force_float32(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and autocast, whatever the caller has set.

    torch has a legacy and a per-operator interface to TF32. Reading the legacy one, as RNNs and
    `cudnn.flags()` do, raises while the two disagree, so both are set.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with ExitStack() as stack:
        for operator in operators:
            stack.callback(_restore_precision, operator, operator.fp32_precision)
        with suppress(RuntimeError):  # the caller has mixed the interfaces, so there is no value to restore
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _restore_precision(operator: Any, precision: str) -> None:
    """Restore `precision`, preferring "none" (inherit `torch.backends.fp32_precision`) if equivalent."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


@contextmanager
def fork_random_state(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed every global generator that a model might draw from, and restore their states afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type != "cpu":
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
