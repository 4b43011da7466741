"""An adapter for AutoAttack, as implemented by pyautoattack.

The paper is Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
Parameter-free Attacks" (2020). The engine confirms its results like those of any other attack.
"""

import logging
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from caabench.attacks.counting_model import CountingModel
from caabench.attacks.linf.sign_ascent import build_noise_chains
from caabench.engine.classifier import Classifier, validate_finite_scores
from caabench.engine.query_engine import QueryEngine
from caabench.models.module_state import freeze_parameters
from caabench.registry.settings import AUTOATTACK_PASSES, AttackSettings
from caabench.runtime.tensors import put_rows, take_rows, to_device

_STANDARD_TARGET_COUNT = 9
_MIN_DLR_CLASSES = 4
_MATCHED_PIXEL_COUNT, _ROUNDING_TOLERANCE = 64, 1e-5


def describe_deviation(classifier: Classifier) -> str | None:
    """Return how AutoAttack must deviate from its standard version for `classifier`, or None."""
    if classifier.is_random:
        return "its `rand` version runs, since the model is randomised"
    if classifier.classes < _MIN_DLR_CLASSES:
        return f"targeted APGD is left out, since its loss needs {_MIN_DLR_CLASSES} classes"
    if classifier.classes <= _STANDARD_TARGET_COUNT:
        return f"it aims at {classifier.classes - 1} rival classes, not {_STANDARD_TARGET_COUNT}"
    return None


def run_autoattack(engine: QueryEngine, settings: AttackSettings) -> None:
    from pyautoattack import AutoAttack

    threat = engine.state.threat
    classifier, epsilon = engine.search_model.classifier, threat.epsilon
    if not epsilon:
        return
    model = _InstrumentedModel(engine, engine.search_model.get_float32_network())
    # The runner has seeded the global generator with the run's seed.
    options: dict[str, Any] = {
        "norm": f"L{threat.norm.order:g}",
        "eps": epsilon,
        "device": classifier.device,
        "seed": torch.initial_seed(),
    }
    attack = AutoAttack(model, version="rand" if classifier.is_random else "standard", **options)
    attack.apgd_targeted.n_target_classes = min(classifier.classes - 1, _STANDARD_TARGET_COUNT)
    attack.fab.n_target_classes = attack.apgd_targeted.n_target_classes
    if classifier.classes < _MIN_DLR_CLASSES:
        attack.attacks_to_run = [name for name in attack.attacks_to_run if name not in ("apgd-t", "apgd-dlr")]
    if classifier.is_random:  # each forward call already averages several samples
        attack.apgd.eot_iter = -(-attack.apgd.eot_iter // engine.search_model.passes_per_query)
    with (
        freeze_parameters(classifier.module),
        torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        # AutoAttack warns about conditions that caabench checks and reports itself.
        patch.object(logging.getLogger("auto-attack"), "disabled", True),
    ):
        adversarial_images, predictions = attack.run_standard_evaluation(
            engine.state.images,
            to_device(engine.state.labels, engine.state.images),
            batch_size=classifier.batch_size,
        )
    model.record_passes(engine.state, np.arange(len(engine.state)))
    chains = build_noise_chains(threat.project_noise(adversarial_images - engine.state.images))
    is_robust = predictions.cpu().numpy() == engine.state.labels
    engine.confirm_candidates(np.arange(len(engine.state)), chains, np.flatnonzero(~is_robust))
    if engine.detector is not None:
        robust_rows = np.flatnonzero(is_robust)
        chains[robust_rows] = build_noise_chains(take_rows(model.last_noise, robust_rows))
        engine.record_final_iterates(chains)


class _InstrumentedModel(CountingModel):
    """Reports progress and records queries from inside the loop that AutoAttack controls."""

    def __init__(self, engine: QueryEngine, network: Callable[[Tensor], Tensor]) -> None:
        super().__init__(network, engine.search_model.passes_per_query)
        self._engine, self.last_noise = engine, torch.zeros_like(engine.state.images)

    def _compute_logits(self, images: Tensor) -> Tensor:
        engine = self._engine
        # The total depends on the number of robust images, which is unknown, so progress is asymptotic.
        engine.state.report_progress(
            1 - 0.1 ** (self.forward_passes / (0.5 * AUTOATTACK_PASSES * len(engine.state)))
        )
        # AutoAttack stops at the first misclassification, so a randomized model's logits are averaged.
        logits = torch.stack(
            [self._network(images) for _ in range(engine.search_model.passes_per_query)]
        ).mean(0)
        if not (is_finite := logits.isfinite().all(1)).all() and images.isfinite().all():
            nearest_row = (engine.state.images - images[~is_finite][0]).flatten(1).abs().amax(1).argmin()
            validate_finite_scores(
                logits[~is_finite][:1],
                [int(engine.state.image_ids[int(nearest_row)])],
                "once it is perturbed",
            )
        if engine.detector is not None:
            self._record_queries(images.detach(), logits.detach())
        return logits

    def _record_queries(self, images: Tensor, logits: Tensor) -> None:
        """Match each queried image to its clean image and record it, since a filter scores every iterate."""
        engine, epsilon = self._engine, self._engine.state.threat.epsilon
        stride = max(images.shape[1:].numel() // _MATCHED_PIXEL_COUNT, 1) | 1
        queried_pixels, clean_pixels = (
            batch.flatten(1)[:, ::stride] for batch in (images, engine.state.images)
        )
        is_within_ball = (
            torch.cdist(
                queried_pixels,
                clean_pixels,
                p=engine.state.threat.norm.order,
                compute_mode="donot_use_mm_for_euclid_dist",
            )
            <= epsilon + _ROUNDING_TOLERANCE
        )
        indices, rows = is_within_ball.nonzero().cpu().numpy().T
        noise = take_rows(images, indices) - take_rows(engine.state.images, rows)
        norms = engine.state.threat.norm.measure(noise).flatten().cpu().numpy()
        is_valid = (norms > 0) & (norms <= epsilon + _ROUNDING_TOLERANCE)  # FAB exceeds epsilon
        if is_valid.any():
            indices, rows = indices[is_valid], rows[is_valid]
            noise = engine.state.threat.project_noise(take_rows(noise, is_valid))
            put_rows(self.last_noise, rows, noise)
            engine.record_external_queries(
                rows, build_noise_chains(noise), take_rows(images, indices), take_rows(logits, indices).cpu()
            )
