"""One-channel images, for models with one or three channels."""

import gzip
import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from dataset_helpers import IMAGES, LABELS, UINT8_IMAGES, save_image
from PIL import Image
from torchvision.datasets import MNIST
from torchvision.transforms.functional import rgb_to_grayscale

from caabench.data.dataset import Resize
from caabench.data.loading import load_data

LEVELS = UINT8_IMAGES[:3, ..., 0]


@pytest.mark.parametrize(
    "images", [LEVELS, LEVELS[:, None], LEVELS[..., None], LEVELS[..., None].repeat(3, 3)]
)
def test_grayscale_arrays_load_with_either_channel_count(images):
    for source in ((images, [0, 1, 2]), list(zip(images, range(3), strict=True))):
        dataset = load_data(source)
        assert dataset.is_grayscale
        for dataset.channel_count in (3, 1):
            assert torch.equal(
                dataset.load(np.arange(3)), IMAGES[:3, :1].expand(-1, dataset.channel_count, -1, -1)
            )


def test_color_images_are_converted_to_luma():
    dataset = load_data((IMAGES, LABELS))
    dataset.channel_count = 1
    assert not dataset.is_grayscale
    assert torch.allclose(dataset.load(np.arange(30)), rgb_to_grayscale(IMAGES), atol=2e-4)


def test_16_bit_files_keep_their_precision_for_one_channel():
    save_image("set/0/a.png", Image.fromarray(np.full((8, 8), 1000, np.uint16)))
    save_image("set/0/b.png", Image.new("L", (8, 8), 51))
    dataset = load_data("./set")
    dataset.channel_count = 1
    for dataset.resize in (None, Resize.with_center_crop(4, 4)):
        assert dataset.load(np.arange(2)).mean((1, 2, 3)).tolist() == pytest.approx([1000 / 65535, 0.2])


def test_mnist_is_read_from_torchvisions_directory(monkeypatch):
    pixels, directory = np.random.randint(0, 256, (3, 28, 28), np.uint8), Path("data/MNIST/raw")
    files = {
        "t10k-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4i", 2051, 3, 28, 28) + pixels.tobytes()),
        "t10k-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2i", 2049, 3) + bytes([7, 2, 1])),
    }
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    checksums = [(name, hashlib.md5(files.get(name, b"")).hexdigest()) for name, _ in MNIST.resources]
    monkeypatch.setattr(MNIST, "resources", checksums)
    dataset = load_data("mnist", "data")
    dataset.channel_count = 1
    assert torch.equal(dataset.load(np.arange(3)), torch.from_numpy(pixels)[:, None] / 255)
    assert (dataset.labels.tolist(), dataset.benchmark) == ([7, 2, 1], "mnist")
