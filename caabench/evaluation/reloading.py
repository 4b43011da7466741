"""Reloading the model, data and filter of a stored run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from caabench.data.loading import DataInput
from caabench.errors import InputError
from caabench.evaluation.extensions import find_component_change, load_recorded_components
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.staleness import RunComparison
from caabench.filters.filter_file import resolve_renamed_filter
from caabench.inputs.loading import ModelAndData, load_inputs
from caabench.models.factories import is_code_spec
from caabench.models.fingerprints import compute_weights_fingerprint
from caabench.models.loading import ModelInput
from caabench.runtime.user_code import is_factory_spec, require_trusted_code
from caabench.storage.manifest import Manifest
from caabench.storage.run_directory import RunDirectory


@contextmanager
def reload_inputs(
    manifest: Manifest, model: ModelInput | None, data: DataInput | None, options: Mapping[str, Any]
) -> Iterator[ModelAndData]:
    """Load the inputs of a stored run. Raise InputError if their outputs or sampled outcomes changed."""
    assert manifest.directory is not None, "the manifest was not read from a run directory"
    directory = RunDirectory(manifest.directory)
    with open_comparison(directory, manifest, model, data, options, RunComparison.find_change) as comparison:
        yield comparison.inputs


@contextmanager
def open_comparison(
    directory: RunDirectory,
    manifest: Manifest,
    model: ModelInput | None,
    data: DataInput | None,
    options: Mapping[str, Any],
    find_change: Callable[[RunComparison], str | None] = RunComparison.find_probe_change,
) -> Iterator[RunComparison]:
    """Load the inputs that `manifest` records, and raise InputError if `find_change` reports a change.

    `model`, `data` and the values of `options` override the recorded ones unless they are None.
    """
    load_recorded_components(manifest)
    if change := find_component_change(manifest):
        raise InputError(f"this run was made with {change}. Restore that code, or evaluate again")
    # Defaults for older runs, whose manifests do not record these options.
    recorded: dict[str, Any] = {"class_order": "numeric", "exif": "apply"}
    recorded |= manifest.model.source | manifest.data.source | {"precision": manifest.precision}
    recorded_model, recorded_data = recorded.pop("model", None), recorded.pop("data", None)
    if model is None and recorded_model is not None and is_code_spec(recorded_model.strip()):
        require_trusted_code(recorded_model.strip(), "model")
    if data is None and recorded_data is not None and is_factory_spec(recorded_data.strip()):
        require_trusted_code(recorded_data.strip(), "data")
    are_both_exported = all(str(name).lower().endswith(".pt2") for name in (model, recorded_model))
    if model is not None and not are_both_exported and (not isinstance(model, str) or Path(model).is_file()):
        recorded.pop("weights", None)
        if options.get("weights") is None:
            recorded.pop("weights_key", None)
    model, data = recorded_model if model is None else model, recorded_data if data is None else data
    if model is None or data is None:
        missing = "model" if model is None else "data"
        raise InputError(f"the run was made from Python objects; give its {missing} with --{missing}")
    overrides = {name: value for name, value in options.items() if value is not None}
    if manifest.filter is None and "filter" in overrides:
        raise InputError("the run has no filter")
    if manifest.filter is not None:
        if (filter_input := (manifest.filter.source | overrides).get("filter")) is None:
            raise InputError("the run was made from Python objects; give its filter with --filter")
        overrides["filter"] = resolve_renamed_filter(filter_input, manifest.filter.fingerprint)
    with load_inputs(model, data, EvaluationOptions(**recorded | overrides)) as inputs:
        _validate_fingerprints(inputs, manifest)
        if change := find_change(comparison := RunComparison(inputs, directory)):
            raise InputError(f"{inputs.model.name} does not match this run, which was made with {change}")
        yield comparison


def _validate_fingerprints(inputs: ModelAndData, manifest: Manifest) -> None:
    if compute_weights_fingerprint(inputs.classifier.module) != manifest.model.fingerprint:
        raise InputError(f"{inputs.model.name} does not have the weights that this run attacked")
    if inputs.dataset.fingerprint != manifest.data.fingerprint:
        raise InputError(f"{inputs.dataset.name} is not the data that this run attacked")
    loaded, recorded = inputs.filter, manifest.filter
    if (
        loaded
        and recorded
        and (
            compute_weights_fingerprint(loaded.scorer) != recorded.fingerprint
            or loaded.threshold != recorded.threshold
        )
    ):
        raise InputError(f"{loaded.name} is not the filter that this run attacked")
