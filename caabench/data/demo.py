"""The synthetic `demo` data: road signs on cluttered backgrounds.

The label is the pictogram. The sign's shape and colours are random, so hue is independent of the label.
"""

import colorsys

import numpy as np

from caabench.data.arrays import ArrayDataset

_IMAGE_SIZE = 32
_SPLIT_SIZES = {"test": 120, "train": 20_000}

Stroke = tuple[float, float, float, float]


def _build_arrow(dx: float, dy: float) -> list[Stroke]:
    return [(-dx, -dy, dx, dy), (dx, dy, 0.8 * dy, -0.8 * dx), (dx, dy, -0.8 * dy, 0.8 * dx)]


# Each stroke is a line segment (x0, y0, x1, y1), with coordinates in [-1, 1] and y pointing down.
PICTOGRAMS: dict[str, list[Stroke]] = {
    "ahead": _build_arrow(0, -1),
    "left": _build_arrow(-1, 0),
    "right": _build_arrow(1, 0),
    "no entry": [(-1, 0, 1, 0)],
    "crossroads": [(-1, 0, 1, 0), (0, -1, 0, 1)],
    "no stopping": [(-0.8, -0.8, 0.8, 0.8), (-0.8, 0.8, 0.8, -0.8)],
    "danger": [(0, -1, 0, 0.15), (0, 0.95, 0, 1)],
    "dead end": [(-0.9, -0.8, 0.9, -0.8), (0, -0.8, 0, 1)],
    "hospital": [(-0.7, -0.9, -0.7, 0.9), (0.7, -0.9, 0.7, 0.9), (-0.7, 0, 0.7, 0)],
    "bends": [(-0.6, 1, -0.6, -0.3), (-0.6, -0.3, 0.6, 0.3), (0.6, 0.3, 0.6, -1)],
}

_Y, _X = np.mgrid[-1 : 1 : _IMAGE_SIZE * 1j, -1 : 1 : _IMAGE_SIZE * 1j]


def generate_demo_dataset(split: str) -> ArrayDataset:
    labels = np.arange(_SPLIT_SIZES[split]) % len(PICTOGRAMS)
    pictograms = list(PICTOGRAMS.values())
    # RandomState's output is stable across NumPy versions.
    generator = np.random.RandomState(list(_SPLIT_SIZES).index(split))
    images = np.stack([_render_scene(pictograms[label], generator) for label in labels])
    dataset = ArrayDataset(images, labels, "demo (synthetic)")
    dataset.class_names = list(PICTOGRAMS)
    return dataset


def _render_scene(pictogram: list[Stroke], generator: np.random.RandomState) -> np.ndarray:
    def draw_color(saturation: tuple[float, float], value: tuple[float, float]) -> np.ndarray:
        return np.array(
            colorsys.hsv_to_rgb(generator.rand(), generator.uniform(*saturation), generator.uniform(*value))
        )

    def fill_shape(distance: np.ndarray, color: np.ndarray) -> None:
        """Fill the region of negative signed distance, with a one-pixel antialiased edge."""
        image[:] += np.clip(0.5 - distance * _IMAGE_SIZE / 2, 0, 1)[..., None] * (color - image)

    image = np.empty((_IMAGE_SIZE, _IMAGE_SIZE, 3))
    image[:] = draw_color((0.1, 0.5), (0.6, 1.0))
    fill_shape(
        generator.uniform(-0.3, 0.7) - _Y + generator.uniform(-0.3, 0.3) * _X,
        draw_color((0.2, 0.7), (0.2, 0.6)),
    )
    for _ in range(7):
        x0, y0, x1, y1 = generator.uniform(-1.2, 1.2, 4)
        fill_shape(
            _compute_stroke_distance(_X, _Y, (x0, y0, x1, y1)) - generator.uniform(0.02, 0.2),
            draw_color((0.1, 0.7), (0.2, 0.9)),
        )

    (center_x, center_y), radius = generator.uniform(-0.2, 0.2, 2), generator.uniform(0.55, 0.85)
    angle, aspect_ratio = generator.uniform(-0.25, 0.25), generator.uniform(0.75, 1.0)
    x = ((_X - center_x) * np.cos(angle) + (_Y - center_y) * np.sin(angle)) / aspect_ratio
    y = (_Y - center_y) * np.cos(angle) - (_X - center_x) * np.sin(angle)
    fill_shape(_compute_stroke_distance(x, y, (0, 0, 0, 2)) - 0.06, draw_color((0.0, 0.1), (0.3, 0.6)))
    square, diamond = np.maximum(abs(x), abs(y)), (abs(x) + abs(y)) / np.sqrt(2)
    shape_distances = (np.hypot(x, y), 1.1 * square, 1.15 * diamond, np.maximum(square, diamond))
    sign_distance = shape_distances[generator.randint(len(shape_distances))] - radius
    light, dark = draw_color((0.0, 0.6), (0.85, 1.0)), draw_color((0.6, 1.0), (0.25, 0.7))
    background, foreground = (light, dark) if generator.rand() < 0.5 else (dark, light)
    fill_shape(sign_distance, foreground)
    fill_shape(sign_distance + 0.08, background)
    scale = 0.52 * radius
    pictogram_distance = np.min(
        [_compute_stroke_distance(x / scale, y / scale, stroke) for stroke in pictogram], 0
    )
    fill_shape(pictogram_distance * scale - 0.11 * radius, foreground)

    blend_weight = generator.uniform(0, 0.55)
    image += blend_weight * (generator.uniform(0.2, 0.8) - image) + generator.normal(0, 0.015, image.shape)
    pixels: np.ndarray = (image.clip(0, 1) * 255).round().astype(np.uint8)
    return pixels


def _compute_stroke_distance(x: np.ndarray, y: np.ndarray, stroke: Stroke) -> np.ndarray:
    x0, y0, x1, y1 = stroke
    dx, dy = x1 - x0, y1 - y0
    projection = np.clip(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy), 0, 1)
    distance: np.ndarray = np.hypot(x - x0 - projection * dx, y - y0 - projection * dy)
    return distance
