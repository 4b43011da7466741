"""Models with unusual outputs, masked gradients, randomness or batch dependence."""

from types import SimpleNamespace

import pytest
import torch
import toys

import caabench
from caabench.engine.classifier import Classifier
from caabench.engine.search_model import SearchModel

pytestmark = pytest.mark.usefixtures("device")
DATA = toys.data(24)
OPTIONS = {"suite": "linf", "attack": "strong", "epsilon": "4/255"}


def call_without_gradients(model, images):
    with torch.no_grad():
        return model(images)


UNMASKED = {
    "probabilities": lambda model, x: model(x).softmax(1),
    "tuple": lambda model, x: (model(x), x),
    "object": lambda model, x: SimpleNamespace(logits=model(x)),
    "dict": lambda model, x: {"logits": model(x)},
    "times 1000": lambda model, x: 1000 * model(x),
    "inference mode": torch.inference_mode()(lambda model, x: model(x)),
    "in place": lambda model, x: model(x.mul_(2).div_(2)),
}
MASKED = {
    "rounded": lambda model, x: model((x * 255).round() / 255),
    "bytes": lambda model, x: model((x * 255).round().byte() / 255),
    "detached": lambda model, x: model(x.detach()),
    "numpy": lambda model, x: model(torch.from_numpy(x.cpu().numpy()).to(x.device)),
    "no_grad": call_without_gradients,
    "detached output": lambda model, x: model(x).detach(),
    "saturated softmax": lambda model, x: (1000 * model(x)).softmax(1),
}


@pytest.fixture(scope="module")
def plain_accuracy():
    accuracy = caabench.evaluate(toys.small_cnn(), DATA, **OPTIONS).results[0].robust_accuracy
    assert 0.2 < accuracy < 0.9
    return accuracy


@pytest.mark.parametrize("name", [*UNMASKED, *MASKED])
def test_wrapped_model_has_the_robust_accuracy_of_the_plain_model(name, plain_accuracy):
    report = caabench.evaluate(toys.WrappedModel((UNMASKED | MASKED)[name]), DATA, **OPTIONS)
    assert report.results[0].robust_accuracy == plain_accuracy
    assert any("masked" in note for note in report.manifest.notes) == (name in MASKED)


def score_in_numpy(_, images):
    logit = torch.from_numpy(20 * (images.detach().cpu().numpy().mean((1, 2, 3)) - 0.5)).to(images.device)
    return torch.stack([-logit, logit], 1)


def test_a_model_with_no_gradient_anywhere_is_searched_without_one():
    black_box = toys.WrappedModel(score_in_numpy)
    levels = 0.5 - torch.tensor([1.1, 0.8, 0.5]) * 4 / 255
    images = levels.view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    outcome = caabench.attack(black_box, images, [0, 0, 0], **OPTIONS)
    assert outcome.robust.tolist() == [True, False, False]
    assert "searches without them" in outcome.report.manifest.notes[0]


def test_randomised_model_is_detected_and_its_witnesses_verify(plain_accuracy):
    noisy = toys.WrappedModel(lambda model, x: model(x + 0.004 * torch.randn_like(x)))
    report = caabench.evaluate(noisy, DATA, out="run", effort="quick", **OPTIONS)
    assert "randomised" in report.manifest.notes[0]
    assert report.results[0].robust_accuracy == pytest.approx(plain_accuracy, abs=0.05)
    assert caabench.verify("run", noisy, DATA)


@pytest.mark.parametrize("attack", ["random", "strong"])
@pytest.mark.parametrize(("threshold", "when"), [(0.15, "no perturbation"), (0.25, "perturbed")])
def test_nan_is_an_error_that_names_the_image(attack, threshold, when):
    def return_nan_if_bright(model, x):
        return model(x) + torch.where(x.mean((1, 2, 3)) > threshold, torch.nan, 0)[:, None]

    images = torch.tensor([0.01, 0.02, 0.2, 0.01]).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
    model = toys.WrappedModel(return_nan_if_bright, toys.BrighterThanHalf())
    with pytest.raises(caabench.InputError, match=f"image 2 .*{when}"):
        caabench.evaluate(
            model, (images, [0] * 4), suite="brightness", attack=attack, intervals={"brightness": (0, 0.1)}
        )


@pytest.mark.parametrize("seed", range(6))
def test_one_binary_draw_per_call_counts_as_randomised(seed):
    torch.manual_seed(seed)
    random_flip_model = toys.WrappedModel(lambda model, x: model(x.flip(3) if torch.rand(()) < 0.5 else x))
    assert Classifier(random_flip_model, DATA[0], 8).is_random


def test_batch_dependent_model_is_rejected():
    with pytest.raises(caabench.InputError, match="rest of its batch"):
        caabench.evaluate(toys.WrappedModel(lambda model, x: model(x - x.mean(0))), DATA)


def list_optimizations(model):
    return SearchModel(Classifier(model, DATA[0], 8), DATA[0], optimize=True).optimizations


def test_only_optimizations_that_preserve_the_outputs_are_applied(monkeypatch):
    monkeypatch.setattr("caabench.engine.optimization.has_native_bfloat16", lambda _: True)

    def inspect_batch_norm(model, x):
        return model(x) * (1 if isinstance(model[1], torch.nn.BatchNorm2d) and x.sum() > 0 else -1)

    # With a large common offset, bfloat16 cannot resolve the differences between logits.
    offset_model = toys.small_cnn()
    offset_model[-1].bias.data += 3000
    assert {"folded batch norm", "channels-last"} <= set(list_optimizations(toys.small_cnn()))
    assert "bfloat16" not in list_optimizations(offset_model)
    assert "folded batch norm" not in list_optimizations(toys.WrappedModel(inspect_batch_norm))
    assert "channels-last" not in list_optimizations(
        toys.WrappedModel(lambda model, x: model(x.view(len(x), -1).view_as(x)))
    )


def test_no_image_correct_when_clean_leaves_the_success_rate_undefined():
    (result,) = caabench.evaluate(toys.small_cnn(), (DATA[0], (DATA[1] + 1) % 10), attack="strong").results
    assert (result.robust_accuracy, result.attack_success_rate) == (0, None)
