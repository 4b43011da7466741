"""Reads and writes filter files: safetensors weights, with metadata (`FilterCard`) on the scorer."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from caabench.errors import InputError, resolve_name, validate_int_range, wrap_input_errors
from caabench.filters.filter import Filter
from caabench.filters.scorers import Discriminator, KernelDensity, PerClass, remove_last_layer
from caabench.models.binary import adapt_binary_output
from caabench.models.callables import convert_to_module
from caabench.models.checkpoints import load_validated_state_dict
from caabench.models.fingerprints import compute_module_response, compute_weights_fingerprint
from caabench.models.model_file import write_weights
from caabench.models.module_state import preserve_module_state
from caabench.runtime.arrays import are_responses_close
from caabench.runtime.devices import fork_random_state
from caabench.runtime.files import PathLike, get_absolute_path, resolve_builtin_name
from caabench.storage.cards import FILTER_CARD_FORMAT, FilterCard

KINDS = ("discriminator", "kde", "per-class")
BUNDLED = {
    "cifar10": "a discriminator for CIFAR-10",
    "cifar10-v1": "the earlier cifar10, for the runs that used it",
    "demo": "a discriminator for the synthetic road signs",
}
# Maps the name and weights fingerprint that a run recorded to the present name of that bundled filter.
_RENAMED = {("cifar10", "e7fbbd1c096d0f68d9d29d23ac9a1e323f17383634410471f2263a6eb486c338"): "cifar10-v1"}
_MAX_LAYERS = 100

FilterInput = Filter | PathLike


def write_filter_file(path: Path, scorer: nn.Module, card: FilterCard) -> None:
    # The hidden layers of a kde filter belong to the classifier, which is supplied on loading.
    weights = {name: value for name, value in scorer.state_dict().items() if not name.startswith("hidden.")}
    write_weights(path, weights, FILTER_CARD_FORMAT.build_metadata(card))


def load_filter(filter: FilterInput, classifier: Callable[[Tensor], object] | None = None) -> Filter:
    """Load a bundled filter, a filter file, or an output directory of `train-filter`.

    A kde or per-class filter needs the `classifier` that it was trained for, including its normalization.
    """
    classifier = None if classifier is None else convert_to_module(classifier)
    if isinstance(filter, Filter):
        if filter.validate_classifier and classifier is not None:
            filter.validate_classifier(classifier)
        return filter
    if not isinstance(filter, str | os.PathLike):
        raise InputError(
            f"the filter must be a caabench.Filter, a name or a path, not {type(filter).__name__}"
        )
    path, name, spec = _resolve_filter_path(filter)
    with wrap_input_errors(f"{path} is damaged, or is not a filter file"), fork_random_state(0):
        if (card := FILTER_CARD_FORMAT.read_from_file(path)) is None:
            raise InputError(f"{path} is not a filter file. `caabench train-filter` writes one")
        scorer = _build_scorer(card, load_file(path), classifier, path)
        height, width = card.image_size
        validator = partial(_match_classifier, card, path) if card.classifier else None
        return Filter(scorer.eval(), card.threshold, name, (height, width), {"filter": spec}, validator)


def resolve_renamed_filter(filter: FilterInput, fingerprint: str) -> FilterInput:
    """Return the present name of a bundled filter that had this name and `fingerprint`, else `filter`."""
    return _RENAMED.get((filter, fingerprint), filter) if isinstance(filter, str) else filter


def _resolve_filter_path(filter: PathLike) -> tuple[Path, str, str]:
    if name := resolve_builtin_name(filter, BUNDLED, "filter"):
        if Path(name, "filter.safetensors").exists():
            raise InputError(
                f"{name} is both a bundled filter and a directory. Write ./{name} for yours, or rename it"
            )
        return Path(__file__).with_name(f"{name}.safetensors"), name, name
    if (path := get_absolute_path(filter)).is_dir():
        path /= "filter.safetensors"
    if not path.is_file():
        raise InputError(f"there is no filter file {path}")
    return path, path.parent.name if path.name == "filter.safetensors" else path.stem, str(path)


def _build_scorer(
    card: FilterCard, weights: dict[str, Tensor], classifier: nn.Module | None, path: Path
) -> nn.Module:
    device = _get_device(classifier)
    if (kind := resolve_name(card.kind, KINDS, "kind of filter")) == "discriminator":
        architecture = card.network or {}
        validate_int_range(
            f"the number of layers in {path}",
            len(architecture["widths"]) * architecture["depth"],
            1,
            _MAX_LAYERS,
        )
        with torch.device("meta"):  # so that the sizes in the card allocate no memory
            scorer: nn.Module = Discriminator(**architecture)
        scorer.load_state_dict(weights, assign=True)
        return scorer.to(device)
    if classifier is None:
        raise InputError(f"{path} is a {kind} filter, which needs the classifier that it was trained for")
    channel_count = _match_classifier(card, path, classifier)
    with preserve_module_state(classifier, device) as network:
        sample = torch.rand(2, channel_count, *card.image_size, device=device)
        network = adapt_binary_output(network, sample)
        if kind == "kde":
            return KernelDensity(remove_last_layer(network, sample), **weights).to(device)
        scorer = PerClass(network)
    load_validated_state_dict(scorer, weights, f"{path} is damaged")
    return scorer


def _match_classifier(card: FilterCard, path: Path, classifier: nn.Module) -> int:
    """Return the channel count at which `classifier` reproduces `card.response`, or raise InputError."""
    with preserve_module_state(classifier, device := _get_device(classifier)) as network:
        has_same_weights = compute_weights_fingerprint(network) == card.classifier
        for channel_count in (3, 1) if has_same_weights else ():
            sample = torch.empty(1, channel_count, *card.image_size, device=device)
            with suppress(InputError), wrap_input_errors("the classifier rejects this channel count"):
                if are_responses_close(card.response or [], compute_module_response(network, sample)):
                    return channel_count
    raise InputError(
        f"{path} is a {card.kind} filter for another classifier. Train one for this model with "
        f"`caabench train-filter --kind {card.kind}`"
    )


def _get_device(classifier: nn.Module | None) -> torch.device:
    return next(classifier.parameters() if classifier is not None else iter(()), torch.empty(0)).device
