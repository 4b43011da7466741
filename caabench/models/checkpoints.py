"""Extracts the state dict from a checkpoint and loads it strictly into a network."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from caabench.errors import InputError, wrap_input_errors
from caabench.models.normalization import Normalization
from caabench.models.safe_pickle import UnpicklingStub, read_pickled_checkpoint

Weights = dict[str, Tensor]

_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
_PRIMARY_NAMES = ("model", "net", "network", "student", "online_model")
_SECONDARY_PATTERN = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher|shadow)(?![a-z])", re.IGNORECASE)
_TOP_LEVEL_KEY = "."
# Buffers that thop and torchstat leave in every layer.
PROFILER_NAMES: tuple[str, ...] = ("total_ops", "total_params", "input_shape", "output_shape")
PROFILER_NAMES += ("parameter_quantity", "inference_memory", "MAdd", "duration", "Flops", "Memory")
_WRAPPER_NAMES = ("module", "_orig_mod")  # added to keys by DataParallel and torch.compile
_NORMALIZATION_NAMES = ("mu", "sigma", "mean", "std")


class StateDictMismatchError(InputError):
    """The keys or shapes of a state dict do not match the network."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: Weights
    normalization: Normalization | None
    notes: list[str]
    key: str
    """The location of `weights` in the file, such as "state_dict". Empty for the top level."""
    requested_prefix: str
    """The part of --weights-key that selects a submodule in `weights`, such as "ema.", or empty."""

    def qualify_key(self, prefix: str) -> str:
        """Return the --weights-key value for the entries of `weights` under `prefix`."""
        return f"{self.key}.{prefix}".strip(".") or _TOP_LEVEL_KEY

    @property
    def title(self) -> str:
        """The file stem, or the directory name for model.safetensors, which every training run writes."""
        return self.path.parent.name if self.path.name == "model.safetensors" else self.path.stem


def read_checkpoint(path: Path, weights_key: str | None = None) -> Checkpoint:
    """Read the state dict that `weights_key` selects, or the default one."""
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    if path.suffix.lower() == ".safetensors":
        with wrap_input_errors(f"{path} is damaged"):
            contents: Any = load_file(path)
    else:
        contents = read_pickled_checkpoint(path)
    if contents is UnpicklingStub:
        raise InputError(
            f"{path} holds a whole pickled model, which cannot be read safely. Save its state_dict"
        )
    state_dicts = _find_state_dicts(contents)
    if not state_dicts:
        raise InputError(f"{path} holds no weights")
    key, prefix, notes = _select_state_dict(path, state_dicts, weights_key)
    weights, statistics = state_dicts[key], state_dicts.get("normalizer", {})  # as in Hsiung et al. (2023)
    if "normalizer.new_mean" in weights and not prefix:  # MadryLab's library, which saves the model twice
        weights, statistics = select_by_prefix(weights, "model."), select_by_prefix(weights, "normalizer.")
    normalization = None
    if {"new_mean", "new_std"} <= statistics.keys():
        mean, std = (statistics[name].flatten().tolist() for name in ("new_mean", "new_std"))
        normalization = Normalization.from_statistics(mean, std)
    return Checkpoint(path, weights, normalization, notes, key, prefix)


def _select_state_dict(
    path: Path, state_dicts: dict[str, Weights], weights_key: str | None
) -> tuple[str, str, list[str]]:
    """Return the key of the state dict, the prefix that `weights_key` selects within it, and notes."""
    sizes = {key: sum(map(Tensor.numel, weights.values())) for key, weights in state_dicts.items()}
    # Small dictionaries hold metrics or the buffers of a loss.
    large_keys = [key for key in sizes if 2 * sizes[key] >= max(sizes.values())]
    usual_keys = [key for name in _STATE_DICT_KEYS for key in state_dicts if key.rpartition(".")[2] == name]
    if weights_key is None:
        names = {key or _TOP_LEVEL_KEY: key for key in large_keys}
        key = usual_keys[0] if usual_keys else names[select_default_key(path, list(names))]
        others = [name for name in names if names[name] != key]
        return key, "", [describe_selection(path, key or _TOP_LEVEL_KEY, others)] if others else []
    requested = strip_wrapper_names(weights_key.strip().replace("/", ".")).strip(".")
    for key in state_dicts:
        if strip_wrapper_names(key) == requested:
            return key, "", []
    for key in dict.fromkeys([*usual_keys, *large_keys]):
        if key.startswith(f"{requested}."):  # such as `ema` for ema.state_dict
            return key, "", []
        prefix = f"{requested}.".removeprefix(f"{key}.")
        if select_by_prefix(state_dicts[key], prefix):
            return key, prefix, []
    choices = [
        f"{key}.{prefix}".strip(".") or _TOP_LEVEL_KEY
        for key in large_keys
        for prefix in dict.fromkeys(["", *(name.partition(".")[0] for name in state_dicts[key])])
    ]
    # One word of a key suffices if it is unambiguous, such as `ema` for state_dict.model_ema.
    matches = [choice for choice in choices if requested in re.split(r"[._]", choice) and choice != requested]
    matches = [match for match in matches if not any(match.startswith(f"{other}.") for other in matches)]
    if len(matches) == 1:
        return _select_state_dict(path, state_dicts, matches[0])
    raise InputError(
        f"{path} has no weights under --weights-key {weights_key}. It has {summarize_keys(choices, 12)}"
    )


def select_default_key(path: Path, keys: list[str]) -> str:
    """Return the key of the trained weights among several sets, rather than an average or a teacher."""
    candidates = [key for key in keys if not _SECONDARY_PATTERN.search(key)] or keys
    candidates = [key for key in candidates if key.rpartition(".")[2] in _PRIMARY_NAMES] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"{path} holds several sets of weights ({summarize_keys(keys, 12)}). "
            f"Select one, as in --weights-key {candidates[0]}"
        )
    return candidates[0]


def describe_selection(path: Path, key: str, other_keys: list[str]) -> str:
    location = "at the top level" if key == _TOP_LEVEL_KEY else f"under {key}"
    return (
        f"{path.name}: the weights {location} are used, not {', '.join(other_keys)}. "
        f"Select others as in --weights-key {other_keys[0]}"
    )


def strip_wrapper_names(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def load_validated_state_dict(
    network: nn.Module, weights: Weights, message: str, optional_names: tuple[str, ...] = ()
) -> None:
    """Load `weights`, or leave `network` unchanged and raise StateDictMismatchError starting with `message`.

    Only counters and keys whose last component is in `optional_names` may be missing.
    """
    expected = {name: tensor for name, tensor in network.state_dict().items() if isinstance(tensor, Tensor)}
    optional_names = (*optional_names, *PROFILER_NAMES, "num_batches_tracked")
    optional_keys = {name for name in expected if name.rpartition(".")[2] in optional_names}
    differences = {
        "missing": [name for name in expected if name not in weights and name not in optional_keys],
        "unexpected": [
            name for name in weights if name not in expected and not name.endswith("num_batches_tracked")
        ],
        "wrong shape": [
            f"{name} {list(weights[name].shape)} (expected {list(tensor.shape)})"
            for name, tensor in expected.items()
            if name in weights
            and weights[name].shape != tensor.shape
            and weights[name].numel() * tensor.numel() != 1
        ],
    }
    descriptions = [f"{kind}: {summarize_keys(names)}" for kind, names in differences.items() if names]
    if descriptions:
        raise StateDictMismatchError(f"{message}; {'; '.join(descriptions)}")
    network.load_state_dict(weights, strict=False)


def summarize_keys(names: list[str], max_count: int = 3) -> str:
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def read_downloaded_file[T](read: Callable[[Path], T], path: Path) -> T:
    try:
        return read(path)
    except InputError as error:
        raise InputError(f"{error}. Delete it to fetch it again") from error


def load_zoo_weights(network: nn.Module, weights: Weights, error_prefix: str) -> None:
    """Load a published checkpoint, ignoring pruning scores and auxiliary networks.

    Normalization buffers may be missing. An unexpected key inside an existing submodule is still an error.
    """
    submodule_names = {name.partition(".")[0] for name in network.state_dict()}
    used_weights = {
        name: tensor
        for name, tensor in weights.items()
        if name.partition(".")[0] in submodule_names and not name.endswith(".scores")
    }
    load_validated_state_dict(network, used_weights, error_prefix, _NORMALIZATION_NAMES)


def select_by_prefix(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _find_state_dicts(contents: object, path: tuple[str, ...] = ()) -> dict[str, Weights]:
    """Return the state dicts in the top three nesting levels, keyed by a path such as `ema.state_dict`."""
    if isinstance(contents, list) and len(contents) == 1:
        contents = contents[0]
    if not isinstance(contents, Mapping) or len(path) > 2:
        return {}
    entries = {key: value for key, value in contents.items() if isinstance(key, str)}
    tensors = {
        strip_wrapper_names(name): value for name, value in entries.items() if isinstance(value, Tensor)
    }
    state_dicts = {".".join(path): tensors} if any(tensor.ndim for tensor in tensors.values()) else {}
    for key, value in entries.items():
        state_dicts |= _find_state_dicts(value, (*path, key))
    return state_dicts
