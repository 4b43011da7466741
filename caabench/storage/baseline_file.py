"""The schema of a baseline file: one bit or minimal scale for each image and suite, small enough to commit.

Format 1 lacks `metric`, which then takes its default. Format 3 adds `curves` and `components`. A baseline
without them is written in format 2, so that older versions of caabench can read it.
"""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caabench.errors import InputError, wrap_input_errors
from caabench.registry.attacks import CURVE
from caabench.runtime.arrays import BoolArray
from caabench.runtime.files import write_text
from caabench.storage.component_record import COMPONENTS_KEY, ComponentRecord
from caabench.storage.leaderboard_row import CLEAN
from caabench.storage.manifest import ATTACK_SPEC_SCHEMA, AttackSpec
from caabench.storage.schema import Key, Schema, omit_keys

_FORMAT_KEY, _FORMAT, _FORMAT_WITHOUT_CURVES = "caabench_baseline", 3, 2
_AREA_DTYPE, _AREA_DECIMALS = "<f4", 6


@dataclass(frozen=True)
class Baseline:
    model_name: str
    dataset_name: str
    image_count: int
    images_fingerprint: str
    intervals: dict[str, list[float]]
    seed_count: int
    attack_specs: list[AttackSpec]
    correct_masks: dict[str, BoolArray]
    """Shape (images,), by suite: whether the image is correct when clean, or in the suite's worst case."""
    metric: str = "ra"
    """Either "ra", or "hd" for a model behind a filter."""
    image_areas: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    """Shape (images,), by suite: min(minimal scale / `max_scale`, 1). Curves have these instead of masks."""
    components: dict[str, ComponentRecord] = field(default_factory=dict)
    """The components in `intervals` that are not built in."""


def _pack_mask(mask: BoolArray) -> dict[str, Any]:
    return {"right": int(mask.sum()), "bits": b64encode(np.packbits(mask).tobytes()).decode()}


def _unpack_mask(stored: dict[str, Any], image_count: int) -> BoolArray:
    bits = np.unpackbits(np.frombuffer(b64decode(stored["bits"], validate=True), np.uint8))
    if not image_count <= len(bits) < image_count + 8 or bits.sum() != stored["right"]:
        raise ValueError("`bits` in `verdicts` does not match the counts in `images` and `right`")
    return bits[:image_count].astype(bool)


def _pack_areas(areas: NDArray[np.float32]) -> dict[str, Any]:
    return {
        "area": round(float(areas.mean(dtype=float)), _AREA_DECIMALS),
        "image_areas": b64encode(areas.astype(_AREA_DTYPE).tobytes()).decode(),
    }


def _unpack_areas(stored: dict[str, Any], image_count: int) -> NDArray[np.float32]:
    areas = np.frombuffer(b64decode(stored["image_areas"], validate=True), _AREA_DTYPE).astype(np.float32)
    is_valid = len(areas) == image_count and ((areas >= 0) & (areas <= 1)).all()
    if not (is_valid and abs(areas.mean(dtype=float) - stored["area"]) < 10**-_AREA_DECIMALS):
        raise ValueError("`image_areas` in `curves` does not match `images` and `area`")
    return areas


_SCHEMA = Schema(
    Baseline,
    model_name="model",
    dataset_name="data",
    image_count="images",
    images_fingerprint="images_fingerprint",
    intervals="intervals",
    seed_count="seeds",
    attack_specs=ATTACK_SPEC_SCHEMA.nest_list("cells"),
    # Unpacked by `read_baseline_file`, because that requires the image count.
    correct_masks=Key("verdicts", lambda masks: {suite: _pack_mask(mask) for suite, mask in masks.items()}),
    metric="metric",
    image_areas=Key("curves", lambda by_suite: {suite: _pack_areas(a) for suite, a in by_suite.items()}),
    components=COMPONENTS_KEY,
)


def read_baseline_file(path: Path) -> Baseline:
    if not path.exists():
        raise InputError(f"there is no baseline {path}. Create one with --save-baseline")
    with wrap_input_errors(f"{path} is not a baseline file, or is damaged"):
        stored = json.loads(path.read_bytes())
        if _FORMAT_KEY not in stored:
            raise InputError(f"{path} is not a baseline file. Create one with --save-baseline")
        if stored[_FORMAT_KEY] > _FORMAT:
            raise InputError(f"{path} was written by a newer caabench; upgrade to read it")
        suites = [CLEAN, *(spec["suite"] for spec in stored["cells"] if spec["attack"] != CURVE)]
        stored["curves"] = {
            spec["suite"]: _unpack_areas(stored["curves"][spec["suite"]], stored["images"])
            for spec in stored["cells"]
            if spec["attack"] == CURVE
        }
        stored["verdicts"] = {
            name: _unpack_mask(stored["verdicts"][name], stored["images"]) for name in suites
        }
        return _SCHEMA.decode(omit_keys(stored, _FORMAT_KEY))


def write_baseline_file(path: Path, baseline: Baseline) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a directory; a baseline is saved as one JSON file")
    if path.exists():
        read_baseline_file(path)  # raises unless the file to overwrite is a baseline
    stored = {_FORMAT_KEY: _FORMAT, **_SCHEMA.encode(baseline)}
    stored = omit_keys(stored, *(key for key in ("curves", "components") if not stored[key]))
    if not (baseline.image_areas or baseline.components):
        stored[_FORMAT_KEY] = _FORMAT_WITHOUT_CURVES
    write_text(path, json.dumps(stored, indent=1) + "\n")
