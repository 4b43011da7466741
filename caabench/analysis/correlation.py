"""Rank correlation between two accuracy columns of the same models."""

import math
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from scipy import stats

_MIN_MODELS = 3
_MAX_MODELS_FOR_EXACT_TEST = 8
_ALPHA = 0.05
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Correlation:
    """Spearman's rho with its 95% interval, and Kendall's tau-b. The field names are JSON keys."""

    a: str
    b: str
    models: int
    spearman: float | None = None
    p_value: float | None = None
    """Two-sided. Exact for small samples, where the t approximation would give p = 0 for |rho| = 1."""
    spearman_low: float | None = None
    spearman_high: float | None = None
    kendall: float | None = None
    reason: str | None = None
    """Why the correlation is undefined, if it is."""
    significant: bool | None = None
    """Whether the interval excludes 0, which is equivalent to `p_value` < 0.05."""


def compute_correlation(a: str, b: str, first: list[float], second: list[float]) -> Correlation:
    """Correlate the accuracies `first` and `second` of the same models, in columns named `a` and `b`."""
    count = len(first)
    if count < _MIN_MODELS:
        return Correlation(a, b, count, reason=f"it takes {_MIN_MODELS} models with both figures")
    for name, column in ((a, first), (b, second)):
        if len(set(column)) == 1:
            return Correlation(a, b, count, reason=f"every model has the same figure under {name}")
    # Centered ranks are multiples of 1/2, so rho is exact at 0 and ±1, unlike that of `stats.spearmanr`.
    x, y = stats.rankdata([first, second], axis=1) - (count + 1) / 2
    norm = math.sqrt((x @ x) * (y @ y))
    rho = float(np.clip(x @ y / norm, -1, 1))
    if count <= _MAX_MODELS_FOR_EXACT_TEST:
        null_rhos = np.sort(np.abs(np.array(list(permutations(y.tolist()))) @ x / norm))
        p_value = np.mean(null_rhos >= abs(rho) - _TOLERANCE)
        critical_rho = float(null_rhos[-math.ceil(round(_ALPHA * len(null_rhos), 6))])
    else:
        p_value = 2 * stats.t.sf(abs(rho) * ((count - 2) / max(1 - rho**2, 1e-300)) ** 0.5, count - 2)
        critical_t = float(stats.t.ppf(1 - _ALPHA / 2, count - 2))
        critical_rho = critical_t / (count - 2 + critical_t**2) ** 0.5
    low, high = _compute_interval(rho, critical_rho, count)
    tau = float(stats.kendalltau(first, second).statistic)
    return Correlation(a, b, count, rho, float(p_value), low, high, tau, significant=not low <= 0 <= high)


def _compute_interval(rho: float, critical_rho: float, model_count: int) -> tuple[float, float]:
    """Invert the test on Fisher's z scale: the interval excludes 0 exactly if |rho| > `critical_rho`."""
    if critical_rho > 1 - _TOLERANCE:
        return -1.0, 1.0
    # z is infinite at |rho| = 1, so |rho| is capped halfway between 1 and its value after one adjacent swap.
    magnitude = min(abs(rho), max(1 - 6 / (model_count**3 - model_count), (1 + critical_rho) / 2))
    if abs(magnitude - critical_rho) <= _TOLERANCE:
        magnitude = critical_rho
    center, half_width = math.atanh(magnitude), math.atanh(critical_rho)
    low, high = math.tanh(center - half_width), max(math.tanh(center + half_width), abs(rho))
    return (low, high) if rho >= 0 else (-high, 0.0 - low)
