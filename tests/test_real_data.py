"""Figures that are known for real models on CIFAR-10 and ImageNet images."""

import csv
from importlib.metadata import distribution

import pytest

import caabench
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.records import classify_clean_images
from caabench.inputs.loading import load_inputs

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.slow]
CLEAN_ONLY = {"suite": "linf", "attack": "fixed", "epsilon": 0, "steps": 1, "limit": 500}


def measure_clean_accuracy(model, data, **options):
    """On the first 500 images, with no attack and no check of the set-up."""
    with load_inputs(model, data, EvaluationOptions(**options)) as inputs:
        ids = inputs.dataset.select(0, 500)
        return classify_clean_images(inputs, ids, inputs.dataset.load(ids)).correct.mean()


@pytest.fixture
def cifar(shared):
    return shared / "data" / "cifar10-test.npz"


def test_a_standard_resnet_needs_its_normalisation(shared, cifar):
    weights = shared / "models" / "standard_resnet20.th"
    assert measure_clean_accuracy("resnet20", cifar, weights=weights, normalize="imagenet") == 0.91
    with pytest.raises(caabench.InputError, match="with --normalize imagenet"):
        caabench.evaluate("resnet20", cifar, weights=weights, **CLEAN_ONLY)


def test_the_compatible_architecture_is_named(shared, cifar):
    weights = shared / "models" / "linf_resnet20.pth.tar"
    with pytest.raises(caabench.InputError, match="--model resnet20-pad-end"):
        caabench.evaluate("resnet20", cifar, weights=weights, **CLEAN_ONLY)
    assert measure_clean_accuracy("resnet20-pad-end", cifar, weights=weights) == 0.86


def test_pyautoattacks_resnet18(cifar):
    weights = distribution("pyautoattack").locate_file("pyautoattack/examples/model_test.pt")
    assert measure_clean_accuracy("resnet18", cifar, weights=weights) == 0.946


def test_paper_attacks_match_the_reference_and_strong_is_lower(shared, cifar):
    with (shared / "reference-results.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (row["model"], row["suite"]) == ("linf_resnet20", "semantic")
        ]
    model = f"{shared}/models/catalog.py:linf_resnet20"
    expected = {row["attack"]: float(row["robust_accuracy"]) for row in rows}
    report = caabench.evaluate(model, cifar, suite="semantic", limit=120)
    actual = {result.attack: result.robust_accuracy for result in report.results}
    assert report.manifest.data.benchmark == "cifar10"
    assert actual.pop("strong") <= 0.025 < actual["scheduled"] < actual["random"]
    assert actual == pytest.approx(expected, abs=0.07)  # two standard errors: theirs are on 500 images
