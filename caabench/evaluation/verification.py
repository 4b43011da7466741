"""Verifying a run directory: its files, clean predictions, witnesses and robust outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from caabench.data.loading import DataInput
from caabench.errors import InputError
from caabench.evaluation.extensions import load_recorded_attacks, load_recorded_components
from caabench.evaluation.options import select_option_arguments
from caabench.evaluation.reattack import RobustSampleCheck
from caabench.evaluation.reloading import open_comparison
from caabench.evaluation.witness_replay import replay_stored_witnesses
from caabench.filters.filter_file import FilterInput
from caabench.models.loading import ModelInput
from caabench.registry.suites import get_suite_components
from caabench.runtime.files import PathLike
from caabench.storage.integrity import find_invalid_rows
from caabench.storage.manifest import Manifest
from caabench.storage.run_directory import RunDirectory
from caabench.storage.run_index import find_incomplete_specs
from caabench.threats.intervals import Interval


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. Truthy if there are no failures."""

    breaks: int
    """The number of recorded adversarial examples."""
    failures: list[str]
    """One message for each failed check."""
    confirmed_breaks: int = 0
    """The number of `breaks` that replay reproduces."""
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.failures


def verify(
    run: PathLike,
    model: ModelInput | None = None,
    data: DataInput | None = None,
    *,
    filter: FilterInput | None = None,
    weights: PathLike | None = None,
    weights_key: str | None = None,
    normalize: str | None = None,
    image_size: int | None = None,
    model_output: str | int | None = None,
    class_order: str | None = None,
    exif: str | None = None,
    precision: str | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    model_dir: PathLike | None = None,
    data_dir: PathLike | None = None,
    suite: str | Sequence[str] | None = None,
    attack: str | Sequence[str] | None = None,
    max_scale: float | None = None,
    epsilon: str | float | None = None,
    intervals: Mapping[str, Interval] | None = None,
    limit: int | None = None,
    offset: int | None = None,
    seed: int | None = None,
    repeats: int | None = None,
    effort: str | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    restarts: int | None = None,
    early_stop: bool | None = None,
    grid_points: int | None = None,
) -> Verification:
    """Check a run's files and clean predictions, replay its witnesses, and attack a sample again.

    The keywords are those of `evaluate` and `compute_curve`. Those from `filter` to `data_dir` control how
    the inputs are loaded, and None keeps the value that the run recorded. Those from `suite` onwards are
    validated but have no effect, since the recorded attacks are repeated; they let a caller reuse keywords.

    Args:
        run: The run directory.
        model: The run's model, which maps images (N, C, H, W) to logits (N, classes). Required if it was a
            Python object or has moved.
        data: The run's data, such as a pair of images (N, C, H, W) and labels (N,). Required likewise.
        filter: The run's filter. Required likewise.

    Returns:
        A `Verification`, which is truthy if every check passes.

    Raises:
        InputError: `run` is not a run directory with outcomes, or the model, data or filter cannot be loaded
            or differs from the run's.
    """
    options = select_option_arguments(locals())
    directory = RunDirectory(Path(run).expanduser(), checks_digests=False)
    manifest, failures = directory.read_manifest(), directory.find_file_defects()
    try:
        outcomes = directory.read_outcomes()
    except InputError as error:
        return Verification(0, [*failures, str(error)])
    if outcomes.empty and not failures:
        raise InputError(f"{directory.path} holds no outcomes")
    load_recorded_components(manifest)
    load_recorded_attacks(manifest)
    if invalid_rows := [*find_invalid_rows(outcomes), *_find_invalid_specs(manifest)]:
        return Verification(int(outcomes.components.count()), [*failures, *invalid_rows])
    failures += directory.find_missing_rows(outcomes)
    notes = []
    if directory.read_index().outcome_digests is None:
        notes.append("The run is in a format without digests, so its files are checked by content only.")
        # A format without digests cannot distinguish an interrupted command from deleted rows.
        failures += [
            f"{' '.join(attack_spec.key)} lacks rows: they were deleted, or the command was interrupted"
            for attack_spec in find_incomplete_specs(manifest, outcomes)
        ]
    elif not failures and find_incomplete_specs(manifest, outcomes):
        notes.append("This is a partial run: only the outcomes stored so far are checked.")
    with open_comparison(directory, manifest, model, data, options) as comparison:
        if not outcomes.image.between(0, len(comparison.inputs.dataset) - 1).all():
            return Verification(0, [*failures, "the column image has indices outside the data set"])
        # One entry for each recorded adversarial example: None if it is reproduced.
        replay_failures = [
            replay.describe_failure(
                comparison.margin_tolerance.measured, comparison.filter_tolerance.measured
            )
            for table in directory.read_tables()
            for replay in replay_stored_witnesses(comparison.inputs, manifest, table.to_pylist())
        ]
        failures += [failure for failure in replay_failures if failure]
        mismatches = comparison.find_clean_mismatches(outcomes.image.unique())
        failures += [f"the clean outcomes are those of {mismatch}" for mismatch in mismatches]
        if not failures:
            (check := RobustSampleCheck(comparison)).check_outcomes(outcomes)
            failures, notes = check.failures, [*notes, *check.notes]
    return Verification(len(replay_failures), failures, replay_failures.count(None), notes)


def _find_invalid_specs(manifest: Manifest) -> Iterator[str]:
    for spec in manifest.all_attack_specs:
        if set(get_suite_components(spec.suite, manifest.data.channel_count) or ()) != set(spec.components):
            yield f"the suite {spec.suite} is recorded with other components: {', '.join(spec.components)}"
