"""Running the requested attacks over the data, one chunk at a time."""

import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

import numpy as np
import pyarrow as pa
from torch import Tensor

from caabench.engine.attack_state import AttackState
from caabench.engine.classifier import Classifier
from caabench.engine.criteria import (
    AcceptedMisclassification,
    Misclassification,
    SuccessCriterion,
    TargetedMisclassification,
)
from caabench.engine.filter_scorer import Detector
from caabench.engine.query_engine import QueryEngine
from caabench.engine.search_model import SearchModel
from caabench.errors import InputError
from caabench.evaluation.assignments import Assignment
from caabench.evaluation.forecast import WorkForecast
from caabench.evaluation.manifest_builder import build_manifest
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.output_probe import measure_probes, select_probe_images, sketch_outputs
from caabench.evaluation.plan import Search, get_search, restrict_to_channels
from caabench.evaluation.records import Chunk, build_outcome_table, classify_clean_images
from caabench.inputs.loading import ModelAndData
from caabench.inputs.validation import check_clean_accuracy
from caabench.registry.attacks import ATTACKS
from caabench.runtime.arrays import IntArray
from caabench.runtime.devices import fork_random_state
from caabench.runtime.progress import Progress
from caabench.runtime.tensors import take_rows
from caabench.storage.manifest import AttackSpec
from caabench.storage.run_index import OutputProbe
from caabench.threats.chains import ThreatModel

ProgressCallback = Callable[[float, str, float], None]
"""Receives this process's completed model passes, the suite and attack name, and the robust accuracy."""

# Target size of a chunk: in pixels, and in batched forward and backward passes of its slowest attack.
_CHUNK_PIXELS, _CHUNK_BATCH_PASSES = 3 * 2**19, 3000


class Runner:
    """Holds the loaded inputs and the manifest, and computes the outcomes of assignments in one process."""

    def __init__(
        self,
        inputs: ModelAndData,
        options: EvaluationOptions,
        attack_specs: list[AttackSpec],
        progress: Progress,
        target_labels: IntArray | None = None,
    ) -> None:
        """`target_labels`, by image id, makes every attack targeted. Such outcomes must not be stored."""
        self.inputs, self.progress, self._target_labels = inputs, progress, target_labels
        self.image_ids = inputs.dataset.select(options.offset, options.limit)
        accuracy_notes = check_clean_accuracy(
            inputs.model, inputs.network, inputs.classifier, inputs.dataset, image_count=len(self.image_ids)
        )
        self.search_model = SearchModel(
            inputs.classifier, inputs.sample, optimize=options.precision == "auto"
        )
        attack_specs = [
            replace(spec, departure=ATTACKS[spec.attack].departure(inputs.classifier))
            for spec in restrict_to_channels(attack_specs, inputs.channel_count)
        ]
        notes = [
            *inputs.model.notes,
            *accuracy_notes,
            *self.search_model.notes,
            *(inputs.detector.notes if inputs.detector else ()),
        ]
        for note in notes:
            progress.warn(note)
        self.manifest = build_manifest(
            inputs, self.search_model, options, attack_specs, self.image_ids, notes
        )
        self._specs_by_search: dict[Search, list[AttackSpec]] = defaultdict(list)
        for attack_spec in attack_specs:
            self._specs_by_search[get_search(attack_spec)].append(attack_spec)
        # Also rejects an attack that exceeds its limits, before a run directory is created.
        self._typical_passes = {
            search: ATTACKS[search.attack].typical_passes(
                search.build_threat_model(self.manifest), search.settings
            )
            for search in self._specs_by_search
        }
        self._batch_size = inputs.classifier.batch_size
        self._attacked_counts: Counter[Search] = Counter()
        self._robust_counts: Counter[Search] = Counter()

    @property
    def chunk_size(self) -> int:
        """Images per chunk. Smaller for slow attacks, since a killed process loses its unfinished chunk."""
        batch_size = self.inputs.classifier.batch_size
        max_size = max(_CHUNK_PIXELS // self.inputs.pixel_count, 4 * batch_size)
        return min(
            max_size, batch_size * max(int(_CHUNK_BATCH_PASSES / max(self._typical_passes.values())), 1)
        )

    def estimate_work(self, assignment: Assignment) -> float:
        return sum(
            self._typical_passes[search] * len(rows)
            for search, _, _, rows in self._iterate_searches(assignment)
        )

    @cached_property
    def output_probes(self) -> dict[str, OutputProbe]:
        image_ids = select_probe_images(self.inputs, self.image_ids)
        return measure_probes(self.inputs, image_ids, self.manifest.intervals["linf"][1])

    def run(
        self, assignments: Iterable[tuple[Assignment, Tensor]], work: float, on_progress: ProgressCallback
    ) -> Iterator[pa.Table]:
        """Yield the missing outcomes as they are computed. `work` estimates this process's model passes."""
        forecast = WorkForecast(self.search_model, self.inputs.sample, work, self.progress)
        for assignment, images in assignments:
            chunk = self._load_chunk(assignment, images)
            for search, seed, attack_specs, missing_rows in self._iterate_searches(assignment):
                attack = partial(
                    self._run_attack, search, seed, chunk, forecast=forecast, on_progress=on_progress
                )
                for rows, state, seconds in split_on_memory_error(
                    attack, missing_rows, self.inputs.classifier
                ):
                    yield from (
                        build_outcome_table(attack_spec, seed, chunk, rows, state, seconds)
                        for attack_spec in attack_specs
                    )
                    del state  # free its memory before the next one is allocated
            forecast.compile_if_worthwhile()

    def _iterate_searches(
        self, assignment: Assignment
    ) -> Iterator[tuple[Search, int, list[AttackSpec], IntArray]]:
        """Yield each pending search with its seed, its attack specs and their missing row indices."""
        for seed, (search, attack_specs) in product(self.manifest.seeds, self._specs_by_search.items()):
            specs_by_rows = defaultdict(list)
            for attack_spec in attack_specs:
                specs_by_rows[tuple(assignment.get_missing_indices(attack_spec, seed).tolist())].append(
                    attack_spec
                )
            yield from (
                (search, seed, specs, np.array(rows)) for rows, specs in specs_by_rows.items() if rows
            )

    def _load_chunk(self, assignment: Assignment, images: Tensor) -> Chunk:
        """Classify the clean `images`, keeping stored predictions. Raise InputError if an image changed."""
        chunk = classify_clean_images(self.inputs, assignment.image_ids, images)
        if self._target_labels is not None:
            chunk = replace(chunk, target_labels=self._target_labels[chunk.image_ids])
        stored_by_image = assignment.stored.drop_duplicates("image").set_index("image")
        rows = np.flatnonzero(np.isin(chunk.image_ids, stored_by_image.index))
        stored = stored_by_image.loc[chunk.image_ids[rows]]
        is_changed = (stored.checksum != chunk.checksums[rows]) | (stored.label != chunk.labels[rows])
        if is_changed.any():
            image = self.inputs.dataset.describe_image(int(is_changed.idxmax()))
            raise InputError(
                f"{image} has changed since this run directory was written. Choose another --out"
            )
        chunk.predictions[rows] = stored.clean_prediction  # batching may change how a tie is broken
        chunk.detector_margins[rows] = stored.clean_excess
        if self.inputs.classifier.is_random:
            return chunk
        return replace(chunk, output_sketches=sketch_outputs(chunk.scores))

    def _run_attack(
        self,
        search: Search,
        seed: int,
        chunk: Chunk,
        rows: IntArray,
        forecast: WorkForecast,
        on_progress: ProgressCallback,
    ) -> AttackState:
        correct_ids = chunk.image_ids[chunk.correct]
        label, work = " ".join(self._specs_by_search[search][0].key), self._typical_passes[search] * len(rows)

        def count_robust(state: AttackState) -> int:
            return int((np.isin(state.image_ids, correct_ids) & ~state.is_misclassified).sum())

        def report_progress(state: AttackState, progress_fraction: float) -> None:
            if (size := self.inputs.classifier.batch_size) < self._batch_size:
                self._batch_size = size
                self.progress.message(f"Out of memory, so the batch size is now {size}.")
            robust_accuracy = (self._robust_counts[search] + count_robust(state)) / (
                self._attacked_counts[search] + len(rows)
            )
            on_progress(forecast.completed_work + progress_fraction * work, label, robust_accuracy)

        state = run_search(
            self.search_model,
            self.inputs.detector,
            search,
            search.build_threat_model(self.manifest),
            seed,
            chunk,
            rows,
            report_progress,
        )
        report_progress(state, 1)
        self._attacked_counts[search] += len(rows)
        self._robust_counts[search] += count_robust(state)
        forecast.record_work(work, int(state.forward_passes.sum() + state.backward_passes.sum()))
        return state


def run_search(
    search_model: SearchModel,
    detector: Detector | None,
    search: Search,
    threat: ThreatModel,
    seed: int,
    chunk: Chunk,
    rows: IntArray,
    on_progress: Callable[[AttackState, float], None] = lambda state, progress_fraction: None,
    *,
    allows_surrogate: bool = True,
) -> AttackState:
    """Attack `rows` of `chunk`. Skip those that need no witness, unless a filter needs their scores."""
    attack = ATTACKS[search.attack]
    runs_all_steps = detector is not None and attack.runs_all_steps
    attacked_rows = rows if runs_all_steps else rows[chunk.needs_witness[rows]]
    labels = chunk.labels[attacked_rows]
    criterion: SuccessCriterion = Misclassification()
    if chunk.target_labels is not None:
        criterion = TargetedMisclassification(labels, chunk.target_labels[attacked_rows])
        labels = np.zeros_like(labels)
    elif detector:
        is_acceptance_required = (chunk.correct & (chunk.detector_margins < 0))[attacked_rows]
        criterion = AcceptedMisclassification(detector, is_acceptance_required)
    state = AttackState(
        threat,
        take_rows(chunk.images, attacked_rows),
        labels,
        chunk.image_ids[attacked_rows],
        (seed, zlib.crc32(search.attack.encode())),
        criterion=criterion,
        early_stop=search.settings.early_stop and not runs_all_steps,
        on_progress=on_progress,
    )
    search_model = (
        search_model.with_best_gradient if attack.uses_surrogate and allows_surrogate else search_model
    )
    if len(state):
        with fork_random_state(seed, state.images.device):  # for a model that draws random numbers
            attack.run(QueryEngine(search_model, state), search.settings)
    return state


def split_on_memory_error(
    attack: Callable[[IntArray], AttackState], all_rows: IntArray, classifier: Classifier
) -> Iterator[tuple[IntArray, AttackState, float]]:
    """Yield (rows, state, seconds) for `all_rows`. If `attack` runs out of memory, retry on each half."""
    pending_parts = [all_rows]
    while pending_parts:
        rows, start = pending_parts.pop(0), time.perf_counter()
        try:
            yield rows, attack(rows), time.perf_counter() - start
        except (RuntimeError, MemoryError) as error:
            classifier.batcher.reduce_batch_size(error, len(rows))
            pending_parts[:0] = np.array_split(rows, min(len(rows), 2))
