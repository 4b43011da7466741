"""Validates that a model and its data match. Most wrong results come from mismatched preprocessing."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from caabench.data.dataset import Dataset
from caabench.engine.classifier import Classifier
from caabench.errors import InputError
from caabench.inputs.alternatives import (
    Alternative,
    accepts_out_of_range,
    find_better_alternatives,
    has_color,
    is_well_above_chance,
    list_normalizations,
)
from caabench.inputs.paired_tests import Comparison, compare_sequentially
from caabench.models.declared_input import Declaration, find_unapplied_declaration
from caabench.models.model import Model
from caabench.models.normalization import (
    IDENTITY_NORMALIZATION,
    PRESETS,
    Normalization,
    format_normalization,
    specifies_channel_order,
)
from caabench.registry.benchmarks import BENCHMARKS

_TRIAL_PIXEL_BUDGETS = (2**20, 2**24)  # for the first trial, and for a second if that is inconclusive
_MIN_TRIAL_IMAGES, _MAX_TRIAL_IMAGES = 48, 200
_COMPARED_IMAGES_PER_JOB_IMAGE = 20
_PROBE_IMAGE_COUNT = 4
_MAX_ACCURACY_DEFICIT = 0.15  # below the published accuracy


def check_clean_accuracy(
    model: Model,
    network: nn.Module,
    classifier: Classifier,
    dataset: Dataset,
    *,
    image_count: int | None = None,
    allows_chance_accuracy: bool = False,
) -> list[str]:
    """Raise InputError if clean accuracy shows a wrong configuration; return warnings for weaker evidence.

    `image_count` is the size of the job, which bounds the cost of the check. None selects all of `dataset`.
    Set `allows_chance_accuracy` if the model may be untrained.
    """
    # A train-gat model file for this data set stores its normalization, so low accuracy is due to weights.
    is_input_known = model.is_normalization_stored and dataset.benchmark == (model.benchmark or "")
    check = _AccuracyCheck(model, network, classifier, dataset, image_count or len(dataset))
    return check.run(allows_chance_accuracy=allows_chance_accuracy or is_input_known)


@dataclass(frozen=True)
class _Trial:
    """The model's outputs on the first images of a data set, and the alternatives that did better."""

    logits: Tensor
    labels: Tensor
    has_color: bool
    alternatives: list[Alternative]

    @property
    def accuracy(self) -> float:
        return float((self.logits.argmax(1) == self.labels).float().mean())


class _AccuracyCheck:
    def __init__(
        self, model: Model, network: nn.Module, classifier: Classifier, dataset: Dataset, image_count: int
    ) -> None:
        self._model, self._network, self._classifier, self._dataset = model, network, classifier, dataset
        self._image_count = image_count
        sample = dataset.load(dataset.select(0, _PROBE_IMAGE_COUNT)).to(classifier.device)
        self._pixel_count, self._channel_count = sample.shape[2:].numel(), sample.shape[1]
        self._is_default_raw = (
            model.normalization == IDENTITY_NORMALIZATION and not model.is_normalization_stored
        )
        self._declaration = find_unapplied_declaration(network, sample) if self._is_default_raw else None
        self._declared = self._declaration.normalization if self._declaration else None
        self._swapped = replace(model.normalization, is_bgr=not model.normalization.is_bgr)
        self._accepts_any_range = accepts_out_of_range(classifier, sample[:1])
        is_published_data = dataset.benchmark in (None, model.benchmark)
        self._published_accuracy = model.clean_accuracy if is_published_data else None

    def run(self, *, allows_chance_accuracy: bool) -> list[str]:
        model, class_count = self._model, self._classifier.classes
        trial = self._run_trials()
        # Similar presets have similar accuracy, so the declared normalization is sorted first.
        alternatives = sorted(
            (alternative for alternative in trial.alternatives if alternative.is_significant),
            key=lambda alternative: (alternative.normalization != self._declared, -alternative.accuracy),
        )
        finding = self._describe_accuracy(trial.accuracy, len(trial.labels))
        current_option, is_warning_only = (
            format_normalization(model.normalization),
            model.is_normalization_explicit,
        )
        if alternatives:
            finding += ", but " + " and ".join(f"{a.accuracy:.1%} with {a.options}" for a in alternatives[:3])
            if alternatives[0].is_other_architecture:
                raise InputError(f"{finding}. These weights are for that variant")
            is_warning_only |= (
                model.is_channel_order_stated and alternatives[0].normalization == self._swapped
            )
        elif self._is_below_published(trial, standard_errors=4):
            finding += f", far under its published {self._published_accuracy:.1%}. "
            finding += "Check the checkpoint, the data and the labels"
        elif _is_near_chance(trial.accuracy, len(trial.labels), class_count):
            matched_accuracy = _compute_matched_accuracy(trial.logits.argmax(1), trial.labels)
            if is_well_above_chance(matched_accuracy, class_count):
                finding += f", but {matched_accuracy:.1%} with its classes in another order. Check the labels"
                is_warning_only |= allows_chance_accuracy
            else:  # only a warning, because near-chance accuracy is correct for an untrained model
                finding += ", which is near chance. Check the weights, the labels and the normalisation"
                is_warning_only = True
        else:
            finding = self._check_declared_input(trial, self._declaration) if self._declaration else ""
        if not finding or (alternatives and is_warning_only and not model.is_channel_order_stated):
            is_testable = is_well_above_chance(trial.accuracy + _MAX_ACCURACY_DEFICIT, class_count)
            if (
                trial.has_color
                and (alternatives or is_testable)
                and (swap := self._check_variant(trial, self._swapped))
            ):
                finding, is_warning_only = swap, model.is_channel_order_stated
                if not specifies_channel_order(current_option):
                    current_option = f"rgb+{current_option}"
        if not finding and self._channel_count == 1 and self._accepts_any_range and self._is_default_raw:
            finding = self._check_one_channel_presets(trial)
        if finding and not is_warning_only:
            raise InputError(f"{finding}. To evaluate it as it is, give --normalize {current_option}")
        return [f"Warning: {finding}."] if finding else []

    def _run_trials(self) -> _Trial:
        """Run trials of increasing size until one is conclusive, and return it."""
        if self._image_count < _MIN_TRIAL_IMAGES:  # a small job gets the full search only on a suspicion
            trial = self._run_trial(_MIN_TRIAL_IMAGES, is_screening=True)
            is_accurate = is_well_above_chance(trial.accuracy, self._classifier.classes)
            if (
                is_accurate
                and not trial.alternatives
                and not self._is_below_published(trial, standard_errors=0)
            ):
                return trial
        max_count = min(_MAX_TRIAL_IMAGES, len(self._dataset))
        counts = {
            min(max(budget // self._pixel_count, _MIN_TRIAL_IMAGES), max_count)
            for budget in _TRIAL_PIXEL_BUDGETS
        }
        for count in sorted(counts):
            trial = self._run_trial(count, is_screening=False)
            if not trial.alternatives or any(
                alternative.is_significant for alternative in trial.alternatives
            ):
                break
        return trial

    def _run_trial(self, image_count: int, *, is_screening: bool) -> _Trial:
        model, classifier = self._model, self._classifier
        ids = self._dataset.select(0, image_count)
        images = self._dataset.load(ids).to(classifier.device)
        labels = torch.from_numpy(self._dataset.get_labels(classifier.classes)[ids])
        logits = classifier.compute_outputs(images).cpu()
        # Screening leaves the swapped channel order to `_check_variant`.
        additional = ([] if is_screening else [self._swapped]) + ([self._declared] if self._declared else [])
        normalizations = (
            list_normalizations(model.normalization, images, additional, is_screening=is_screening)
            if self._accepts_any_range and not (is_screening and model.is_normalization_published)
            else []
        )
        alternatives = find_better_alternatives(
            model, self._network, classifier, normalizations, images, labels, logits.argmax(1) == labels
        )
        return _Trial(logits, labels, has_color(images), list(alternatives))

    def _is_below_published(self, trial: _Trial, *, standard_errors: float) -> bool:
        """Return whether the deficit exceeds both `_MAX_ACCURACY_DEFICIT` and `standard_errors`."""
        if not (published := self._published_accuracy):
            return False
        standard_error = (published * (1 - published) / len(trial.labels)) ** 0.5
        return bool(trial.accuracy < published - max(_MAX_ACCURACY_DEFICIT, standard_errors * standard_error))

    def _check_variant(self, trial: _Trial, normalization: Normalization) -> str:
        """Return the finding if `normalization` is significantly better, else an empty string."""
        comparison = self._compare(trial, normalization, stops_if_unpromising=True)
        is_accurate = is_well_above_chance(comparison.variant_accuracy, self._classifier.classes)
        return (
            self._describe_comparison(comparison, normalization)
            if comparison.is_variant_better and is_accurate
            else ""
        )

    def _check_one_channel_presets(self, trial: _Trial) -> str:
        """Return a finding for each common normalization that is significantly better, or an empty string.

        Without its normalization a digit classifier may lose only one point, which a trial cannot detect.
        """
        findings = (self._check_variant(trial, PRESETS[name]) for name in ("mnist", "half"))
        return ". ".join(filter(None, findings))  # both may help, but only one was used in training

    def _check_declared_input(self, trial: _Trial, declaration: Declaration) -> str:
        """Return the finding if the declared normalization should be applied, else an empty string."""
        declared, class_count = declaration.normalization, self._classifier.classes
        has_imagenet_head = class_count == BENCHMARKS["imagenet"].classes
        for normalization in [declared] if declared else [PRESETS["imagenet"], PRESETS["half"]]:
            if self._channel_count == 1 and not normalization.has_equal_channels:
                continue
            comparison = self._compare(trial, normalization, is_short=has_imagenet_head)
            # Fine-tuning on raw pixels leaves the declaration stale, so it must improve accuracy. With an
            # ImageNet head the weights are probably the published ones, so not being worse suffices.
            is_supported = declared is not None and comparison.gain > 0
            is_plausible = is_supported or (has_imagenet_head and not comparison.is_variant_worse)
            is_accurate = is_well_above_chance(comparison.variant_accuracy, class_count)
            if is_accurate and (comparison.is_variant_better or is_plausible):
                evidence = "declares that normalization" if declared else "could not be read"
                finding = self._describe_comparison(comparison, normalization)
                return f"{finding}. It receives raw [0, 1] pixels, and its {declaration.source} {evidence}"
        return ""

    def _compare(
        self,
        trial: _Trial,
        normalization: Normalization,
        *,
        is_short: bool = False,
        stops_if_unpromising: bool = False,
    ) -> Comparison:
        """Compare the model with `normalization`, on at most `_MAX_TRIAL_IMAGES` images if `is_short`."""
        job_limit = 0 if is_short else _COMPARED_IMAGES_PER_JOB_IMAGE * self._image_count
        return compare_sequentially(
            self._classifier,
            self._classifier.with_module(
                self._model.add_input_layers(self._network, self._classifier.device, normalization)
            ),
            self._dataset,
            trial.logits,
            max_image_count=max(job_limit, _MAX_TRIAL_IMAGES),
            stops_if_unpromising=stops_if_unpromising,
        )

    def _describe_accuracy(self, accuracy: float, image_count: int) -> str:
        return f"{self._model.name} classifies {accuracy:.1%} of {image_count} clean images correctly"

    def _describe_comparison(self, comparison: Comparison, normalization: Normalization) -> str:
        return (
            f"{self._describe_accuracy(comparison.accuracy, comparison.image_count)}, but "
            f"{comparison.variant_accuracy:.1%} with --normalize {format_normalization(normalization)}"
        )


def _is_near_chance(accuracy: float, image_count: int, class_count: int) -> bool:
    # With two or three classes a weak model is also near chance, so require accuracy far below chance.
    limit = max(1.5 / class_count, 0.02) if class_count > 3 else 0.5 / class_count
    return image_count >= _MIN_TRIAL_IMAGES and accuracy < limit


def _compute_matched_accuracy(predictions: Tensor, labels: Tensor) -> float:
    """The accuracy under the best one-to-one mapping of predicted classes to labels."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = (np.unique(values.numpy(), return_inverse=True)[1] for values in (predictions, labels))
    counts = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(counts, (rows, columns), 1)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(labels))
