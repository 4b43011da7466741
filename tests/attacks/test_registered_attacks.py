"""`caabench.register_attack`, on a model whose worst case is known."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import caabench
from caabench.attacks.custom.fingerprint import compute_attack_fingerprint
from caabench.attacks.custom.results import convert_results
from caabench.registry.attacks import ATTACKS
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_components
from caabench.threats.witnesses import find_violation

# Noise of 8/255 breaks the first two images, and the last is misclassified.
IMAGES = torch.tensor([0.48, 0.52, 0.4, 0.75, 0.3]).view(-1, 1, 1, 1).expand(-1, 3, 8, 8).clone()
LABELS = torch.tensor([0, 1, 0, 1, 1])
SIGNS = (1 - 2 * LABELS).view(-1, 1, 1, 1)


@pytest.fixture(autouse=True)
def restore_registry():
    built_in = dict(ATTACKS)
    yield
    ATTACKS.clear()
    ATTACKS.update(built_in)


def run_fgsm(model, images, labels, epsilon, factor=1):
    torch.nn.functional.cross_entropy(model(images.requires_grad_()), labels).backward()
    return (images + factor * epsilon * images.grad.sign()).clamp(0, 1)


def evaluate_attack(function, suite="linf", **options):
    caabench.register_attack("mine", function)
    return caabench.evaluate(toys.BrighterThanHalf(), (IMAGES, LABELS), suite=suite, attack="mine", **options)


def test_results_are_confirmed_and_passes_are_counted(device):
    report = evaluate_attack(run_fgsm)
    assert report.outcomes.robust.tolist() == [False, False, True, True, False]
    assert report.worst_case["linf"].robust_accuracy == 0.4
    # One pass of the attack and one confirmation for each correctly classified image.
    assert (report.results[0].forward_passes, report.results[0].backward_passes) == (8, 4)
    assert report.outcomes.violation.isna().all()


def test_returned_images_are_not_quantized():
    caabench.register_attack("mine", partial(run_fgsm, factor=0.9021))
    outcome = caabench.attack(toys.BrighterThanHalf(), IMAGES, LABELS, suite="linf", attack="mine")
    torch.testing.assert_close(outcome.images[:2], (IMAGES + 0.9021 * 8 / 255 * SIGNS)[:2], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (partial(run_fgsm, factor=1.001), "above epsilon"),
        (lambda model, images, labels, epsilon: images * torch.nan, "nan"),
        (lambda model, images, labels, epsilon: images * 255, "outside 0 to 1"),
        (lambda model, images, labels, epsilon: [[("brightness", 0.2)]] * len(images), "not in the suite"),
        (lambda model, images, labels, epsilon: [[("linf", x * 0 + epsilon)] * 2 for x in images], "twice"),
    ],
)
def test_results_outside_the_threat_model_are_reported_and_never_count(function, cause):
    report = evaluate_attack(function)
    assert report.worst_case["linf"].robust_accuracy == report.clean_accuracy
    (note,) = (note for note in report.notes if "outside the threat model" in note)
    assert "mine on linf: 4 " in note and cause in note


def test_witnesses_join_the_worst_case_and_verify_without_the_attack():
    def shift_brightness(model, images, labels, epsilon, intervals):
        low, high = intervals["brightness"]
        return [[("brightness", 1.5 * low if label else high)] for label in labels]

    report = evaluate_attack(shift_brightness, "brightness,semantic", out="run")
    assert report.robust_in_worst_case["semantic"].tolist() == [False, True, False, True, False]
    del ATTACKS["mine"]
    verification = caabench.verify("run", toys.BrighterThanHalf(), (IMAGES, LABELS))
    assert verification and verification.confirmed_breaks == 4
    assert any("not repeated" in note for note in verification.notes)


def test_resuming_keeps_violations_and_refuses_other_code():
    calls = []

    def exceed_bound(model, images, labels, epsilon):
        calls.append(len(images))
        return images + 0.1

    first = evaluate_attack(exceed_bound, out="run")
    assert calls.pop() == 4
    resumed = evaluate_attack(exceed_bound, out="run")
    assert not calls and resumed.notes == first.notes and resumed.results[0].rejected_results == 4
    with pytest.raises(caabench.InputError, match="other code or images for the attack mine"):
        evaluate_attack(run_fgsm, out="run")


def test_fingerprint_covers_parameters_and_images():
    def create_attack(steps):
        return lambda model, images, labels, epsilon: steps

    functions = [
        *map(create_attack, (1, 2, IMAGES, 1 - IMAGES, {"steps": 1}, {"steps": 2})),
        run_fgsm,
        partial(run_fgsm, factor=2),
    ]
    assert len(set(map(compute_attack_fingerprint, functions))) == len(functions)
    assert compute_attack_fingerprint(create_attack(IMAGES.clone())) == compute_attack_fingerprint(
        functions[2]
    )


def test_stored_images_are_matched_by_index():
    report = evaluate_attack((IMAGES + 8 / 255 * SIGNS).numpy(), offset=1, batch_size=2)
    assert set(report.outcomes.image[report.outcomes.robust]) == {2, 3}
    assert report.outcomes.violation.isna().all()
    assert pickle.loads(pickle.dumps(ATTACKS["mine"])).fingerprint == ATTACKS["mine"].fingerprint
    with pytest.raises(caabench.InputError, match="it has 2 images"):
        evaluate_attack(IMAGES[:2])


def test_attack_cannot_modify_the_images_labels_or_model():
    def modify_arguments(model, images, labels, epsilon):
        model.train().half()(images.requires_grad_()).sum().backward()
        for tensor in (*model.parameters(), images, labels):
            tensor.data.zero_()
        return [None] * len(images)

    caabench.register_attack("mine", modify_arguments)
    model, (images, labels) = toys.small_cnn(), toys.data(6)
    report = caabench.evaluate(model, (images, labels), suite="linf", attack="mine,bim")
    expected = caabench.evaluate(toys.small_cnn(), toys.data(6), suite="linf", attack="bim")
    assert [result.robust_accuracy for result in report.results] == [1, expected.results[0].robust_accuracy]
    torch.testing.assert_close(model.state_dict(), toys.small_cnn().state_dict(), rtol=0, atol=0)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())

    caabench.register_attack("mine", lambda _, images, *rest: model[-1].weight.data.zero_().sum() + images)
    with pytest.raises(caabench.InputError, match="has changed the model"):
        caabench.evaluate(model, (images, labels), suite="linf", attack="mine")


def test_targets_reach_an_attack_that_declares_them():
    def run_targeted(model, images, labels, epsilon, target_labels):
        assert torch.equal(labels, 1 - target_labels)
        return run_fgsm(model, images, target_labels, -epsilon)

    caabench.register_attack("mine", run_targeted)
    outcome = caabench.attack(
        toys.BrighterThanHalf(), IMAGES, LABELS, suite="linf", attack="mine", target_labels=1 - LABELS
    )
    assert outcome.reached_target.tolist() == [True, True, False, False, True]


@given(st.sampled_from([-1, 1]), st.sampled_from([0, 0.5, 1, 1 + 1e-7, 1.001, 2, np.inf]), st.booleans())
def test_a_witness_is_either_rejected_or_projected_into_the_threat_model(sign, factor, scales_noise):
    components = build_components(8 / 255, {})
    threat = ThreatModel(components[name] for name in ("hue", "linf"))
    noise = np.full((3, 8, 8), sign * 8 / 255 * (factor if scales_noise else 1))
    witness = [("linf", noise), ("hue", sign * np.pi * (1 if scales_noise else factor))]
    chains, (violation,) = convert_results(threat, IMAGES[:1], [witness])
    assert (violation is not None) == (factor >= 1.001)
    assert chains.order.tolist() == [[-1, -1] if violation else [1, 0]]
    assert not find_violation(threat, [("linf", chains.noise[0]), ("hue", float(chains.values[0, 0]))])


@pytest.mark.parametrize(
    ("function", "suite", "message"),
    [
        (lambda model, images, labels, epsilon: 1 / 0, "linf", "mine failed: ZeroDivisionError"),
        (lambda model, images, labels, epsilon: None, "linf", "mine must return 4 images"),
        (lambda model, images, labels, epsilon: images[0], "linf", "returned shape"),
        (lambda model, images, labels, epsilon: images, "hue", "the suite has no noise"),
        (lambda model, images, labels, epsilon: [[("hue", "1")]] * 4, "hue", "a number for hue"),
        (lambda model, images: images, "linf", r"must take \(model, images, labels, epsilon\)"),
        ("file.npy", "linf", "a function, or images"),
    ],
)
def test_invalid_attacks_raise_input_errors(function, suite, message):
    with pytest.raises(caabench.InputError, match=message):
        evaluate_attack(function, suite)


@pytest.mark.parametrize("name", ["strong", "PGD", "curve", "a,b", "../a", "", None])
def test_invalid_names_are_rejected(name):
    with pytest.raises(caabench.InputError, match="name"):
        caabench.register_attack(name, run_fgsm)


@pytest.mark.parametrize(
    "source",
    [
        "class Search:\n def run(self): return STEPS\ndef attack(): return Search().run()",
        "class Config:\n steps = STEPS\ndef attack(): return Config.steps",
        "@torch.no_grad()\ndef search(): return STEPS\ndef attack(): return search()",
        "class Search(torch.nn.Module):\n def forward(self): return STEPS\nattack = Search()",
        "path = pathlib.Path('STEPS.pt')\ndef attack(): return path",
    ],
)
def test_fingerprint_covers_the_code_of_its_module(source):
    def compute_fingerprint(steps):
        namespace = {"__name__": "user_attacks"}
        exec(f"import pathlib, torch\n{source.replace('STEPS', steps)}", namespace)
        return compute_attack_fingerprint(namespace["attack"])

    assert compute_fingerprint("10") == compute_fingerprint("10") != compute_fingerprint("20")
