"""The images under attack, with their witnesses, pass counts and random number generators."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from caabench.engine.criteria import Misclassification, SuccessCriterion
from caabench.engine.random_noise import generate_uniform_noise
from caabench.runtime.arrays import BoolArray, FloatArray, IntArray
from caabench.runtime.tensors import take_rows
from caabench.threats.chains import Chains, ThreatModel


class AttackState:
    """One row per image. With `early_stop`, a row is inactive once its witness satisfies `criterion`."""

    def __init__(
        self,
        threat: ThreatModel,
        images: Tensor,
        labels: IntArray,
        image_ids: IntArray,
        seed: tuple[int, ...],
        *,
        criterion: SuccessCriterion | None = None,
        early_stop: bool = True,
        on_progress: Callable[["AttackState", float], None] = lambda state, progress_fraction: None,
        generators: list[np.random.Generator] | None = None,
    ) -> None:
        self.threat, self.images, self.labels, self.image_ids = threat, images, labels, image_ids
        self.criterion, self.early_stop = criterion or Misclassification(), early_stop
        self.is_filter_aware = True
        """If False, any witness deactivates its row. Witnesses that the filter accepts are still recorded."""
        self.detector_margins = np.full(len(images), np.nan)
        """The filter's score minus its threshold for each witness, or NaN."""
        self.final_detector_margins: NDArray[np.float64] | None = None
        """The detector margins of the last iterates of the first full-length run, if there was one."""
        self.witnesses = threat.create_chains(images)
        """Valid in the rows where `is_misclassified`. Others may hold a chain that awaits confirmation."""
        self.predictions = labels.copy()
        self.is_suspended = np.zeros(len(images), bool)
        """The mask of rows with a chain that is almost certainly adversarial, but not yet confirmed."""
        self.violations = np.full(len(images), None, object)
        """Why a registered attack's result for the row is outside the threat model, or None."""
        self.forward_passes = np.zeros(len(images), np.int64)
        self.backward_passes = np.zeros(len(images), np.int64)
        self._on_progress, self.progress_fraction = on_progress, 0.0
        # One generator for each image, so that its result does not depend on the other images.
        self._generators = generators or [
            np.random.default_rng((image_id, *seed)) for image_id in image_ids.tolist()
        ]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def is_misclassified(self) -> BoolArray:
        return np.not_equal(self.predictions, self.labels)

    @property
    def is_accepted(self) -> BoolArray:
        return self.detector_margins < 0

    @property
    def is_successful(self) -> BoolArray:
        """The mask of rows whose witness satisfies the criterion."""
        return self.criterion.is_satisfied(np.arange(len(self)), self.is_misclassified, self.detector_margins)

    @property
    def is_active(self) -> BoolArray:
        """The mask of rows that attacks should continue to query."""
        if not self.early_stop:
            return np.ones(len(self), bool)
        return ~(self.is_suspended | (self.is_successful if self.is_filter_aware else self.is_misclassified))

    def get_active_rows(self) -> IntArray:
        return np.flatnonzero(self.is_active)

    def select_rows(self, rows: IntArray, threat: ThreatModel) -> "AttackState":
        """Return a new state for `rows` within `threat`, which continues their random streams."""
        return AttackState(
            threat,
            take_rows(self.images, rows),
            self.labels[rows],
            self.image_ids[rows],
            (),
            criterion=self.criterion.select_rows(rows),
            on_progress=lambda *_: self.report_progress(self.progress_fraction),
            generators=[self._generators[row] for row in rows.tolist()],
        )

    def merge_rows(self, rows: IntArray, other: "AttackState", witnesses: Chains, is_kept: BoolArray) -> None:
        """Add the passes of `other`, from `select_rows`, and adopt its `witnesses` where `is_kept`."""
        self.forward_passes[rows] += other.forward_passes
        self.backward_passes[rows] += other.backward_passes
        self.witnesses[rows[is_kept]] = witnesses[is_kept]
        self.predictions[rows[is_kept]] = other.predictions[is_kept]
        self.detector_margins[rows[is_kept]] = other.detector_margins[is_kept]

    def draw_uniform(self, rows: IntArray, *shape: int) -> FloatArray:
        """Return (rows, *shape) uniform samples in [0, 1), each from its row's generator."""
        draws = np.empty((len(rows), *shape), np.float32)
        for row, out in zip(rows.tolist(), draws, strict=True):
            self._generators[row].random(dtype=np.float32, out=out)
        return draws

    def draw_noise(self, rows: IntArray) -> Tensor:
        """Return random noise within the ball for each of `rows`. For L-infinity it is uniform."""
        keys = np.array(
            [self._generators[row].bit_generator.random_raw() for row in rows.tolist()], np.uint64
        )
        noise = generate_uniform_noise(keys.view(np.int64), self.images, self.threat.epsilon)
        return self.threat.norm.convert_from_cube(noise)

    def report_progress(self, progress_fraction: float) -> None:
        """Report the fraction of the attack's budget that has been used on the active rows."""
        self.progress_fraction = progress_fraction
        success_fraction = float((self.is_successful | self.is_suspended).mean()) if self.early_stop else 0.0
        self._on_progress(self, success_fraction + (1 - success_fraction) * progress_fraction)
