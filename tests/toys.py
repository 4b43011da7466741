"""Small models and data, and the threat model written out in plain kornia as an oracle."""

import math
import multiprocessing
import os
import signal
from pathlib import Path

import kornia
import torch
from torch import nn

from caabench import Progress

INTERVALS = {
    "hue": (-math.pi, math.pi),
    "saturation": (0.7, 1.3),
    "rotation": (-10, 10),
    "brightness": (-0.2, 0.2),
    "contrast": (0.7, 1.3),
    "linf": (-8 / 255, 8 / 255),
}
_OPERATIONS = {
    "hue": kornia.enhance.adjust_hue,
    "saturation": kornia.enhance.adjust_saturation,
    "rotation": kornia.geometry.rotate,
    "brightness": kornia.enhance.adjust_brightness,
    "contrast": kornia.enhance.adjust_contrast,
}


def replay(image, witness):
    batch = image[None]
    for name, value in witness:
        batch = (
            (batch + value).clamp(0, 1) if name == "linf" else _OPERATIONS[name](batch, torch.tensor([value]))
        )
    return batch[0]


def generate_images(count, height=8, width=8, seed=0):
    """Return smooth random images, quantized to 256 levels."""
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (nn.functional.interpolate(coarse, (height, width), mode="bilinear") * 255).round() / 255


def small_cnn(classes=10, seed=0):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=1), nn.ReLU()]
        layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, classes)]
        model = nn.Sequential(*layers)
        # Centred, so that every class is given to some images.
        logits = model(generate_images(200))
        model[-1].bias -= logits.mean(0)
        model[-1].weight *= 8
        model[-1].bias *= 8
    return model.eval()


def other_cnn():
    model = small_cnn()
    model[-1].bias.data[:3] += 1.5
    return model


def exported_cnn():
    batch = {0: torch.export.Dim.AUTO}
    return torch.export.export(small_cnn(), (generate_images(4),), dynamic_shapes=(batch,)).module()


def data(count, model=None, **size):
    """Return images, labelled with the model's predictions."""
    images = generate_images(count, **size)
    with torch.no_grad():
        return images, (model or small_cnn())(images).argmax(1)


class WrappedModel(nn.Module):
    def __init__(self, call, model=None):
        super().__init__()
        self.model, self.call = model or small_cnn(), call

    def forward(self, images):
        return self.call(self.model, images)


class BrighterThanHalf(nn.Module):
    """Class 1 where the mean pixel exceeds a half, so that the worst case can be worked out by hand."""

    def forward(self, images):
        lead = 20 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([-lead, lead], 1)


class UnpicklingProbe:
    """Creates the directory `sprung` if it is ever unpickled in full."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


class MessageRecorder(Progress):
    def __init__(self):
        self.messages = []

    def message(self, text):
        self.messages.append(text)


def stopping_cnn():
    """Sends its own process the signal in the file `stop`, once that many outcome files exist."""
    model = small_cnn()

    def maybe_stop(*_):
        if Path("stop").exists():
            number, files = map(int, Path("stop").read_text().split())
            if len(list(Path().glob("*/outcomes/*.parquet"))) >= files:
                Path("stop").unlink()
                os.kill(os.getpid(), number)

    model.register_forward_hook(maybe_stop)
    return model


def dies_as_a_follower():
    if multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)
    return small_cnn()
