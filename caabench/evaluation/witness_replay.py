"""Replaying stored witnesses through the float32 model and the filter."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caabench.evaluation.records import compute_checksums, read_witness
from caabench.evaluation.tolerance import ROUNDING_MARGIN
from caabench.inputs.loading import ModelAndData
from caabench.models.outputs import compute_margins
from caabench.storage.manifest import Manifest
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_threat_model
from caabench.threats.witnesses import Witness, find_violation, replay_witnesses

Row = Mapping[str, Any]

_SCALE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Replay:
    row: Row
    defect: str | None
    """Why `row` is invalid regardless of the model's output, or None if it is valid."""
    true_class_margin: float
    """0 if the replayed image is misclassified, to within rounding."""
    filter_error: float
    """|filter score - threshold| if the filter's decision contradicts `row` beyond rounding, else 0."""

    def describe_failure(self, model_tolerance: float, filter_tolerance: float) -> str | None:
        row, reason = self.row, self.defect
        if not self.filter_error <= filter_tolerance:
            decision = "accepts" if _is_recorded_as_rejected(row) else "rejects"
            reason = reason or f"the filter {decision} the replayed image"
        if not self.true_class_margin <= model_tolerance:
            reason = reason or "the model classifies the replayed image correctly"
        return (
            reason and f"image {row['image']}, {row['suite']} {row['attack']}, seed {row['seed']}: {reason}"
        )


def replay_stored_witnesses(inputs: ModelAndData, manifest: Manifest, rows: list[Row]) -> Iterator[Replay]:
    """Replay the `rows` that have a witness or that record a successful attack."""
    components_by_suite = {spec.suite: spec.components for spec in manifest.all_attack_specs}
    scales_by_attack = {spec.attack: spec.max_scale for spec in manifest.all_attack_specs}
    successes_by_threat = defaultdict(list)
    for row in rows:
        if row["components"] is not None or row["robust"] != (row["clean_prediction"] == row["label"]):
            successes_by_threat[row["suite"], scales_by_attack.get(row["attack"], 1.0)].append(row)
    for (suite, scale), successes in sorted(successes_by_threat.items()):
        threat = build_threat_model(components_by_suite.get(suite, ["linf"]), manifest.intervals, scale)
        yield from _replay_rows(inputs, threat, successes)


def _is_recorded_as_rejected(row: Row) -> bool:
    return not (row["witness_excess"] or 0) < 0


def _replay_rows(inputs: ModelAndData, threat: ThreatModel, rows: list[Row]) -> Iterator[Replay]:
    image_ids = np.array([row["image"] for row in rows])
    images = inputs.dataset.load(image_ids)
    witnesses, defects = zip(
        *(_read_valid_witness(row, threat, images.shape[1:]) for row in rows), strict=True
    )
    replayed = replay_witnesses(threat, images.to(inputs.classifier.device), witnesses)
    scores = inputs.classifier.predict_float32(replayed)
    true_class_margins = -compute_margins(scores, torch.from_numpy(inputs.labels[image_ids]))
    true_class_margins[true_class_margins <= ROUNDING_MARGIN * scores.topk(2).values.abs().amax(1)] = 0
    filter_errors = _measure_filter_errors(inputs, replayed, rows)
    for row, defect, checksum, true_class_margin, filter_error in zip(
        rows, defects, compute_checksums(images), true_class_margins.tolist(), filter_errors, strict=True
    ):
        if (checksum, inputs.labels[row["image"]]) != (row["checksum"], row["label"]):
            defect = "the image or its label has changed"
        yield Replay(row, defect, true_class_margin, filter_error)


def _measure_filter_errors(inputs: ModelAndData, images: Tensor, rows: list[Row]) -> list[float]:
    if inputs.detector is None or inputs.filter is None:
        return [0.0] * len(rows)
    tolerance = ROUNDING_MARGIN * max(abs(inputs.filter.threshold), 1)
    predictions = torch.tensor([row["prediction"] for row in rows]).clamp_min(0)
    return [
        abs(margin) if abs(margin) > tolerance and (margin > 0) != _is_recorded_as_rejected(row) else 0.0
        for row, margin in zip(
            rows, inputs.detector.predict_float32(images, predictions).tolist(), strict=True
        )
    ]


def _read_valid_witness(row: Row, threat: ThreatModel, shape: torch.Size) -> tuple[Witness, str | None]:
    """Return (witness, None), or an empty witness and the reason that the row is invalid."""
    try:
        witness = read_witness(row, threat.epsilon, shape)
    except (TypeError, ValueError, RuntimeError):
        return [], "its witness is corrupt"
    if witness is None or row["robust"]:
        return [], "its robust flag and its witness disagree"
    reason = find_violation(threat, witness) or _find_scale_error(threat, witness, row["scale"])
    return ([], reason) if reason else (witness, None)


def _find_scale_error(threat: ThreatModel, witness: Witness, scale: float | None) -> str | None:
    """Return why `scale` is not the least one that contains `witness`, which lies within `threat`."""
    if scale is None:
        return None
    lower, upper = scale - _SCALE_TOLERANCE, min(scale + _SCALE_TOLERANCE, threat.scale)
    if not 0 <= scale <= threat.scale + _SCALE_TOLERANCE:
        return f"its recorded scale {scale:g} is outside 0 to {threat.scale:g}"
    if violation := find_violation(threat.with_scale(upper), witness):
        return f"{violation} at the recorded scale {scale:g}"
    if lower > 0 and not find_violation(threat.with_scale(lower), witness):
        return f"its witness is smaller than the recorded scale {scale:g}"
    return None
