"""The implementation of `caabench.train_filter`."""

import math
from dataclasses import replace

import torch
from torch import nn

from caabench.data.dataset import Dataset
from caabench.data.loading import DataInput, load_data
from caabench.engine.filter_scorer import FilterScorer
from caabench.errors import InputError
from caabench.filters.filter_file import write_filter_file
from caabench.filters.scorers import Discriminator, PerClass
from caabench.inputs.loading import ModelAndData, configure_image_size, load_inputs, load_sample
from caabench.inputs.validation import check_clean_accuracy
from caabench.models.fingerprints import compute_module_response, compute_weights_fingerprint
from caabench.models.loading import ModelInput
from caabench.models.model import Model
from caabench.registry.benchmarks import get_default_epsilon
from caabench.runtime.arrays import IntArray
from caabench.runtime.batching import estimate_batch_size
from caabench.runtime.devices import fork_random_state, select_device
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress
from caabench.storage.cards import FilterCard
from caabench.threats.intervals import parse_epsilon
from caabench.training.command import Trained, TrainingCommand, open_training_command, validate_trainable
from caabench.training.density import fit_density
from caabench.training.filter_objectives import (
    DiscriminatorObjective,
    FilterObjective,
    PerClassObjective,
)
from caabench.training.filter_recipes import FilterOptions, configure_discriminator
from caabench.training.mixed_noise_objective import MixedNoiseObjective
from caabench.training.objective import MetricsRow
from caabench.training.plan import TrainingPlan, split_dataset
from caabench.training.threshold import ValidationSet, compute_threshold

_MIN_VALIDATION_SIZE, _MAX_DEFAULT_VALIDATION_SIZE = 100, 2000
_MIN_USEFUL_AUC = 0.75


def train_filter(
    data: DataInput | None = None,
    model: ModelInput | None = None,
    *,
    out: PathLike = "runs/filter",
    kind: str = FilterOptions.kind,
    recipe: str = FilterOptions.recipe,
    delta: float | None = FilterOptions.delta,
    false_rejection_rate: float = FilterOptions.false_rejection_rate,
    epsilon: str | float | None = FilterOptions.epsilon,
    steps: int | None = FilterOptions.steps,
    epochs: int | None = FilterOptions.epochs,
    minutes: float | None = FilterOptions.minutes,
    batch_size: int | None = FilterOptions.batch_size,
    learning_rate: float | None = FilterOptions.learning_rate,
    validation: int | None = FilterOptions.validation,
    seed: int = FilterOptions.seed,
    precision: str = FilterOptions.precision,
    device: str | torch.device | None = FilterOptions.device,
    weights: PathLike | None = FilterOptions.weights,
    weights_key: str | None = FilterOptions.weights_key,
    normalize: str | None = FilterOptions.normalize,
    image_size: int | None = FilterOptions.image_size,
    model_output: str | int | None = FilterOptions.model_output,
    class_order: str | None = FilterOptions.class_order,
    exif: str | None = FilterOptions.exif,
    model_dir: PathLike | None = FilterOptions.model_dir,
    data_dir: PathLike | None = FilterOptions.data_dir,
    progress: Progress | None = None,
) -> Trained:
    """Train a filter on natural images, or resume the run in `out`.

    Args:
        data: Natural images: a name, a path, or images (N, C, H, W) in [0, 1] with labels (N,), as for
            `evaluate`. Default: cifar10, or the training set of the model's benchmark.
        model: The classifier that the kinds kde and per-class are bound to, as for `evaluate`.
        out: The training directory. A call with the same settings resumes from its checkpoint.
        kind: discriminator, kde or per-class.
        recipe: fast or paper.
        delta: The fraction of pixel values that get random instead of adversarial noise in the surrogate
            game, at the end of the curriculum. Default: the recipe's.
        false_rejection_rate: The fraction of the held-out natural images that the threshold rejects.
        epsilon: The ℓ∞ bound of the noise, such as "8/255". Default: 8/255, and 4/255 for ImageNet.
        steps: The attacker's gradient steps. Default: the recipe's.
        epochs: The number of epochs. Default: the recipe's. Mutually exclusive with `minutes`.
        minutes: The wall-clock training time, to which the learning rate schedule is scaled.
            Mutually exclusive with `epochs`.
        batch_size: The number of images per step, over all processes. Default: the recipe's.
        learning_rate: The peak learning rate. Default: the recipe's, scaled to `batch_size`.
        validation: The number of held-out images on which the threshold is set.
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
        The path of the filter file, its validation metrics, and the metrics of every validation.

    Raises:
        InputError: An option, the model or the data is invalid, or `out` holds a different run.
        DivergedError: The loss or the weights became NaN or infinite.
    """
    filter_options = FilterOptions(
        kind=kind,
        recipe=recipe,
        delta=delta,
        false_rejection_rate=false_rejection_rate,
        epsilon=epsilon,
        steps=steps,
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
    if (filter_options.kind == "discriminator") != (model is None):
        problem = "needs --model" if model is None else "works with any model, so it takes no --model"
        raise InputError(f"--kind {filter_options.kind} {problem}")
    with open_training_command("train-filter", filter_options, out, progress) as command:
        if model is None:
            return _train_discriminator(command, "cifar10" if data is None else data, filter_options)
        with load_inputs(model, data, command.input_options, for_training=True) as inputs:
            if inputs.model.is_untrained:
                raise InputError(f"{inputs.model.name} is an architecture: give its --weights")
            notes = check_clean_accuracy(inputs.model, inputs.network, inputs.classifier, inputs.dataset)
            for note in [*inputs.model.notes, *notes]:
                command.progress.warn(note)
            return (_fit_kde if filter_options.kind == "kde" else _train_per_class)(
                command, inputs, filter_options
            )


def _train_discriminator(command: TrainingCommand, data: DataInput, options: FilterOptions) -> Trained:
    with torch.inference_mode(False), torch.enable_grad(), fork_random_state(options.seed):
        dataset = load_data(data, options.data_dir, "train", exif=command.input_options.exif)
        recipe = options.resolve_recipe(command.recorded_settings)
        network_options = configure_discriminator(recipe, dataset, command.recorded_settings)
        network = Discriminator(**network_options).eval()
        configure_image_size(Model("the discriminator", network), dataset, options.image_size)
        device = select_device(command.input_options.device, network)
        sample = load_sample(dataset, device)
        ids, validation_ids = _split_ids(dataset, options)
        batch_size = estimate_batch_size(network.to(device), sample)
        validation_set = ValidationSet(dataset, validation_ids, dataset.labels, sample, batch_size)
        card = FilterCard(options.kind, 0, list(sample.shape[2:]), network=network_options)
        epsilon = get_default_epsilon(dataset.benchmark, dataset.class_count, min(card.image_size))
        objective_class = MixedNoiseObjective if recipe.noise_fractions else DiscriminatorObjective
        return _train_adversarially(
            command, objective_class, network, card, ids, validation_set, options, epsilon
        )


def _train_per_class(command: TrainingCommand, inputs: ModelAndData, options: FilterOptions) -> Trained:
    validate_trainable(inputs)
    classifier = inputs.classifier
    returns_logits = (
        isinstance(classifier.module(inputs.sample.clone()), torch.Tensor)
        and not classifier.reader.outputs_probabilities
    )
    if not (returns_logits and classifier.is_differentiable):
        raise InputError(
            "--kind per-class retrains a copy of the model, which must return differentiable logits alone"
        )
    ids, validation_set, card = _prepare_classifier_filter(inputs, options)
    scorer = PerClass(inputs.classifier.module).eval().requires_grad_()
    return _train_adversarially(
        command, PerClassObjective, scorer, card, ids, validation_set, options, inputs.default_epsilon
    )


def _train_adversarially(
    command: TrainingCommand,
    objective_class: type[FilterObjective],
    network: nn.Module,
    card: FilterCard,
    ids: IntArray,
    validation_set: ValidationSet,
    options: FilterOptions,
    default_epsilon: str,
) -> Trained:
    if not (epsilon := parse_epsilon(default_epsilon if options.epsilon is None else options.epsilon)):
        raise InputError("--epsilon must be positive: at 0, attacked images equal natural images")
    recipe = options.resolve_recipe(command.recorded_settings)
    plan = TrainingPlan.from_options(validation_set.dataset, ids, options, recipe.schedule)
    scorer = FilterScorer(network, validation_set.sample, validation_set.batch_size)
    objective = objective_class(
        scorer, card, validation_set, options, recipe, epsilon, plan.batch_size, command.workers
    )
    trained = command.train(objective, plan, card.classifier, card.response)
    if trained.best["auc"] < _MIN_USEFUL_AUC:
        command.progress.warn(
            "Warning: the filter's validation AUC is low, so it will miss many attacks. Train for longer, or "
            "with fewer --steps. Natural noise in the images also hides small perturbations."
        )
    return trained


def _fit_kde(command: TrainingCommand, inputs: ModelAndData, options: FilterOptions) -> Trained:
    ids, validation_set, card = _prepare_classifier_filter(inputs, options)
    run_settings = {
        "model": card.classifier,
        "response": card.response,
        "data": inputs.dataset.fingerprint,
        "kind": options.kind,
        "image_size": card.image_size,
        "validation_size": len(validation_set.ids),
        **options.threshold_settings,
    }
    with command.lock(inputs.dataset, run_settings) as directory:
        path = directory.path / FilterObjective.result_name

        def fit_and_save() -> MetricsRow:
            if path.exists() and (stored_rates := directory.read_checkpoint()):
                command.progress.message(f"{directory.path} is already finished.")
                return stored_rates
            density = fit_density(inputs, ids, validation_set.ids)
            scorer = FilterScorer(density, inputs.sample, validation_set.batch_size)
            natural_scores = validation_set.compute_scores(scorer)
            threshold = compute_threshold(natural_scores, options.false_rejection_rate)
            rates = {"clean_ld_rate": float((natural_scores >= threshold).mean())}
            directory.write_checkpoint(rates)
            write_filter_file(path, density, replace(card, threshold=threshold))
            return rates

        row = command.workers.run_on_main(fit_and_save)
    return Trained(path, row, [row], command.workers.is_main)


def _prepare_classifier_filter(
    inputs: ModelAndData, options: FilterOptions
) -> tuple[IntArray, ValidationSet, FilterCard]:
    """Return the training ids, validation set and card for a filter that is specific to one classifier."""
    ids, validation_ids = _split_ids(inputs.dataset, options)
    classifier, sample = inputs.classifier, inputs.sample
    card = FilterCard(
        options.kind,
        0,
        list(sample.shape[2:]),
        classifier=compute_weights_fingerprint(classifier.module),
        response=compute_module_response(classifier.module, sample),
    )
    return (
        ids,
        ValidationSet(
            inputs.dataset, validation_ids, inputs.labels, sample, classifier.batch_size, classifier
        ),
        card,
    )


def _split_ids(dataset: Dataset, options: FilterOptions) -> tuple[IntArray, IntArray]:
    rate = options.false_rejection_rate
    min_size = max(math.ceil(1 / rate), _MIN_VALIDATION_SIZE)  # with fewer, no image would be rejected
    if options.validation is not None and options.validation < min_size:
        raise InputError(
            f"a threshold for a false rejection rate of {rate:g} needs --validation {min_size} or more"
        )
    return split_dataset(
        dataset, options.validation or max(min(_MAX_DEFAULT_VALIDATION_SIZE, len(dataset) // 10), min_size)
    )
