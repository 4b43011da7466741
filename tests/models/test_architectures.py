"""Building named architectures to match a checkpoint."""

import pytest
import torch
import torchvision
from model_helpers import IMAGES, build_seeded, compute_logits

from caabench.models.loading import load_model
from caabench.models.preact_resnets import PreActResNet18, WideResNet
from caabench.models.resnets import ResNet
from caabench.models.timm_models import import_timm


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("resnet18", lambda: ResNet(18, 10)),
        ("preactresnet18", lambda: PreActResNet18(10, has_final_norm=True, activates_shortcut=False)),
        ("resnet18", lambda: torchvision.models.resnet18(num_classes=5)),
        ("WRN-10-1", lambda: WideResNet(10, 1, 100)),
        ("wrn-10-1", lambda: WideResNet(10, 1, 100, has_sub_block=True)),
        ("mobilenetv3_small_050", lambda: import_timm().create_model("mobilenetv3_small_050", num_classes=3)),
    ],
)
def test_variant_and_class_count_are_inferred_from_weights(name, build):
    network = build_seeded(build)
    torch.save(network.state_dict(), "weights.pt")
    assert torch.equal(compute_logits(load_model(name, "weights.pt")), network(IMAGES))


@pytest.mark.parametrize("name", ["squeezenet1_1", "googlenet"])
def test_imagenet_checkpoint_uses_torchvision_preprocessing(name, monkeypatch):
    stored = build_seeded(
        lambda: torchvision.models.get_model(name, **{"init_weights": False} if name == "googlenet" else {})
    )
    torch.save(stored.state_dict(), "weights.pt")
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: stored.state_dict()
    )
    published = torchvision.models.get_model_weights(name).IMAGENET1K_V1
    reference, preprocessing = (
        torchvision.models.get_model(name, weights=published).eval(),
        published.transforms(),
    )
    expected = reference(
        torchvision.transforms.functional.normalize(IMAGES, preprocessing.mean, preprocessing.std)
    )
    assert torch.equal(compute_logits(load_model(name, "weights.pt")), expected)
