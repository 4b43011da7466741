"""Gradient-masking defences that add almost no robustness.

Each builder in `DEFENCES` takes a network and returns `(masked, plain)`: the model with and without masking.
"""

import copy
import io
import math
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn


class Pipeline(nn.Module):
    def __init__(self, network, forward):
        super().__init__()
        self.network, self.run = network, forward

    def forward(self, images):
        return self.run(self.network, images)


def quantize(images):
    return (images * 255).round() / 255


def quantize_softly(images):
    levels = images * 255
    return (levels.detach().floor() + torch.sigmoid(60 * (levels - levels.detach().floor() - 0.5))) / 255


def add_ripple(images):
    return images - torch.sin(math.tau * 255 * images) / (math.tau * 64)


def look_up(images):
    return torch.linspace(0, 1, 256, device=images.device)[(images * 255).round().long()]


def crop_and_pad(images):
    return F.pad(images[:, :, 2:, 2:], (0, 2, 0, 2), mode="replicate")


def mirror_through_png(images):
    def round_trip(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "png")
        return np.asarray(Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT))

    arrays = (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    return torch.from_numpy(np.stack([round_trip(a) for a in arrays])).to(images).permute(0, 3, 1, 2) / 255


def resize_twice(images):
    return F.interpolate(
        F.interpolate(images, scale_factor=1.5, mode="bilinear"), images.shape[2:], mode="area"
    )


def list_views(images):
    return [images, images.flip(3), images.roll(1, 2)]


def average_views(network, images):
    return network(torch.cat(list_views(images))).unflatten(0, (3, -1)).mean(0)


def vote_over_views(network, images):
    logits = [network(view) for view in list_views(images)]
    return sum(F.one_hot(member.argmax(1), member.shape[1]) for member in logits).float()


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def build_preprocessing(mask, transform=lambda images: images):
    return lambda network: (
        Pipeline(network, lambda model, images: model(transform(mask(images)))),
        Pipeline(network, lambda model, images: model(transform(images))),
    )


def build_wrapper(masked, plain=lambda model, images: model(images)):
    return lambda network: (Pipeline(network, masked), Pipeline(network, plain))


def build_hidden_step(step):
    def build(network):
        masked = copy.deepcopy(network)
        for layer in [m for m in masked.modules() if isinstance(m, nn.Conv2d)][1::4]:
            layer.register_forward_pre_hook(lambda _, inputs: step(inputs[0]))
        return masked, network

    return build


def build_int8_layers(network):
    """Each convolution runs in torch's quantized CPU kernel."""
    from torch.ao import quantization

    masked = copy.deepcopy(network).cpu()
    for name, layer in list(masked.named_modules()):
        if isinstance(layer, nn.Conv2d):
            masked.set_submodule(name, wrapper := quantization.QuantWrapper(layer))
            wrapper.qconfig = quantization.get_default_qconfig("x86")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        quantization.prepare(masked, inplace=True)
        calibration_noise = torch.rand(64, 3, 6, 6, generator=torch.Generator().manual_seed(0))
        masked(F.interpolate(calibration_noise, 32, mode="bicubic").clamp(0, 1))
        return quantization.convert(masked).eval(), network


DEFENCES = {
    "8 bits, then a crop": build_preprocessing(quantize, crop_and_pad),
    "8 bits, then BGR": build_preprocessing(quantize, lambda images: images.flip(1)),
    "8 bits, then resizing": build_preprocessing(quantize, resize_twice),
    "soft quantization": build_preprocessing(quantize_softly),
    "a ripple of high frequency": build_preprocessing(add_ripple),
    "a lookup table, then a crop": build_preprocessing(look_up, crop_and_pad),
    "PNG and a mirror, in Pillow": build_wrapper(
        lambda model, images: model(mirror_through_png(images)), lambda model, images: model(images.flip(3))
    ),
    "8 bits, then three views": build_wrapper(
        lambda model, images: average_views(model, quantize(images)), average_views
    ),
    "a vote of three views": build_wrapper(vote_over_views, average_views),
    "rounded probabilities": build_wrapper(
        lambda model, images: (model(images).softmax(1) * 1000).round() / 1000
    ),
    "rounded activations": build_hidden_step(lambda values: (values * 64).round() / 64),
    "activations through NumPy": build_hidden_step(
        lambda values: torch.from_numpy(values.detach().cpu().numpy().copy()).to(values.device)
    ),
    "a reversed backward pass": build_hidden_step(ReverseGradient.apply),
    "int8 convolutions": build_int8_layers,
}
