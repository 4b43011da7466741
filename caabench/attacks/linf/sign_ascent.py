"""Projected sign-gradient ascent on L-infinity noise, and the attacks that are configurations of it.

These are PGD (Madry et al., 2018), PGD on the margin loss of Carlini and Wagner (2017), BIM (Kurakin et al.,
2017) and MI-FGSM (Dong et al., 2018). The adaptive attacks and filter training use the same loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from caabench.engine.losses import cross_entropy, margin_loss
from caabench.engine.query_engine import QueryEngine, QueryResult
from caabench.engine.search_model import Loss
from caabench.registry.settings import SIGN_ASCENT_STEPS, AttackSettings
from caabench.runtime.arrays import IntArray
from caabench.runtime.tensors import put_rows, take_rows
from caabench.threats.chains import Chains

SIGN_ASCENT_STEP_SIZE = 2 / 8  # as a fraction of epsilon


def noise_gradients(result: QueryResult) -> Tensor:
    """Return the noise gradients of a query that had both a loss and noise."""
    assert result.noise_gradients is not None
    return result.noise_gradients


@dataclass(frozen=True)
class SignAscent:
    loss: Loss
    step_size: float | Tensor
    """A fraction of epsilon. A tensor of shape (N, 1, 1, 1) is allowed if every row stays active."""
    compute_direction: Callable[[QueryResult], Tensor] = noise_gradients
    momentum: float = 0.0
    is_filter_aware: bool = False

    def run(
        self, engine: QueryEngine, noise: Tensor, steps: int, target_classes: IntArray | None = None
    ) -> Tensor:
        """Ascend from `noise`, of the images' shape, and return the final iterate without querying it."""
        images, epsilon = engine.state.images, engine.state.threat.epsilon
        noise, velocity = project_noise(images, noise, epsilon), torch.zeros_like(noise)
        for _ in range(steps):
            if not len(rows := engine.state.get_active_rows()):
                break
            result = engine.query(
                rows,
                build_noise_chains(take_rows(noise, rows)),
                self.loss,
                target_classes=None if target_classes is None else target_classes[rows],
                is_filter_aware=self.is_filter_aware,
            )
            direction = self.compute_direction(result)
            if self.momentum:
                scale = to_divisor(direction.abs().mean((1, 2, 3)))
                direction = self.momentum * take_rows(velocity, rows) + direction / scale
                put_rows(velocity, rows, direction)
            updated = take_rows(noise, rows) + direction.sign() * (self.step_size * epsilon)
            put_rows(noise, rows, project_noise(take_rows(images, rows), updated, epsilon))
        return noise


def run_sign_attack(
    engine: QueryEngine, settings: AttackSettings, *, ascent: SignAscent, random_starts: int = 0
) -> None:
    """Run `ascent` from each of `random_starts` random points, or once from zero noise if that is 0."""
    state, run_count = engine.state, max(random_starts, 1)
    for run_index in range(run_count):
        state.report_progress(run_index / run_count)
        noise = state.draw_noise(np.arange(len(state))) if random_starts else torch.zeros_like(state.images)
        engine.finish_run(build_noise_chains(ascent.run(engine, noise, settings.steps or SIGN_ASCENT_STEPS)))


run_pgd = partial(run_sign_attack, ascent=SignAscent(cross_entropy, SIGN_ASCENT_STEP_SIZE), random_starts=10)
run_cw = partial(run_sign_attack, ascent=SignAscent(margin_loss, SIGN_ASCENT_STEP_SIZE), random_starts=1)
run_bim = partial(run_sign_attack, ascent=SignAscent(cross_entropy, SIGN_ASCENT_STEP_SIZE))
run_mifgsm = partial(run_sign_attack, ascent=SignAscent(cross_entropy, SIGN_ASCENT_STEP_SIZE, momentum=1.0))


def build_noise_chains(noise: Tensor) -> Chains:
    """Wrap `noise` in one-step chains for the suite `linf`."""
    return Chains(np.zeros((len(noise), 1), np.int64), np.zeros((len(noise), 1), np.float32), noise)


def project_noise(images: Tensor, noise: Tensor, epsilon: float) -> Tensor:
    """Clamp `noise` to [-epsilon, epsilon], such that `images + noise` stays in [0, 1]."""
    return noise.clamp(-images, 1 - images).clamp_(-epsilon, epsilon)


def to_divisor(norms: Tensor) -> Tensor:
    """Bound `norms` away from zero, and reshape them from (N,) to (N, 1, 1, 1)."""
    return norms.clamp_min(1e-30).view(-1, 1, 1, 1)
