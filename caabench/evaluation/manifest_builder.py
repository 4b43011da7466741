"""Building the manifest, which identifies a run and records how to repeat it."""

import platform
from importlib.metadata import version
from typing import Any

import torch

import caabench
from caabench.engine.search_model import SearchModel
from caabench.evaluation.options import EvaluationOptions
from caabench.filters.scores import reshape_filter_scores
from caabench.inputs.loading import ModelAndData
from caabench.models.fingerprints import compute_response, compute_weights_fingerprint
from caabench.registry.attacks import ATTACKS
from caabench.registry.benchmarks import BENCHMARKS
from caabench.registry.plugins import find_plugin
from caabench.registry.suites import select_applicable_components, validate_interval_names
from caabench.runtime.arrays import IntArray
from caabench.storage.manifest import (
    AttackSpec,
    DataRecord,
    FilterRecord,
    Manifest,
    ModelRecord,
    format_backend,
    to_ranges,
)
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_run_components, select_epsilon
from caabench.threats.registration import build_component_records


def build_manifest(
    inputs: ModelAndData,
    search_model: SearchModel,
    options: EvaluationOptions,
    attack_specs: list[AttackSpec],
    image_ids: IntArray,
    notes: list[str],
) -> Manifest:
    names = {name for spec in attack_specs for name in spec.components}
    validate_interval_names(options.intervals or {}, inputs.channel_count)
    components = build_run_components(names, options.epsilon, options.intervals, inputs.default_epsilon)
    components = {
        name: components[name] for name in select_applicable_components(components, inputs.channel_count)
    }
    image_shape = inputs.sample.shape[1:]
    if (max_scale := max(spec.max_scale for spec in attack_specs)) > 1:  # validates the wider intervals
        build_component_records(
            ThreatModel(map(components.__getitem__, names), max_scale).components, image_shape
        )
    dataset = inputs.dataset
    # A class subset, such as Imagenette, is detected as ImageNet by its WordNet ids; record no benchmark.
    is_subset = dataset.benchmark and inputs.classifier.classes < BENCHMARKS[dataset.benchmark].classes
    return Manifest(
        model=ModelRecord(
            inputs.model.name,
            compute_weights_fingerprint(inputs.classifier.module),
            compute_response(inputs.classifier, inputs.sample),
            inputs.classifier.classes,
            inputs.model.source,
            inputs.class_names,
        ),
        data=DataRecord(
            dataset.name,
            dataset.fingerprint,
            None if is_subset else dataset.benchmark,
            list(inputs.sample.shape[2:]),
            {**dataset.source, "image_size": options.image_size},
            inputs.channel_count,
        ),
        epsilon=select_epsilon(options.epsilon, names, inputs.default_epsilon),
        intervals={name: [component.low, component.high] for name, component in components.items()},
        custom_intervals=[
            name
            for name, component in components.items()
            if not component.is_per_pixel
            and (component.low, component.high) != component.spec.default_interval
        ],
        precision=options.precision,
        attack_specs=attack_specs,
        seeds=list(range(options.seed, options.seed + options.repeats)),
        image_ranges=to_ranges(image_ids),
        masks_gradients=search_model.masks_gradients,
        notes=notes,
        environment=_describe_environment(search_model),
        filter=build_filter_record(inputs),
        surrogate_gradient=search_model.surrogate_name,
        components=build_component_records(components.values(), image_shape),
        attack_plugins={
            spec.attack: plugin for spec in attack_specs if (plugin := find_plugin(ATTACKS[spec.attack]))
        },
    )


def describe_backend(device: torch.device) -> str:
    return format_backend({"device": _get_device_name(device), "torch": version("torch")})


def _get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def build_filter_record(inputs: ModelAndData) -> FilterRecord | None:
    if (loaded_filter := inputs.filter) is None:
        return None
    scores = compute_response(
        lambda images: reshape_filter_scores(loaded_filter.scorer(images), 1), inputs.sample
    )
    return FilterRecord(
        loaded_filter.name,
        compute_weights_fingerprint(loaded_filter.scorer),
        scores,
        loaded_filter.threshold,
        loaded_filter.source,
    )


def _describe_environment(search_model: SearchModel) -> dict[str, Any]:
    return {
        "caabench": caabench.__version__,
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "kornia", "numpy")},
        "device": _get_device_name(search_model.classifier.device),
        "threads": torch.get_num_threads(),
        "batch_size": search_model.classifier.batch_size,
        "shortcuts": list(search_model.optimizations),
    }
