"""Resolving and loading published models by name."""

from pathlib import Path

import pytest
import torch
from model_helpers import IMAGES, add_prefix, build_seeded, compute_logits

from caabench.models import zoo
from caabench.models.loading import load_model
from caabench.models.model_file import write_model_file
from caabench.models.resnets import ResNet
from caabench.storage.cards import ModelCard


@pytest.mark.parametrize(
    ("name", "benchmark", "expected_id"),
    [
        ("madry", None, "cifar10/Linf/Engstrom2019Robustness"),
        ("Madry", "imagenet", "imagenet/Linf/Engstrom2019Robustness"),
        ("AWP", None, "cifar10/Linf/Wu2020Adversarial"),
        ("Normal", "imagenet", "imagenet/Linf/Standard_R50"),
        ("Trades", "svhn", "svhn/composite/Trades_WRN-34-10"),
        ("gat-fs", None, "cifar10/composite/GAT-fs_ResNet-50"),
        ("CIFAR10/l2/rice2020overfitting", None, "cifar10/L2/Rice2020Overfitting"),
        ("Rice2020Overfitting", "cifar100", "cifar100/Linf/Rice2020Overfitting"),
    ],
)
def test_model_names_resolve_to_zoo_ids(name, benchmark, expected_id):
    assert str(zoo.find_entry(name, benchmark, [])) == expected_id


def test_unknown_model_error_suggests_closest_name(cli):
    cli("evaluate", "--model", "Mardy").assert_rejected("Did you mean Madry")
    cli("evaluate", "--model", "resnet20").assert_rejected("--weights")


def test_only_non_paper_models_require_robustbench_extra(cli, monkeypatch):
    monkeypatch.setattr("caabench.models.robustbench_adapter.find_spec", lambda name: None)
    assert not [entry for entry in zoo.list_entries() if entry.paper_name and entry.needs_extra]
    cli("evaluate", "--model", "Rice2020Overfitting").assert_rejected(
        "caabench[robustbench]", "pip install robustbench"
    )


def test_madry_input_normalization_is_preserved_in_saved_model_file():
    network = build_seeded(lambda: ResNet(50, 10))
    Path("zoo/cifar10/Linf").mkdir(parents=True)
    torch.save(
        {"state_dict": add_prefix(network.state_dict(), "module.")},
        "zoo/cifar10/Linf/Engstrom2019Robustness.pt",
    )
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]]).view(2, 3, 1, 1)
    model = load_model("Madry", model_dir="zoo", normalize="none")
    write_model_file(Path("finetuned.safetensors"), model.network, ModelCard(model.architecture, "cifar10"))
    for loaded in (model, load_model("finetuned.safetensors")):
        assert torch.equal(compute_logits(loaded), network((IMAGES - mean) / std))


def test_html_file_in_model_directory_is_reported_as_damaged(cli):
    Path("zoo/cifar10/Linf").mkdir(parents=True)
    Path("zoo/cifar10/Linf/Standard.pt").write_text("<html>Quota exceeded</html>")
    cli("evaluate", "--model", "Normal", "--model-dir", "zoo").assert_rejected(
        "Standard.pt is damaged", "Delete it"
    )
