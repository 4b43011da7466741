"""The schema of run.json: the inputs and options of the latest command on a run directory.

Format 1 lacks `filter` and each attack's `knows_filter`. Format 2 lacks `surrogate_gradient`, the model's
`class_names`, the data's `channels`, `components`, `attack_plugins` and `index` (see `run_index`). Missing
keys take the records' defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from caabench.registry.attacks import CURVE, FINGERPRINT_SETTING
from caabench.registry.components import COMPONENT_SPECS, ComponentSpec, get_noise_component
from caabench.runtime.arrays import IntArray
from caabench.storage.component_record import COMPONENTS_KEY, ComponentRecord, find_component_conflict
from caabench.storage.schema import Key, Schema, omit_keys

RUN_FORMAT = 3


@dataclass(frozen=True)
class ModelRecord:
    name: str
    fingerprint: str
    """SHA-256 of the weights and buffers."""
    response: list[float]
    """The model's output on a fixed test pattern, which distinguishes networks that share their weights."""
    classes: int
    source: dict[str, Any]
    """The options needed to reload the model. Empty for a model that was passed as an object."""
    class_names: list[str] | None = None
    """The name of each class by output index, if the model or the data has names."""

    def get_class_name(self, index: int) -> str:
        return self.class_names[index] if self.class_names else str(index)


@dataclass(frozen=True)
class DataRecord:
    name: str
    fingerprint: str
    benchmark: str | None
    image_size: list[int]
    source: dict[str, Any]
    channel_count: int = 3
    """The channels of the images that the model receives and the attacks perturb."""


@dataclass(frozen=True)
class FilterRecord:
    name: str
    fingerprint: str
    """SHA-256 of the scorer's weights and buffers."""
    response: list[float]
    threshold: float
    source: dict[str, Any]


@dataclass(frozen=True)
class AttackSpec:
    """One attack on one suite, with everything that determines its results."""

    suite: str
    attack: str
    components: list[str]
    revision: int
    settings: dict[str, Any]
    """The settings that apply to the attack. None selects the attack's default."""
    departure: str | None = None
    """How the attack had to differ from its published form."""
    is_filter_aware: bool = False
    """Whether there was a filter, and the attack optimized against it."""
    is_group_member: bool = field(default=False, compare=False)
    """Whether the suite was requested through a group. It is not stored."""

    @property
    def key(self) -> tuple[str, str]:
        return self.suite, self.attack

    @property
    def is_curve(self) -> bool:
        return self.attack == CURVE

    @property
    def command(self) -> str:
        """The command that runs the attack."""
        return "caabench curve" if self.is_curve else "caabench evaluate"

    @property
    def max_scale(self) -> float:
        """The scale of the manifest's intervals that bounds the witnesses and encodes their noise."""
        return float(self.settings["max_scale"]) if self.is_curve else 1.0

    def find_conflict(self, other: "AttackSpec") -> str | None:
        """Describe how two specs with the same attack name differ, if they do."""
        if self.revision != other.revision:
            return f"another revision of the attack {self.attack} ({self.revision}, against {other.revision})"
        if self.settings.get(FINGERPRINT_SETTING) != other.settings.get(FINGERPRINT_SETTING):
            return f"other code or images for the attack {self.attack}"
        for name, value in self.settings.items():
            if other.settings.get(name) != value:
                return f"another --{name.replace('_', '-')} ({'the default' if value is None else value})"
        return None if self.departure == other.departure else f"another form of {self.attack}"


@dataclass(frozen=True)
class Manifest:
    model: ModelRecord
    data: DataRecord
    epsilon: str
    """As the user typed it. Its value is in `intervals`."""
    intervals: dict[str, list[float]]
    """For the paper's components, and for any other that an attack spec has."""
    custom_intervals: list[str]
    """The scalar components whose intervals are not the defaults."""
    precision: str
    attack_specs: list[AttackSpec]
    seeds: list[int]
    image_ranges: list[list[int]]
    masks_gradients: bool
    notes: list[str]
    environment: dict[str, Any]
    earlier_attack_specs: list[AttackSpec] = field(default_factory=list)
    """The attack specs of earlier commands on the same directory, whose outcomes are still stored."""
    filter: FilterRecord | None = None
    surrogate_gradient: str | None = None
    """The surrogate that the attacks used in place of the model's gradient, if any."""
    components: dict[str, ComponentRecord] = field(default_factory=dict)
    """The components in `intervals` that are not built in."""
    attack_plugins: dict[str, str] = field(default_factory=dict)
    """By attack name, the --plugin that registered it."""
    directory: Path | None = field(default=None, compare=False)
    """The run directory that this was read from. It is not stored."""

    def to_dict(self) -> dict[str, Any]:
        return {"format": RUN_FORMAT, **_MANIFEST_SCHEMA.encode(self)}

    @property
    def all_attack_specs(self) -> list[AttackSpec]:
        return [*self.earlier_attack_specs, *self.attack_specs]

    @property
    def backend(self) -> str:
        return format_backend(self.environment)

    @property
    def image_ids(self) -> IntArray:
        return np.concatenate([np.arange(start, stop) for start, stop in self.image_ranges])

    @property
    def noise_component(self) -> str:
        """The component that `epsilon` bounds. With l2, the interval of linf is its unused default."""
        return get_noise_component(self.intervals)

    @property
    def epsilon_suffix(self) -> str:
        return " (ℓ2)" if self.noise_component == "l2" else ""

    @property
    def intervals_text(self) -> str:
        """The custom intervals, in the syntax of --interval."""
        return " ".join(map(self.format_interval, self.custom_intervals))

    @property
    def bounds_text(self) -> str:
        return ", ".join(filter(None, (f"epsilon {self.epsilon}{self.epsilon_suffix}", self.intervals_text)))

    def format_interval(self, name: str) -> str:
        return "{}={:g}:{:g}".format(name, *self.intervals[name])

    def get_component_spec(self, name: str) -> ComponentSpec:
        """Return the metadata of a component of this run, which need not be registered."""
        record = self.components.get(name)
        return record.to_spec(name, self.intervals[name]) if record else COMPONENT_SPECS[name]

    def inherit_extensions(self, earlier: "Manifest") -> "Manifest":
        """Add the intervals, components and plugins that only the attack specs of `earlier` need."""
        return replace(
            self,
            intervals=earlier.intervals | self.intervals,
            custom_intervals=self.custom_intervals
            + [n for n in earlier.custom_intervals if n not in self.intervals],
            components=earlier.components | self.components,
            attack_plugins=earlier.attack_plugins | self.attack_plugins,
        )

    def select_outcomes(self, outcomes: pd.DataFrame) -> pd.DataFrame:
        """Select the rows of this manifest's attack specs, images and seeds."""
        keys = pd.MultiIndex.from_frame(outcomes[["suite", "attack"]])
        return outcomes[
            keys.isin([spec.key for spec in self.attack_specs])
            & outcomes.image.isin(self.image_ids)
            & outcomes.seed.isin(self.seeds)
        ]

    def get_complete_specs(self, outcomes: pd.DataFrame) -> list[AttackSpec]:
        """Return the attack specs, including earlier ones, that have a row for each image and seed."""
        counts = (
            replace(self, attack_specs=self.all_attack_specs)
            .select_outcomes(outcomes)
            .groupby(["suite", "attack"])
            .size()
        )
        expected_count = len(self.image_ids) * len(self.seeds)
        return [spec for spec in self.all_attack_specs if counts.get(spec.key) == expected_count]

    def find_newer_revisions(self, other: "Manifest") -> dict[str, int]:
        """Return, by attack name, the revisions that `other` requests and that exceed this manifest's."""
        revisions = {spec.attack: spec.revision for spec in self.all_attack_specs}
        return {
            spec.attack: spec.revision
            for spec in other.attack_specs
            if spec.revision > revisions.get(spec.attack, spec.revision)
        }

    def replace_revisions(self, revisions: Mapping[str, int]) -> "Manifest":
        latest, earlier = (
            [replace(spec, revision=revisions.get(spec.attack, spec.revision)) for spec in specs]
            for specs in (self.attack_specs, self.earlier_attack_specs)
        )
        return replace(self, attack_specs=latest, earlier_attack_specs=earlier)

    def find_conflict(self, other: "Manifest") -> str | None:
        """Describe why the outcomes of the two manifests cannot share a directory, if there is a reason.

        The outputs of the model and the filter are compared separately, in `evaluation.staleness`.
        """
        if (self.model.fingerprint, self.model.classes) != (other.model.fingerprint, other.model.classes):
            return "another model"
        if (self.data.fingerprint, self.data.image_size) != (other.data.fingerprint, other.data.image_size):
            return "another data set"
        if self.data.channel_count != other.data.channel_count:
            return f"another channel count ({self.data.channel_count})"
        if _get_filter_identity(self.filter) != _get_filter_identity(other.filter):
            return f"another filter ({self.filter.name})" if self.filter else "no filter"
        if (self.surrogate_gradient is None) != (other.surrogate_gradient is None):
            return (
                f"a surrogate gradient ({self.surrogate_gradient})"
                if self.surrogate_gradient
                else "no surrogate for the masked gradients"
            )
        if self.precision != other.precision:
            return f"another --precision ({self.precision})"
        if self.noise_component != other.noise_component:
            return f"another kind of noise ({self.noise_component})"
        specs_by_attack = {spec.attack: spec for spec in other.attack_specs}
        conflicts = (
            spec.find_conflict(specs_by_attack.get(spec.attack, spec)) for spec in self.all_attack_specs
        )
        return (
            self.find_interval_conflict(other.intervals)
            or find_component_conflict(self.components, other.components)
            or next(filter(None, conflicts), None)
        )

    def find_interval_conflict(self, intervals: Mapping[str, list[float]]) -> str | None:
        for name, interval in self.intervals.items():
            if intervals.get(name, interval) != interval:
                is_noise = name == self.noise_component
                return f"another epsilon ({self.epsilon})" if is_noise else f"another {name} interval"
        return None


_MODEL_SCHEMA = Schema(
    ModelRecord,
    name="name",
    fingerprint="fingerprint",
    response="response",
    classes="classes",
    source="source",
    class_names="class_names",
)
_DATA_SCHEMA = Schema(
    DataRecord,
    name="name",
    fingerprint="fingerprint",
    benchmark="benchmark",
    image_size="image_size",
    source="source",
    channel_count="channels",
)
_FILTER_SCHEMA = Schema(
    FilterRecord,
    name="name",
    fingerprint="fingerprint",
    response="response",
    threshold="threshold",
    source="source",
)
ATTACK_SPEC_SCHEMA = Schema(
    AttackSpec,
    suite="suite",
    attack="attack",
    components="components",
    revision="revision",
    settings="settings",
    departure="departure",
    is_filter_aware="knows_filter",
)
_MANIFEST_SCHEMA = Schema(
    Manifest,
    model=_MODEL_SCHEMA.nest_record("model"),
    data=_DATA_SCHEMA.nest_record("data"),
    epsilon="epsilon",
    intervals="intervals",
    custom_intervals="custom_intervals",
    precision="precision",
    attack_specs=ATTACK_SPEC_SCHEMA.nest_list("cells"),
    seeds="seeds",
    image_ranges="image_ranges",
    masks_gradients="masks_gradients",
    notes="notes",
    environment="environment",
    earlier_attack_specs=ATTACK_SPEC_SCHEMA.nest_list("earlier_cells"),
    filter=Key(
        "filter",
        lambda record: record and _FILTER_SCHEMA.encode(record),
        lambda stored: stored and _FILTER_SCHEMA.decode(stored),
    ),
    surrogate_gradient="surrogate_gradient",
    components=COMPONENTS_KEY,
    attack_plugins="attack_plugins",
)


def decode_manifest(run_json: dict[str, Any]) -> Manifest:
    return _MANIFEST_SCHEMA.decode(omit_keys(run_json, "format", "index"))


def _get_filter_identity(record: FilterRecord | None) -> tuple[str, float] | None:
    return (record.fingerprint, record.threshold) if record else None


def format_backend(environment: Mapping[str, Any]) -> str:
    return f"{environment['device']}, torch {environment['torch']}"


def to_ranges(ids: IntArray) -> list[list[int]]:
    """Return the half-open ranges that contain exactly `ids`."""
    ordered = np.sort(ids)
    contiguous_blocks = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
    return [[int(block[0]), int(block[-1]) + 1] for block in contiguous_blocks]
