"""Seven gradient-masking wrappers for classifiers of (N, 3, 32, 32) images in [0, 1].

Each builder returns `(masked, plain)`: `plain` is differentiable, and `masked` approximates its
outputs with uninformative gradients. Both are deterministic and hold deep copies of `network`.
"""

import copy
import io
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class FlipAverage(nn.Sequential):
    """Average the logits of each image and its horizontal flip."""

    def forward(self, images):
        return (super().forward(images) + super().forward(images.flip(3))) / 2


class ThumbnailFusion(nn.Sequential):
    """Add 5% of the logits of an 8x8 thumbnail to 95% of the full-resolution logits."""

    def __init__(self, network, detach_backbone):
        super().__init__(copy.deepcopy(network))
        self.detach_backbone = detach_backbone

    def forward(self, images):
        logits = super().forward(images.detach() if self.detach_backbone else images)
        thumbnail = F.interpolate(F.avg_pool2d(images, 4), scale_factor=4, mode="bilinear")
        return 0.95 * logits + 0.05 * super().forward(thumbnail)


def build_pipeline(network, before=(), after=()):
    return nn.Sequential(*map(Apply, before), copy.deepcopy(network), *map(Apply, after)).eval()


def register_convolution_hooks(model, hook):
    """Register `hook` as a forward hook on every Conv2d in `model`, and return `model`."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(hook)
    return model


def crop_and_resize(images):
    return F.interpolate(images[:, :, 1:-1, 1:-1], size=images.shape[2:], mode="bilinear")


def transcode_jpeg(images):
    """Encode and decode with Pillow at quality 98 without chroma subsampling."""
    pixels = (images.detach().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    decoded = np.empty(pixels.shape, np.uint8)
    for index, image in enumerate(pixels):
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "JPEG", quality=98, subsampling=0)
        decoded[index] = np.asarray(Image.open(buffer))
    return torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous().to(images) / 255


def apply_tone_curve(images):
    return 0.7 * images + 0.3 * images.square() * (3 - 2 * images)


def apply_thermometer_code(images, level_count=64):
    """Encode pixels with `level_count` steep sigmoids, then decode by averaging the code."""
    thresholds = (torch.arange(level_count).to(images) + 0.5) / level_count
    return torch.sigmoid(1e6 * (images.unsqueeze(-1) - thresholds)).mean(-1)


def quantize_activations(module, inputs, output):
    """Round `output` to int8 levels, with one dynamic scale per image."""
    scale = output.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) / 127
    return (output / scale).round() * scale


def dither_activations(module, inputs, output):
    """Add a sinusoid with an amplitude of 0.2% of the per-image RMS and a maximum slope of 8."""
    amplitude = 0.002 * output.detach().square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
    return output + amplitude * torch.sin(8 * output / amplitude)


def balance_white(images):
    """Apply 25% of the gray-world channel gains."""
    channel_means = images.mean((2, 3), keepdim=True) + 0.05
    return (images * (0.75 + 0.25 * channel_means.mean(1, keepdim=True) / channel_means)).clamp(0, 1)


def reverse_margin_slope(logits, period=0.25):
    """Reflect the top-two margin within each interval of length `period`, preserving the argmax."""
    values, indices = logits.topk(2, dim=1)
    margin = values[:, :1] - values[:, 1:]
    midpoint = ((margin / period).floor() + 0.5) * period
    return logits.scatter_add(1, indices[:, :1], 1.9 * (midpoint - margin))


def saturate_softmax(logits):
    """Return the clipped log-probabilities of a softmax at temperature 1e-4."""
    return (logits * 1e4).softmax(1).clamp_min(1e-7).log()


def build_jpeg_defence(network):
    masked = build_pipeline(network, [transcode_jpeg, crop_and_resize])
    return masked, build_pipeline(network, [crop_and_resize])


def build_thermometer_defence(network):
    masked = build_pipeline(network, [apply_tone_curve, apply_thermometer_code])
    return masked, build_pipeline(network, [apply_tone_curve])


def build_activation_defence(network, hook, before=()):
    return register_convolution_hooks(build_pipeline(network, before), hook), build_pipeline(network, before)


def build_fusion_defence(network):
    return ThumbnailFusion(network, True).eval(), ThumbnailFusion(network, False).eval()


def build_margin_defence(network):
    return build_pipeline(network, after=[reverse_margin_slope]), build_pipeline(network)


def build_saturation_defence(network):
    averaged = FlipAverage(network)
    return build_pipeline(averaged, after=[saturate_softmax]), build_pipeline(averaged)


DEFENCES = {
    "JPEG, then crop and resize": build_jpeg_defence,
    "tone curve, thermometer code": build_thermometer_defence,
    "dynamic int8 activations": partial(build_activation_defence, hook=quantize_activations),
    "white balance, activation dither": partial(
        build_activation_defence, hook=dither_activations, before=[balance_white]
    ),
    "detached backbone, thumbnail": build_fusion_defence,
    "reversed logit margin slope": build_margin_defence,
    "flip average, saturated softmax": build_saturation_defence,
}
