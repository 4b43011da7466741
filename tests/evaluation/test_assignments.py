import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caabench.evaluation.assignments import split_into_chunks


@given(st.integers(0, 5000), st.integers(1, 1100), st.integers(1, 64))
def test_chunks_hold_each_image_once(images, max_chunk_size, worker_count):
    chunks = split_into_chunks(np.arange(images), max_chunk_size, worker_count)
    assert sorted(image for chunk in chunks for image in chunk) == list(range(images))
    assert all(1 <= len(chunk) <= max_chunk_size for chunk in chunks)


@pytest.mark.parametrize("worker_count", [2, 4, 8])
@pytest.mark.parametrize("slow_images", [slice(0, 500), slice(9500, None), slice(None, None, 8), slice(0, 0)])
def test_workers_finish_together_though_some_images_take_a_hundred_times_longer(worker_count, slow_images):
    costs = np.ones(10_000)
    costs[slow_images] = 100
    busy_times = np.zeros(worker_count)
    for chunk in split_into_chunks(np.arange(len(costs)), 1024, worker_count):
        busy_times[busy_times.argmin()] += costs[chunk].sum()
    assert busy_times.max() < 1.15 * busy_times.mean()
