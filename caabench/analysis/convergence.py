"""Estimates how many breaks `strong` has missed, from how its breaks fell off with passes."""

import numpy as np
import pandas as pd

from caabench.storage.manifest import AttackSpec

_MISSED_PER_LATE_BREAK = 0.5
"""`benchmarks/convergence` compares the resulting estimates with the known gaps."""


def can_estimate_gap(spec: AttackSpec) -> bool:
    """The estimate needs a `StoppingRule` that ran its course, so not revision 1 or the effort `quick`."""
    return spec.attack == "strong" and spec.revision > 1 and spec.settings.get("effort") != "quick"


def estimate_gap(outcomes: pd.DataFrame) -> float:
    """Estimate the fraction of all images that count as robust, but that a far longer search would break.

    A break is late if it took more passes than the median robust image received. As in Good-Turing
    estimation, the breaks that were only just found indicate how many were not found.
    """
    passes = (outcomes.forward_passes + outcomes.backward_passes).to_numpy()
    is_robust = outcomes.robust.to_numpy()
    if not is_robust.any():
        return 0.0
    late_count = int((~is_robust & (passes > np.median(passes[is_robust]))).sum())
    return min(_MISSED_PER_LATE_BREAK * late_count, int(is_robust.sum())) / len(outcomes)
