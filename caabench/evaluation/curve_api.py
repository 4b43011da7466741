"""The public function `caabench.compute_curve`, and its result."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from numpy.typing import NDArray

from caabench.analysis.curves import Curve, build_curves, serialize_curves
from caabench.analysis.report import Report
from caabench.data.loading import DataInput
from caabench.errors import InputError, resolve_name
from caabench.evaluation.execution import execute_run
from caabench.evaluation.options import EvaluationOptions, select_option_arguments
from caabench.evaluation.plan import plan_curves
from caabench.evaluation.records import read_witness
from caabench.filters.filter_file import FilterInput
from caabench.models.loading import ModelInput
from caabench.runtime.arrays import IntArray
from caabench.runtime.distributed.launch import Devices
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress
from caabench.storage.outcomes import SCHEMA
from caabench.threats.intervals import Interval, build_threat_model
from caabench.threats.witnesses import Witness


class CurveResult:
    """The result of `compute_curve`. With a filter, every accuracy is an HD-Acc.

    `minimal_scales`, `witnesses`, `area` and `median_scale` belong to one suite. If there are several,
    select one first: `result["3b"].area`.

    Args:
        report: The outcomes of `compute_curve`, such as `Interrupted.report`.
        suite: The only suite to include. None includes all.

    Attributes:
        curves: By suite name, the curve with its confidence interval, component usage and pass counts.
        image_ids: Each image's index in the data, ascending. Per-image values are in this order.
        notes: Warnings and caveats that qualify the figures.
        directory: The run directory, if the run was saved.
    """

    def __init__(self, report: Report, suite: str | None = None) -> None:
        self._report = report
        self.curves: dict[str, Curve] = {c.suite: c for c in build_curves(report) if suite in (None, c.suite)}
        self.image_ids: IntArray = report.by_image.image.to_numpy()
        self.notes: list[str] = report.notes
        self.directory: Path | None = report.directory

    def __getitem__(self, suite: str) -> "CurveResult":
        return CurveResult(self._report, resolve_name(suite, self.curves, "suite"))

    @property
    def minimal_scales(self) -> NDArray[np.float64]:
        """Per image, the least scale with a witness: 0 if misclassified when clean, inf if never broken."""
        return self._get_only_curve().minimal_scales

    @property
    def area(self) -> float:
        """The mean robust accuracy over the scales from 0 to `max_scale`."""
        return self._get_only_curve().area

    @property
    def median_scale(self) -> float:
        """The median of `minimal_scales`."""
        return self._get_only_curve().median_scale

    @cached_property
    def witnesses(self) -> list[Witness | None]:
        """Per image, the steps of its smallest witness, with noise on the CPU. None if it has no witness."""
        curve, manifest = self._get_only_curve(), self._report.manifest
        epsilon = build_threat_model(curve.components, manifest.intervals, curve.max_scale).epsilon
        shape = torch.Size([manifest.data.channel_count, *manifest.data.image_size])
        schema = pa.schema(map(SCHEMA.field, ("image", "components", "values", "noise")))
        rows = pa.Table.from_pandas(curve.witness_rows, schema).to_pylist()
        witness_by_image = {row["image"]: read_witness(row, epsilon, shape) for row in rows}
        return list(map(witness_by_image.get, self.image_ids.tolist()))

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the curves.

        Returns:
            The columns suite, scale and robust_accuracy, at 0 and at each eighth of `max_scale`.
        """
        return pd.DataFrame(
            {"suite": suite, **point} for suite, curve in self.curves.items() for point in curve.points
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the curves.

        Returns:
            The JSON-compatible document that `caabench curve --format json` prints.
        """
        return serialize_curves(self._report, list(self.curves.values()))

    def __repr__(self) -> str:
        areas = ", ".join(f"{suite} {curve.area:.1%}" for suite, curve in self.curves.items())
        kind = "Partial curves" if self._report.is_partial else "Curves"
        return f"<{kind} on {len(self.image_ids)} images: area {areas}>"

    def _get_only_curve(self) -> Curve:
        first, *others = self.curves.values()
        if others:
            raise InputError(
                f"the result has the suites {', '.join(self.curves)}. Select one: result[{first.suite!r}]"
            )
        return first


def compute_curve(
    model: ModelInput,
    data: DataInput | None = None,
    *,
    suite: str | Sequence[str] | None = EvaluationOptions.suite,
    max_scale: float = EvaluationOptions.max_scale,
    epsilon: str | float | None = EvaluationOptions.epsilon,
    intervals: Mapping[str, Interval] | None = EvaluationOptions.intervals,
    filter: FilterInput | None = EvaluationOptions.filter,
    limit: int | None = EvaluationOptions.limit,
    offset: int = EvaluationOptions.offset,
    seed: int = EvaluationOptions.seed,
    repeats: int = EvaluationOptions.repeats,
    effort: str = EvaluationOptions.effort,
    weights: PathLike | None = EvaluationOptions.weights,
    weights_key: str | None = EvaluationOptions.weights_key,
    normalize: str | None = EvaluationOptions.normalize,
    image_size: int | None = EvaluationOptions.image_size,
    model_output: str | int | None = EvaluationOptions.model_output,
    class_order: str | None = EvaluationOptions.class_order,
    exif: str | None = EvaluationOptions.exif,
    precision: str = EvaluationOptions.precision,
    batch_size: int | None = EvaluationOptions.batch_size,
    device: str | torch.device | None = EvaluationOptions.device,
    model_dir: PathLike | None = EvaluationOptions.model_dir,
    data_dir: PathLike | None = EvaluationOptions.data_dir,
    out: PathLike | None = None,
    runs_dir: PathLike | None = None,
    devices: Devices | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
) -> CurveResult:
    """Find each image's minimal scale and smallest witness, which give the robust accuracy at every scale.

    Scale s moves both ends of every interval to identity + s * (end - identity), and multiplies epsilon by s.
    The keywords that are not listed here are those of `evaluate`.

    Args:
        model: An nn.Module or other callable that maps images (N, C, H, W) in [0, 1] to class scores
            (N, classes), or to one score (N,) for two classes. Or any value of --model.
        data: A pair of images (N, C, H, W) and labels (N,), or any other `data` of `evaluate`.
        suite: Suite names, as a sequence or comma-separated. None selects "full".
        max_scale: The largest scale to search. It may exceed 1 where the components allow it.
        filter: A `Filter`, or any value of --filter. Only the witnesses that it accepts then count.
        repeats: The number of consecutive seeds to run. Each image's smallest witness counts.
        out: The run directory to write or resume.

    Returns:
        A `CurveResult`.

    Raises:
        InputError: An argument is invalid, or `out` belongs to a different run.
        Interrupted: Ctrl-C stopped the search. `CurveResult(error.report)` holds the partial results,
            unless `error.report` is None.
    """
    options = EvaluationOptions(**select_option_arguments(locals()))
    report = execute_run(
        model,
        data,
        options,
        plan_curves(options, model, data),
        out=out,
        runs_dir=runs_dir,
        devices=devices,
        distributed=distributed,
        progress=progress,
        keeps_noise=True,
    )
    return CurveResult(report)
