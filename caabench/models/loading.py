"""Resolves the `model` argument, a callable or a string spec, to a Model."""

import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from caabench.data.class_names import CLASS_ORDERS, NUMERIC
from caabench.data.dataset import MAX_IMAGE_SIZE, Dataset
from caabench.errors import InputError, resolve_name, validate_int_range
from caabench.models import factories, zoo
from caabench.models.architectures import (
    build_untrained_model,
    create_timm_architecture,
    is_architecture,
    list_architecture_names,
    load_architecture,
)
from caabench.models.callables import convert_to_module, get_callable_name
from caabench.models.checkpoints import Checkpoint, read_checkpoint
from caabench.models.exported import load_exported_program
from caabench.models.hugging_face import is_hugging_face_spec, load_hugging_face_model
from caabench.models.model import Model
from caabench.models.model_file import BUNDLED, read_model_card
from caabench.models.normalization import parse_normalization, specifies_channel_order
from caabench.models.timm_models import (
    get_timm_class_names,
    get_timm_preprocessing,
    load_pretrained_timm_network,
    resolve_timm_name,
)
from caabench.models.weight_selection import select_weights
from caabench.registry.benchmarks import BENCHMARKS
from caabench.runtime.files import PathLike, get_absolute_path, get_cache_directory
from caabench.runtime.user_code import make_spec_absolute, mark_code_trusted

ModelInput = nn.Module | Callable[[Tensor], object] | PathLike

_MODEL_FILE_SUFFIXES = (".py", ".pt", ".pth", ".th", ".tar", ".ckpt", ".bin", ".onnx", ".safetensors", ".pt2")


def load_model(
    model: ModelInput,
    weights: PathLike | None = None,
    normalize: str | None = None,
    model_dir: PathLike | None = None,
    benchmark: str | None = None,
    training_data: tuple[Dataset, int | None] | None = None,
    weights_key: str | None = None,
) -> Model:
    """Load a model and its preprocessing.

    Args:
        model: A module or other callable, a built-in name, a model file or a factory spec.
        weights: A checkpoint for an architecture, a factory or an exported program.
        normalize: The --normalize value, which overrides any stored or default normalization.
        model_dir: The directory of downloaded checkpoints.
        benchmark: The dataset's benchmark, which disambiguates model names such as `Madry`.
        training_data: The training set and its --image-size (None if not resized). Required to build an
            architecture without `weights`.
        weights_key: Selects among several sets of weights in the `weights` file.

    Raises:
        InputError: The model cannot be found or loaded, or the weights do not match it.
    """
    normalization = None if normalize is None else parse_normalization(normalize)
    if weights is None and weights_key is not None:
        raise InputError("--weights-key selects a set of weights in the --weights file, so give that too")
    checkpoint = None if weights is None else read_checkpoint(get_absolute_path(weights), weights_key)
    if callable(model):
        _reject_weights(checkpoint, "a model object")
        loaded_model = Model(get_callable_name(model), convert_to_module(model))
    elif isinstance(model, str | os.PathLike):
        loaded_model = _load_from_spec(
            os.fspath(model).strip(),
            checkpoint,
            get_cache_directory("models", model_dir),
            benchmark,
            training_data,
        )
        loaded_model.source |= {
            "weights": str(checkpoint.path) if checkpoint else None,
            "model_dir": None if model_dir is None else str(get_absolute_path(model_dir)),
        }
        if weights_key is not None:
            loaded_model.source["weights_key"] = weights_key
    else:
        raise InputError(
            f"the model must be a torch.nn.Module, a function or a name, not {type(model).__name__}"
        )
    loaded_model.source["normalize"] = normalize
    loaded_model.is_channel_order_stated = specifies_channel_order(normalize or "")
    loaded_model.notes += checkpoint.notes if checkpoint else []
    if normalization is not None:
        loaded_model.normalization, loaded_model.is_normalization_explicit = normalization, True
        loaded_model.is_normalization_published = False
    return loaded_model


def _load_from_spec(
    spec: str,
    checkpoint: Checkpoint | None,
    directory: Path,
    benchmark: str | None,
    training_data: tuple[Dataset, int | None] | None,
) -> Model:
    if spec.lower() in BUNDLED:
        _reject_weights(checkpoint, spec)
        bundled = BUNDLED[spec.lower()]
        model = _load_from_file(bundled.path)
        model.name = bundled.name
        _set_benchmark(model, bundled.benchmark)
    elif spec.lower().startswith("timm:"):
        model = _load_from_timm(spec, checkpoint)
    elif is_hugging_face_spec(spec):
        model = _apply_checkpoint(load_hugging_face_model(spec), checkpoint)
        spec = str(model.architecture)
        # A fine-tuned model often keeps the image processor of its base model, whatever its training used.
        model.is_normalization_published = checkpoint is None and model.benchmark == "imagenet"
    elif spec.lower().endswith(_MODEL_FILE_SUFFIXES):
        if not spec.lower().endswith(".pt2"):
            _reject_weights(checkpoint, spec)
        path = get_absolute_path(spec)
        model, spec = _apply_checkpoint(_load_from_file(path), checkpoint), str(path)
    elif factories.is_code_spec(spec):
        model = Model(spec.rpartition(":")[2], factories.build_from_factory(spec))
        model, spec = _apply_checkpoint(model, checkpoint), make_spec_absolute(spec)
    elif checkpoint:
        model = _apply_model_card(load_architecture(spec, checkpoint), checkpoint)
    elif is_architecture(spec) and spec.lower() not in {entry.id.lower() for entry in zoo.list_entries()}:
        if training_data is None:
            raise InputError(
                f"{spec} is an architecture: give its --weights, or use timm:NAME for pretrained ones. "
                "`train-gat` with --data trains it from scratch"
            )
        dataset, image_size = training_data
        class_count = BENCHMARKS[benchmark].classes if benchmark else max(dataset.class_count, 2)
        validate_int_range(f"the number of classes in {dataset.name}", class_count, 2, 10**6)
        image_size = image_size or min(dataset.get_image_sizes(dataset.select(0, 1))[0])
        model = build_untrained_model(spec, class_count, image_size, 1 if dataset.is_grayscale else 3)
    else:
        entry = zoo.find_entry(spec, benchmark, [*BUNDLED, *list_architecture_names()])
        model, spec = zoo.load_entry(entry, directory), str(entry)
        model.is_normalization_published = True
    if factories.is_code_spec(spec):
        mark_code_trusted(spec)
    model.source["model"] = spec
    return model


def _load_from_file(path: Path) -> Model:
    if not path.is_file():
        raise InputError(f"there is no model file {path}")
    if path.suffix.lower() == ".pt2":
        return load_exported_program(path)
    if path.suffix.lower() == ".py":
        raise InputError(f"specify the factory function too, as in {path.name}:factory")
    card = read_model_card(path)
    if card is None or card.architecture is None:
        raise InputError(
            f"{path.name} does not say which network it is for. Give it as --weights, with an architecture "
            "or FILE.py:factory as --model"
        )
    checkpoint = read_checkpoint(path)
    if is_hugging_face_spec(card.architecture):
        return _apply_checkpoint(load_hugging_face_model(card.architecture), checkpoint)
    if "/" in card.architecture:
        return _apply_checkpoint(
            zoo.build_robustbench_model(zoo.find_entry(card.architecture, None, [])), checkpoint
        )
    if card.architecture.startswith("timm:"):
        return _load_from_timm(card.architecture, checkpoint)
    return _apply_model_card(load_architecture(card.architecture, checkpoint), checkpoint)


def _apply_checkpoint(model: Model, checkpoint: Checkpoint | None) -> Model:
    if checkpoint is None:
        return model
    selection = select_weights(checkpoint, model.network)
    selection.load_into(model.network, f"{checkpoint.path} does not fit {model.name}")
    model.name = f"{checkpoint.title} ({model.name})"
    selection.configure_model(model)
    return _apply_model_card(model, checkpoint)


def _load_from_timm(spec: str, checkpoint: Checkpoint | None) -> Model:
    name = resolve_timm_name(spec.partition(":")[2])
    if checkpoint:
        model = create_timm_architecture(name).load(checkpoint)
        model.name = f"{checkpoint.title} (timm:{name})"
    else:
        model = Model(f"timm:{name}", load_pretrained_timm_network(name), architecture=f"timm:{name}")
        model.class_names, model.is_normalization_published = get_timm_class_names(model.network), True
    network = model.network
    resize, normalization = get_timm_preprocessing(network)
    if not model.is_normalization_stored:
        model.normalization = normalization
    is_imagenet_model = getattr(network, "num_classes", None) == BENCHMARKS["imagenet"].classes
    # timm's input size does not apply to a checkpoint with a different class count.
    model.resize = resize if is_imagenet_model or not checkpoint else None
    model.benchmark = "imagenet" if is_imagenet_model else None
    return _apply_model_card(model, checkpoint)


def _apply_model_card(model: Model, checkpoint: Checkpoint | None) -> Model:
    """Apply the input metadata of the checkpoint's model card, if it has one."""
    if checkpoint and (card := read_model_card(checkpoint.path)):
        model.set_stored_normalization(parse_normalization(card.normalize))
        model.is_color_invariant |= card.is_color_invariant
        model.compatible_architectures = {}
        model.class_order = resolve_name(card.class_order or NUMERIC, CLASS_ORDERS, "class order")
        own_size = model.resize.image_size if model.resize and model.is_resize_required else None
        if card.image_size not in (None, own_size):
            validate_int_range(f"the image size in {checkpoint.path}", card.image_size, 1, MAX_IMAGE_SIZE)
            model.image_size = card.image_size
        model.channel_count = card.channel_count or model.channel_count
        model.class_names = card.class_names or model.class_names
        _set_benchmark(model, card.dataset and resolve_name(card.dataset, BENCHMARKS, "data set"))
    return model


def _set_benchmark(model: Model, benchmark: str | None) -> None:
    model.benchmark = benchmark
    if benchmark and benchmark != "imagenet" and not (model.resize or model.image_size):
        model.size = (BENCHMARKS[benchmark].image_size,) * 2


def _reject_weights(checkpoint: Checkpoint | None, model_description: str) -> None:
    if checkpoint:
        raise InputError(
            f"{model_description} has its own weights; --weights goes with an architecture or a factory"
        )
