"""Torch datasets, loaders and other iterables give the images and labels that they hold."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from dataset_helpers import IMAGES, LABELS, UINT8_IMAGES, load_images_and_labels, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

import caabench
from caabench import InputError
from caabench.data.loading import load_data

PAIRS = list(zip(IMAGES, LABELS.tolist(), strict=True))
TENSORS = data.TensorDataset(IMAGES, LABELS)
OPTIONS = {"suite": "contrast", "attack": "fixed"}


class MappedItems(data.Dataset):
    def __init__(self, create_item):
        self.create_item = create_item

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return self.create_item(index)


class StreamedItems(data.IterableDataset):
    def __init__(self, create_items):
        self.create_items = create_items

    def __iter__(self):
        return iter(self.create_items())


def create_image_folder(transform=None, image_count=6, **options):
    for index in range(image_count):
        save_image(
            f"set/{('cat', 'dog')[index % 2]}/{index:03}.png", Image.fromarray(UINT8_IMAGES[index % 30])
        )
    return ImageFolder("set", transform, **options)


def collate_pil_images(items):
    images, labels = zip(*items, strict=True)
    return {
        "pixel_values": torch.stack([*map(transforms.ToTensor(), images)]),
        "labels": torch.tensor(labels),
    }


PIL_ITEMS = MappedItems(lambda i: (Image.fromarray(UINT8_IMAGES[i]), int(LABELS[i])))
SOURCES = {
    "tensors": lambda: TENSORS,
    "shuffled": lambda: data.DataLoader(TENSORS, 7, shuffle=True, drop_last=True, num_workers=1),
    "PIL": lambda: PIL_ITEMS,
    "HWC": lambda: MappedItems(lambda i: (i, UINT8_IMAGES[i], LABELS[i], "a.png")),
    "one-hot": lambda: MappedItems(lambda i: (IMAGES[i], torch.eye(10)[LABELS[i]])),
    "dict": lambda: data.DataLoader(
        MappedItems(lambda i: {"id": i, "img": IMAGES[i], "target": LABELS[i]}), 4
    ),
    "collate": lambda: data.DataLoader(PIL_ITEMS, 4, shuffle=True, collate_fn=collate_pil_images),
    "distributed": lambda: data.DataLoader(TENSORS, sampler=data.DistributedSampler(TENSORS, 4, 1)),
    "concatenated": lambda: data.Subset(TENSORS, range(10)) + data.Subset(TENSORS, range(10, 30)),
    "iterable": lambda: data.DataLoader(StreamedItems(lambda: PAIRS), 7, drop_last=True),
    "unbatched": lambda: data.DataLoader(StreamedItems(lambda: data.DataLoader(TENSORS, 9)), None),
    "generator": lambda: (batch for batch in data.DataLoader(TENSORS, 9)),
    "list": lambda: PAIRS,
    "list loader": lambda: data.DataLoader(PAIRS, 8, shuffle=True),
    "two batches": lambda: list(data.DataLoader(TENSORS, 15)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_form_gives_the_images_in_their_order(source):
    images, labels = load_images_and_labels(SOURCES[source]())
    assert torch.equal(images, IMAGES)
    assert labels == LABELS.tolist()


@given(st.lists(st.integers(0, 29), min_size=1, max_size=6, unique=True), st.integers(1, 4), st.booleans())
def test_a_sampler_selects_images_but_does_not_order_them(indices, batch_size, drop_last):
    loader = data.DataLoader(
        TENSORS, batch_size, sampler=data.SubsetRandomSampler(indices), drop_last=drop_last
    )
    images, labels = load_images_and_labels(loader)
    assert torch.equal(images, IMAGES[sorted(indices)])
    assert labels == LABELS[sorted(indices)].tolist()


def test_a_shuffling_stream_has_stable_indices():
    stream = StreamedItems(lambda: random.sample(PAIRS, len(PAIRS)))
    (images, labels), (other_images, other_labels) = (load_images_and_labels(stream) for _ in range(2))
    assert torch.equal(images, other_images)
    assert labels == other_labels
    original_indices = (images[:, None] == IMAGES).flatten(2).all(2).int().argmax(1)
    assert sorted(original_indices.tolist()) == list(range(30))
    assert labels == LABELS[original_indices].tolist()


def test_float_pixels_are_not_quantized():
    images = torch.rand(4, 3, 8, 8)
    pairs = list(zip(images, range(4), strict=True))
    for source in (pairs, data.DataLoader(pairs)):
        assert torch.equal(load_images_and_labels(source)[0], images)


def test_normalization_error_gives_the_range_and_the_option():
    normalize = transforms.Normalize((0.5, 0.4, 0.3), (0.25, 0.25, 0.2))
    dataset = create_image_folder(transforms.Compose([transforms.ToTensor(), normalize]))
    expected = normalize(IMAGES[:6])
    with pytest.raises(InputError, match=r"--normalize 0\.5,0\.4,0\.3/0\.25,0\.25,0\.2 ") as error:
        load_data(data.DataLoader(data.Subset(dataset, range(6))))
    assert f"from {expected.min():.4g} to {expected.max():.4g}" in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (data.TensorDataset(IMAGES * 2 - 1, LABELS), "already normalized"),
        (StreamedItems(lambda: [(IMAGES * 2 - 1, LABELS)]), "already normalized"),
        (data.TensorDataset(IMAGES * 255, LABELS), "Divide them by 255"),
        (data.TensorDataset(IMAGES * torch.nan, LABELS), "NaN"),
        (MappedItems(lambda i: (IMAGES[i] * random.random(), 0)), "random augmentation"),
        (StreamedItems(lambda: [(IMAGES * np.random.rand(), LABELS)]), "random augmentation"),
        (StreamedItems(lambda: itertools.cycle(PAIRS)), "repeats its images"),
        (data.DataLoader(TENSORS, sampler=data.WeightedRandomSampler([1] * 30, 30)), "WeightedRandomSampler"),
        (MappedItems(lambda i: IMAGES[i]), r"must be \(image, label\)"),
        (MappedItems(lambda i: {"image": IMAGES[i]}), "one column named label"),
        (MappedItems(lambda i: 1 / 0), "image 0 .* ZeroDivisionError"),
        (StreamedItems(list), "holds no images"),
        (IMAGES, "not Tensor"),
    ],
)
def test_unusable_data_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        load_data(source)


def test_random_augmentation_is_named():
    with pytest.raises(InputError, match=r"random augmentation \(RandomHorizontalFlip\)"):
        load_data(create_image_folder(transforms.Compose([transforms.RandomHorizontalFlip()])))


def test_listed_labels_avoid_decoding_every_file():
    decoded = []
    dataset = load_data(create_image_folder(lambda image: decoded.append(1) or image, image_count=200))
    assert len(decoded) < 200
    assert dataset.labels.tolist() == [0] * 100 + [1] * 100
    assert dataset.get_class_names(2) == ["cat", "dog"]
    decoded.clear()
    for count in (4, 16, 8):
        dataset.load(dataset.select(0, count))
    assert len(decoded) == 16
    save_image("set/dog/003.png", Image.new("RGB", (8, 8)))
    assert load_data(ImageFolder("set")).fingerprint != dataset.fingerprint


def test_a_target_transform_overrides_the_listed_labels():
    dataset = load_data(create_image_folder(target_transform=lambda label: 1 - label))
    assert dataset.get_labels(2).tolist() == [1, 1, 1, 0, 0, 0]
    assert dataset.get_class_names(2) is None


def test_labels_follow_the_class_names_of_the_model():
    for dataset in (load_data(create_image_folder()), load_data("set")):
        dataset.model_class_names = ["Dog", "bird", "Cat"]
        assert dataset.get_labels(3).tolist() == [2, 2, 2, 0, 0, 0]


def test_a_run_on_a_factory_matches_the_tensors_and_verifies():
    Path("project.py").write_text(
        "import toys\nfrom torch.utils.data import DataLoader\n"
        "def get_loader():\n    return DataLoader(list(zip(*toys.data(30))), 4, shuffle=True)\n"
    )
    report = caabench.evaluate("toys:small_cnn", "project.py:get_loader", out="run", **OPTIONS)
    expected = caabench.evaluate(toys.small_cnn(), toys.data(30), **OPTIONS)
    assert report.outcomes.robust.tolist() == expected.outcomes.robust.tolist()
    assert caabench.verify("run")
