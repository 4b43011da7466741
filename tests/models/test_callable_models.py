"""Functions and other callables as models."""

import copy
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import toys
from safetensors.torch import load_file

import caabench
from caabench.models.callables import CallableModule

DATA = toys.data(24)
OPTIONS = {"suite": "contrast", "attack": "fixed"}
TRAINING_OPTIONS = {"recipe": "standard", "suite": "contrast", "epochs": 1, "validation": 4}


class Predictor:
    def __init__(self, network):
        self.networks = {"main": network}

    @torch.no_grad()
    def predict(self, images):
        return self.networks["main"](images)

    def __call__(self, images):
        return self.predict(images).softmax(1).cpu().double().numpy()


CALLABLE_FACTORIES = {
    "closure": lambda network: lambda images: network(images),
    "partial": lambda network: partial(lambda images, model: model(images), model=network),
    "method of a module": lambda network: network.forward,
    "method of an object": lambda network: Predictor(network).predict,
    "object that returns NumPy": Predictor,
    "nested lists": lambda network: lambda images: network(images).tolist(),
}


def get_predictions(model, **options):
    outcomes = caabench.evaluate(model, DATA, **OPTIONS, **options).outcomes
    return outcomes[["clean_prediction", "prediction"]].to_numpy().tolist()


@pytest.mark.parametrize("name", CALLABLE_FACTORIES)
def test_callable_over_a_module_in_train_mode_gives_the_result_of_the_module(name):
    network = toys.small_cnn().train()
    model = CALLABLE_FACTORIES[name](network)
    assert CallableModule(model).module is network
    assert get_predictions(model) == get_predictions(toys.small_cnn())
    assert all(module.training for module in network.modules())
    torch.testing.assert_close(network.state_dict(), toys.small_cnn().state_dict())


def test_module_from_a_cached_loader_runs_in_eval_mode():
    load_network = cache(lambda: toys.small_cnn().train())
    load_network()
    torch.testing.assert_close(
        CallableModule(lambda images: load_network()(images))(DATA[0]), toys.small_cnn()(DATA[0])
    )
    assert load_network()[1].training


def test_copy_runs_its_own_weights():
    network = toys.small_cnn()
    duplicate = copy.deepcopy(CallableModule(lambda images: network(images)))
    duplicate.module[-1].bias.data += 1
    torch.testing.assert_close(duplicate(DATA[0]), toys.small_cnn()(DATA[0]) + 1)
    assert torch.equal(network(DATA[0]), toys.small_cnn()(DATA[0]))


def test_function_in_a_file_is_evaluated_and_verified():
    Path("serve.py").write_text(
        "import toys\nNETWORK = toys.small_cnn().double()\n"
        "def predict(images):\n    return NETWORK(images.double())\n"
    )
    assert get_predictions("serve.py:predict", out="run") == get_predictions(toys.small_cnn())
    assert caabench.verify("run", data=DATA)


def test_training_a_closure_updates_a_copy_of_its_module():
    network = toys.small_cnn()
    caabench.train_gat(lambda images: network(images), DATA, out="run", **TRAINING_OPTIONS)
    trained = torch.load("run/checkpoint.pt", weights_only=False)["network"]
    assert not torch.equal(trained["module.0.weight"], network[0].weight)
    assert load_file("run/model.safetensors").keys() == trained.keys()
    torch.testing.assert_close(network.state_dict(), toys.small_cnn().state_dict())


def test_function_without_parameters_cannot_be_trained():
    with pytest.raises(caabench.InputError, match="has no parameters"):
        caabench.train_gat(lambda images: images.flatten(1)[:, :10], DATA, **TRAINING_OPTIONS)
