"""Whether a model, filter and data set still behave as a run directory records."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from caabench.evaluation.assignments import split_into_chunks
from caabench.evaluation.extensions import find_component_change
from caabench.evaluation.manifest_builder import build_filter_record, describe_backend
from caabench.evaluation.output_probe import (
    decode_sketches,
    measure_probes,
    select_probe_images,
    sketch_outputs,
)
from caabench.evaluation.records import compute_checksums
from caabench.evaluation.tolerance import Tolerance, compute_output_tolerance, compute_vote_tolerance
from caabench.evaluation.witness_replay import Row, replay_stored_witnesses
from caabench.inputs.loading import ModelAndData
from caabench.models.fingerprints import compute_response
from caabench.registry.components import COMPONENT_SPECS
from caabench.runtime.arrays import IntArray, are_responses_close
from caabench.storage.outcomes import SCHEMA
from caabench.storage.run_directory import RunDirectory
from caabench.storage.run_index import OutputProbe

_SAMPLE_SIZE, _RANDOM_MODEL_SAMPLE_SIZE, _MAX_SAMPLED_FILES = 256, 32, 16
_CLEAN_COLUMNS = ["image", "checksum", "label", "clean_prediction", "clean_excess"]


def find_changed_network(
    stored: dict[str, OutputProbe], current: dict[str, OutputProbe], *, is_same_backend: bool
) -> str | None:
    """Compare probes of the same images, and describe the first network whose outputs differ."""
    for name in filter(current.__contains__, stored):
        expected, actual = decode_sketches(stored[name]), decode_sketches(current[name])
        tolerance = compute_output_tolerance(stored[name], current[name], is_same_backend=is_same_backend)
        if expected.shape != actual.shape or any(
            map(tolerance.is_exceeded, np.abs(expected - actual).max(2))
        ):
            return _describe_change(name, "other outputs on clean or perturbed images of the run")
    return None


def _describe_change(network_name: str, evidence: str) -> str:
    return f"another {network_name} (the same weights, but {evidence})"


class RunComparison:
    """Compares loaded inputs with a run directory whose weight and data fingerprints they match."""

    def __init__(self, inputs: ModelAndData, directory: RunDirectory) -> None:
        self.inputs, self.directory = inputs, directory
        self.manifest, self.index = directory.read_manifest(), directory.read_index()
        backend = describe_backend(inputs.classifier.device)
        self.is_same_backend = all(request.backend == backend for request in self.index.requests)
        stored = self.index.output_probes
        image_ids = (
            stored["model"].image_ids if stored else select_probe_images(inputs, self.manifest.image_ids)
        )
        self._probes = measure_probes(inputs, image_ids, self.manifest.intervals["linf"][1])
        self._tolerances = {
            name: compute_output_tolerance(stored.get(name), probe, is_same_backend=self.is_same_backend)
            for name, probe in self._probes.items()
        }
        self.filter_tolerance = self._tolerances.get("filter", Tolerance(0, 0, 0))
        self.margin_tolerance = self._tolerances["model"]
        self._sample_size = _SAMPLE_SIZE
        if inputs.classifier.is_random:
            self._sample_size = _RANDOM_MODEL_SAMPLE_SIZE
            self.margin_tolerance = compute_vote_tolerance(
                self._probes["model"], is_same_backend=self.is_same_backend
            )

    def find_change(self, reused_ids: IntArray | None = None) -> str | None:
        """Describe the first difference from the run, checking `reused_ids` and a sample of other images."""
        return (
            next(self.find_clean_mismatches(self._select_images(reused_ids)), None)
            or self.find_probe_change()
            or find_component_change(self.manifest)
            or self._find_witness_change()
        )

    def find_probe_change(self) -> str | None:
        if stored := self.index.output_probes:
            return find_changed_network(stored, self._probes, is_same_backend=self.is_same_backend)
        # Formats 1 and 2 record only the response to a test pattern.
        inputs, manifest = self.inputs, self.manifest
        responses = {"model": (manifest.model.response, compute_response(inputs.classifier, inputs.sample))}
        if manifest.filter and (current_filter := build_filter_record(inputs)):
            responses["filter"] = manifest.filter.response, current_filter.response
        for name, (expected, actual) in responses.items():
            absolute_tolerance = 0.0 if self.is_same_backend else 2 * self._tolerances[name].maximum
            if not are_responses_close(expected, actual, absolute_tolerance):
                return _describe_change(name, "other outputs")
        return None

    def find_clean_mismatches(self, image_ids: IntArray) -> Iterator[str]:
        """Recompute the stored values of the clean images `image_ids`, and describe each mismatch."""
        records = self._read_clean_records(image_ids)
        if records.empty:
            return
        chunks = split_into_chunks(np.arange(len(records)), 4 * self.inputs.classifier.batch_size, 1)
        batches = self.inputs.dataset.stream([records.image.to_numpy()[chunk] for chunk in chunks])
        measured = pd.concat(
            self._measure_deviations(records.iloc[chunk], images)
            for chunk, images in zip(chunks, batches, strict=True)
        )
        if measured.is_changed.any():
            image = self.inputs.dataset.describe_image(int(measured.is_changed.idxmax()))
            yield f"other data: {image} has changed since this run directory was written"
            return
        tie_tolerance = replace(self.margin_tolerance, maximum=self.margin_tolerance.typical)
        for column, name, tolerance, quantity in (
            ("margin", "model", tie_tolerance, "another clean prediction"),
            ("outputs", "model", self._tolerances["model"], "other outputs"),
            ("excess", "filter", self.filter_tolerance, "another score"),
        ):
            deviations = measured[column].dropna()
            if tolerance.is_exceeded(deviations):
                yield _describe_change(name, f"{quantity} for image {deviations.idxmax()}")

    def _select_images(self, reused_ids: IntArray | None) -> IntArray:
        stored_ids = np.unique(self._read_columns(["image"])["image"].to_numpy())
        sample = np.random.default_rng(0).permutation(stored_ids)[: self._sample_size]
        return sample if reused_ids is None else np.union1d(sample, reused_ids)

    def _read_columns(self, columns: list[str]) -> pa.Table:
        return pa.concat_tables([SCHEMA.empty_table().select(columns), *self.directory.read_tables(columns)])

    def _read_clean_records(self, image_ids: IntArray) -> pd.DataFrame:
        """Return the distinct clean-image records of `image_ids`: normally one per image."""
        table = self._read_columns([*_CLEAN_COLUMNS, "clean_outputs"])
        frame = table.select(_CLEAN_COLUMNS).to_pandas()
        frame["has_outputs"] = table["clean_outputs"].is_valid().to_numpy()
        frame = frame[frame.image.isin(image_ids)].sort_values("has_outputs", ascending=False, kind="stable")
        frame = frame.drop_duplicates(_CLEAN_COLUMNS).sort_values("image", kind="stable")
        return frame.assign(clean_outputs=table["clean_outputs"].take(frame.index.to_numpy()).to_pylist())

    def _measure_deviations(self, records: pd.DataFrame, images: torch.Tensor) -> pd.DataFrame:
        """Return the deviations by image id. NaN marks a value that the run does not store."""
        inputs, image_ids = self.inputs, records.image.to_numpy()
        is_changed = (records.checksum != compute_checksums(images)) | (
            records.label != inputs.labels[image_ids]
        )
        images = images.to(inputs.classifier.device)
        scores = inputs.classifier.predict_float32(images)
        predictions = torch.tensor(records.clean_prediction.to_numpy()).clamp(0, scores.shape[1] - 1)
        margins = (scores.amax(1) - scores.gather(1, predictions[:, None])[:, 0]).nan_to_num(torch.inf)
        output_errors = [
            np.nan if stored is None else np.abs(stored - sketch).max()
            for stored, sketch in zip(records.clean_outputs, sketch_outputs(scores), strict=True)
        ]
        filter_errors = np.full(len(image_ids), np.nan)
        if inputs.detector is not None:
            detector_margins = inputs.detector.predict_float32(images, predictions).numpy()
            filter_errors = np.abs(detector_margins - records.clean_excess.fillna(np.inf).to_numpy())
        columns = {"margin": margins.numpy(), "outputs": output_errors, "excess": filter_errors}
        return pd.DataFrame({"is_changed": is_changed.to_numpy(), **columns}, index=image_ids)

    def _find_witness_change(self) -> str | None:
        # A command needs only its own plugins, not those of earlier commands on the directory.
        unregistered = self.manifest.components.keys() - COMPONENT_SPECS.keys()
        rows = [row for row in self._sample_witnesses() if unregistered.isdisjoint(row["suite"].split("+"))]
        replays = list(replay_stored_witnesses(self.inputs, self.manifest, rows))
        for name, tolerance, deviations in (
            ("model", self.margin_tolerance, [replay.true_class_margin for replay in replays]),
            ("filter", self.filter_tolerance, [replay.filter_error for replay in replays]),
        ):
            if tolerance.is_exceeded(deviations):
                image_id = replays[int(np.argmax(deviations))].row["image"]
                return _describe_change(name, f"the stored witness of image {image_id} does not hold")
        return None

    def _sample_witnesses(self) -> list[Row]:
        """Sample witness rows from a few files only, since the noise column can take gigabytes."""
        generator, directory = np.random.default_rng(0), self.directory
        paths = [
            path
            for path in directory.list_outcome_files()
            if pc.count(directory.read_table(path, ["components"])["components"]).as_py()
        ]
        rows: list[Row] = []
        selected = generator.permutation(len(paths))[:_MAX_SAMPLED_FILES]
        for path_index in selected:
            table = directory.read_table(paths[path_index]).filter(pc.field("components").is_valid())
            rows += table.take(
                generator.permutation(len(table))[: self._sample_size // len(selected)]
            ).to_pylist()
        return rows
