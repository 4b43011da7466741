"""Converts the images or witnesses of a user's attack to chains, and checks them against the threat model.

The message of each InputError continues "the attack NAME".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caabench.errors import InputError
from caabench.threats.chains import NO_STEP, Chains, ThreatModel

# A result may exceed a bound by float32 rounding only, and is then projected onto it.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-6, 1e-5


class _Violation(Exception):
    """One image's result is outside the threat model."""


def convert_to_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Return `values` as a tensor on the CPU, with their dtype."""
    return values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(values.copy())


def convert_results(threat: ThreatModel, images: Tensor, results: object) -> tuple[Chains, list[str | None]]:
    """Return a chain and a violation for each of `images`. A result with a violation has an empty chain."""
    clean_images = images.cpu()
    chains, violations = threat.create_chains(clean_images), list[str | None]([None] * len(images))
    is_images = isinstance(results, Tensor | np.ndarray)
    entries: Any = _read_images(threat, results, images.shape) if is_images else results
    if not isinstance(entries, list | tuple | Tensor) or len(entries) != len(images):
        actual = f"{len(entries)} items" if isinstance(entries, list | tuple) else type(entries).__name__
        raise InputError(f"must return {len(images)} images or a list of as many witnesses, not {actual}")
    for row, entry in enumerate(entries):
        try:
            witness = _convert_image(threat, clean_images[row], entry) if is_images else entry
            _write_witness(threat, witness, chains, row)
        except _Violation as violation:
            chains.order[row], violations[row] = NO_STEP, str(violation)
    if chains.noise is not None:
        chains.noise = threat.project_noise(chains.noise.to(images.device))
    return chains, violations


def _read_images(threat: ThreatModel, results: Any, shape: torch.Size) -> Tensor:
    if threat.noise_index is None:
        raise InputError(
            "returned images, which can be checked only against a noise bound, but the suite has no noise. "
            'Return witnesses, or register it with suite="linf"'
        )
    if results.shape != shape:
        raise InputError(f"returned shape {tuple(results.shape)} for images of shape {tuple(shape)}")
    images = convert_to_tensor(results)
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise InputError(f"must return floating-point or uint8 images, not {images.dtype}")
    return images / 255 if images.dtype == torch.uint8 else images.float()


def _convert_image(threat: ThreatModel, clean_image: Tensor, image: Tensor) -> list[tuple[str, Tensor]]:
    assert threat.noise_index is not None
    if not bool(((image - 0.5).abs() <= 0.5 + _ABSOLUTE_TOLERANCE).all()):
        raise _Violation(f"its pixels range from {image.min():g} to {image.max():g}, outside 0 to 1")
    return [(threat.components[threat.noise_index].name, image - clean_image)]


def _write_witness(threat: ThreatModel, witness: object, chains: Chains, row: int) -> None:
    """Write `witness` to `chains[row]`, or raise _Violation. The caller projects the noise."""
    names = [component.name for component in threat.components]
    for position, (name, value) in enumerate(_read_steps(witness)):
        if name not in names:
            raise _Violation(f"{name[:40]} is not in the suite")
        if (index := names.index(name)) in chains.order[row]:
            raise _Violation(f"{name} is used twice")
        component = threat.components[index]
        if component.is_per_pixel:
            assert chains.noise is not None
            chains.noise[row] = noise = _read_parameter(name, value, chains.noise.shape[1:])
            magnitude = float(threat.norm.measure(noise[None]))
            description = f"the {name} norm of its noise is {magnitude:g}, above epsilon {component.high:g}"
        else:
            magnitude = float(_read_parameter(name, value, torch.Size()))
            description = f"{name} is {magnitude:g}, outside {component.low:g} to {component.high:g}"
        tolerance = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * max(abs(component.low), abs(component.high))
        if not component.low - tolerance <= magnitude <= component.high + tolerance:
            raise _Violation(description)
        chains.order[row, position] = index
        if not component.is_per_pixel:
            chains.values[row, index] = np.clip(magnitude, threat.low[index], threat.high[index])


def _read_steps(witness: object) -> Sequence[tuple[str, object]]:
    if witness is None:
        return ()
    if isinstance(witness, list | tuple) and all(
        isinstance(step, list | tuple) and len(step) == 2 and isinstance(step[0], str) for step in witness
    ):
        return witness
    raise InputError(
        "must return one tensor of images, or for each image None or a list of (component, value) pairs, "
        f"but returned an item of type {type(witness).__name__}"
    )


def _read_parameter(name: str, value: object, shape: torch.Size) -> Tensor:
    """Return `value` as a float64 tensor of `shape`. It may have a leading dimension of 1."""
    parameter = value.detach().cpu() if isinstance(value, Tensor) else np.asarray(value)
    is_numeric = isinstance(parameter, Tensor) or parameter.dtype.kind in "fiu"
    if not is_numeric or parameter.shape not in (shape, (1, *shape)):
        expected = f"noise of shape {tuple(shape)}" if shape else "a number"
        actual = f"shape {tuple(parameter.shape)}" if is_numeric else type(value).__name__
        raise InputError(f"must give {expected} for {name}, not {actual}")
    return convert_to_tensor(parameter).double().reshape(shape)
