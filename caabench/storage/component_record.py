"""What a run or a baseline stores about a component that the user registered."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from caabench.registry.components import ComponentSpec
from caabench.runtime.arrays import are_responses_close
from caabench.storage.schema import Key, Schema


@dataclass(frozen=True)
class ComponentRecord:
    """Enough to report on the component without its code, and to detect a change in that code."""

    identity: float
    valid_range: tuple[float, float]
    period: float
    has_gradient: bool
    response: list[float]
    """Statistics of its effect on a fixed test image, along the run's interval."""
    plugin: str | None
    """The --plugin that registered it. None if it was registered from Python."""

    @property
    def checksum(self) -> str:
        """A hash of `response`, which is rounded so that the hash is hardware-independent."""
        return f"{zlib.crc32(str([round(1e4 * value) for value in self.response]).encode()):08x}"

    def to_spec(self, name: str, interval: list[float]) -> ComponentSpec:
        low, high = interval
        return ComponentSpec(
            name, "", (low, high), self.valid_range, identity=self.identity, period=self.period
        )


def find_component_conflict(
    records: Mapping[str, ComponentRecord], others: Mapping[str, ComponentRecord]
) -> str | None:
    """Describe the first component that both mappings have, but with different behavior."""
    for name in filter(others.__contains__, records):
        first, second = records[name], others[name]
        if first.identity != second.identity or not are_responses_close(
            first.response, second.response, 1e-6
        ):
            return f"another definition of the component {name}"
    return None


def _encode_limit(limit: float) -> float | None:
    return limit if math.isfinite(limit) else None  # JSON has no infinity


def _decode_range(stored: list[float | None]) -> tuple[float, float]:
    minimum, maximum = stored
    return -math.inf if minimum is None else minimum, math.inf if maximum is None else maximum


_SCHEMA = Schema(
    ComponentRecord,
    identity="identity",
    valid_range=Key("valid_range", lambda limits: [*map(_encode_limit, limits)], _decode_range),
    period=Key("period", _encode_limit, lambda period: period or math.inf),
    has_gradient="has_gradient",
    response="response",
    plugin="plugin",
)
COMPONENTS_KEY = Key(
    "components",
    lambda records: {name: _SCHEMA.encode(record) for name, record in records.items()},
    lambda stored: {name: _SCHEMA.decode(record) for name, record in stored.items()},
)
