"""Attacks and metrics for a classifier behind a filter."""

import pytest
import torch
import toys
from filter_toys import (
    EPSILON,
    RED_GREEN_FILTER,
    RED_SCORER,
    Constant,
    RedAboveGreen,
    RedModel,
    make_flat_images,
)

import caabench
from caabench import Filter, InputError
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.plan import plan_attacks
from caabench.registry.attacks import ATTACKS

pytestmark = pytest.mark.usefixtures("device")
ADAPTIVE_ATTACKS = [name for name, attack in ATTACKS.items() if attack.requires_filter]
OBLIVIOUS_ATTACKS = ["pgd", "cw", "bim", "mifgsm", "deepfool", "square"]


@pytest.mark.parametrize("attack", [*ADAPTIVE_ATTACKS, "strong"])
def test_adaptive_attacks_match_the_analytic_result(attack):
    # The first two need green raised as well; the filter accepts the third; the fourth is robust.
    images = make_flat_images((-0.5, -0.5), (-0.7, -0.55), (-0.3, 2), (-1.5, -1))
    outcome = caabench.attack(
        RedModel(), images, [0] * 4, suite="linf", attack=attack, filter=RED_GREEN_FILTER
    )
    assert outcome.hd_robust.tolist() == [False, False, False, True]
    adversarial_images = outcome.images[:3]
    assert (RedModel()(adversarial_images).argmax(1) == 1).all() and (
        RedAboveGreen()(adversarial_images) < 0.1
    ).all()
    assert (adversarial_images - images[:3]).abs().max() <= EPSILON + 1e-7


@pytest.mark.parametrize("attack", [*ADAPTIVE_ATTACKS, "strong", "bim"])
def test_attacks_fail_when_no_accepted_example_exists(attack):
    # Red can reach 0.5, but the filter scores red alone and rejects it from -0.2.
    red_filter = Filter(RED_SCORER, -0.2)
    outcome = caabench.attack(
        RedModel(), make_flat_images((-0.5, 0)), [0], suite="linf", attack=attack, filter=red_filter
    )
    assert outcome.hd_robust.tolist() == [True]


def test_oblivious_attack_is_excluded_from_worst_case_hd_accuracy():
    data = make_flat_images((-0.5, -0.5), (-0.3, 2), (-0.6, -2), (0.5, 2)), [0] * 4
    report = caabench.evaluate(RedModel(), data, attack="bim", filter=RED_GREEN_FILTER)
    summary = report.to_dict()
    # Clean: the third is rejected and the fourth is wrong. BIM then passes only on the second.
    assert (summary["clean_accuracy"], summary["hd_accuracy"], summary["ld_rate"]) == (0.75, 0.5, 0.25)
    (result,) = summary["results"]
    assert (result["robust_accuracy"], result["hd_accuracy"], result["ld_rate"]) == (0, 0.25, 0.5)
    assert summary["worst_case"][0]["hd_accuracy"] is None and not report.hd_worst_case
    with pytest.raises(InputError, match="knew about the filter"):
        report.select_metric(None)


@pytest.mark.parametrize("attack", ["bim", "mifgsm"])
def test_accepted_intermediate_iterate_counts_when_the_last_is_rejected(attack):
    # Step size 0.25: red 0.15 is misclassified and accepted (score 0.05). The last, 0.9, is rejected.
    report = caabench.evaluate(
        RedModel(), (make_flat_images((-0.1, 0.1)), [0]), attack=attack, filter=RED_GREEN_FILTER
    )
    (result,) = report.to_dict()["results"]
    assert (result["hd_accuracy"], result["ld_rate"]) == (0, 1)


def test_autoattack_iterates_are_checked_against_the_filter():
    # APGD returns red at its bound, which is rejected. Half of its random starts fool the model and pass.
    images = make_flat_images(*((-0.01, 2 * n - 12) for n in range(12)))
    report = caabench.evaluate(
        RedModel(), (images, [0] * 12), attack="autoattack", filter=Filter(RED_SCORER, 0.7)
    )
    (result,) = report.to_dict()["results"]
    assert (result["robust_accuracy"], result["ld_rate"]) == (0, 1)
    assert result["hd_accuracy"] < 0.9


@pytest.mark.parametrize(
    ("suite", "attack"),
    [("full", "random,strong"), ("semantic", "strong"), ("linf", "cw,deepfool,jsma,f-prior")],
)
def test_accepting_everything_gives_ra_and_rejecting_everything_gives_zero(suite, attack):
    options = {"suite": suite, "attack": attack, "effort": "quick", "epsilon": "3/255"}
    model, data = toys.small_cnn(), toys.data(24)
    options["intervals"] = dict.fromkeys(("hue", "rotation", "brightness"), (-0.01, 0.01))
    options["intervals"] |= dict.fromkeys(("saturation", "contrast"), (0.98, 1.02))
    accept_all, reject_all = (
        caabench.evaluate(model, data, filter=Filter(Constant(), threshold), **options).to_dict()
        for threshold in (2, 1)
    )
    assert 0 < accept_all["worst_case"][0]["robust_accuracy"] < 1
    for entry in (*accept_all["results"], *accept_all["worst_case"]):
        assert entry["hd_accuracy"] == entry["robust_accuracy"]
    assert {
        entry["hd_accuracy"] for entry in (reject_all, *reject_all["results"], *reject_all["worst_case"])
    } == {0}
    assert {r["ld_rate"] for r in accept_all["results"]} == {0} and {
        r["ld_rate"] for r in reject_all["results"]
    } == {1}


@pytest.mark.parametrize("attack", OBLIVIOUS_ATTACKS)
def test_the_papers_attacks_find_the_exact_ra_of_a_linear_model(attack):
    images = make_flat_images((-0.5, 0), (-0.9, 0), (-1.1, 0), (-3, 0))
    outcome = caabench.attack(RedModel(), images, [0] * 4, suite="linf", attack=attack)
    assert outcome.robust.tolist() == [False, False, True, True]


def test_jsma_changes_one_pixel_per_step():
    # Each of 16 pixels adds a sixteenth of epsilon to the mean.
    images = make_flat_images((-2.5 / 16, 0), (-3.5 / 16, 0))
    outcome = caabench.attack(RedModel(), images, [0, 0], suite="linf", attack="jsma", steps=3)
    assert outcome.robust.tolist() == [False, True]
    assert (outcome.images[0] != images[0]).any(0).sum() == 3


def test_strong_evades_the_filter_with_a_semantic_perturbation():
    # Brightness alone fools the model. The filter stops it beyond +0.08, well inside its interval.
    brightness_filter = Filter(toys.WrappedModel(lambda _, x: x.mean((1, 2, 3))), 0.53)
    images = torch.full((2, 3, 4, 4), 0.45)
    outcome = caabench.attack(
        toys.BrighterThanHalf(), images, [0, 0], suite="brightness", filter=brightness_filter
    )
    assert not outcome.hd_robust.any()
    assert all(0.05 < witness[0][1] < 0.08 for witness in outcome.witnesses)


def test_check_and_rank_use_hd_acc(cli):
    # Three of four images are within reach of the noise, and the filter stops it on all of them.
    data = make_flat_images((-0.5, 0), (-0.6, 0), (-0.7, 0), (-3, 0)), [0] * 4
    options = {"suite": "linf", "attack": "strong", "effort": "quick", "out": "run"}
    caabench.evaluate(RedModel(), data, filter=Filter(RED_SCORER, -0.2), **options)
    assert cli("check", "run", "--min", "linf=0.9", "--save-baseline", "base.json").status == 0
    assert cli("check", "run", "--min", "linf=0.9", "--metric", "ra").status == 1
    assert cli("check", "run", "--baseline", "base.json").status == 0
    cli("check", "run", "--baseline", "base.json", "--metric", "ra").assert_rejected("HD-Acc")
    for metric, expected in (("hd", 1), ("ra", 0.25)):
        figures = cli("rank", "run", "--metric", metric, "--format", "json").json["rankings"][0]["figures"]
        assert figures[-1]["accuracy"] == expected
    for other in (
        None,
        Filter(RED_SCORER, -0.1),
        Filter(toys.WrappedModel(lambda _, x: x.mean((1, 2, 3))), -0.2),
    ):
        with pytest.raises(InputError, match="another filter"):
            caabench.evaluate(RedModel(), data, filter=other, **options)


def test_with_a_filter_every_suite_gets_strong_by_default():
    specs = plan_attacks(EvaluationOptions(suite="two,all", filter="demo"))
    assert {spec.suite for spec in specs if spec.is_filter_aware} == {spec.suite for spec in specs}


def test_a_filter_without_gradients_is_flagged_and_searched_without_them():
    numpy_filter = Filter(
        toys.WrappedModel(lambda _, x: torch.from_numpy(RedAboveGreen()(x).detach().cpu().numpy()).to(x)), 0.1
    )
    outcome = caabench.attack(
        RedModel(), make_flat_images((-0.5, -0.5)), [0], suite="linf", filter=numpy_filter
    )
    assert outcome.hd_robust.tolist() == [False]
    assert any("filter's gradients are masked" in note for note in outcome.report.notes)


def test_the_bundled_filter_stops_pgd_but_not_strong(shared):
    model, data = f"{shared}/models/catalog.py:linf_resnet20", shared / "data" / "cifar10-test.npz"
    options = {"suite": "linf", "attack": "bim,strong", "effort": "quick", "limit": 25}
    summary = caabench.evaluate(model, data, filter="cifar10", **options).to_dict()
    bim, strong = summary["results"]
    assert summary["ld_rate"] <= 0.1 and bim["ld_rate"] >= 0.98
    assert strong["hd_accuracy"] < bim["hd_accuracy"] - 0.3
