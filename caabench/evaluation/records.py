"""Converting between attack states and rows of the outcome table."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from caabench.engine.attack_state import AttackState
from caabench.engine.classifier import validate_finite_scores
from caabench.inputs.loading import ModelAndData
from caabench.registry.attacks import CURVE
from caabench.runtime.arrays import BoolArray, FloatArray, IntArray
from caabench.storage.manifest import AttackSpec
from caabench.storage.outcomes import SCHEMA
from caabench.threats.chains import NO_STEP, Chains, ThreatModel
from caabench.threats.scaling import measure_scales
from caabench.threats.witnesses import Witness, decode_noise, encode_noise


@dataclass(frozen=True)
class Chunk:
    """A subset of the data set, with the model's and the filter's outputs on the clean images."""

    image_ids: IntArray
    images: Tensor
    """Shape (N, C, H, W), on the model's device."""
    checksums: IntArray
    labels: IntArray
    predictions: IntArray
    detector_margins: NDArray[np.float64]
    """The filter score minus its threshold. NaN without a filter."""
    scores: Tensor
    """The clean logits, of shape (N, classes)."""
    output_sketches: FloatArray | None = None
    """Sketches of the clean logits. None if they are not stored."""
    target_labels: IntArray | None = None
    """The class that each image must be given, if the attack is targeted."""

    @property
    def correct(self) -> BoolArray:
        return np.equal(self.predictions, self.labels)

    @property
    def needs_witness(self) -> BoolArray:
        """The mask of images whose clean prediction does not already meet the attack's goal."""
        if self.target_labels is None:
            return self.correct
        return np.not_equal(self.predictions, self.target_labels)


def compute_checksums(images: Tensor) -> IntArray:
    return np.array([zlib.crc32(image.data) for image in images.numpy()], np.int64)


def build_outcome_table(
    attack_spec: AttackSpec, seed: int, chunk: Chunk, rows: IntArray, state: AttackState, seconds: float
) -> pa.Table:
    """Build the outcomes of `rows` of `chunk`. `state` may omit the images that need no witness."""
    needs_witness, is_in_state = chunk.needs_witness[rows], np.isin(chunk.image_ids[rows], state.image_ids)

    def scatter_values(
        state_values: np.ndarray, fill_value: ArrayLike = 0, mask: BoolArray = needs_witness
    ) -> np.ndarray:
        column = np.zeros(len(rows), state_values.dtype) + fill_value
        column[mask] = state_values[mask[is_in_state]]
        return column

    has_witness = state.is_misclassified & needs_witness[is_in_state]
    witnesses = state.witnesses[has_witness]
    witness_columns = _encode_witnesses(state.threat, witnesses)
    scales = (
        measure_scales(state.threat, witnesses) if attack_spec.attack == CURVE else [None] * len(witnesses)
    )
    witness_columns["scale"] = pa.array(scales, pa.float64())
    witness_indices = pa.array(
        scatter_values(has_witness.cumsum() - 1), mask=~scatter_values(has_witness, False)
    )
    if chunk.target_labels is None:
        predictions = scatter_values(state.predictions, chunk.predictions[rows])
    else:
        predictions = np.where(
            scatter_values(has_witness, False), chunk.target_labels[rows], chunk.predictions[rows]
        )
    witness_margins = scatter_values(state.detector_margins, np.nan)
    final_margins = np.where(np.isnan(witness_margins), chunk.detector_margins[rows], witness_margins)
    if state.final_detector_margins is not None:
        final_margins[is_in_state] = state.final_detector_margins
    violations = np.full(len(rows), None, object)
    violations[is_in_state] = state.violations
    sketches = chunk.output_sketches
    columns = {
        "suite": [attack_spec.suite] * len(rows),
        "attack": [attack_spec.attack] * len(rows),
        "seed": [seed] * len(rows),
        "image": chunk.image_ids[rows],
        "checksum": chunk.checksums[rows],
        "label": chunk.labels[rows],
        "clean_prediction": chunk.predictions[rows],
        "prediction": predictions,
        "robust": predictions == chunk.labels[rows],
        **{name: column.take(witness_indices) for name, column in witness_columns.items()},
        "forward_passes": scatter_values(state.forward_passes, mask=is_in_state),
        "backward_passes": scatter_values(state.backward_passes, mask=is_in_state),
        "seconds": np.full(len(rows), seconds / len(rows)),
        "clean_excess": pa.array(chunk.detector_margins[rows], from_pandas=True),  # NaN becomes null
        "witness_excess": pa.array(witness_margins, from_pandas=True),
        "final_excess": pa.array(final_margins, from_pandas=True),
        "violation": pa.array(violations, pa.string()),
        "clean_outputs": [None] * len(rows) if sketches is None else sketches[rows].tolist(),
    }
    return pa.table(columns, SCHEMA)


def read_witness(row: Mapping[str, Any], epsilon: float, shape: torch.Size) -> Witness | None:
    if row["components"] is None:
        return None
    return [
        (name, decode_noise(row["noise"], epsilon, shape) if value is None else value)
        for name, value in zip(row["components"], row["values"], strict=True)
    ]


def _encode_witnesses(threat: ThreatModel, chains: Chains) -> dict[str, pa.Array]:
    """Return the outcome columns that hold `chains`."""
    has_step = chains.order != NO_STEP
    offsets = pa.array(np.concatenate([[0], has_step.sum(1).cumsum()]), pa.int32())
    steps, values = chains.order[has_step], np.take_along_axis(chains.values, chains.order, 1)[has_step]
    names = pa.array([component.name for component in threat.components]).take(steps)
    noise = [None] * len(chains) if chains.noise is None else encode_noise(chains.noise, threat.epsilon)
    has_noise = (has_step & ~threat.is_scalar[chains.order]).any(1)
    return {
        "components": pa.ListArray.from_arrays(offsets, names),
        "values": pa.ListArray.from_arrays(offsets, pa.array(values, mask=~threat.is_scalar[steps])),
        "noise": pa.array(noise, pa.binary(), mask=~has_noise),
    }


def classify_clean_images(inputs: ModelAndData, image_ids: IntArray, images: Tensor) -> Chunk:
    device_images = images.to(inputs.classifier.device)
    scores = inputs.classifier.predict_float32(device_images)
    validate_finite_scores(scores, image_ids.tolist(), "with no perturbation")
    predictions = scores.argmax(1)
    detector_margins = (
        inputs.detector.predict_float32(device_images, predictions).numpy()
        if inputs.detector
        else np.full(len(image_ids), np.nan)
    )
    return Chunk(
        image_ids,
        device_images,
        compute_checksums(images),
        inputs.labels[image_ids],
        predictions.numpy(),
        detector_margins,
        scores,
    )
