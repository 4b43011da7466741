"""Inputs and utilities shared by the dataset tests."""

from pathlib import Path

import numpy as np
import toys

from caabench.data.loading import load_data

IMAGES, LABELS = toys.data(30)
UINT8_IMAGES = (IMAGES * 255).round().byte().permute(0, 2, 3, 1).numpy()


def load_images_and_labels(data, classes=10):
    dataset = load_data(data)
    return dataset.load(np.arange(len(dataset))), dataset.get_labels(classes).tolist()


def save_image(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
