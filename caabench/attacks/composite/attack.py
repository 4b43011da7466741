"""The composite adversarial attack (CAA) of Hsiung et al. (2023), Algorithm 1.

The paper is "Towards Compositional Adversarial Robustness". Each round chooses a component order
(`ordering`) and then optimizes the parameters in that order (`pgd`).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from caabench.attacks.composite.ordering import FixedOrder, RandomOrder, ScheduledOrder
from caabench.attacks.composite.pgd import get_step_count, run_comp_pgd, run_ensemble_pgd
from caabench.engine.query_engine import QueryEngine
from caabench.registry.settings import AttackSettings
from caabench.runtime.tensors import put_rows, to_device
from caabench.threats.chains import NO_STEP, Chains, ThreatModel


@dataclass(frozen=True)
class CompositeSearch:
    ordering_class: type[FixedOrder]
    run_round: Callable[[QueryEngine, Chains, int], None]
    """Optimizes the chain of each active row in place, for the given number of steps."""
    default_rounds: int = 1

    def run(self, engine: QueryEngine, settings: AttackSettings) -> None:
        state, threat = engine.state, engine.state.threat
        rounds = settings.rounds or self.default_rounds
        for restart in range(settings.restarts):
            values = threat.denormalize_values(state.draw_uniform(np.arange(len(state)), len(threat)))
            chains = Chains(np.full(values.shape, NO_STEP), values, threat.create_zero_noise(state.images))
            ordering = self.ordering_class(engine)
            for round_index in range(rounds):
                if not len(rows := state.get_active_rows()):
                    return
                state.report_progress((restart * rounds + round_index) / (settings.restarts * rounds))
                chains.order[rows] = ordering.choose_order(rows, chains)
                # The scalars carry over from the previous round; the noise is reset.
                chains.noise = threat.create_zero_noise(state.images)
                if restart and chains.noise is not None:
                    # A restart from zero noise would repeat the first trajectory.
                    noise = (2 * state.draw_uniform(rows, *state.images.shape[1:]) - 1) * threat.epsilon
                    put_rows(
                        chains.noise, rows, threat.norm.convert_from_cube(to_device(noise, state.images))
                    )
                self.run_round(engine, chains, get_step_count(threat, settings))

    def estimate_passes(self, threat: ThreatModel, settings: AttackSettings) -> float:
        # Comp-PGD optimizes the components sequentially, and skips steps that revisit a value.
        factor = max(len(threat) / 2, 1) if self.run_round is run_comp_pgd else 1
        rounds = settings.rounds or self.default_rounds
        return factor * get_step_count(threat, settings) * rounds * settings.restarts


RANDOM = CompositeSearch(RandomOrder, run_comp_pgd)
SCHEDULED = CompositeSearch(ScheduledOrder, run_comp_pgd, default_rounds=5)
FIXED = CompositeSearch(FixedOrder, run_comp_pgd)
JOINT = CompositeSearch(RandomOrder, run_ensemble_pgd)
