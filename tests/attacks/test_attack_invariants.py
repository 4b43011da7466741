import random

import numpy as np
import pytest
import torch
import toys
from attack_names import COMPOSITE_ATTACKS
from hypothesis import given, settings
from hypothesis import strategies as st

import caabench

pytestmark = pytest.mark.usefixtures("device")
MODEL = toys.small_cnn()


@settings(max_examples=30)
@given(
    st.sampled_from(COMPOSITE_ATTACKS),
    st.lists(st.sampled_from(list(toys.INTERVALS)), min_size=1, max_size=6, unique=True),
    st.sampled_from(["auto", "float32"]),
    st.integers(4, 12),
    st.integers(0, 100),
)
def test_witnesses_are_valid_and_replay_with_kornia(attack, components, precision, width, seed):
    images, labels = toys.data(12, width=width, seed=seed)
    cheap_settings = {"grid": {"grid_points": 2}, "strong": {"effort": "quick"}}.get(attack, {"steps": 3})
    outcome = caabench.attack(
        MODEL,
        images,
        labels,
        suite="+".join(components),
        attack=attack,
        precision=precision,
        seed=seed,
        **cheap_settings,
    )
    for image, label, adversarial_image, robust, witness in zip(
        images, labels, outcome.images, outcome.robust, outcome.witnesses, strict=True
    ):
        assert robust == (witness is None)
        names = [name for name, _ in witness or []]
        assert len(set(names)) == len(names)
        assert set(names) <= set(components)
        for name, value in witness or []:
            low, high = toys.INTERVALS[name]
            assert low <= float(torch.as_tensor(value).min()) <= float(torch.as_tensor(value).max()) <= high
        replayed = toys.replay(image, witness or [])
        torch.testing.assert_close(replayed, adversarial_image, atol=1e-5, rtol=0)
        assert (MODEL(replayed[None]).argmax() == label) == robust


@pytest.mark.parametrize("attack", ["random", "scheduled", "strong"])
def test_outcomes_do_not_depend_on_batch_size_or_limit(attack):
    options = {
        "suite": "saturation+rotation+linf",
        "attack": attack,
        "precision": "float32",
        "epsilon": "1/255",
    }
    full_outcomes = caabench.evaluate(MODEL, toys.data(30), **options).outcomes.set_index("image")
    partial_outcomes = caabench.evaluate(
        MODEL, toys.data(30), offset=7, limit=12, batch_size=5, **options
    ).outcomes
    assert 0 < partial_outcomes.robust.sum() < 12
    for column in ("robust", "prediction", "backward_passes"):
        assert partial_outcomes[column].tolist() == full_outcomes[column][partial_outcomes.image].tolist()


def test_higher_effort_never_increases_robust_accuracy():
    options = {"suite": "saturation+rotation", "attack": "strong", "precision": "float32"}
    quick, standard, thorough = (
        caabench.evaluate(MODEL, toys.data(30), effort=effort, **options).outcomes
        for effort in ("quick", "standard", "thorough")
    )
    assert (thorough.robust <= standard.robust).all()
    assert (standard.robust <= quick.robust).all()
    assert thorough.robust.any()
    assert (thorough.forward_passes >= 3 * standard.forward_passes)[thorough.robust].all()


def test_early_stop_saves_passes_and_can_be_disabled():
    options = {"suite": "linf", "attack": "fixed", "epsilon": "16/255"}
    with_early_stop, without_early_stop = (
        caabench.evaluate(MODEL, toys.data(20), early_stop=stop, **options).results[0]
        for stop in (True, False)
    )
    assert without_early_stop.backward_passes == 20 * 20
    assert with_early_stop.backward_passes < without_early_stop.backward_passes
    assert with_early_stop.robust_accuracy == without_early_stop.robust_accuracy


def test_model_and_random_state_are_restored():
    images, labels = toys.data(8)
    model = toys.small_cnn().train()
    model[0].eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    before = (torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate())
    with torch.no_grad():
        report = caabench.evaluate(model, (images, labels), suite="3a")
    assert report.clean_accuracy == 1
    assert (model.training, model[0].training, model[1].training) == (True, False, True)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (np.random.get_state()[1] == before[1]).all()
    assert random.getstate() == before[2]
