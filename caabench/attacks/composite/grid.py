"""The grid search ablation of Hsiung et al., "Towards Compositional Adversarial Robustness" (2023).

It queries every combination of evenly spaced scalar values, in the suite's order.
"""

import numpy as np

from caabench.attacks.composite.pgd import get_step_count, run_ensemble_pgd
from caabench.engine.query_engine import QueryEngine
from caabench.errors import InputError
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import FloatArray
from caabench.threats.chains import NO_STEP, Chains, ThreatModel

_MAX_GRID_POINTS = 1_000_000


def count_grid_points(threat: ThreatModel, settings: AttackSettings) -> int:
    """Return the number of grid points per image, or raise InputError if it exceeds the limit."""
    point_count: int = settings.grid_points ** int(threat.is_scalar.sum())
    if point_count > _MAX_GRID_POINTS:
        raise InputError(
            f"{settings.grid_points} grid points a component make {point_count:,} for each image; "
            f"the limit is {_MAX_GRID_POINTS:,}"
        )
    return point_count


def run_grid_attack(engine: QueryEngine, settings: AttackSettings) -> None:
    """Search the grid. If the suite has noise, then run PGD on it at each image's highest-margin point."""
    threat = engine.state.threat
    points = _build_grid(threat, settings.grid_points)
    order = np.arange(len(threat))
    scalar_order = np.where(threat.is_scalar, order, NO_STEP)
    best_chains = Chains(np.tile(order, (len(engine.state), 1)), np.tile(points[0], (len(engine.state), 1)))
    best_margins = np.full(len(engine.state), -np.inf, np.float32)
    start = 0
    while start < len(points) and len(rows := engine.state.get_active_rows()):
        engine.state.report_progress(start / len(points))
        # Query several points per image if too few images remain to fill a batch.
        values = points[start : start + max(engine.search_model.classifier.batch_size // len(rows), 1)]
        candidates = Chains(
            np.tile(scalar_order, (len(rows) * len(values), 1)), np.tile(values, (len(rows), 1))
        )
        margins = engine.query(rows.repeat(len(values)), candidates).margins.reshape(len(rows), -1)
        is_better = margins.max(1) > best_margins[rows]
        best_chains.values[rows[is_better]] = values[margins.argmax(1)[is_better]]
        best_margins[rows[is_better]] = margins.max(1)[is_better]
        start += len(values)
    if threat.noise_index is not None:
        best_chains.noise = threat.create_zero_noise(engine.state.images)
        run_ensemble_pgd(engine, best_chains, get_step_count(threat, settings), update_scalars=False)


def _build_grid(threat: ThreatModel, count: int) -> FloatArray:
    axes = [
        np.linspace(0, 1, count if is_scalar else 1, endpoint=not is_periodic, dtype=np.float32)
        for is_scalar, is_periodic in zip(threat.is_scalar, threat.is_periodic, strict=True)
    ]
    fractions = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(threat))
    # Adjacent points give similar predictions, so a shuffled traversal succeeds earlier.
    return threat.denormalize_values(np.random.default_rng(0).permutation(fractions))
