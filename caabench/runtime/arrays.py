"""Array types. Indices and scalar parameters are NumPy arrays on the host; only pixels are on the device."""

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]


def are_responses_close(first: list[float], second: list[float], atol: float = 0.0) -> bool:
    """Return whether two networks' outputs on a fixed synthetic input differ by rounding errors only."""
    return len(first) == len(second) and bool(
        np.abs(np.subtract(first, second)).max() <= max(1e-4 * np.abs(first).max(), atol)
    )


def get_first_index_per_row(rows: IntArray, indices: IntArray) -> IntArray:
    """Return the first of `indices` for each distinct value of `rows[indices]`."""
    return indices[np.unique(rows[indices], return_index=True)[1]]


def get_best_index_per_row(rows: IntArray, margins: FloatArray) -> IntArray:
    """Return, for each distinct value in `rows`, the index of its highest margin."""
    return get_first_index_per_row(rows, np.argsort(-margins, kind="stable"))
