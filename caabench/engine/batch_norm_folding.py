"""Merges batch norm into the preceding layer, in every part of a model that torch.fx can trace."""

import copy
from typing import Any

from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.optimization import fuse
from torch.nn.utils.fusion import fuse_conv_bn_weights


def fold_batch_norm(module: nn.Module) -> nn.Module:
    """Return a folded copy of `module`. Raise an exception if neither it nor any submodule can be folded."""
    try:
        return fuse(module)
    except Exception:  # tracing fails on any control flow that depends on the input
        module = copy.deepcopy(module)
        if not (norms_by_layer := _find_in_children(module)):
            raise
    # The layers are modified in place, because untraced code may hold other references to their parents.
    for layer, norm in norms_by_layer.items():
        layer.weight, layer.bias = compute_folded_weights(layer, norm)
    folded_norms = set(norms_by_layer.values())
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if child in folded_norms:
            module.set_submodule(name, nn.Identity())
    return module


def find_foldable_layers(module: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map each layer that `fold_batch_norm` changes to the batch norm that follows it."""
    try:
        remaining_targets = {node.target for node in fuse(module).graph.nodes}  # type: ignore[union-attr]
    except Exception:
        return _find_in_children(module)
    return {
        module.get_submodule(node.args[0].target): module.get_submodule(node.target)
        for node in symbolic_trace(copy.deepcopy(module)).graph.nodes
        if node.op == "call_module" and node.target not in remaining_targets
    }


def compute_folded_weights(layer: Any, norm: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return fuse_conv_bn_weights(
        layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )


def _find_in_children(module: nn.Module) -> dict[nn.Module, nn.Module]:
    return {
        layer: norm
        for child in module.children()
        if any(isinstance(inner, nn.BatchNorm2d) and inner is not child for inner in child.modules())
        for layer, norm in find_foldable_layers(child).items()
    }
