"""DeepFool, JSMA and the Square Attack, each constrained to the L-infinity ball.

They are implemented here because evaluating a filter needs every iterate, which libraries do not expose.
"""

import numpy as np
import torch
from torch import Tensor

from caabench.attacks.linf.sign_ascent import build_noise_chains, noise_gradients, project_noise, to_divisor
from caabench.attacks.strong.square_search import apply_square_patch
from caabench.engine.losses import margin_loss
from caabench.engine.query_engine import QueryEngine
from caabench.models.outputs import get_top_wrong_class
from caabench.registry.settings import DEEPFOOL_STEPS, SQUARE_QUERIES, AttackSettings
from caabench.runtime.tensors import put_rows, take_rows

_DEEPFOOL_TARGET_COUNT, _DEEPFOOL_OVERSHOOT = 9, 1.02
_JSMA_PIXEL_FRACTION, _MAX_JSMA_STEPS = 0.1, 1000
_INITIAL_AREA_FRACTION = 0.05
# The fractions of the query budget at which the square's area halves.
_SQUARE_MILESTONES = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]) / 10_000


def run_deepfool(engine: QueryEngine, settings: AttackSettings) -> None:
    """Step to the nearest linearized decision boundary until the prediction changes.

    This is the multiclass algorithm of Moosavi-Dezfooli et al., "DeepFool" (2016), in the L-infinity norm.
    """
    state, tolerance = engine.state, engine.search_model.margin_tolerance
    noise, rows = torch.zeros_like(state.images), state.get_active_rows()
    target_count = min(engine.search_model.classifier.classes - 1, _DEEPFOOL_TARGET_COUNT)
    for step in range(steps := settings.steps or DEEPFOOL_STEPS):
        state.report_progress(step / steps)
        result = engine.query(rows, build_noise_chains(take_rows(noise, rows)))
        is_pending = (result.margins <= tolerance) & state.is_active[rows]
        if not len(rows := rows[is_pending]):
            break
        logits, labels = take_rows(result.logits, is_pending), torch.from_numpy(state.labels[rows])[:, None]
        margins, classes = (
            (logits - logits.gather(1, labels)).scatter(1, labels, -torch.inf).topk(target_count)
        )
        chains, update = build_noise_chains(take_rows(noise, rows)), torch.zeros_like(take_rows(noise, rows))
        min_distance = torch.full((len(rows), 1, 1, 1), torch.inf, device=noise.device)
        for margin, target_classes in zip(margins.T.to(noise.device), classes.T.numpy(), strict=True):
            gradients = noise_gradients(
                engine.query(rows, chains, margin_loss, target_classes=target_classes)
            )
            logit_gap = margin.abs() + tolerance + 1e-4
            distance = logit_gap.view(-1, 1, 1, 1) / to_divisor(gradients.abs().sum((1, 2, 3)))
            update = torch.where(distance < min_distance, distance * gradients.sign(), update)
            min_distance = min_distance.minimum(distance)
        updated = take_rows(noise, rows) + _DEEPFOOL_OVERSHOOT * update
        put_rows(noise, rows, project_noise(take_rows(state.images, rows), updated, state.threat.epsilon))
    engine.finish_run(build_noise_chains(noise))


def run_jsma(engine: QueryEngine, settings: AttackSettings) -> None:
    """At each step, set the most salient unmodified pixel to its bound.

    This is a single-pixel variant of the saliency map attack of Papernot et al., "The Limitations of Deep
    Learning in Adversarial Settings" (2016). It targets the clean image's top wrong class.
    """
    state, epsilon = engine.state, engine.state.threat.epsilon
    noise = torch.zeros_like(state.images)
    logits = engine.query(np.arange(len(state)), build_noise_chains(noise)).logits
    target_classes = get_top_wrong_class(logits, torch.from_numpy(state.labels)).numpy()
    default_steps = min(max(round(_JSMA_PIXEL_FRACTION * noise.shape[2:].numel()), 1), _MAX_JSMA_STEPS)
    for step in range(steps := settings.steps or default_steps):
        state.report_progress(step / steps)
        if not len(rows := state.get_active_rows()):
            break
        current = take_rows(noise, rows)
        gradients = noise_gradients(
            engine.query(
                rows, build_noise_chains(current), _compute_log_odds, target_classes=target_classes[rows]
            )
        )
        saturated = project_noise(take_rows(state.images, rows), epsilon * gradients.sign(), epsilon)
        saliency = (
            (gradients * saturated)
            .sum(1, keepdim=True)
            .masked_fill(current.any(1, keepdim=True), -1)
            .flatten(1)
        )
        mask = torch.zeros_like(saliency, dtype=torch.bool).scatter_(
            1, saliency.argmax(1, keepdim=True), True
        )
        put_rows(noise, rows, saturated.where(mask.view_as(current[:, :1]), current))
    engine.finish_run(build_noise_chains(noise))


def _compute_log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the target's log-odds, which increase when its probability rises and the others' sum falls."""
    target_classes = classes[:, 1:]
    return logits.gather(1, target_classes)[:, 0] - logits.scatter(1, target_classes, -torch.inf).logsumexp(1)


def run_square_attack(engine: QueryEngine, settings: AttackSettings) -> None:
    """Keep each random square patch that increases the margin.

    This is the L-infinity random search of Andriushchenko et al., "Square Attack" (2020).
    """
    state = engine.state
    noise, best_margins = torch.zeros_like(state.images), np.full(len(state), -np.inf, np.float32)
    for query in range(query_count := settings.steps or SQUARE_QUERIES):
        state.report_progress(query / query_count)
        if not len(rows := state.get_active_rows()):
            break
        area_fraction = _INITIAL_AREA_FRACTION / 2 ** int((query / query_count > _SQUARE_MILESTONES).sum())
        candidates = apply_square_patch(
            engine, rows, take_rows(noise, rows), area_fraction if query else None
        )
        margins = engine.query(rows, build_noise_chains(candidates)).margins
        is_better = margins > best_margins[rows]
        best_margins[rows[is_better]] = margins[is_better]
        put_rows(noise, rows[is_better], take_rows(candidates, is_better))
    engine.finish_run(build_noise_chains(noise))
