"""The schemas of the JSON cards in the safetensors metadata of a model file and a filter file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from caabench.errors import InputError
from caabench.storage.schema import Schema, omit_keys


@dataclass(frozen=True)
class ModelCard:
    architecture: str | None
    """A built-in name, never code to import. None for a network from the user's own factory."""
    dataset: str | None = None
    normalize: str = "none"
    image_size: int | None = None
    class_order: str | None = None
    """The order of numbered class directories. None means numeric."""
    channel_count: int | None = None
    class_names: list[str] | None = None
    is_color_invariant: bool = False


@dataclass(frozen=True)
class FilterCard:
    kind: str
    threshold: float
    image_size: list[int]
    network: dict[str, Any] | None = None
    """The constructor arguments of a discriminator."""
    classifier: str | None = None
    """Unless `kind` is a discriminator, the weights fingerprint of the only compatible classifier."""
    response: list[float] | None = None
    """That classifier's output on a test pattern."""


@dataclass(frozen=True)
class CardFormat[Card]:
    metadata_key: str
    version: int
    schema: Schema[Card]
    obsolete_keys: tuple[str, ...] = ()
    """Keys of earlier versions, which are dropped on reading."""

    def build_metadata(self, card: Card) -> dict[str, str]:
        return {self.metadata_key: json.dumps({"format": self.version, **self.schema.encode(card)})}

    def read_from_file(self, path: Path) -> Card | None:
        """Return the card of the safetensors file `path`, or None if it has none."""
        with safe_open(path, "numpy") as file:
            stored = json.loads((file.metadata() or {}).get(self.metadata_key, "null"))
        if stored is None:
            return None
        if stored["format"] > self.version:
            raise InputError(f"{path} was written by a newer caabench; upgrade to read it")
        return self.schema.decode(omit_keys(stored, "format", *self.obsolete_keys))


MODEL_CARD_FORMAT = CardFormat(
    metadata_key="caabench",
    version=3,
    schema=Schema(
        ModelCard,
        architecture="architecture",
        dataset="dataset",
        normalize="normalize",
        image_size="image_size",
        class_order="class_order",
        channel_count="channels",
        class_names="class_names",
        is_color_invariant="color_invariant",
    ),
    obsolete_keys=("clean_accuracy",),  # version 1
)
FILTER_CARD_FORMAT = CardFormat(
    metadata_key="caabench_filter",
    version=2,  # version 1 lacks `has_residual_input` and `pools_scores` in `network`
    schema=Schema(
        FilterCard,
        kind="kind",
        threshold="threshold",
        image_size="image_size",
        network="network",
        classifier="classifier",
        response="response",
    ),
)
