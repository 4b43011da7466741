"""Loads hf:ID and hf:DIRECTORY with transformers, with the model's own preprocessing and label names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from caabench.data.dataset import Resize
from caabench.errors import InputError, wrap_input_errors
from caabench.models.checkpoints import summarize_keys
from caabench.models.model import Model
from caabench.models.normalization import Normalization
from caabench.registry.benchmarks import BENCHMARKS
from caabench.runtime.arrays import FloatArray
from caabench.runtime.downloads import count_download_time
from caabench.runtime.files import get_absolute_path

_PREFIX = "hf:"
_PROBE_SIZE = 96
_PROBE_COLOR = (204, 102, 51)  # distinct channels, which reveal their order


def is_hugging_face_spec(spec: str) -> bool:
    return spec.lower().startswith(_PREFIX)


def load_hugging_face_model(spec: str) -> Model:
    """Load an image classifier. `Model.architecture` is `spec` with an absolute directory path."""
    if find_spec("transformers") is None:
        raise InputError(f'{spec} needs the transformers extra: pip install "caabench[transformers]"')
    location = name = spec[len(_PREFIX) :].strip()
    if not location:
        raise InputError("hf: takes a repository id or a directory, as in hf:microsoft/resnet-50")
    if (path := get_absolute_path(location)).is_dir():
        location, name = str(path), path.name
    elif location.startswith((".", "/", "~")) or path.exists():
        raise InputError(f"there is no directory {path}; hf: takes the directory that save_pretrained wrote")
    with wrap_input_errors(f"{spec} cannot be loaded"), count_download_time(), _silence_transformers():
        network, ignored_keys = _load_network(location)
        channel_count = 1 if getattr(network.config, "num_channels", 3) == 1 else 3
        processor = _Processor(_load_image_processor(location), "L" if channel_count == 1 else "RGB")
        normalization = processor.measure_normalization()
        resize = processor.create_resize(normalization)
    model = Model(
        _PREFIX + name,
        _LogitsAdapter(network),
        resize=resize,
        is_resize_required=resize is not None,
        architecture=_PREFIX + location,
        channel_count=channel_count,
        class_names=_get_class_names(network.config),
    )
    model.set_stored_normalization(normalization)
    names = model.class_names or []
    if len(names) == BENCHMARKS["imagenet"].classes and names[0].startswith("tench"):
        model.benchmark = "imagenet"
    if ignored_keys:
        model.notes.append(f"{model.name}: ignored keys outside the network: {summarize_keys(ignored_keys)}.")
    return model


def _load_network(location: str) -> tuple[Any, list[str]]:
    """Return the network and the keys of its checkpoint that it does not use."""
    from transformers import AutoModelForImageClassification

    network, loading_info = AutoModelForImageClassification.from_pretrained(
        location,
        trust_remote_code=False,
        attn_implementation="eager",  # overrides config.json, which may name a kernel to download
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing_keys := sorted(loading_info["missing_keys"]):  # transformers initializes them randomly
        raise InputError(
            f"hf:{location} is not a trained classifier; missing weights: {summarize_keys(missing_keys)}"
        )
    return network, sorted(loading_info["unexpected_keys"])


def _load_image_processor(location: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
    except OSError as error:
        raise InputError(
            f"hf:{location} has no readable preprocessor_config.json, so its resizing and normalization are "
            "unknown. Save its image processor there with save_pretrained"
        ) from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hide the loading report and progress bar of transformers; caabench reports the same findings."""
    from transformers.utils import logging

    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def _get_class_names(config: Any) -> list[str] | None:
    names = [str(config.id2label.get(index, index)) for index in range(config.num_labels)]
    are_placeholders = names == [f"LABEL_{index}" for index in range(len(names))]
    return None if are_placeholders or len(names) < 2 else names


class _LogitsAdapter(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.module = network  # named as in DataParallel, so checkpoint matching strips it from the keys

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.module(pixel_values=images, return_dict=True).logits
        return logits


@dataclass(frozen=True)
class _Processor:
    """Splits an image processor into the resizing before an attack and the normalization after it.

    The normalization is measured, because each processor class has its own options for it.
    """

    image_processor: Any
    image_mode: str

    def process(self, image: Image.Image) -> FloatArray:
        """Return the network's input for `image`, of shape (H, W, channels)."""
        batch = self.image_processor(images=image.convert(self.image_mode), return_tensors="pt")
        pixels: FloatArray = batch["pixel_values"][0].numpy().transpose(1, 2, 0)
        return pixels

    def measure_normalization(self) -> Normalization:
        black, white, color = (self._process_color(c) for c in ((0, 0, 0), (255, 255, 255), _PROBE_COLOR))
        std = 1 / (white - black)
        # Round to remove float32 error, so that the values equal those in the processor's configuration.
        means, stds = ([float(f"{value:.6g}") + 0.0 for value in row] for row in (-black * std, std))
        expected = np.asarray(Image.new("RGB", (1, 1), _PROBE_COLOR).convert(self.image_mode)).ravel()
        for is_bgr in (False, True):
            if np.allclose(255 * (color - black) * std, expected[::-1] if is_bgr else expected, atol=0.5):
                return Normalization.from_statistics(means, stds, is_bgr=is_bgr)
        raise InputError(
            f"{type(self.image_processor).__name__} does not normalize by a fixed mean and std. "
            "Give a factory whose network preprocesses its own input"
        )

    def create_resize(self, normalization: Normalization) -> Resize | None:
        """Return the processor without its normalization, or None if it keeps the size of every image."""

        def resize_image(image: Image.Image) -> Image.Image:
            pixels = self.process(image)
            mean, std = (values[: pixels.shape[2]] for values in (normalization.mean, normalization.std))
            levels = (255 * (pixels * std + mean)).round().clip(0, 255).astype(np.uint8)
            levels = levels[..., ::-1] if normalization.is_bgr else levels
            return Image.fromarray(levels[..., 0] if self.image_mode == "L" else levels).convert(image.mode)

        probes = [Image.new("RGB", (_PROBE_SIZE, height)) for height in (_PROBE_SIZE, 2 * _PROBE_SIZE)]
        sizes = [resize_image(probe).size for probe in probes]
        return None if sizes == [probe.size for probe in probes] else Resize(min(sizes[0]), resize_image)

    def _process_color(self, color: tuple[int, int, int]) -> np.ndarray:
        pixels = self.process(Image.new("RGB", (_PROBE_SIZE, _PROBE_SIZE), color))
        return np.asarray(pixels[pixels.shape[0] // 2, pixels.shape[1] // 2], np.float64)
