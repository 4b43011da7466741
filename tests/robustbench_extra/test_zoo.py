"""Our networks and loaders against robustbench's own, for seeded weights."""

from pathlib import Path

import pytest
import torch
import toys
from PIL import Image

from caabench import InputError
from caabench.data.class_names import read_imagenet_subset
from caabench.models import zoo
from caabench.models.loading import load_model
from caabench.models.model_file import write_model_file
from caabench.models.paper_baselines import BASELINES
from caabench.models.preact_resnets import PreActResNet18, WideResNet
from caabench.models.resnets import ResNet
from caabench.models.robustbench_adapter import (
    build_zoo_network,
    import_robustbench,
    suppress_build_side_effects,
)
from caabench.models.timm_models import import_timm
from caabench.storage.cards import ModelCard

IMAGES = toys.generate_images(2, 32, 32)
resnet = import_robustbench("model_zoo.architectures.resnet")
wide_resnet = import_robustbench("model_zoo.architectures.wide_resnet")
utils = import_robustbench("utils")


def build_seeded(build):
    torch.manual_seed(0)
    with suppress_build_side_effects():
        return build().eval()


def randomize_batch_norm(*networks):
    for network in networks:
        torch.manual_seed(1)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    tensor.data += 0.1 * torch.rand_like(tensor)


def get_zoo_record(zoo_id):
    dataset, threat, name = zoo_id.split("/")
    return utils.all_models[utils.BenchmarkDataset(dataset)][utils.ThreatModel(threat)][name]


def save_checkpoint(weights, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, path)


@pytest.mark.parametrize(
    ("build_ours", "build_theirs"),
    [
        (lambda: ResNet(18, 10), resnet.ResNet18),
        (lambda: ResNet(34, 10), resnet.ResNet34),
        (lambda: ResNet(50, 10), resnet.ResNet50),
        (lambda: PreActResNet18(10, has_final_norm=False, activates_shortcut=False), resnet.PreActResNet18),
        (
            lambda: PreActResNet18(7, has_final_norm=True, activates_shortcut=True),
            lambda: resnet.PreActResNet(resnet.PreActBlock, [2] * 4, 7, True, True),
        ),
        (lambda: WideResNet(10, 1, 100), lambda: wide_resnet.WideResNet(10, 100, 1)),
        (lambda: WideResNet(16, 4, 10, has_sub_block=True), lambda: wide_resnet.WideResNet(16, 10, 4, True)),
    ],
)
def test_architecture_has_the_same_seeded_weights_and_logits(build_ours, build_theirs):
    ours, theirs = build_seeded(build_ours), build_seeded(build_theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    randomize_batch_norm(ours, theirs)
    for images in (IMAGES, toys.generate_images(2, 40, 40)):
        assert torch.equal(ours(images), theirs(images))


@pytest.mark.parametrize(
    "zoo_id", [*BASELINES, "cifar100/Linf/Rice2020Overfitting", "imagenet/Linf/Salman2020Do_R18"]
)
@torch.no_grad()
def test_published_layout_gives_the_same_logits(zoo_id):
    dataset, threat, name = zoo_id.split("/")
    theirs = build_seeded(lambda: build_zoo_network(dataset, threat, name))
    randomize_batch_norm(theirs)
    weights = (theirs.model if dataset == "imagenet" else theirs).state_dict()
    save_checkpoint(
        {f"module.{k}": v for k, v in weights.items() if k not in ("mu", "sigma")}, f"zoo/{zoo_id}.pt"
    )
    ours = load_model(zoo_id, model_dir="zoo").network
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert torch.equal(ours(IMAGES), theirs(IMAGES))


@pytest.mark.parametrize("zoo_id", BASELINES)
def test_baseline_has_the_same_source_and_preprocessing(zoo_id):
    record, baseline = get_zoo_record(zoo_id), BASELINES[zoo_id]
    assert baseline.url.endswith(
        f"={record['gdrive_id']}" if record["gdrive_id"] else "resnet50-0676ba61.pth"
    )
    if resize := baseline.build_resize():
        image, data = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 20), import_robustbench("data")
        expected = data.PREPROCESSINGS[record["preprocessing"]](image)
        assert torch.equal(data.PREPROCESSINGS[None](resize.transform(image)), expected)


def test_bundled_lists_are_those_of_the_package():
    expected = {
        f"{dataset.value}/{threat.value}/{name}"
        for dataset, threats in utils.all_models.items()
        for threat, names in threats.items()
        for name in names
    }
    assert {str(entry) for entry in zoo.list_entries() if entry.threat != "composite"} == expected
    subset = Path(utils.__file__).with_name("helper_files") / "imagenet_test_image_ids.txt"
    assert read_imagenet_subset() == subset.read_text().split()


def test_every_imagenet_entry_has_its_preprocessing():
    entries = [entry for entry in zoo.list_entries() if entry.dataset == "imagenet" and entry.needs_extra]
    assert {zoo.get_zoo_resize(entry).image_size for entry in entries} == {224}


def test_ensemble_loads_without_its_mean_and_std_parameters(monkeypatch):
    """MixedNUTS' standard model holds them as parameters, which its published file lacks."""
    zoo_id, ensemble = "cifar10/Linf/Bai2024MixedNUTS", torch.nn.Module()
    bit = import_robustbench("model_zoo.architectures.bit_rn_v2")
    ensemble.std_model, ensemble.rob_model = bit.ResNetV2([1] * 4, 1, head_size=10), toys.small_cnn()
    monkeypatch.setitem(get_zoo_record(zoo_id), "model", lambda: ensemble)
    weights = {k: v + 1 for k, v in ensemble.std_model.state_dict().items() if k not in ("mean", "std")}
    save_checkpoint(weights, f"zoo/{zoo_id}.pt_m0.pt")
    save_checkpoint(ensemble.rob_model.state_dict(), f"zoo/{zoo_id}.pt_m1.pt")
    loaded = load_model(zoo_id, model_dir="zoo").network.std_model
    assert loaded.mean.flatten().tolist() == [0.5] * 3
    assert all(torch.equal(loaded.state_dict()[name], tensor) for name, tensor in weights.items())


def test_no_code_in_a_zoo_file_runs():
    save_checkpoint(
        {"state_dict": {"a": torch.ones(1)}, "extra": toys.UnpicklingProbe()},
        "zoo/cifar10/Linf/Wong2020Fast.pt",
    )
    with pytest.raises(InputError, match="does not fit"):
        load_model("Wong2020Fast", model_dir="zoo")
    assert not Path("sprung").exists()


def test_web_page_in_the_model_directory_is_named_as_damaged(cli):
    Path("zoo/cifar10/Linf").mkdir(parents=True)
    Path("zoo/cifar10/Linf/Wong2020Fast.pt").write_text("<html>Quota exceeded</html>")
    cli("evaluate", "--model", "Wong2020Fast", "--model-dir", "zoo").assert_rejected(
        "Wong2020Fast.pt is damaged"
    )


def test_model_file_rebuilds_a_timm_hosted_network_offline():
    name = "Debenedetti2022Light_XCiT-S12"
    network = build_zoo_network("cifar10", "Linf", name).eval()
    write_model_file(Path("tuned.safetensors"), network, ModelCard(f"cifar10/Linf/{name}", "cifar10"))
    assert torch.equal(load_model("tuned.safetensors").network.eval()(IMAGES), network(IMAGES))


def test_rebuilt_network_keeps_the_options_of_its_entry():
    with torch.device("meta"):
        assert build_zoo_network("imagenet", "Linf", "Chen2024Data_WRN_50_2").base_width == 128


def test_pinned_timm_can_reach_the_hub():
    assert import_timm().models._hub.has_hf_hub()
