"""Selects a network's weights in a state dict that also holds wrappers, losses or other copies of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from caabench.errors import InputError
from caabench.models.checkpoints import (
    PROFILER_NAMES,
    Checkpoint,
    Weights,
    describe_selection,
    load_validated_state_dict,
    select_by_prefix,
    select_default_key,
    strip_wrapper_names,
    summarize_keys,
)
from caabench.models.color_invariance import BUFFER_NAME as COLOR_INVARIANT_BUFFER
from caabench.models.model import Model
from caabench.models.normalization import Normalization

KeyMapper = Callable[[str], str]

# Words in the keys of training state, which cannot affect a prediction.
_TRAINING_STATE_PATTERN = re.compile(
    r"(?<![a-z])(loss(es)?|criteri(on|a)|metrics?|acc(uracy)?|f1|auroc|confmat|aux(logits)?|teacher|ema|swa|avg"
    r"|averaged?|b?ce|xent|nll|focal|cross_?entropy|(class|pos)_weights?)(?![a-z])",
    re.IGNORECASE,
)
_STATISTIC_PATTERN = re.compile(
    r"(?P<owner>(.*\.)?)_?((new|norm|normalize|normalization|image|img|imagenet|pixel|input|data|dataset|rgb)_)?"
    r"((?P<mean>means?|mu)|stds?|stdev|sds?|sigma)_?",
    re.IGNORECASE,
)
_MAX_REPORTED_KEYS = 8


@dataclass(frozen=True)
class WeightSelection:
    weights: Weights
    """Keyed as in the network's state dict."""
    normalization: Normalization | None
    """None if the file stores none. Even a stored mean 0 and std 1 overrides the architecture's default."""
    is_color_invariant: bool
    notes: list[str]
    unexplained_keys: list[str]
    """Keys outside `weights` that may belong to layers which the network lacks."""
    key: str
    """The --weights-key value that selects `weights`."""

    def configure_model(self, model: Model) -> None:
        """Give `model` the input layers that the checkpoint stores, and the notes."""
        model.set_stored_normalization(self.normalization)
        model.is_color_invariant = self.is_color_invariant
        model.notes += self.notes

    def load_into(self, network: nn.Module, message: str) -> None:
        """Load the weights strictly, or raise an InputError that starts with `message`."""
        load_validated_state_dict(network, self.weights, message)
        if self.unexplained_keys:
            raise InputError(
                f"{message}; it also holds {summarize_keys(self.unexplained_keys)}, which may affect the "
                f"prediction. Give a factory that builds those layers, or ignore them with "
                f"--weights-key {self.key}"
            )


def select_weights(checkpoint: Checkpoint, network: nn.Module, map_key: KeyMapper = str) -> WeightSelection:
    """Return the entries of `checkpoint` under the key prefix that best matches `network`."""
    stored = {name: tensor for name, tensor in checkpoint.weights.items() if not _is_profiler_key(name)}
    requested_prefix = checkpoint.requested_prefix
    prefixes = _find_best_prefixes(stored, network, map_key, requested_prefix)
    keys = {checkpoint.qualify_key(prefix): prefix for prefix in prefixes}
    key = select_default_key(checkpoint.path, list(keys))
    prefix, other_keys = keys[key], [other for other in keys if other != key]
    copy_prefixes = tuple(keys[other] for other in other_keys)
    nested_copy_prefixes = tuple(other for other in copy_prefixes if other.startswith(prefix))
    network_roots = {map_key(strip_wrapper_names(name)).partition(".")[0] for name in network.state_dict()}

    def is_outside(name: str, tensor: Tensor) -> bool:
        """Under `prefix`, only recognized keys are outside the network, such as `n_averaged`."""
        if not name.startswith(prefix):
            return True
        relative_name = name.removeprefix(prefix)
        return map_key(relative_name).partition(".")[0] not in network_roots and bool(
            name.startswith(nested_copy_prefixes)
            or _is_training_state(relative_name)
            or _match_statistic(name, tensor)
            or name.endswith(COLOR_INVARIANT_BUFFER)
        )

    outside = {name: tensor for name, tensor in stored.items() if is_outside(name, tensor)}
    inside = {name: tensor for name, tensor in stored.items() if name not in outside}
    weights = _rename_keys(select_by_prefix(inside, prefix), network, map_key)
    normalization, statistic_keys = _find_normalization(checkpoint, outside, prefix)
    ignored_keys = [
        name
        for name in outside
        if name not in statistic_keys and not any(name.startswith(other) for other in copy_prefixes if other)
    ]
    unexplained_keys = [
        name
        for name in ignored_keys
        if not (requested_prefix or "" in copy_prefixes) and _may_affect_prediction(name, outside[name])
    ]
    layer_keys = [name for name in ignored_keys if name.endswith(COLOR_INVARIANT_BUFFER)]
    ignored_keys = [name for name in ignored_keys if name not in layer_keys]
    ignored_keys += [name for name in checkpoint.weights if name not in stored]
    notes = [describe_selection(checkpoint.path, key, other_keys)] if other_keys else []
    summary = summarize_keys(ignored_keys, _MAX_REPORTED_KEYS)
    if ignored_keys and requested_prefix:
        notes.append(f"{checkpoint.path.name}: the weights under {key} are used; ignored keys: {summary}.")
    elif ignored_keys:
        notes.append(f"{checkpoint.path.name}: ignored keys outside the network: {summary}.")
    if statistic_keys:
        notes.append(f"{checkpoint.path.name} stores its normalization in {' and '.join(statistic_keys)}.")
    if layer_keys:
        notes.append(f"{checkpoint.path.name} stores the color-invariant layer, which is applied.")
    return WeightSelection(
        weights, normalization or checkpoint.normalization, bool(layer_keys), notes, unexplained_keys, key
    )


def match_state_dict_keys(weights: Weights, network: nn.Module) -> Weights:
    """Return the entries under the best prefix, keyed as in `network`, and discard the others."""
    return _rename_keys(
        select_by_prefix(weights, _find_best_prefixes(weights, network, str)[0]), network, str
    )


def _rename_keys(weights: Weights, network: nn.Module, map_key: KeyMapper) -> Weights:
    network_keys = {map_key(strip_wrapper_names(name)): name for name in network.state_dict()}
    return {network_keys.get(map_key(name), name): tensor for name, tensor in weights.items()}


def _find_best_prefixes(
    weights: Weights, network: nn.Module, map_key: KeyMapper, required_prefix: str = ""
) -> list[str]:
    """Return the key prefixes, such as "model.", whose entries differ least from the network's."""
    shapes = {
        map_key(strip_wrapper_names(name)): tensor.shape
        for name, tensor in network.state_dict().items()
        if isinstance(tensor, Tensor)
    }
    scores: dict[str, int] = {}  # for each prefix, its matching names plus its matching shapes
    for name, tensor in weights.items():
        for prefix in _list_prefixes(name):
            shape = shapes.get(map_key(name.removeprefix(prefix)))
            if shape is not None and prefix.startswith(required_prefix):
                scores[prefix] = scores.get(prefix, 0) + 1 + (shape == tensor.shape)
    best_score = max(scores.values(), default=0)
    prefixes = sorted(prefix for prefix, score in scores.items() if score == best_score) or [required_prefix]
    # A deeper network, such as a teacher, may contain every key. Entries of other candidates do not count.
    sizes = {
        prefix: sum(
            max((other for other in prefixes if name.startswith(other)), key=len) == prefix
            for name in weights
            if name.startswith(prefix) and not _is_training_state(name.removeprefix(prefix))
        )
        for prefix in prefixes
    }
    prefixes = [prefix for prefix in prefixes if sizes[prefix] == min(sizes.values())]
    is_complete = shapes.keys() - {map_key(name) for name in select_by_prefix(weights, prefixes[0])} <= {
        name for name in shapes if name.endswith("num_batches_tracked")
    }
    return prefixes if is_complete else prefixes[:1]


def _list_prefixes(name: str) -> set[str]:
    return {"", *(name[: match.end()] for match in re.finditer(r"\.", name))}


def _is_profiler_key(name: str) -> bool:
    return name.rpartition(".")[2] in PROFILER_NAMES


def _is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE_PATTERN.search(name))


def _match_statistic(name: str, tensor: Tensor) -> re.Match[str] | None:
    return _STATISTIC_PATTERN.fullmatch(name) if tensor.numel() in (1, 3) else None


def _may_affect_prediction(name: str, tensor: Tensor) -> bool:
    """Return whether an entry resembles a layer's parameter or part of a normalization.

    A one-dimensional `weight` alone does not: a loss stores its class weights under that name.
    """
    is_parameter = tensor.is_floating_point() and tensor.ndim > 1
    return not _is_training_state(name) and (
        is_parameter or bool(re.search(r"bias|mean|std|norm", name, re.IGNORECASE))
    )


def _find_normalization(
    checkpoint: Checkpoint, outside: Weights, prefix: str
) -> tuple[Normalization | None, list[str]]:
    """Return the normalization of the wrapper nearest to `prefix`, and the keys of its mean and std."""
    keys_by_owner: dict[str, list[tuple[bool, str]]] = {}
    for name, tensor in outside.items():
        match = _match_statistic(name, tensor)
        # Training state counts only if it is the selected network's own wrapper, as in `ema.mean`.
        if match and (not _is_training_state(name) or name.partition(".")[0] == prefix.partition(".")[0]):
            keys_by_owner.setdefault(match["owner"], []).append((match["mean"] is None, name))
    if not keys_by_owner:
        return None, []
    depths = {owner: len(_list_prefixes(owner) & _list_prefixes(prefix)) for owner in keys_by_owner}
    entries = sorted(
        entry
        for owner, owner_keys in keys_by_owner.items()
        if depths[owner] == max(depths.values())
        for entry in owner_keys
    )
    keys = [name for _, name in entries]
    if [is_std for is_std, _ in entries] != [False, True]:
        raise InputError(
            f"{checkpoint.path} stores {', '.join(keys)} beside the network, which is not one mean and one "
            "std. Give a factory that builds the network with its normalization"
        )
    mean, std = (outside[name].flatten().tolist() for name in keys)
    return Normalization.from_statistics(mean, std), keys
