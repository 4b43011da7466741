"""The first images that `select` returns represent the classes of any data."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from caabench.data.loading import load_data

IMAGE_COUNT = 2000


def select_ids(labels, limit=None):
    return load_data((np.zeros((len(labels), 3, 1, 1), np.uint8), labels)).select(0, limit)


def sort_shards(labels, shard_count):
    return np.concatenate([np.sort(shard) for shard in np.array_split(labels, shard_count)])


def sort_with_outliers(labels, generator):
    labels, indices = np.sort(labels), generator.choice(len(labels), 100, replace=False)
    labels[indices] = generator.permutation(labels[indices])
    return labels


LAYOUTS = {
    "two shards": lambda labels, _: sort_shards(labels, 2),
    "five shards": lambda labels, _: sort_shards(labels, 5),
    "outliers": sort_with_outliers,
    "nearly sorted": lambda labels, generator: np.sort(labels)[
        generator.normal(np.arange(len(labels)), 60).argsort()
    ],
    "long runs": lambda labels, generator: generator.permutation(np.sort(labels).reshape(-1, 50)).ravel(),
    "sorted head": lambda labels, generator: np.r_[
        np.sort(labels)[:100], generator.permutation(np.sort(labels)[100:])
    ],
    "sorted tail": lambda labels, _: np.r_[labels[:1500], np.sort(labels[1500:])],
    "shuffled halves": lambda labels, generator: generator.permuted(
        np.sort(labels).reshape(2, -1), axis=1
    ).ravel(),
    "blocks in any order": lambda labels, generator: generator.permutation(labels.max() + 1)[
        sort_shards(labels, 2)
    ],
}


def draw_labels(class_count, generator):
    return generator.permutation(np.arange(IMAGE_COUNT) % class_count)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=10)
@given(st.sampled_from([2, 10, 100, 1000]), st.integers(0, 2**32))
def test_every_prefix_of_clustered_data_is_stratified(layout, class_count, seed):
    generator = np.random.default_rng(seed)
    labels = LAYOUTS[layout](draw_labels(class_count, generator), generator)
    ids = select_ids(labels)
    assert sorted(ids) == list(range(IMAGE_COUNT))
    for limit in (20, 100, 1000):
        counts = np.bincount(labels[ids[:limit]], minlength=class_count)
        assert np.abs(counts - limit / class_count).max() <= 1


@given(st.sampled_from([2, 3, 10, 100, 1000]), st.integers(50, 3000), st.integers(0, 2**32))
def test_shuffled_data_keeps_its_order_even_if_imbalanced(class_count, image_count, seed):
    generator = np.random.default_rng(seed)
    weights = 1 / np.arange(1, class_count + 1)
    labels = generator.choice(class_count, image_count, p=weights / weights.sum())
    assert select_ids(labels).tolist() == list(range(image_count))


def test_sorted_shards_with_one_image_per_class_are_mixed():
    labels = np.arange(2000) % 1000
    assert 400 < labels[select_ids(labels, 100)].mean() < 600


def test_sorted_data_keeps_its_released_order():
    assert select_ids(np.repeat([2, 0, 1], [3, 4, 5])).tolist() == [4, 9, 0, 11, 2, 6, 10, 3, 7, 5, 1, 8]


@pytest.mark.parametrize("name", ["cifar10-test.npz", "mnist-test.npz"])
def test_official_orders_are_kept(shared, name):
    assert select_ids(np.load(shared / "data" / name)["labels"]).tolist() == list(range(10_000))


def test_a_limit_on_sorted_parquet_shards_takes_every_class():
    Image.new("RGB", (2, 2)).save(buffer := io.BytesIO(), "png")
    labels = np.arange(200) // 10 % 10
    table = pa.table({"image": [buffer.getvalue()] * 200, "label": labels})
    pq.write_table(table, "set.parquet", row_group_size=50)
    assert np.bincount(labels[load_data("set.parquet").select(0, 20)]).tolist() == [2] * 10


def test_limit_on_sorted_data_samples_every_class():
    dataset = load_data((np.zeros((1000, 3, 2, 2), np.uint8), np.arange(1000) // 100))
    assert np.bincount(dataset.labels[dataset.select(0, 100)]).tolist() == [10] * 10
    assert dataset.select(30, 20).tolist() == dataset.select(0, 50)[30:].tolist()
