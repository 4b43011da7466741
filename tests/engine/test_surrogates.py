"""Surrogate gradients match the autograd gradient of the same model without gradient masking."""

import math

import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn

import caabench
from caabench.engine.classifier import Classifier
from caabench.engine.surrogates.selection import GradientChoice, select_gradient
from caabench.models.outputs import compute_margins

IMAGES, LABELS = toys.data(16)


def quantize(images):
    return (images * 255).round() / 255


def quantize_in_place(images):
    return images.mul_(255).round_().div_(255)


def quantize_by_remainder(images):
    return images - images % (1 / 1024)


def quantize_by_bit_shifts(images):
    return (((images * 4096).int() >> 2) << 2).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) / 4096


def quantize_by_data_attribute(images):
    images.data = quantize(images.data)
    return images.detach()


def quantize_each_image(images):
    output = torch.zeros_like(images)
    for index, image in enumerate(images):
        output[index] = (image * 255 + 0.5).to(torch.uint8)
    return output / 255


def quantize_by_thresholds(images):
    return (images[..., None] > torch.arange(0.5, 255, device=images.device) / 255).float().mean(-1)


def quantize_softly(images):
    return images - torch.sin(math.tau * 255 * images) / (math.tau * 64)


def quantize_by_lookup(images):
    return torch.linspace(0, 1, 256, device=images.device)[(images * 255).round().long()]


def permute_pixels(images):
    return images.flip(1).roll((2, -3), (2, 3)).mT


def list_views(images):
    return [images, 0.98 * images, 0.98 * images + 0.02]


def average_views(model, images):
    return model(torch.cat(list_views(images))).unflatten(0, (3, -1)).mean(0)


def vote_over_views(model, images):
    votes = model(torch.cat(list_views(images))).argmax(1).view(3, -1)
    return F.one_hot(votes, 10).sum(0).float()


def transform_activations(transform):
    return lambda model, images: model[3:](transform(model[:3](images)))


class ZeroBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values * 1)
    backward = staticmethod(lambda context, gradient: 0 * gradient)


def call_plain(model, images):
    return model(images)


def call_permuted(model, images):
    return model(permute_pixels(images))


INPUT_QUANTIZERS = [
    *(quantize, quantize_in_place, quantize_by_remainder, quantize_by_bit_shifts, quantize_by_lookup),
    *(quantize_by_data_attribute, quantize_each_image, quantize_by_thresholds, quantize_softly),
]
CASES = {
    **{
        quantizer.__name__: (lambda model, x, f=quantizer: call_permuted(model, f(x)), call_permuted)
        for quantizer in INPUT_QUANTIZERS
    },
    "flip in numpy": (
        lambda model, x: model(torch.from_numpy(x.detach().cpu().numpy()[:, ::-1, ::-1].copy()).to(x.device)),
        lambda model, x: model(x.flip(1, 2)),
    ),
    "lookup, then averaging": (lambda model, x: average_views(model, quantize_by_lookup(x)), average_views),
    "vote": (vote_over_views, average_views),
    "one-hot": (lambda model, x: F.one_hot(model(x).argmax(1), 10).float(), call_plain),
    "rounded activations": (transform_activations(quantize), call_plain),
    "activations in numpy": (
        transform_activations(lambda x: torch.tensor(x.detach().cpu().numpy()).to(x)),
        call_plain,
    ),
    "zero backward": (transform_activations(ZeroBackward.apply), call_plain),
}


def compute_margin_gradient(network, images, labels):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(compute_margins(network(images), labels).sum(), images)[0].flatten(1)


def assert_surrogate_matches(masked, plain, images):
    choice = select_gradient(Classifier(masked, images), images)
    assert choice.is_masked
    labels = plain(images).argmax(1)
    actual, expected = (
        compute_margin_gradient(network, images, labels) for network in (choice.surrogate, plain)
    )
    assert F.cosine_similarity(actual, expected).median() > 0.95
    assert torch.equal(choice.surrogate(images).argmax(1), masked(images.clone()).argmax(1))


@pytest.mark.parametrize("name", CASES)
def test_surrogate_has_the_gradient_of_the_unmasked_model(device, name):
    masked, plain = (toys.WrappedModel(call).to(device).eval() for call in CASES[name])
    assert_surrogate_matches(masked, plain, IMAGES.to(device))


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_int8_kernels_have_the_gradient_of_their_float_layers(is_dynamic):
    from torch.ao import quantization

    if is_dynamic:
        masked = quantization.quantize_dynamic(toys.small_cnn())
    else:
        masked = quantization.QuantWrapper(toys.small_cnn()).eval()
        masked.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.prepare(masked, inplace=True)(toys.generate_images(200))
        quantization.convert(masked, inplace=True)
    assert_surrogate_matches(masked, toys.small_cnn(), IMAGES)
    caabench.evaluate(masked, (IMAGES, LABELS), suite="linf", attack="fixed", out="run", device="cpu")
    assert caabench.verify("run", masked, (IMAGES, LABELS), device="cpu", batch_size=3)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x).softmax(1),
        lambda model, x: model[3:](model[:2](x) * (model[:2](x) > 0)),
        lambda model, x: model(x) - model(x).amax(1, keepdim=True).detach(),
        lambda model, x: model(x + (quantize(x) - x).detach()),
        lambda model, x: model(x.clamp_min(1e-3) ** 0.5),
        lambda model, x: model(x).softmax(1) + model(x.flip(3)).softmax(1),
    ],
)
def test_model_with_a_useful_gradient_keeps_it(device, call):
    images = IMAGES.to(device)
    classifier = Classifier(toys.WrappedModel(call).to(device).eval(), images)
    assert select_gradient(classifier, images) == GradientChoice(None, False)


@pytest.mark.parametrize("attack", ["fixed", "autoattack"])
def test_inference_mode_does_not_change_attack_results(device, attack):
    options = {"suite": "linf", "attack": attack, "epsilon": "48/255" if attack == "autoattack" else "4/255"}
    with torch.inference_mode():
        model = toys.WrappedModel(torch.inference_mode()(call_plain), toys.small_cnn()).to(device)
        outcome = caabench.attack(model, IMAGES, LABELS, precision="float32", **options)
    expected = caabench.attack(toys.small_cnn(), IMAGES, LABELS, precision="float32", **options)
    assert outcome.robust.tolist() == expected.robust.tolist()
    torch.testing.assert_close(outcome.images, expected.images)
    assert not outcome.report.manifest.masks_gradients


def test_gradient_free_search_succeeds_despite_undetected_gradient_masking(monkeypatch):
    monkeypatch.setattr(
        "caabench.engine.search_model.select_gradient", lambda *_: GradientChoice(None, False)
    )
    scale = torch.where(torch.arange(4) < 3, 1.0, -1.0)  # flips the gradient of 1 in 4 pixels
    model = toys.WrappedModel(
        lambda model, x: model(x.detach() + scale.to(x) * (x - x.detach())), toys.BrighterThanHalf()
    )
    levels = 0.5 - torch.tensor([0.8] * 31 + [1.03]) * 8 / 255
    images = levels.view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
    monkeypatch.setattr("caabench.attacks.strong.stages.SquareSearch.run", lambda *_: None)
    outcome = caabench.attack(model, images, [0] * 32, suite="linf")
    assert outcome.robust.tolist() == [False] * 31 + [True]


def test_hidden_layer_as_wide_as_the_output_is_not_used_as_logits():
    layers = [nn.Flatten(), nn.Linear(192, 2), nn.Tanh(), nn.Linear(2, 2)]
    plain = nn.Sequential(*layers).eval()
    masked = toys.WrappedModel(lambda model, x: F.one_hot(model(x).argmax(1), 2).float(), plain)
    assert_surrogate_matches(masked, plain, IMAGES)
