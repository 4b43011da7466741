"""An intercepted torch call, with one canonical name for its function, method and in-place forms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_AUGMENTED_ASSIGNMENTS = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "lshift", "rshift")
)
_SCALAR_CONVERSIONS = frozenset({"__bool__", "__int__", "__float__", "__index__"})
_LAYERS = frozenset({"conv2d", "convolution", "linear", "int_mm"})
_MIN_LEARNED_CHANNELS = 8  # a layer with fewer fixed filters is preprocessing, such as a blur


@dataclass(frozen=True)
class OperatorCall:
    function: Callable[..., Any]
    name: str
    """`round` for torch.round, Tensor.round_ and aten.round.default alike."""
    is_in_place: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def parse(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        raw_name: str = getattr(function, "__name__", "").partition(".")[0]
        is_in_place = raw_name == "__setitem__" or (raw_name.endswith("_") and not raw_name.endswith("__"))
        if raw_name in _AUGMENTED_ASSIGNMENTS:
            name, is_in_place = raw_name[3:-2], True
        elif raw_name in ("__get__", "__set__"):
            name = ("set_" if raw_name == "__set__" else "") + getattr(function.__self__, "__name__", "")
        elif raw_name in _SCALAR_CONVERSIONS:
            name = "scalar"
        elif getattr(function, "_qualified_op_name", "").startswith("quantized::"):
            name = f"quantized::{raw_name}"
        else:
            name = raw_name.strip("_")
        return cls(function, name, is_in_place, args, kwargs)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    @property
    def is_learned_layer(self) -> bool:
        if self.name.startswith(("quantized::conv", "quantized::linear")):
            return True
        if self.name not in _LAYERS or len(self.args) < 2:
            return False
        return isinstance(self.args[1], nn.Parameter) or len(self.args[1]) >= _MIN_LEARNED_CHANNELS

    def map_tensors(self, convert: Callable[[Tensor], Tensor]) -> Self:
        args, kwargs = tree_map_only(Tensor, convert, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_out_of_place(self) -> Any:
        if not self.is_in_place:
            return self.run()
        result = self.args[0].clone()
        self.function(result, *self.args[1:], **self.kwargs)
        return result


def convert_to_float(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.is_floating_point() else tensor.float()


def attach_gradient(values: Tensor, source: Tensor) -> Tensor:
    """Return a float copy of `values` with an identity gradient to `source`."""
    values = convert_to_float(values).detach()
    with torch.enable_grad():
        attached: Tensor = _StraightThrough.apply(values, source.to(values).expand_as(values))
    return attached


class _StraightThrough(torch.autograd.Function):
    """Unlike `values + (source - source.detach())`, it is exact for infinite values."""

    @staticmethod
    def forward(context: Any, values: Tensor, source: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, gradients[0]
