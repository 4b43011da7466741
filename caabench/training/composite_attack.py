"""The public class `caabench.CompositeAttack`, for users' own training loops."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from caabench.attacks.composite.attack import FIXED, JOINT, RANDOM, SCHEDULED
from caabench.attacks.composite.pgd import get_step_count
from caabench.attacks.training_examples import UnconfirmedQueryEngine, generate_training_examples
from caabench.engine.attack_state import AttackState
from caabench.engine.criteria import TargetedMisclassification
from caabench.engine.labels import parse_labels, parse_target_labels
from caabench.engine.live_model import CallerPrecision, LiveSearchModel, isolate_from_training
from caabench.errors import InputError, resolve_name, validate_int_range
from caabench.models.callables import convert_to_module
from caabench.registry.benchmarks import get_default_epsilon
from caabench.registry.settings import AttackSettings
from caabench.registry.suites import parse_suites, require_suite_components
from caabench.runtime.devices import fork_random_state
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import Interval, build_suite_threat

_SEARCHES = {"random": RANDOM, "scheduled": SCHEDULED, "fixed": FIXED, "joint": JOINT}
_MAX_SEED = 2**63 - 1
_SAMPLE_SIZE = 4
_PIXEL_TOLERANCE = 1e-3  # resizing can leave pixels slightly outside [0, 1]


class CompositeAttack:
    """Generates adversarial training examples with the current weights of `model`.

    A call leaves the parameter gradients, batch-norm statistics, training mode and global random state
    unchanged. It never stops at a misclassification and confirms nothing, so use `evaluate` to measure.

    Args:
        model: An nn.Module or other callable that maps images (N, C, H, W) in [0, 1] to class scores
            (N, classes), or to one score for two classes. It may be wrapped in DistributedDataParallel.
        suite: The name of one suite.
        attack: "random", "scheduled", "fixed" or "joint".
        steps: Gradient steps per component. None selects 10, or 20 for noise alone.
        rounds: Optimization rounds, of which each image keeps the best. None selects 5 for `scheduled`,
            else 1.
        epsilon: The noise bound, such as "8/255". None selects the default of `evaluate`.
        intervals: Bounds by component that replace the default ones, such as {"rotation": (-30, 30)}.
        seed: Determines the random draws, with the call count and the process's rank. None derives it from
            torch's global generator.
        model_output: The key or index of the logits, for a model with several outputs.

    Raises:
        InputError: An argument is invalid.
    """

    def __init__(
        self,
        model: Callable[..., object],
        *,
        suite: str = "full",
        attack: str = "random",
        steps: int | None = None,
        rounds: int | None = None,
        epsilon: str | float | None = None,
        intervals: Mapping[str, Interval] | None = None,
        seed: int | None = None,
        model_output: str | int | None = None,
    ) -> None:
        if not callable(model):
            raise InputError(f"model must be an nn.Module or other callable, not {type(model).__name__}")
        self._suite, *other_suites = parse_suites(suite)
        if other_suites:
            raise InputError(f"suite must name one suite, but {suite!r} names {1 + len(other_suites)}")
        self._search = _SEARCHES[resolve_name(attack, _SEARCHES, "training attack")]
        self._settings = AttackSettings(steps=steps, rounds=rounds)
        self._epsilon, self._intervals = epsilon, dict(intervals or {})
        self._build_threat_model(channel_count=3, default_epsilon="0")  # validates the bounds
        if seed is None:
            with torch.random.fork_rng(devices=[]):
                seed = int(torch.randint(_MAX_SEED, (), device="cpu"))
        validate_int_range("seed", seed, 0, _MAX_SEED)
        self._seed, self._call_count = int(seed), 0
        self._module = CallerPrecision(convert_to_module(model))
        self._output_key = None if model_output is None else str(model_output)
        self._search_model: LiveSearchModel | None = None

    def __call__(self, images: Tensor, labels: Any, target_labels: Any = None) -> Tensor:
        """Attack one batch.

        Args:
            images: Floating-point (N, C, H, W) in [0, 1], with 1 or 3 channels, on the model's device.
            labels: The true class indices, of shape (N,).
            target_labels: If given, the attack moves each image towards this class.

        Returns:
            New, detached images with the shape, dtype, device and memory format of `images`.

        Raises:
            InputError: The images or labels are invalid, or the model cannot classify the images.
        """
        _validate_images(images)
        if not len(images):
            return images.detach().clone()
        seed = (self._seed, self._call_count, dist.get_rank() if dist.is_initialized() else 0)
        self._module.record_settings(images)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(images.device.type, enabled=False),
            isolate_from_training(self._module),
            fork_random_state(int(np.random.SeedSequence(seed).generate_state(1)[0]), images.device),
        ):
            clean_images = images.detach().float().contiguous().clamp(0, 1)
            engine = self._create_engine(clean_images, labels, target_labels, seed)
            adversarial_images = torch.empty_like(images).copy_(self._run_search(engine).clamp_(0, 1))
        self._call_count += 1
        return adversarial_images

    def state_dict(self) -> dict[str, int]:
        """Return the state that a checkpoint needs in order to continue the same random draws."""
        return {"seed": self._seed, "call_count": self._call_count}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Restore the result of `state_dict`."""
        self._seed, self._call_count = state["seed"], state["call_count"]

    def _create_engine(
        self, images: Tensor, labels: Any, target_labels: Any, seed: tuple[int, ...]
    ) -> UnconfirmedQueryEngine:
        if self._search_model is None:
            # In its own random state, so that the first call after `load_state_dict` draws the same values.
            with fork_random_state(0, images.device):
                sample = images[:_SAMPLE_SIZE].clone()
                self._search_model = LiveSearchModel(self._module, sample, self._output_key)
        classifier = self._search_model.classifier
        classifier.batcher.size = len(images)
        default_epsilon = get_default_epsilon(None, classifier.classes, min(images.shape[2:]))
        threat = self._build_threat_model(images.shape[1], default_epsilon)
        classes, criterion = parse_labels(labels, "labels", len(images), classifier.classes), None
        if (targets := parse_target_labels(target_labels, classes, classifier.classes)) is not None:
            classes, criterion = np.zeros_like(classes), TargetedMisclassification(classes, targets)
        state = AttackState(
            threat, images, classes, np.arange(len(images)), seed, criterion=criterion, early_stop=False
        )
        return UnconfirmedQueryEngine(self._search_model, state)

    def _run_search(self, engine: UnconfirmedQueryEngine) -> Tensor:
        threat, search = engine.state.threat, self._search
        if len(threat) == 1 and search is not JOINT:  # one component has only one order
            search = FIXED
        return generate_training_examples(
            engine,
            search.ordering_class(engine).choose_order,
            get_step_count(threat, self._settings),
            rounds=self._settings.rounds or search.default_rounds,
            run_round=search.run_round,
        )

    def _build_threat_model(self, channel_count: int, default_epsilon: str) -> ThreatModel:
        names = require_suite_components(self._suite.name, channel_count)
        return build_suite_threat(names, self._epsilon, self._intervals, default_epsilon, channel_count)


def _validate_images(images: object) -> None:
    if not isinstance(images, Tensor) or not images.is_floating_point():
        actual = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a floating-point tensor, not {actual}")
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(f"images must have shape (N, C, H, W) with C 1 or 3, not {tuple(images.shape)}")
    if len(images):
        minimum, maximum = torch.stack(images.detach().aminmax()).tolist()
        if not -_PIXEL_TOLERANCE <= minimum <= maximum <= 1 + _PIXEL_TOLERANCE:
            raise InputError(
                f"images must be in [0, 1], but range from {minimum:g} to {maximum:g}. If they are "
                "normalized, move the normalization into the model"
            )
