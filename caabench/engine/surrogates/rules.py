"""Differentiable substitutes for operators whose gradient is absent or useless.

A rule takes the operator's arguments, with every tensor as floats. Only the gradient of its result is used.
It returns None to keep the operator's own gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = Callable[..., Tensor | None]

_SMOOTHING_WIDTH = 0.25  # in standard deviations of the operand
_SATURATED_MAGNITUDE = 5.0  # the mean absolute input at which a sigmoid has almost no gradient


def _pass_through(operand: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return operand


def _block_gradient(operand: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A remainder is `x - m * floor(x / m)`, so a straight-through floor leaves it constant."""
    return operand.detach()


def _divide(dividend: Tensor, divisor: Any, *, rounding_mode: str | None = "floor") -> Tensor:
    quotient: Tensor = dividend / divisor
    return quotient


def _divide_if_rounded(dividend: Tensor, divisor: Any, *, rounding_mode: str | None = None) -> Tensor | None:
    return _divide(dividend, divisor) if rounding_mode else None


def _interpolate_buckets(values: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    return values * ((len(boundaries) - 1) / (boundaries[-1] - boundaries[0]).clamp_min(1e-30))


def _run_quantized_conv(inputs: Tensor, packed: Any, *output_quantization: Any) -> Tensor:
    weight, bias = packed.unpack()
    geometry = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    return F.conv2d(inputs, weight.dequantize(), bias, *geometry)


def _run_quantized_linear(inputs: Tensor, packed: Any, *args: Any, **kwargs: Any) -> Tensor:
    weight, bias = packed.unpack()
    return F.linear(inputs, weight.dequantize(), bias)


def _run_quantized_batch_norm(
    inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, *args: Any
) -> Tensor:
    return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)


def _append_relu(rule: Callable[..., Tensor]) -> Rule:
    return lambda *args, **kwargs: rule(*args, **kwargs).relu()


def _smooth_step(operand: Tensor) -> Tensor:
    return torch.sigmoid(operand / (_SMOOTHING_WIDTH * operand.detach().std(correction=0) + 1e-30))


def _smooth_if_saturated(height: float) -> Rule:
    def smooth(operand: Tensor) -> Tensor | None:
        is_saturated = operand.detach().abs().mean() > _SATURATED_MAGNITUDE / height
        return height * _smooth_step(operand) if is_saturated else None

    return smooth


def _average_oscillation(phase: Tensor) -> Tensor | None:
    """Block the gradient if `phase` spans several periods, where a sinusoid's mean derivative is zero."""
    return phase.detach() if phase.detach().std(correction=0) > math.tau else None


def _blend_branches(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    blend: Tensor = condition * if_true + (1 - condition) * if_false
    return blend


_CASTS = ("to", "type", "type_as", "byte", "char", "short", "int", "long", "half", "float", "double")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "fix", "and", "bitwise_and")
_QUANTIZERS = (
    *("quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel", "dequantize"),
    *("fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine"),
)
_QUANTIZED_KERNELS: dict[str, Callable[..., Tensor]] = {
    "conv2d": _run_quantized_conv,
    "linear": _run_quantized_linear,
    "batch_norm2d": _run_quantized_batch_norm,
    "add": lambda first, second, *args, **kwargs: first + second,
    "mul": lambda first, second, *args, **kwargs: first * second,
    "cat": lambda tensors, dim, *args, **kwargs: torch.cat(tensors, dim),
    "hardswish": lambda inputs, *args, **kwargs: F.hardswish(inputs),
    "sigmoid": lambda inputs, *args, **kwargs: inputs.sigmoid(),
    "leaky_relu": lambda inputs, slope, *args, **kwargs: F.leaky_relu(inputs, slope),
}

STRAIGHT_THROUGH_RULES: dict[str, Rule] = {
    **dict.fromkeys((*_CASTS, *_ROUNDINGS, *_QUANTIZERS), _pass_through),
    **dict.fromkeys(("remainder", "fmod", "mod", "frac"), _block_gradient),
    **dict.fromkeys(("floor_divide", "floordiv"), _divide),
    **dict.fromkeys(("div", "divide"), _divide_if_rounded),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), lambda operand, bits: operand / 2.0**bits),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), lambda operand, bits: operand * 2.0**bits),
    "bucketize": _interpolate_buckets,
    "int_mm": torch.mm,
    **{f"quantized::{name}": rule for name, rule in _QUANTIZED_KERNELS.items()},
    **{f"quantized::{name}_relu": _append_relu(rule) for name, rule in _QUANTIZED_KERNELS.items()},
    "quantized::relu6": lambda inputs, *args: F.relu6(inputs),
    "quantized::linear_dynamic": _run_quantized_linear,
    "quantized::linear_relu_dynamic": _append_relu(_run_quantized_linear),
}

SMOOTHING_RULES: dict[str, Rule] = STRAIGHT_THROUGH_RULES | {
    **dict.fromkeys(("gt", "ge", "greater", "greater_equal"), lambda left, right: _smooth_step(left - right)),
    **dict.fromkeys(("lt", "le", "less", "less_equal"), lambda left, right: _smooth_step(right - left)),
    **dict.fromkeys(("sign", "sgn"), lambda operand: 2 * _smooth_step(operand)),
    **dict.fromkeys(("sin", "cos"), _average_oscillation),
    "heaviside": lambda operand, values: _smooth_step(operand),
    "sigmoid": _smooth_if_saturated(height=1),
    "tanh": _smooth_if_saturated(height=2),
    "where": _blend_branches,
}
"""Tried as a separate surrogate, because they also alter useful gradients, as in `x * (x > 0)`."""
