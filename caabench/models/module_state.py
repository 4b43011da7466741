"""Temporarily changing a user's module: its device, dtype, mode and requires_grad flags."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves, tree_map_only

from caabench.errors import wrap_input_errors
from caabench.models.callables import CallableModule


def set_mode(model: nn.Module, *, training: bool) -> None:
    with suppress(NotImplementedError):  # torch.export's modules have no mode to set
        model.train(training)


@contextmanager
def preserve_module_state(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """Yield the model, or a converted copy, in eval mode as float32 on `device`; restore it on exit."""
    if _needs_conversion(model, device):
        with wrap_input_errors(f"the model cannot be copied to {device} as float32; move it there yourself"):
            model = _convert_module(copy.deepcopy(model), device)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if isinstance(module, nn.RNNBase) and device.type == "cuda":
                stack.enter_context(module.register_forward_pre_hook(_disable_cudnn))
                stack.enter_context(module.register_forward_hook(_restore_cudnn, always_call=True))
        if any(module.training for module in model.modules()):
            set_mode(model, training=False)
        yield model


@contextmanager
def freeze_parameters(model: nn.Module) -> Iterator[None]:
    """Disable requires_grad temporarily, so that backward() leaves no gradients on the parameters."""
    with ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield


def _needs_conversion(model: nn.Module, device: torch.device) -> bool:
    """Return whether a tensor is not on `device`, is an inference tensor, or is a float other than float32.

    Plain tensor attributes count only if `model` has no parameters or buffers, since a model whose weights
    are on `device` may deliberately keep other tensors on another device.
    """
    tensors = list(chain(model.parameters(), model.buffers())) or [
        tensor for module in model.modules() for tensor in tree_leaves(list(_get_constants(module).values()))
    ]
    return any(
        tensor.device != device
        or tensor.is_inference()  # autograd rejects inference-mode tensors, but accepts copies
        or (tensor.is_floating_point() and tensor.dtype != torch.float32)
        for tensor in tensors
        if isinstance(tensor, Tensor)
    )


def _convert_module(model: nn.Module, device: torch.device) -> nn.Module:
    """Convert in place, including tensor attributes and graph device arguments, which `Module.to` skips."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float32 if tensor.is_floating_point() else None)

    if isinstance(model, CallableModule):
        return model  # it moves its input to its own device
    model.float().to(device)
    for module in model.modules():
        for name, value in _get_constants(module).items():
            vars(module)[name] = tree_map_only(Tensor, convert_tensor, value)
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.args, node.kwargs = tree_map_only(
                    torch.device, lambda _: device, (node.args, node.kwargs)
                )
            module.recompile()
    return model


def _get_constants(module: nn.Module) -> dict[str, object]:
    """Return the attributes that hold tensors which are neither parameters nor buffers."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in ("_parameters", "_buffers", "_flat_weights", "meta")
        and any(type(leaf) is Tensor for leaf in tree_leaves(value))
    }


# cuDNN has no backward pass for an RNN in eval mode. These hooks select torch's own kernels for that call.
def _disable_cudnn(module: nn.Module, inputs: object) -> None:
    vars(module)["_was_cudnn_enabled"] = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False


def _restore_cudnn(module: nn.Module, inputs: object, output: object) -> None:
    torch.backends.cudnn.enabled = vars(module).pop("_was_cudnn_enabled")
