"""The public functions `caabench.evaluate` and `caabench.attack`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from caabench.analysis.report import Report
from caabench.data.loading import DataInput
from caabench.engine.labels import parse_target_labels
from caabench.errors import InputError
from caabench.evaluation.coordinator import Coordinator
from caabench.evaluation.execution import execute_run, issue_warnings
from caabench.evaluation.options import EvaluationOptions, select_option_arguments
from caabench.evaluation.plan import plan_attacks
from caabench.evaluation.records import read_witness
from caabench.evaluation.runner import Runner
from caabench.filters.filter_file import FilterInput
from caabench.inputs.loading import load_inputs
from caabench.models.loading import ModelInput
from caabench.registry.attacks import ATTACKS, CURVE, DEFAULT_ATTACKS
from caabench.runtime.distributed.launch import Devices
from caabench.runtime.files import PathLike
from caabench.runtime.progress import Progress
from caabench.storage.outcomes import to_frame
from caabench.threats.intervals import Interval, build_threat_model
from caabench.threats.witnesses import Witness, replay_witnesses

_TARGETED_NOTE = "The attack was targeted, so the robust accuracy counts only changes to the target label."


@dataclass(frozen=True)
class Outcome:
    """The result of `attack` on N images."""

    images: Tensor
    """Float32 (N, C, H, W): the adversarial example where one was found, else the clean image."""
    robust: Tensor
    """Bool (N,): the image is classified correctly both clean and under every perturbation tried.

    With `target_labels`: it is classified correctly when clean, and no perturbation reached its target.
    """
    witnesses: list[Witness | None]
    """Per-image perturbations in order, such as [("hue", 1.2), ("linf", noise)]. None if none was found."""
    predictions: Tensor
    """Int64 (N,): the model's predicted class for each of `images`."""
    report: Report
    hd_robust: Tensor
    """Bool (N,): as `robust`, but the filter must accept the clean image, and only accepted witnesses count.

    Equal to `robust` without a filter.
    """
    reached_target: Tensor | None = None
    """Bool (N,): the model gives the image in `images` its target label. None if untargeted."""


def evaluate(
    model: ModelInput,
    data: DataInput | None = None,
    *,
    suite: str | Sequence[str] | None = EvaluationOptions.suite,
    attack: str | Sequence[str] | None = EvaluationOptions.attack,
    epsilon: str | float | None = EvaluationOptions.epsilon,
    intervals: Mapping[str, Interval] | None = EvaluationOptions.intervals,
    filter: FilterInput | None = EvaluationOptions.filter,
    limit: int | None = EvaluationOptions.limit,
    offset: int = EvaluationOptions.offset,
    seed: int = EvaluationOptions.seed,
    repeats: int = EvaluationOptions.repeats,
    effort: str = EvaluationOptions.effort,
    steps: int | None = EvaluationOptions.steps,
    rounds: int | None = EvaluationOptions.rounds,
    restarts: int = EvaluationOptions.restarts,
    early_stop: bool = EvaluationOptions.early_stop,
    grid_points: int = EvaluationOptions.grid_points,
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
) -> Report:
    """Measure a model's robust accuracy.

    Args:
        model: An nn.Module or other callable that maps images (N, C, H, W) in [0, 1] to class scores
            (N, classes), or to one score (N,) for two classes. Or any value of --model.
        data: A pair of images (N, C, H, W) and labels (N,), a torch Dataset or DataLoader, a Hugging Face
            Dataset, or any value of --data. None selects the model's own benchmark.
        suite: Suite names, as a sequence or comma-separated. None selects "full", or "l2" for
            RobustBench's L2 models.
        attack: Attack names, as a sequence or comma-separated. None selects random, scheduled and strong.
        epsilon: The bound of the noise, such as "8/255". None selects 8/255, 4/255 for ImageNet, or 0.5
            for l2.
        intervals: Bounds by component that replace the paper's, such as {"rotation": (-30, 30)}.
        filter: A `Filter`, or any value of --filter. Adds HD-Acc and LD Rate to the report.
        limit: The number of images to attack. None selects all.
        offset: The number of leading images to skip.
        seed: The first random seed.
        repeats: The number of consecutive seeds to run.
        effort: The budget of `strong` and the adaptive attacks: "quick", "standard" or "thorough".
        steps: Gradient steps per component. None selects 10, or 20 for linf alone.
        rounds: Optimization rounds. None selects 5 for `scheduled`, else 1.
        restarts: Random starts of the paper's attacks.
        early_stop: Whether to stop attacking an image once it is misclassified.
        grid_points: The number of values per scalar component in `grid`.
        weights: A checkpoint to load into the model.
        weights_key: Selects among several sets of weights in that checkpoint, such as "ema".
        normalize: The input normalization: a preset name, or "M,M,M/S,S,S".
        image_size: Resize and crop every image to this height and width.
        model_output: The key or index of the logits, for a model with several outputs.
        class_order: The label order of numbered class directories, such as "numeric" or "text".
        exif: Whether to "apply" or "ignore" the EXIF orientation.
        precision: "auto" searches on an optimized copy of the model, "float32" on the unmodified model.
        batch_size: Images per forward pass. None derives it from the device, the model and the images.
        device: The device of a single process. None selects one automatically.
        model_dir: The RobustBench model directory. None selects the cache.
        data_dir: The directory of the named data sets. None selects the cache.
        out: The run directory to write or resume. Witnesses are kept only with `out` or `runs_dir`.
        runs_dir: Without `out`, the parent of a run directory that is named after the run.
        devices: Run one process on each of these devices. The model and the data must be picklable.
        distributed: Divide the work among the processes of torchrun, which must all make this call.
        progress: Receives progress updates, messages and warnings.

    Returns:
        The clean and robust accuracies, with the outcome of each image, suite, attack and seed.

    Raises:
        InputError: An argument is invalid, or `out` belongs to a different run.
        Interrupted: Ctrl-C stopped the attacks. Its `report` holds the partial results.
    """
    options = EvaluationOptions(**select_option_arguments(locals()))
    return execute_run(
        model,
        data,
        options,
        plan_attacks(options, model, data),
        out=out,
        runs_dir=runs_dir,
        devices=devices,
        distributed=distributed,
        progress=progress,
    )


def attack(
    model: ModelInput,
    images: Any,
    labels: Any = None,
    *,
    suite: str | Sequence[str] | None = EvaluationOptions.suite,
    attack: str = DEFAULT_ATTACKS[-1],
    target_labels: Any = None,
    epsilon: str | float | None = EvaluationOptions.epsilon,
    intervals: Mapping[str, Interval] | None = EvaluationOptions.intervals,
    filter: FilterInput | None = EvaluationOptions.filter,
    limit: int | None = EvaluationOptions.limit,
    offset: int = EvaluationOptions.offset,
    seed: int = EvaluationOptions.seed,
    repeats: int = EvaluationOptions.repeats,
    effort: str = EvaluationOptions.effort,
    steps: int | None = EvaluationOptions.steps,
    rounds: int | None = EvaluationOptions.rounds,
    restarts: int = EvaluationOptions.restarts,
    early_stop: bool = EvaluationOptions.early_stop,
    grid_points: int = EvaluationOptions.grid_points,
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
    progress: Progress | None = None,
) -> Outcome:
    """Run one attack in one suite, and return the adversarial images with their witnesses.

    The keywords that are not listed here are those of `evaluate`.

    Args:
        model: An nn.Module or other callable that maps images (N, C, H, W) in [0, 1] to class scores
            (N, classes), or to one score (N,) for two classes. Or any value of --model.
        images: A tensor or array of shape (N, C, H, W), with values in [0, 1]. Without `labels`, any
            `data` of `evaluate`; the outcome is then in the order of its indices.
        labels: The true class indices, of shape (N,).
        suite: The name of one suite. None selects the default of `evaluate`.
        attack: The name of one attack.
        target_labels: For a targeted attack, the class that each image must be given, of shape (N,), or one
            class for all. It must differ from the label. Misclassified images are then attacked too.
        limit: Must keep its default, since every image is attacked.
        offset: Must keep its default.
        repeats: Must keep its default.

    Returns:
        An `Outcome`, with tensors on the device of `images`.

    Raises:
        InputError: An argument is invalid, or selects several suites, attacks or seeds, or a subset of the
            images. Or `target_labels` is given with a filter, or for an attack that is only untargeted.
    """
    options = EvaluationOptions(**select_option_arguments(locals()))
    attack_specs = plan_attacks(options, model)
    if len(attack_specs) > 1 or repeats > 1 or limit is not None or offset:
        raise InputError("attack() runs one suite and one attack, once, on every image. Use evaluate()")
    if target_labels is not None:
        _validate_target_support(attack_specs[0].attack, has_filter=filter is not None)
    with load_inputs(model, images if labels is None else (images, labels), options) as inputs:
        # Keep the channel order of `images`, so that the adversarial examples have the same order.
        inputs.model.is_channel_order_stated = True
        targets = parse_target_labels(target_labels, inputs.labels, inputs.classifier.classes)
        runner = Runner(inputs, options, attack_specs, progress or Progress(), targets)
        tables: list[pa.Table] = []
        Coordinator(runner, tables.append).compute_missing_outcomes(to_frame([]))
        table = pa.concat_tables(tables).sort_by("image")
        adversarial = inputs.dataset.load(table["image"].to_numpy())
        threat = build_threat_model(runner.manifest.attack_specs[0].components, runner.manifest.intervals)
        witnesses = [read_witness(row, threat.epsilon, adversarial.shape[1:]) for row in table.to_pylist()]
        for start in range(0, len(table), size := inputs.classifier.batch_size):
            batch = adversarial[start : start + size]
            batch_witnesses = [witness or [] for witness in witnesses[start : start + size]]
            batch.copy_(replay_witnesses(threat, batch.to(inputs.classifier.device), batch_witnesses))
    output_device = images.device if isinstance(images, Tensor) else torch.device("cpu")
    manifest, predictions = runner.manifest, table["prediction"].to_numpy()
    if targets is not None:
        manifest = replace(manifest, notes=[*manifest.notes, _TARGETED_NOTE])
    report = issue_warnings(Report(manifest, to_frame([table])), runner.progress)
    return Outcome(
        adversarial.to(output_device),
        torch.tensor(table["robust"].to_pylist(), device=output_device),
        [
            witness
            and [
                (name, value.to(output_device) if isinstance(value, Tensor) else value)
                for name, value in witness
            ]
            for witness in witnesses
        ],
        torch.tensor(predictions, device=output_device),
        report,
        torch.tensor(report.behind_filter.outcomes.robust.tolist(), device=output_device),
        None if targets is None else torch.tensor(predictions == targets, device=output_device),
    )


def _validate_target_support(attack_name: str, *, has_filter: bool) -> None:
    if has_filter:
        raise InputError("target_labels cannot be combined with a filter")
    if not ATTACKS[attack_name].supports_targets:
        names = (name for name, attack in ATTACKS.items() if attack.supports_targets and name != CURVE)
        raise InputError(
            f"the attack {attack_name} does not take target_labels. These do: {', '.join(names)}"
        )
