"""Decodes image files as an image viewer displays them."""

from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from caabench.errors import InputError, wrap_input_errors

MAX_FILE_PIXELS = 80_000_000
EXIF_MODES = ("apply", "ignore")


def decode_image(file: Path | IO[bytes], image_description: str, applies_exif: bool) -> Image.Image:
    """Decode to a mode of `convert_image_mode`, applying the EXIF orientation if `applies_exif`."""
    with (
        wrap_input_errors(f"{image_description} cannot be read as an image"),
        Image.open(file) as source_image,
    ):
        if source_image.width * source_image.height > MAX_FILE_PIXELS:
            raise InputError(
                f"{image_description} is {source_image.width}×{source_image.height}; "
                f"the limit is {MAX_FILE_PIXELS:,} pixels"
            )
        image = ImageOps.exif_transpose(source_image) if applies_exif else source_image
        is_16_bit_ppm = (image.mode, source_image.format) == ("I", "PPM")
        return convert_image_mode(image.convert("I;16") if is_16_bit_ppm else image, image_description)


def convert_image_mode(image: Image.Image, image_description: str) -> Image.Image:
    """Convert 16-bit grayscale to mode F in [0, 255], and any other mode to RGB over a white background."""
    if image.mode.startswith("I;16"):  # Pillow would clip it to 255, not scale it
        return Image.fromarray(np.asarray(image) / np.float32(257))
    if image.mode in ("I", "F"):
        raise InputError(
            f"{image_description} has 32-bit pixels, whose range is not defined. Save it with 8 or 16 bits"
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
