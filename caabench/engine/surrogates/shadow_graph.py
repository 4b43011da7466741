"""Runs a model unchanged, and builds a parallel autograd graph from its intercepted operator calls.

The model only ever sees detached tensors, so nothing that it does (`no_grad`, NumPy, integer dtypes, a custom
backward) can cut the gradient. Each tensor that depends on the images has a float "shadow" with the same
values, and the shadows form the autograd graph. A float tensor shares its storage with its shadow, so
ordinary operators run once.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from caabench.engine.surrogates.operators import OperatorCall, attach_gradient, convert_to_float
from caabench.engine.surrogates.rules import Rule

FirstLayerHook = Callable[[Tensor], Tensor | None]
"""Called with the input of each learned layer that no other learned layer precedes.

If it returns a tensor, the gradient of that input is backpropagated to that tensor instead.
"""

_EXPORTS = frozenset({"numpy", "array", "tolist", "dlpack"})
_UNTRACKED = _EXPORTS | {
    *("item", "scalar", "repr", "format", "data_ptr"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "register_hook", "retain_grad", "backward"),
    *("shape", "size", "dim", "ndim", "len", "dtype", "device"),
}
_ALIASES = frozenset({"detach", "data"})
_DECISION_OPERATORS = frozenset(
    {
        *("softmax", "log_softmax", "sigmoid", "tanh", "exp", "sin", "round", "floor", "sign", "numpy"),
        *("argmax", "argmin", "max", "amax", "topk", "sort", "argsort", "eq", "gt", "ge", "lt", "le"),
    }
)
"""Applied to class scores, these may discard the information that an attack needs."""


@dataclass(frozen=True)
class _Node:
    shadow: Tensor | None
    """None where no gradient exists, as for indices."""
    follows_learned_layer: bool = False
    score_indices: frozenset[int] = frozenset()
    """Indices into `ShadowGraph._scores` of the class scores that this tensor was computed from."""


class ShadowGraph(TorchFunctionMode):
    """Records the differentiable graph of one forward pass."""

    def __init__(self, rules: Mapping[str, Rule], class_count: int, first_layer_hook: FirstLayerHook) -> None:
        super().__init__()
        self._rules, self._class_count, self._first_layer_hook = rules, class_count, first_layer_hook
        self._nodes = WeakIdKeyDictionary()
        self._scores: list[Tensor | None] = []
        self._exported: _Node | None = None
        self.has_restored_gradient = False
        """Whether a gradient was restored by more than enabling autograd, as for `detach` or `round`."""
        self.has_inference_mode = False

    def run(self, model: nn.Module, images: Tensor) -> Any:
        """Return the model's output. `get_shadow` gives the differentiable form of a tensor in it."""
        inputs = self._track_float(_Node(images.clone()))
        with torch.no_grad(), self:
            return model(inputs)

    def get_shadow(self, tensor: Tensor) -> Tensor:
        self._adopt_imported(tensor)
        node = self._nodes.get(tensor)
        return tensor if node is None or node.shadow is None else node.shadow

    @property
    def class_scores(self) -> list[Tensor]:
        """The class scores passed to `_DECISION_OPERATORS`, one tensor for each ensemble member."""
        return [scores for scores in self._scores if scores is not None]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall.parse(function, args, kwargs or {})
        if call.name == "set_grad_enabled":
            return call.run()
        self.has_inference_mode |= torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.no_grad():
            return self._dispatch(call)

    def _dispatch(self, call: OperatorCall) -> Any:
        for tensor in call.tensors:
            self._adopt_imported(tensor)
        if is_learned := call.is_learned_layer:
            call = self._enter_learned_layer(call)
        first_arg_node = (
            self._nodes.get(call.args[0]) if call.args and isinstance(call.args[0], Tensor) else None
        )
        if first_arg_node and call.name in _DECISION_OPERATORS:
            self._record_scores(call.args[0], first_arg_node)
        if first_arg_node and call.name in _EXPORTS:
            self._exported = self._nodes[call.args[0]]
        nodes = [node for tensor in call.tensors if (node := self._nodes.get(tensor))]
        if not nodes or call.name in _UNTRACKED or call.name.endswith("_like") or call.name.startswith("new"):
            return call.run()
        if first_arg_node and call.name in _ALIASES:
            self.has_restored_gradient = True
            return self._track(call.args[0].detach(), first_arg_node)
        score_indices = frozenset().union(*(node.score_indices for node in nodes))
        if is_learned:  # scores that feed a learned layer are hidden activations, so discard them
            for index in score_indices:
                self._scores[index] = None
            score_indices = frozenset()
        origin = _Node(None, is_learned or any(node.follows_learned_layer for node in nodes), score_indices)
        if call.name == "set_data":
            return self._replace_data(call.args[0], call.args[1], origin)
        substitute = self._apply_rule(call)
        if substitute is None and not any(map(self._has_separate_shadow, call.tensors)):
            return self._run_on_shadows(call, origin)
        return self._run_beside_substitute(call, substitute, origin)

    def _run_on_shadows(self, call: OperatorCall, origin: _Node) -> Any:
        if call.is_in_place and call.args[0].is_floating_point():
            self._ensure_tracked(call.args[0], origin)
        with torch.enable_grad():
            output = call.map_tensors(self.get_shadow).run()
        if call.is_in_place:
            return None if output is None else call.args[0]

        def track_output(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return self._track_float(replace(origin, shadow=tensor))
            return self._track(tensor, origin)

        return tree_map_only(Tensor, track_output, output)

    def _run_beside_substitute(self, call: OperatorCall, substitute: Tensor | None, origin: _Node) -> Any:
        """Take the values from the operator, and the gradient from `substitute` or a float rerun."""
        output = call.run_out_of_place()
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(output)) or output is call.args[0]:
            return output
        self.has_restored_gradient = True
        substitutes = tree_leaves(self._run_in_floats(call) if substitute is None else substitute)

        def attach(tensor: Tensor) -> Tensor:
            source = substitutes.pop(0) if substitutes else None
            if not (isinstance(source, Tensor) and source.is_floating_point()):
                return self._track(tensor, origin)
            node = replace(origin, shadow=attach_gradient(tensor, source))
            return self._track_float(node) if tensor.is_floating_point() else self._track(tensor, node)

        output = tree_map_only(Tensor, attach, output)
        return self._write_back(call.args[0], output, origin) if call.is_in_place else output

    def _apply_rule(self, call: OperatorCall) -> Tensor | None:
        if rule := self._rules.get(call.name):
            with torch.enable_grad(), suppress(TypeError):  # an overload that the rule does not cover
                converted = call.map_tensors(self._get_float_shadow)
                return rule(*converted.args, **converted.kwargs)
        return None

    def _run_in_floats(self, call: OperatorCall) -> Any:
        """Rerun `call` on floats, trying several conversions since an integer tensor may be an index."""

        def convert_operands_only(tensor: Tensor) -> Tensor:
            return self.get_shadow(tensor) if tensor is call.args[0] or tensor.is_floating_point() else tensor

        for convert in (self._get_float_shadow, self.get_shadow, convert_operands_only):
            with torch.enable_grad(), suppress(RuntimeError, TypeError, IndexError):
                return call.map_tensors(convert).run_out_of_place()
        return None

    def _write_back(self, target: Tensor, result: Tensor, origin: _Node) -> Tensor:
        if target.is_floating_point():
            self._ensure_tracked(target, origin)
            with torch.enable_grad():
                self.get_shadow(target).copy_(self.get_shadow(result))
            return target
        return self._track(target.copy_(result), self._nodes[result])

    def _replace_data(self, target: Tensor, values: Tensor, origin: _Node) -> None:
        shadow = attach_gradient(values, self.get_shadow(target if target.shape == values.shape else values))
        target.data = shadow.detach()
        self._track(target, replace(origin, shadow=shadow))

    def _enter_learned_layer(self, call: OperatorCall) -> OperatorCall:
        inputs, *other_args = call.args
        node = self._nodes.get(inputs)
        if node and node.follows_learned_layer:
            return call
        gradient_source = self._first_layer_hook(convert_to_float(inputs))
        if gradient_source is None and node:
            return call
        shadow = attach_gradient(
            inputs, convert_to_float(inputs) if gradient_source is None else gradient_source
        )
        inputs = shadow.detach() if inputs.is_floating_point() else inputs.clone()
        return replace(call, args=(self._track(inputs, _Node(shadow)), *other_args))

    def _record_scores(self, tensor: Tensor, node: _Node) -> None:
        has_class_dimension = tensor.ndim > 1 and tensor.shape[-1] == self._class_count
        if (
            has_class_dimension
            and node.shadow is not None
            and node.follows_learned_layer
            and not node.score_indices
        ):
            self._track(tensor, replace(node, score_indices=frozenset({len(self._scores)})))
            with torch.enable_grad():
                self._scores.append(node.shadow.clone())

    def _adopt_imported(self, tensor: Tensor) -> None:
        """Restore the gradient across a round trip outside torch, such as through NumPy.

        If `tensor` is untracked and has the shape of the last exported tensor, it gets an identity gradient
        to that tensor's shadow.
        """
        exported = self._exported
        if exported is None or exported.shadow is None or tensor.shape != exported.shadow.shape:
            return
        if tensor not in self._nodes and not isinstance(tensor, nn.Parameter):
            self._exported, self.has_restored_gradient = None, True
            shadow = attach_gradient(tensor, exported.shadow)
            if tensor.is_floating_point():
                tensor.data = shadow.detach()
            self._track(tensor, replace(exported, shadow=shadow))

    def _ensure_tracked(self, tensor: Tensor, origin: _Node) -> None:
        node = self._nodes.get(tensor)
        shadow = tensor.detach() if node is None or node.shadow is None else node.shadow
        self._track(tensor, replace(origin, shadow=shadow))

    def _has_separate_shadow(self, tensor: Tensor) -> bool:
        return not tensor.is_floating_point() and self.get_shadow(tensor) is not tensor

    def _get_float_shadow(self, tensor: Tensor) -> Tensor:
        return convert_to_float(self.get_shadow(tensor))

    def _track(self, tensor: Tensor, node: _Node) -> Tensor:
        self._nodes[tensor] = node
        return tensor

    def _track_float(self, node: _Node) -> Tensor:
        assert node.shadow is not None
        return self._track(node.shadow.detach(), node)
