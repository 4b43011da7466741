"""Searching for a normalization or an architecture under which a model is more accurate."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from caabench.engine.classifier import Classifier
from caabench.engine.surrogates.operators import OperatorCall
from caabench.inputs.paired_tests import count_changes
from caabench.models.model import Model
from caabench.models.module_state import preserve_module_state
from caabench.models.normalization import PRESETS, Normalization, format_normalization, parse_normalization

_MIN_ACCURACY_GAIN = 0.08  # for an alternative configuration to count as better
_MIN_SIGNIFICANT_GAIN = 9  # in images; three standard errors if no correct prediction becomes wrong
_INDEXING_OPERATORS = ("getitem", "setitem", "gather", "take", "index", "scatter", "embedding", "one_hot")
# BGR forms of the CIFAR presets are omitted: they are close to bgr+imagenet.
_RGB_NAMES = (
    *(name for name in PRESETS if name != "mnist"),
    *("bgr", "bgr+imagenet", "bgr+half", "bgr+0-255"),
)
_SCREENING_NAMES = ("none", "imagenet", "half", "0-255", "caffe", "bgr+imagenet")
"""One of each family of similar normalizations."""


@dataclass(frozen=True)
class Alternative:
    options: str
    normalization: Normalization
    accuracy: float
    is_other_architecture: bool
    is_significant: bool


def is_well_above_chance(accuracy: float, class_count: int) -> bool:
    return accuracy > 0.25 + 0.75 / class_count


def has_color(images: Tensor) -> bool:
    return not torch.equal(images[:, 0], images[:, -1])


def list_normalizations(
    current: Normalization, images: Tensor, additional: list[Normalization], *, is_screening: bool
) -> list[Normalization]:
    """Return the presets and the members of `additional` that apply to `images`, except `current`."""
    is_color = has_color(images)
    names = [*(_SCREENING_NAMES if is_screening else _RGB_NAMES), *([] if is_color else ["mnist"])]
    return [
        normalization
        for normalization in dict.fromkeys([*map(parse_normalization, names), *additional])
        if normalization != current
        and (is_color or not normalization.is_bgr)
        and (images.shape[1] == 3 or normalization.has_equal_channels)
    ]


def find_better_alternatives(
    model: Model,
    network: nn.Module,
    classifier: Classifier,
    normalizations: list[Normalization],
    images: Tensor,
    labels: Tensor,
    is_correct: Tensor,
) -> Iterator[Alternative]:
    """Try `normalizations` on `network` and on each compatible architecture."""
    error_count = int((~is_correct).sum())
    # An accurate model cannot gain `_MIN_ACCURACY_GAIN`, so halving `error_count` also suffices.
    min_gain = min(_MIN_ACCURACY_GAIN * len(images), max(error_count / 2, _MIN_SIGNIFICANT_GAIN))
    if error_count < min_gain:
        return
    best_accuracy = float(is_correct.float().mean())
    for architecture in (None, *model.compatible_architectures):
        with preserve_module_state(
            model.compatible_architectures[architecture]() if architecture else network, classifier.device
        ) as candidate:
            for normalization in [model.normalization, *normalizations] if architecture else normalizations:
                variant = classifier.with_module(
                    model.add_input_layers(candidate, classifier.device, normalization)
                )
                if (changes := count_changes(variant, images, labels, is_correct, min_gain)) is None:
                    continue
                gained_count, lost_count = changes
                accuracy = (int(is_correct.sum()) + gained_count - lost_count) / len(images)
                if is_well_above_chance(accuracy, classifier.classes) and (
                    not architecture or accuracy > best_accuracy
                ):
                    best_accuracy = max(best_accuracy, accuracy)
                    options = [f"--model {architecture}"] if architecture else []
                    if normalization != model.normalization:
                        options.append(f"--normalize {format_normalization(normalization)}")
                    is_significant = gained_count - lost_count >= 3 * (gained_count + lost_count) ** 0.5
                    yield Alternative(
                        " ".join(options), normalization, accuracy, bool(architecture), is_significant
                    )


def accepts_out_of_range(classifier: Classifier, image: Tensor) -> bool:
    """Whether the model runs on pixels outside [0, 1]. False if it validates or indexes by its input."""
    try:
        with torch.no_grad(), _CheckIndicesOnCpu():
            classifier(torch.cat([4 * image - 2, 255 * image]))
    except MemoryError:
        raise
    except Exception:
        return False
    return True


class _CheckIndicesOnCpu(TorchFunctionMode):
    """Runs indexing operators on the CPU first, as an out-of-bounds index corrupts a CUDA context."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall.parse(function, args, kwargs or {})
        if call.name.startswith(_INDEXING_OPERATORS) and not all(tensor.is_cpu for tensor in call.tensors):
            call.map_tensors(Tensor.cpu).run_out_of_place()
        return call.run()
