"""The part of run.json that accumulates over commands: requests, file digests and output probes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from caabench.storage.manifest import RUN_FORMAT, AttackSpec, Manifest, to_ranges
from caabench.storage.schema import Key, Schema

FIRST_INDEXED_FORMAT = 3


@dataclass(frozen=True)
class Request:
    """The attack specs, seeds and images that one command requested."""

    attack_specs: list[list[str]]
    """Pairs of suite and attack."""
    seeds: list[int]
    image_ranges: list[list[int]]
    backend: str
    """Device and torch version, which determine rounding and random number streams."""
    format: int = RUN_FORMAT
    """The run format of the release that ran the command."""
    is_finished: bool = field(default=False, compare=False)

    @classmethod
    def from_manifest(cls, manifest: Manifest, *, is_finished: bool) -> "Request":
        keys = [list(spec.key) for spec in manifest.attack_specs]
        return cls(keys, manifest.seeds, manifest.image_ranges, manifest.backend, is_finished=is_finished)

    def restrict_manifest(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with this request's attack specs, seeds and images."""
        return replace(
            manifest,
            attack_specs=[spec for spec in manifest.all_attack_specs if list(spec.key) in self.attack_specs],
            earlier_attack_specs=[
                spec for spec in manifest.all_attack_specs if list(spec.key) not in self.attack_specs
            ],
            seeds=self.seeds,
            image_ranges=self.image_ranges,
        )


@dataclass(frozen=True)
class OutputProbe:
    """A network's outputs on clean and perturbed images of the run. Errors are absolute."""

    image_ids: list[int]
    sketches: str
    """Base64 of little-endian float32, with shape (perturbations, images, `sketch_outputs` width)."""
    input_error: float
    """The largest change of an output when the input changes by rounding."""
    batch_error: float
    """The largest change of an output with the batch size."""
    sampling_error: float
    """The largest change of a randomised model's mean output with the seed."""


@dataclass(frozen=True)
class RunIndex:
    requests: list[Request] = field(default_factory=list)
    """Oldest first."""
    outcome_digests: dict[str, str] | None = None
    """SHA-256 by file name, in the order of writing. None before format 3."""
    output_probes: dict[str, OutputProbe] = field(default_factory=dict)
    """For "model" and "filter". Empty before format 3."""

    def add_request(self, request: Request) -> "RunIndex":
        """Return a copy with `request` added. A repeated request keeps its position and stays finished."""
        if request not in self.requests:
            return replace(self, requests=[*self.requests, request])
        requests = [request if old == request and not old.is_finished else old for old in self.requests]
        return replace(self, requests=requests)

    def remove_attacks(self, attacks: Collection[str]) -> "RunIndex":
        """Return a copy whose requests do not include `attacks`."""
        requests = [
            replace(request, attack_specs=keys)
            for request in self.requests
            if (keys := [key for key in request.attack_specs if key[1] not in attacks])
        ]
        return replace(self, requests=requests)


_REQUEST_SCHEMA = Schema(
    Request,
    attack_specs="cells",
    seeds="seeds",
    image_ranges="image_ranges",
    backend="backend",
    format="format",
    is_finished="is_finished",
)
_PROBE_SCHEMA = Schema(
    OutputProbe,
    image_ids="image_ids",
    sketches="sketches",
    input_error="input_error",
    batch_error="batch_error",
    sampling_error="sampling_error",
)
INDEX_SCHEMA = Schema(
    RunIndex,
    requests=_REQUEST_SCHEMA.nest_list("requests"),
    outcome_digests=Key("outcome_digests", decode=dict),
    output_probes=Key(
        "output_probes",
        lambda probes: {name: _PROBE_SCHEMA.encode(probe) for name, probe in probes.items()},
        lambda probes: {name: _PROBE_SCHEMA.decode(probe) for name, probe in probes.items()},
    ),
)


def decode_index(run_json: dict[str, Any]) -> RunIndex | None:
    """Return the index in the contents of run.json, or None for a format that predates it."""
    if run_json["format"] < FIRST_INDEXED_FORMAT and "index" not in run_json:
        return None
    stored = run_json["index"]
    # Without digests, every outcome file is reported as unlisted.
    index = INDEX_SCHEMA.decode(stored | {"outcome_digests": stored.get("outcome_digests") or {}})
    if not index.requests or "model" not in index.output_probes:
        raise ValueError("its index lacks requests or output_probes")
    return index


def find_incomplete_specs(manifest: Manifest, outcomes: pd.DataFrame) -> list[AttackSpec]:
    complete_specs = manifest.get_complete_specs(outcomes)
    return [spec for spec in manifest.attack_specs if spec not in complete_specs]


def find_widest_requests(manifest: Manifest, outcomes: pd.DataFrame) -> list[Request]:
    """Return for each attack spec with outcomes its largest image set, with the seeds that cover that set."""
    groups, requests = dict(iter(outcomes.groupby(["suite", "attack"]))), []
    for key in filter(groups.__contains__, dict.fromkeys(spec.key for spec in manifest.all_attack_specs)):
        images_by_seed = groups[key].groupby("seed").image.agg(frozenset)
        largest_image_set = max(images_by_seed, key=len)
        seeds = [int(seed) for seed, images in images_by_seed.items() if images >= largest_image_set]
        ranges = to_ranges(np.array(list(largest_image_set)))
        requests.append(Request([list(key)], seeds, ranges, manifest.backend, is_finished=True))
    return requests


def infer_index(manifest: Manifest, outcomes: pd.DataFrame) -> RunIndex:
    """Reconstruct the requests of a run in format 1 or 2, which records only the latest one."""
    latest = Request.from_manifest(manifest, is_finished=not find_incomplete_specs(manifest, outcomes))
    requests = [*find_widest_requests(manifest, outcomes), latest]
    return RunIndex([replace(request, format=FIRST_INDEXED_FORMAT - 1) for request in requests])
