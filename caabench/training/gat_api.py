"""The public function `caabench.train_gat`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from caabench.data.class_names import NUMERIC
from caabench.data.loading import DataInput
from caabench.errors import InputError, wrap_input_errors
from caabench.inputs.loading import ModelAndData, add_color_invariance, load_inputs
from caabench.inputs.validation import check_clean_accuracy
from caabench.models.callables import convert_to_module
from caabench.models.fingerprints import compute_module_response, compute_weights_fingerprint
from caabench.models.loading import ModelInput
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress
from caabench.threats.intervals import Interval
from caabench.training.command import Trained, open_training_command, validate_trainable
from caabench.training.gat_objective import GatObjective
from caabench.training.gat_recipes import RECIPES, GatOptions
from caabench.training.options import DEFAULT_GAT_DIRECTORY, DEFAULT_GAT_MODEL
from caabench.training.plan import TrainingPlan, split_dataset

_MAX_DEFAULT_VALIDATION_SIZE = 500


def train_gat(
    model: ModelInput = DEFAULT_GAT_MODEL,
    data: DataInput | None = None,
    *,
    out: PathLike = DEFAULT_GAT_DIRECTORY,
    recipe: str = GatOptions.recipe,
    loss: str | None = GatOptions.loss,
    beta: float | None = GatOptions.beta,
    suite: str | None = GatOptions.suite,
    epsilon: str | float | None = GatOptions.epsilon,
    intervals: Mapping[str, Interval] | None = GatOptions.intervals,
    steps: int | None = GatOptions.steps,
    augment: str | Sequence[str] | None = GatOptions.augment,
    color_invariant: bool = GatOptions.color_invariant,
    min_noise: float | None = GatOptions.min_noise,
    epochs: int | None = GatOptions.epochs,
    minutes: float | None = GatOptions.minutes,
    batch_size: int | None = GatOptions.batch_size,
    learning_rate: float | None = GatOptions.learning_rate,
    validation: int | None = GatOptions.validation,
    seed: int = GatOptions.seed,
    precision: str = GatOptions.precision,
    device: str | torch.device | None = GatOptions.device,
    weights: PathLike | None = GatOptions.weights,
    weights_key: str | None = GatOptions.weights_key,
    normalize: str | None = GatOptions.normalize,
    image_size: int | None = GatOptions.image_size,
    model_output: str | int | None = GatOptions.model_output,
    class_order: str | None = GatOptions.class_order,
    exif: str | None = GatOptions.exif,
    model_dir: PathLike | None = GatOptions.model_dir,
    data_dir: PathLike | None = GatOptions.data_dir,
    progress: Progress | None = None,
) -> Trained:
    """Train a classifier against composite attacks, or resume the run in `out`.

    Under torchrun, every process must make this call.

    Args:
        model: A model name, a file, a factory or a callable, as for `evaluate`. It maps images of
            shape (N, C, H, W) in [0, 1] to class scores of shape (N, classes). A module is copied, and
            is not modified. An architecture without `weights` is trained from scratch.
        data: The training set: a name, a path, or images (N, C, H, W) with labels (N,), as for
            `evaluate`. Default: the training set of the model's benchmark.
        out: The training directory. A call with the same settings resumes from its checkpoint.
        recipe: fast, gat-f, gat-fs, rsp, linf or standard.
        loss: madry, trades or damped. Default: damped for fast, trades for rsp, otherwise madry.
        beta: The weight of the KL term of the TRADES loss. Default: 6.
        suite: The one suite to train and validate against. Default: full.
        epsilon: The ℓ∞ bound of the noise, such as "8/255". Default: 8/255, and 4/255 for ImageNet.
        intervals: Component intervals that replace the defaults, such as `{"rotation": (-30, 30)}`.
        steps: The attack's gradient steps. Default: 3 for fast, otherwise 7 per component.
        augment: crop, flip, both or none. Default: those that preserve a benchmark's labels;
            none for other data.
        color_invariant: Put `ColorInvariant` before the normalization and the network. The model file
            records it. A starting model that has the layer keeps it.
        min_noise: For fast, the fraction of epsilon that attacks the least robust images, up to 1. A higher
            value trades clean accuracy for robustness to the noise. Default: 0.3.
        epochs: The number of epochs. Default: the recipe's. Mutually exclusive with `minutes`.
        minutes: The wall-clock training time, to which the learning rate schedule is scaled.
            Mutually exclusive with `epochs`.
        batch_size: The number of images per step, over all processes. Default: the recipe's.
        learning_rate: The peak learning rate. Default: the recipe's, scaled to `batch_size`.
        validation: The number of held-out training images. Default: 10% of `data`, at most 500.
        seed: Seeds the initial weights, the batches and the attack.
        precision: auto (mixed bfloat16 where the hardware supports it) or float32.
        device: cpu, cuda, cuda:1 or mps. Default: as for `evaluate`.
        weights: A checkpoint for an architecture or a factory.
        weights_key: Selects among several sets of weights in that checkpoint, such as "ema".
        normalize: The input normalization: a preset, a mean and std, bgr, 0-255 or none.
        image_size: Scale and crop every image to this height and width.
        model_output: The key or index of the class scores among several outputs.
        class_order: How numbered class directories map to labels, such as numeric or text.
        exif: Whether to apply or ignore the EXIF orientation.
        model_dir: A RobustBench model directory. Default: the cache.
        data_dir: The directory of the named data sets. Default: the cache.
        progress: Callbacks for messages, warnings and the end of each training step.

    Returns:
        The path of the file with the best weights, their validation metrics, and the metrics of
        every validation.

    Raises:
        InputError: An option, the model or the data is invalid, or `out` holds a different run.
        DivergedError: The loss or the weights became NaN or infinite. The last finite checkpoint is kept.
    """
    options = GatOptions(
        recipe=recipe,
        loss=loss,
        beta=beta,
        suite=suite,
        epsilon=epsilon,
        intervals=intervals,
        steps=steps,
        augment=augment,
        color_invariant=color_invariant,
        min_noise=min_noise,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        learning_rate=learning_rate,
        validation=validation,
        seed=seed,
        precision=precision,
        device=device,
        weights=weights,
        weights_key=weights_key,
        normalize=normalize,
        image_size=image_size,
        model_output=model_output,
        class_order=class_order,
        exif=exif,
        model_dir=model_dir,
        data_dir=data_dir,
    )
    if callable(model):
        with wrap_input_errors("the model cannot be copied for training"):
            model = copy.deepcopy(convert_to_module(model))
    with (
        open_training_command("train-gat", options, out, progress) as command,
        load_inputs(
            model, data, command.input_options, for_training=True, fallback_class_order=NUMERIC
        ) as inputs,
    ):
        _check_initial_model(inputs, command.progress)
        if options.color_invariant:  # after the check, whose accuracies are those of the model as published
            inputs = add_color_invariance(inputs)
        if options.augment is None and "augmentation" in command.recorded_settings:
            options = replace(options, augment=command.recorded_settings["augmentation"] or "none")
        schedule = RECIPES[options.recipe].get_schedule(inputs.dataset.benchmark or inputs.model.benchmark)
        training_ids, validation_ids = split_dataset(
            inputs.dataset, options.validation or min(_MAX_DEFAULT_VALIDATION_SIZE, len(inputs.dataset) // 10)
        )
        plan = TrainingPlan.from_options(inputs.dataset, training_ids, options, schedule)
        objective = GatObjective(inputs, options, plan.batch_size, validation_ids, command.workers)
        if options.augment is None and not objective.settings["augmentation"]:
            command.progress.message(
                f"{inputs.dataset.name} is not augmented, since its labels may depend on orientation or "
                "position. If they do not, --augment crop,flip reduces overfitting."
            )
        if inputs.model.is_color_invariant:
            command.progress.message(
                "The weights require the color-invariant layer, which caabench adds when it loads the file. "
                "In your own code, apply caabench.ColorInvariant() before the normalization and the network."
            )
        trained = command.train(
            objective,
            plan,
            compute_weights_fingerprint(objective.network),
            compute_module_response(objective.network, inputs.sample),
        )
        if objective.has_collapsed(trained.best, trained.metrics[:1]):
            command.progress.warn(
                f"Warning: the model has only {trained.best['clean_accuracy']:.1%} clean accuracy, so it "
                "may predict one class for nearly every image. Try a lower --learning-rate, or a longer run."
            )
        return trained


def _check_initial_model(inputs: ModelAndData, progress: Progress) -> None:
    """Check that the model is trainable, and report its notes and the warnings of `check_clean_accuracy`."""
    model = inputs.model
    validate_trainable(inputs)
    if not inputs.classifier.is_differentiable or not any(
        weight.requires_grad for weight in inputs.network.parameters()
    ):
        raise InputError(f"{model.name} cannot be trained: no gradient reaches its input or its weights")
    if model.is_untrained:
        progress.message(f"{model.name} has no --weights, so it is trained from scratch.")
        return
    if inputs.dataset.benchmark is None:
        model.clean_accuracy = None  # the published accuracy does not apply to other data
    notes = check_clean_accuracy(
        model, inputs.network, inputs.classifier, inputs.dataset, allows_chance_accuracy=True
    )
    for note in [*model.notes, *notes]:
        progress.warn(note)
