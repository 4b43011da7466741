"""Loading models from factories and exported programs."""

from pathlib import Path

import pytest
import torch
import toys
from model_helpers import IMAGES, compute_logits

import caabench
from caabench import InputError
from caabench.models.loading import load_model


def test_factory_loads_weights_and_exported_program_accepts_any_batch_size():
    network = toys.other_cnn()
    torch.save(network.state_dict(), "weights.pt")
    for spec in ("toys:small_cnn", f"{toys.__file__}:small_cnn"):
        assert torch.equal(compute_logits(load_model(spec, "weights.pt")), network(IMAGES))
    torch.export.save(torch.export.export(network, (toys.generate_images(4),)), "model.pt2")
    data, options = toys.data(9, network), {"suite": "linf", "attack": "strong", "effort": "quick"}
    exported, eager = (
        caabench.evaluate(model, data, **options).worst_case for model in ("model.pt2", network)
    )
    assert exported == eager
    with pytest.raises(InputError, match=r"takes 8×8 images, but .* 32×32"):
        caabench.evaluate("model.pt2", (IMAGES, [0, 0]))


@pytest.mark.parametrize(
    ("module", "imports"),
    [
        ("net.py", "from net import CLASSES"),
        ("nets/small.py", "from nets import small\nCLASSES = small.CLASSES"),
        ("src/net.py", "sys.path.append(f'{os.path.dirname(__file__)}/src')\nfrom net import CLASSES"),
    ],
)
def test_factories_in_two_checkouts_import_their_own_modules(module, imports):
    for directory, classes in (("old", 3), ("new", 5)):
        Path(directory, module).parent.mkdir(parents=True)
        Path(directory, module).write_text(f"CLASSES = {classes}")
        build = "def build(): return torch.nn.Linear(1, CLASSES)"
        Path(directory, "model.py").write_text(f"import os, sys, torch\n{imports}\n{build}")
    built = [load_model(f"{directory}/model.py:build").network for directory in ("old", "new", "old")]
    assert [network.out_features for network in built] == [3, 5, 3]
