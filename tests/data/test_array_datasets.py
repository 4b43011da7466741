"""Loading and validating in-memory arrays and .npz files."""

import io
import zipfile

import numpy as np
import pytest
import torch
import toys
from dataset_helpers import IMAGES, LABELS, UINT8_IMAGES, load_images_and_labels

import caabench
from caabench import InputError
from caabench.data.loading import load_data


@pytest.mark.parametrize(
    "images",
    [IMAGES, IMAGES.double().numpy(), UINT8_IMAGES, UINT8_IMAGES.transpose(0, 3, 1, 2), IMAGES - 3e-8],
)
@pytest.mark.parametrize("labels", [LABELS.tolist(), LABELS[:, None], torch.eye(10)[LABELS]])
def test_array_layouts_load_identically(images, labels):
    loaded, loaded_labels = load_images_and_labels((images, labels))
    torch.testing.assert_close(loaded, IMAGES, atol=1e-6, rtol=0)
    assert loaded_labels == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "expected_message"),
    [
        (IMAGES * 255, LABELS, "Divide them by 255"),
        ((IMAGES - 0.5) / 0.25, LABELS, r"range from -2 to 2.*--normalize"),
        (IMAGES, LABELS[1:], "30 images but 29 labels"),
        (IMAGES, LABELS + 10, "only 10 classes"),
        (IMAGES, LABELS - 20, "whole numbers from 0"),
        (IMAGES[:, :2], LABELS, "shape"),
        (IMAGES[:0], LABELS[:0], "no images"),
        (np.zeros((1, 3, 2, 3000), np.uint8), [0], "2048"),
    ],
)
def test_invalid_arrays_are_rejected(images, labels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        caabench.evaluate(toys.small_cnn(), (images, labels))


def test_oversized_or_pickled_npz_is_rejected(monkeypatch):
    np.savez("objects.npz", images=np.array([{}]), labels=[0])
    with pytest.raises(InputError, match="allow_pickle"):
        load_data("objects.npz")
    np.savez_compressed("large.npz", images=np.zeros((100, 3, 64, 64), np.uint8), labels=np.zeros(100))
    monkeypatch.setattr("caabench.data.arrays.MAX_NPZ_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacks to"):
        load_data("large.npz")


def test_npz_missing_key_error_lists_available_keys():
    with zipfile.ZipFile("set.npz", "w") as archive:
        np.save(buffer := io.BytesIO(), UINT8_IMAGES)
        archive.writestr("x_test.npy", buffer.getvalue())
    with pytest.raises(InputError, match="x_test"):
        load_data("set.npz")
