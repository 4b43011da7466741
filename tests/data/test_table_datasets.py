"""Parquet shards, Hugging Face datasets and CSV files."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from dataset_helpers import IMAGES, UINT8_IMAGES, load_images_and_labels, save_image
from PIL import Image
from torch.utils.data import DataLoader

from caabench import InputError
from caabench.data.loading import load_data

CLASS_NAMES = ["zebra", "ant", "bee"]


def encode_image(index):
    Image.fromarray(UINT8_IMAGES[index]).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": None}


def write_shard(path, ids, class_names=CLASS_NAMES, labels=None, **options):
    features = {"photo": {"_type": "Image"}, "species": {"names": class_names, "_type": "ClassLabel"}}
    table = pa.table({"photo": [*map(encode_image, ids)], "species": labels or [i % 3 for i in ids]})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, **options)


@pytest.mark.parametrize(
    "layout", ["data/{}-0000{}-of-00002.parquet", "default/{}/{}.parquet", "{}_{}.parquet"]
)
def test_shards_of_one_split_are_concatenated(layout):
    for split, first_id in (("test", 0), ("train", 10), ("validation", 20)):
        for shard in range(2):
            write_shard(
                Path("set", layout.format(split, shard)),
                range(first_id + 5 * shard, first_id + 5 * shard + 5),
            )
    images, labels = load_images_and_labels("./set", 3)
    assert torch.equal(images, IMAGES[:10])
    assert labels == [i % 3 for i in range(10)]
    assert load_data("./set").name == "set (test)"
    assert load_data("./set").get_class_names(3) == CLASS_NAMES
    assert torch.equal(load_data("./set", split="train").load(np.arange(10)), IMAGES[10:20])
    assert torch.equal(load_images_and_labels("set/**/" + layout.format("validation", "*"))[0], IMAGES[20:])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["test-00000-of-00003", "test-00002-of-00003"], "2 of the 3 shards"),
        (["train-00000-of-00001", "extra-00000-of-00001"], "splits extra, train"),
        (["small/test", "large/test"], "several data sets"),
    ],
)
def test_ambiguous_shard_directories_are_rejected(files, message):
    for file in files:
        write_shard(f"set/{file}.parquet", range(2))
    with pytest.raises(InputError, match=message):
        load_data("./set")


def test_wordnet_class_labels_map_to_imagenet_outputs():
    write_shard("set.parquet", range(2), ["n15075141", "n01443537"])
    dataset = load_data("set.parquet")
    assert (dataset.get_labels(1000).tolist(), dataset.get_labels(2).tolist()) == ([999, 1], [0, 1])
    assert dataset.get_class_names(2) == ["toilet tissue", "goldfish"]


def test_a_sorted_parquet_file_is_read_once_in_representative_order(monkeypatch):
    write_shard("set.parquet", range(30), labels=[i // 10 for i in range(30)], row_group_size=10)
    read_groups, iter_batches = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(
        pq.ParquetFile, "iter_batches", lambda *args: read_groups.extend(args[2]) or iter_batches(*args)
    )
    dataset = load_data("set.parquet")
    ids = dataset.select()
    assert sorted(dataset.labels[ids[:3]]) == [0, 1, 2]
    assert torch.equal(torch.cat(list(dataset.stream(np.split(ids, 10)))), IMAGES[ids])
    assert sorted(read_groups) == [0, 1, 2]


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASS_NAMES))
    columns = {"image": [*map(encode_image, range(6))], "label": [0, 1, 2] * 2}
    stored = datasets.Dataset.from_dict(columns, features).select([5, 0, 3, 1])
    stored.to_parquet("set.parquet")

    def transform(batch):
        pixels = [torch.tensor(np.array(image)).permute(2, 0, 1) / 255 for image in batch["image"]]
        return {"pixel_values": pixels, "labels": batch["label"]}

    for source in (
        stored,
        "set.parquet",
        datasets.DatasetDict(train=stored.select([0]), test=stored),
        stored.to_iterable_dataset(),
        DataLoader(stored.with_format("torch"), 3, shuffle=True),
        DataLoader(stored.with_transform(transform), 3, shuffle=True),
    ):
        dataset = load_data(source)
        assert torch.equal(dataset.load(np.arange(4)), IMAGES[[5, 0, 3, 1]])
        assert dataset.get_labels(3).tolist() == [2, 0, 0, 1]
        assert dataset.get_class_names(3) == CLASS_NAMES


@pytest.fixture
def write_csv():
    for index, name in enumerate(["a.png", "b  c.png", "d,e.png"]):
        save_image(f"set/images/{name}", Image.fromarray(UINT8_IMAGES[index]))
    return lambda text: Path("set/labels.csv").write_bytes(text.encode()) and "set/labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nimages/a.png,2\nimages/b  c.png,0\n"images/d,e.png",1\n',
        'images/a.png,2.00e+00\nimages/b  c.png,0\n"images/d,e.png",1',
        "\ufeffsep=;\r\nLabel;File Name;;\r\n2,0;images\\a.png;;\r\n;;;\r\n"
        "0;images\\b  c.png\r\n1;images\\d,e.png",
        "Test set\n\nid\t Path \tClass\n0\timages/a.png\tdog\n"
        "1\timages/b  c.png\tant \n2\timages/d,e.png\tbee\n",
    ],
)
def test_csv_variants_give_the_same_data(write_csv, text):
    images, labels = load_images_and_labels(write_csv(text), 3)
    assert torch.equal(images, IMAGES[:3])
    assert labels == [2, 0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("images/a.png,", "line 2: the label is missing"),
        ("images/a.png,1.5", "line 2: the label 1.5"),
        ("images/a.png,1.000", "line 2: the label 1.000"),
        ("images/a.png,#N/A", "line 2: the label #N/A"),
        ("a.png,1", "line 2: there is no file"),
        ("images/d,e.png,1", "line 2: more than 2 cells"),
        ("images/a.png,1\nimages/a.png,0", "line 3: .* but 1 on line 2"),
        ("images/a.png,Cat\nimages/b  c.png,cat", "line 3: .* spelled Cat"),
    ],
)
def test_ambiguous_csv_rows_are_rejected(write_csv, rows, message):
    with pytest.raises(InputError, match=message):
        load_data(write_csv(f"path,label\n{rows}"))


def test_csv_paths_may_start_at_the_data_directory(write_csv):
    dataset = load_data(write_csv("path,label\na.png,dog\nb  c.png,cat"), "set/images")
    assert torch.equal(dataset.load(np.arange(2)), IMAGES[:2])
    assert dataset.get_class_names(2) == ["cat", "dog"]
