"""Comp-PGD for adversarial training, which `CompositeAttack` and the GAT recipes share."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from caabench.attacks.composite.pgd import run_comp_pgd
from caabench.engine.query_engine import QueryEngine
from caabench.runtime.arrays import IntArray
from caabench.threats.chains import NO_STEP, Chains


class UnconfirmedQueryEngine(QueryEngine):
    """Stores no adversarial examples, so every image is attacked for the full step count."""

    records_witnesses = False

    def query_final_iterates(self, chains: Chains) -> None:
        """Skip the query, whose only purpose is to record witnesses."""


def generate_training_examples(
    engine: QueryEngine,
    choose_order: Callable[[IntArray, Chains], IntArray],
    steps: int,
    *,
    rounds: int = 1,
    run_round: Callable[[QueryEngine, Chains, int], None] = run_comp_pgd,
) -> Tensor:
    """Return each image's last iterate (N, C, H, W); of several rounds, the one with the highest margin."""
    state, threat, rows = engine.state, engine.state.threat, engine.state.get_active_rows()
    values = threat.denormalize_values(state.draw_uniform(rows, len(threat)))
    chains = Chains(np.full(values.shape, NO_STEP), values)
    best_chains, best_margins = threat.create_chains(state.images), np.full(len(rows), -np.inf, np.float32)
    for _ in range(rounds):
        chains.noise = threat.create_zero_noise(state.images)
        chains.order[:] = choose_order(rows, chains)
        if not threat.is_scalar.any():  # otherwise every epoch would start from the same point
            chains.noise = state.draw_noise(rows)
        run_round(engine, chains, steps)
        if rounds == 1:
            return threat.apply(state.images, chains)
        margins = engine.query(rows, chains).margins
        is_better = ~(margins < best_margins)
        best_chains[rows[is_better]], best_margins[is_better] = chains[is_better], margins[is_better]
    return threat.apply(state.images, best_chains)
