"""Loads a model, a data set and an optional filter onto a device, and validates them against each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from caabench.data.class_names import NUMERIC
from caabench.data.dataset import Dataset, Resize
from caabench.data.loading import DataInput, load_data
from caabench.engine.classifier import Classifier
from caabench.engine.filter_scorer import Detector, FilterScorer
from caabench.errors import InputError
from caabench.filters.filter import Filter, validate_score_columns
from caabench.filters.filter_file import load_filter
from caabench.inputs.channels import configure_channel_count
from caabench.inputs.class_order import select_class_order
from caabench.inputs.options import InputOptions
from caabench.inputs.output_selection import select_output_key
from caabench.models.color_invariance import contains_color_invariant
from caabench.models.loading import ModelInput, load_model
from caabench.models.model import Model
from caabench.models.module_state import preserve_module_state
from caabench.registry.benchmarks import BENCHMARKS, get_default_epsilon
from caabench.runtime.arrays import IntArray
from caabench.runtime.devices import fork_random_state, select_device, use_cuda_device

_SAMPLE_PIXELS = 2**14  # total for the images that validate the model and its optimized copy


@dataclass(frozen=True)
class ModelAndData:
    model: Model
    network: nn.Module
    """The model's network as it runs: in eval mode, on the device, and before normalisation is added."""
    classifier: Classifier
    dataset: Dataset
    labels: IntArray
    sample: Tensor
    filter: Filter | None = None
    detector: Detector | None = None

    @property
    def pixel_count(self) -> int:
        return self.sample.shape[2:].numel()

    @property
    def channel_count(self) -> int:
        return self.sample.shape[1]

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class by output index: the model's if it has them, else the data set's."""
        names, class_count = self.model.class_names, self.classifier.classes
        return names if names and len(names) == class_count else self.dataset.get_class_names(class_count)

    @property
    def default_epsilon(self) -> str:
        benchmark = self.dataset.benchmark or self.model.benchmark
        return get_default_epsilon(benchmark, self.classifier.classes, min(self.sample.shape[2:]))


@contextmanager
def load_inputs(
    model_input: ModelInput,
    data_input: DataInput | None,
    options: InputOptions,
    *,
    for_training: bool = False,
    fallback_class_order: str | None = None,
) -> Iterator[ModelAndData]:
    """Yield the loaded inputs, and restore the model's state and the global random state on exit.

    `fallback_class_order` is for a model that is about to be trained, and so need not match any order yet.
    """
    split, seed = ("train", options.seed) if for_training else ("test", 0)
    read_data = partial(
        load_data, data_dir=options.data_dir, split=split, class_order=options.class_order, exif=options.exif
    )
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        use_cuda_device(options.device),
        fork_random_state(seed),
    ):
        explicit_dataset = None if data_input is None else read_data(data_input)
        benchmark = explicit_dataset.benchmark if explicit_dataset else None
        model = load_model(
            model_input,
            options.weights,
            options.normalize,
            options.model_dir,
            benchmark,
            (explicit_dataset, options.image_size) if for_training and explicit_dataset else None,
            options.weights_key,
        )
        if explicit_dataset is None and model.benchmark is None:
            raise InputError(f"{model.name} does not specify a data set. Give --data")
        dataset = explicit_dataset or read_data(model.benchmark or "")
        dataset.model_class_names = model.class_names
        configure_image_size(model, dataset, options.image_size)
        device = select_device(options.device, model.network)
        with preserve_module_state(model.network, device) as network, fork_random_state(0, device):
            model.notes += configure_channel_count(model, network, dataset, device)
            sample = load_sample(dataset, device)
            module = model.add_input_layers(network, device)
            if output_key := select_output_key(module, dataset, sample, options.model_output):
                model.source["model_output"] = output_key
            classifier = Classifier(module, sample, options.batch_size, output_key)
            if model.is_untrained:  # its output layer was sized for the given class order, or the numeric one
                dataset.class_order = dataset.class_order or NUMERIC
            else:
                model.notes += select_class_order(
                    dataset, classifier, model.class_order or fallback_class_order
                )
            inputs = ModelAndData(
                model, network, classifier, dataset, _get_validated_labels(model, dataset, classifier), sample
            )
            if options.filter is None:
                yield inputs
                return
            loaded_filter = load_filter(options.filter, classifier.module)
            with preserve_module_state(loaded_filter.scorer, device) as scorer:
                yield _attach_filter(
                    inputs, replace(loaded_filter, scorer=scorer), optimize=options.precision == "auto"
                )


def add_color_invariance(inputs: ModelAndData) -> ModelAndData:
    """Return `inputs` with `ColorInvariant` before the model, unless it has that layer already."""
    if contains_color_invariant(inputs.classifier.module):
        return inputs
    model = replace(inputs.model, is_color_invariant=True)
    module = model.add_input_layers(inputs.network, inputs.classifier.device)
    classifier = Classifier(module, inputs.sample, None, model.source.get("model_output"))
    return replace(inputs, model=model, classifier=classifier)


def load_sample(dataset: Dataset, device: torch.device) -> Tensor:
    """Return 4 to 16 images for validating a model, fewer at higher resolutions."""
    pixel_count = dataset.load(dataset.select(0, 1)).shape[2:].numel()
    return dataset.load(dataset.select(0, min(max(_SAMPLE_PIXELS // pixel_count, 4), 16))).to(device)


def _attach_filter(inputs: ModelAndData, filter: Filter, *, optimize: bool) -> ModelAndData:
    sample = inputs.sample
    filter.validate_image_size(sample)
    scorer = FilterScorer(filter.scorer, sample, inputs.classifier.batch_size)
    validate_score_columns(scorer.column_count, inputs.classifier.classes)
    return replace(
        inputs, filter=filter, detector=Detector(scorer, filter.threshold, sample, optimize=optimize)
    )


def _get_validated_labels(model: Model, dataset: Dataset, classifier: Classifier) -> IntArray:
    labels = dataset.get_labels(classifier.classes)
    if labels.max() >= classifier.classes:
        raise InputError(
            f"{dataset.name} has labels up to {labels.max()}, but {model.name} has only "
            f"{classifier.classes} classes, numbered from 0"
        )
    # One extra output is common: a background or reject class.
    if dataset.benchmark and classifier.classes > BENCHMARKS[dataset.benchmark].classes + 1:
        raise InputError(
            f"{dataset.name} has {BENCHMARKS[dataset.benchmark].classes} classes, "
            f"but {model.name} has {classifier.classes}"
        )
    return labels


def configure_image_size(model: Model, dataset: Dataset, image_size: int | None) -> None:
    """Set `dataset.resize` to the model's preprocessing, and reject images of an incompatible size."""
    image_sizes = set(dataset.get_image_sizes(dataset.select(0, 8)))
    resize, image_size = model.resize, image_size or model.image_size
    if image_size is None and resize and model.is_resize_required:
        # Floating-point images of the target size are already processed, and would be rounded to 8 bits.
        is_float = np.asarray(next(dataset.read_images(dataset.select(0, 1)))()).dtype.kind == "f"
        is_processed = is_float and image_sizes == {(resize.image_size, resize.image_size)}
        dataset.resize = None if is_processed else resize
        return
    if image_size is not None:
        resize = Resize.with_center_crop(image_size, image_size, "bicubic")
    elif resize is None and model.size is None and dataset.benchmark == "imagenet":
        resize = Resize.with_center_crop(256, 224)
    if resize and image_size is None and max(map(min, image_sizes)) < resize.image_size / 2:
        _raise_size_mismatch(model, (resize.image_size, resize.image_size), dataset, min(image_sizes))
    # Images that already have the target size are not resized.
    if resize and image_sizes != {(resize.image_size, resize.image_size)}:
        dataset.resize, image_sizes = resize, {(resize.image_size, resize.image_size)}
    if model.size and image_sizes != {model.size}:
        _raise_size_mismatch(model, model.size, dataset, min(image_sizes - {model.size}))


def _raise_size_mismatch(
    model: Model, expected: tuple[int, int], dataset: Dataset, actual: tuple[int, int]
) -> None:
    raise InputError(
        f"{model.name} takes {expected[1]}×{expected[0]} images, but those of {dataset.name} are "
        f"{actual[1]}×{actual[0]}. If they are the right images, scale them with --image-size {expected[0]}"
    )
