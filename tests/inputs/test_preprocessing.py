"""A model that expects other pixels than [0, 1] RGB is stopped, and the option that is named fixes it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
import toys
from PIL import Image
from torch import nn

from caabench import InputError, ResultWarning, attack, evaluate
from caabench.data.loading import load_data
from caabench.evaluation.options import EvaluationOptions
from caabench.inputs.loading import load_inputs
from caabench.inputs.validation import check_clean_accuracy
from caabench.models.fingerprints import compute_weights_fingerprint
from caabench.models.loading import load_model
from caabench.models.normalization import IDENTITY_NORMALIZATION, parse_normalization
from caabench.models.timm_models import import_timm

IMAGES, LABELS = toys.data(200)
CPU = torch.device("cpu")


def as_channels(*values):
    return torch.tensor(values).view(1, 3, 1, 1)


MEAN, STD = as_channels(0.485, 0.456, 0.406), as_channels(0.229, 0.224, 0.225)
CAFFE_MEAN = as_channels(103.939, 116.779, 123.68)
INVERSES = {
    "bgr": lambda x: x.flip(1),
    "0-255": lambda x: x / 255,
    "bgr+0-255": lambda x: x.flip(1) / 255,
    "caffe": lambda x: (x + CAFFE_MEAN).flip(1) / 255,
    "bgr+imagenet": lambda x: (x * STD + MEAN).flip(1),
    "imagenet+bgr": lambda x: x.flip(1) * STD + MEAN,
    "123.675,116.28,103.53/58.395,57.12,57.375": lambda x: x * STD + MEAN,
    "bgr+103.939,116.779,123.68/1": lambda x: (x + CAFFE_MEAN).flip(1) / 255,
    "bgr + 0-255 + 1.28e+2/+64": lambda x: (x * 64 + 128).flip(1) / 255,
}


def run_check(model, data=(IMAGES, LABELS), **options):
    with load_inputs(model, data, EvaluationOptions(**options)) as inputs:
        return check_clean_accuracy(inputs.model, inputs.network, inputs.classifier, inputs.dataset)


@pytest.mark.parametrize("option", INVERSES)
def test_an_option_gives_its_pixels_and_survives_a_model_card(option):
    normalization = parse_normalization(option)
    pixels = normalization.wrap(nn.Identity(), CPU)(IMAGES)
    torch.testing.assert_close(INVERSES[option](pixels), IMAGES)
    assert parse_normalization(str(normalization)) == normalization


def test_only_bgr_adds_to_the_weights_fingerprint():
    released = nn.Module()
    released.register_buffer("mean", MEAN)
    released.register_buffer("std", STD)
    rgb, bgr = (parse_normalization(name).wrap(nn.Identity(), CPU) for name in ("imagenet", "bgr+imagenet"))
    assert (
        compute_weights_fingerprint(rgb)
        == compute_weights_fingerprint(released)
        != compute_weights_fingerprint(bgr)
    )


@pytest.mark.parametrize("option", list(INVERSES)[:5])
def test_the_error_names_the_expected_preprocessing(option):
    model = toys.WrappedModel(lambda network, x: network(INVERSES[option](x)))
    with pytest.raises(InputError) as error:
        run_check(model)
    assert f"but 100.0% with --normalize {option}" in str(error.value)
    assert run_check(model, normalize=option) == []


def test_attack_keeps_the_channel_order_of_its_tensors_and_warns():
    model = toys.WrappedModel(lambda network, x: network(x.flip(1)))
    with pytest.warns(ResultWarning, match="100.0% with --normalize bgr"):
        outcome = attack(model, IMAGES, LABELS, suite="contrast", attack="fixed")
    assert outcome.report.clean_accuracy == pytest.approx(
        float((model(IMAGES).argmax(1) == LABELS).float().mean())
    )


def test_a_mean_and_std_do_not_state_the_channel_order():
    model = toys.WrappedModel(lambda network, x: network(INVERSES["bgr+imagenet"](x)))
    with pytest.raises(InputError, match=r"--normalize bgr\+imagenet.*--normalize rgb\+imagenet"):
        run_check(model, normalize="imagenet")
    assert "bgr+imagenet" in run_check(model, normalize="rgb+imagenet")[0]


def test_a_loss_of_two_points_from_bgr_is_found_and_a_right_model_costs_few_passes():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(3000, 3, 1, 1, generator=generator)
    weights = torch.tensor([0.15, 1, -0.15])
    labels = (images.flatten(1) @ weights + 0.15 * torch.randn(3000, generator=generator) > 0.5).long()
    batch_sizes = []

    def classify(_, x):
        batch_sizes.append(len(x))
        margin = x.flatten(1) @ weights.to(x.device) - 0.5
        return torch.stack([-margin, margin], 1)

    with pytest.raises(InputError, match="with --normalize bgr"):
        run_check(toys.WrappedModel(lambda _, x: classify(_, x.flip(1))), (images, labels))
    batch_sizes.clear()
    assert run_check(toys.WrappedModel(classify), (images, labels)) == []
    assert sum(batch_sizes) < 1000


def test_permuted_labels_stop_the_run_but_an_untrained_model_does_not():
    images, labels = toys.data(100)
    with pytest.raises(InputError, match=r"100\.0% with its classes in another order.*--normalize none"):
        run_check(toys.small_cnn(), (images, (labels + 1) % 10))
    assert "near chance" in run_check(toys.small_cnn(), (images, torch.arange(100) % 10))[0]


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_a_declared_normalization_is_required_only_where_it_is_missing(library):
    """The declared statistics are no preset's, so only the declaration can name them."""
    network, declared = toys.small_cnn(), "0.01,0.0,0.0/1.0,1.0,1.0"
    if library == "timm":
        network.pretrained_cfg = {"mean": (0.01, 0, 0), "std": (1, 1, 1)}
    else:
        network.config = SimpleNamespace(name_or_path=str(Path.cwd()))
        Path("preprocessor_config.json").write_text(json.dumps({"image_mean": [0.01, 0, 0], "image_std": 1}))
    data = toys.data(200, parse_normalization(declared).wrap(network, CPU))
    for model in (network, toys.WrappedModel(lambda inner, x: inner.forward(x), network)):
        with pytest.raises(InputError, match=f"--normalize {declared}.*declares"):
            run_check(model, data)
    assert run_check(network, data, normalize=declared) == []
    assert run_check(parse_normalization(declared).wrap(network, CPU), data) == []
    assert run_check(network, (IMAGES, LABELS)) == []  # as if fine-tuned on raw pixels


def test_an_imagenet_head_needs_no_gain_in_accuracy_to_require_its_declared_normalization():
    network = toys.small_cnn(1000)
    network.pretrained_cfg = {"mean": (1e-6, 0, 0), "std": (1, 1, 1)}
    with pytest.raises(InputError, match=r"100\.0% .* but 100\.0% .*pretrained_cfg declares"):
        run_check(network, toys.data(20, network))


@pytest.mark.parametrize("name", ["squeezenet1_1", "timm:test_resnet"])
def test_a_stored_identity_normalizer_wins_over_the_library_default(name):
    is_timm = name.startswith("timm:")
    network = import_timm().create_model(name[5:]) if is_timm else torchvision.models.get_model(name)
    identity = {"new_mean": torch.zeros(3), "new_std": torch.ones(3)}
    torch.save({"state_dict": network.state_dict(), "normalizer": identity}, "identity.pt")
    torch.save({"state_dict": network.state_dict()}, "bare.pt")
    assert load_model(name, "identity.pt").normalization == IDENTITY_NORMALIZATION
    assert load_model(name, "bare.pt").normalization != IDENTITY_NORMALIZATION


@pytest.mark.parametrize(
    ("file_name", "exif", "is_rotated"),
    [
        ("ILSVRC2012_val_00000001.JPEG", None, False),
        ("n01440764_18.JPEG", None, False),
        ("ILSVRC2012_val_00000001.JPEG", "apply", True),
        ("photo.JPEG", None, True),
        ("photo.JPEG", "ignore", False),
    ],
)
def test_imagenet_files_are_decoded_without_exif_rotation(file_name, exif, is_rotated):
    Path("val/n01440764").mkdir(parents=True)
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Image.new("RGB", (6, 4)).save(f"val/n01440764/{file_name}", exif=orientation)
    dataset = load_data("val", exif=exif)
    for loaded in (dataset, load_data(**dataset.source)):
        assert loaded.load(np.array([0])).shape[2:] == ((6, 4) if is_rotated else (4, 6))


def test_a_small_job_gets_a_cheaper_check_that_still_finds_a_wrong_normalization():
    labels = torch.where(torch.arange(200) % 5 == 0, (LABELS + 1) % 10, LABELS)
    batch_sizes, pass_counts = [], []
    model = toys.WrappedModel(lambda network, x: batch_sizes.append(len(x)) or network(x))
    with load_inputs(model, (IMAGES, labels), EvaluationOptions()) as inputs:
        for image_count in (10, 200):
            batch_sizes.clear()
            assert not check_clean_accuracy(
                inputs.model, inputs.network, inputs.classifier, inputs.dataset, image_count=image_count
            )
            pass_counts.append(sum(batch_sizes))
    assert pass_counts[0] < pass_counts[1] / 2
    for option in list(INVERSES)[:5]:
        model = toys.WrappedModel(lambda network, x, option=option: network(INVERSES[option](x)))
        with pytest.raises(InputError) as error:
            evaluate(model, (IMAGES, LABELS), limit=10)
        assert f"but 100.0% with --normalize {option}" in str(error.value)


def test_a_small_job_tries_no_presets_on_a_published_model_but_checks_the_channel_order():
    labels = torch.where(torch.arange(200) % 5 == 0, (LABELS + 1) % 10, LABELS)
    input_ranges = []
    model = toys.WrappedModel(lambda network, x: input_ranges.append((len(x), x.min())) or network(x))
    with load_inputs(model, (IMAGES, labels), EvaluationOptions()) as inputs:
        for is_published in (False, True):
            input_ranges.clear()
            inputs.model.is_normalization_published = is_published
            check_clean_accuracy(
                inputs.model, inputs.network, inputs.classifier, inputs.dataset, image_count=10
            )
            # The range check passes two images, and each preset more.
            assert any(count > 2 and minimum < 0 for count, minimum in input_ranges) != is_published
    with load_inputs(
        toys.WrappedModel(lambda network, x: network(x)), (IMAGES.flip(1), LABELS), EvaluationOptions()
    ) as inputs:
        inputs.model.is_normalization_published = True
        with pytest.raises(InputError, match="with --normalize bgr"):
            check_clean_accuracy(
                inputs.model, inputs.network, inputs.classifier, inputs.dataset, image_count=10
            )
