"""Witnesses: the recorded (component, parameter) steps that make one image misclassified."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from caabench.registry.components import COMPONENT_SPECS
from caabench.threats.chains import ThreatModel
from caabench.threats.norms import NORMS

Witness = list[tuple[str, float | Tensor]]

_NOISE_LEVELS = 120
"""The int8 value that represents epsilon. PGD's usual step sizes are multiples of epsilon / 120."""


def round_noise(noise: Tensor, epsilon: float) -> Tensor:
    """Round `noise` to the values that can be stored in one byte each."""
    return _dequantize(_quantize(noise, epsilon), epsilon)


def encode_noise(noise: Tensor, epsilon: float) -> list[bytes]:
    """Encode each row of `noise` as int8 if that is lossless, and as little-endian float32 otherwise."""
    levels = _quantize(noise, epsilon)
    is_lossless = (_dequantize(levels, epsilon) == noise).flatten(1).all(1).tolist()
    return [
        (row_levels if is_lossless[row] else noise[row].cpu().numpy().astype("<f4")).tobytes()
        for row, row_levels in enumerate(levels.cpu().numpy())
    ]


def decode_noise(data: bytes, epsilon: float, shape: torch.Size) -> Tensor:
    if len(data) == shape.numel():
        return _dequantize(torch.tensor(np.frombuffer(data, np.int8)), epsilon).view(shape)
    return torch.tensor(np.frombuffer(data, "<f4")).view(shape)


def _quantize(noise: Tensor, epsilon: float) -> Tensor:
    return (noise * (_NOISE_LEVELS / (epsilon or 1))).round().to(torch.int8)


def _dequantize(levels: Tensor, epsilon: float) -> Tensor:
    # One multiplication and a clamp give identical results on every device.
    return (levels.float() * (epsilon / _NOISE_LEVELS)).clamp(-epsilon, epsilon)


def replay_witnesses(threat: ThreatModel, images: Tensor, witnesses: Sequence[Witness]) -> Tensor:
    """Apply one witness to each of `images`, with the reference operations."""
    index_by_name = {component.name: index for index, component in enumerate(threat.components)}
    chains = threat.create_chains(images)
    for row, witness in enumerate(witnesses):
        for position, (name, parameter) in enumerate(witness):
            chains.order[row, position] = index_by_name[name]
            if isinstance(parameter, Tensor) and chains.noise is not None:
                chains.noise[row] = parameter
            else:
                chains.values[row, index_by_name[name]] = parameter
    return threat.apply(images, chains, exact=True)


def find_violation(threat: ThreatModel, witness: Witness) -> str | None:
    """Return the reason why `witness` is outside the threat model, or None if it is valid."""
    unused_components = {component.name: component for component in threat.components}
    for name, parameter in witness:
        component = unused_components.pop(name, None)
        if component is None:
            return f"{name} is used twice or is not in the suite"
        value = _measure_parameter(name, parameter)
        # An identity at an end of the interval may round to a float32 outside it.
        if not (
            component.low <= value <= component.high or value == float(np.float32(component.spec.identity))
        ):
            return f"{name} leaves its interval"
    return None


def describe_witness(witness: Witness) -> str:
    steps = [
        COMPONENT_SPECS[name].description_template.format(
            _measure_parameter(name, value) * (255 if name == "linf" else 1)
        )
        for name, value in witness
    ]
    return ", then ".join(steps)


def _measure_parameter(name: str, parameter: float | Tensor) -> float:
    """Return a scalar itself, and the norm of noise."""
    if not isinstance(parameter, Tensor):
        return parameter
    return float(
        NORMS[COMPONENT_SPECS[name].norm_order or math.inf].measure(parameter.double().reshape(1, 1, 1, -1))
    )
