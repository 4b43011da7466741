"""Runs with a plugin's component or with L2 noise: storing, resuming, verifying and ranking them."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import toys
from component_fixtures import restore_components  # noqa: F401

import caabench
from caabench.evaluation.extensions import Extensions
from caabench.evaluation.options import EvaluationOptions
from caabench.evaluation.plan import plan_attacks
from caabench.registry.components import COMPONENT_SPECS
from caabench.storage.leaderboard_row import LeaderboardRow
from caabench.threats.components import COMPONENTS, Component
from caabench.threats.registration import register_component

EXAMPLE = Path(__file__).parents[2] / "examples" / "new_component.py"
QUICK = ("--attack=random", "--limit=4", "--steps=1", "--precision=float32", "--format=json")
VIGNETTE = ("--plugin=plugin.py", "--suite=vignette+hue", *QUICK)


class Fade(Component):
    name, interval, identity = "fade", (0.0, 0.3), 0.0

    def apply(self, images, values):
        return images * (1 - values.view(-1, 1, 1, 1))


@pytest.fixture(autouse=True)
def plugin():
    return Path(shutil.copy(EXAMPLE, "plugin.py"))


def unregister(name):
    del COMPONENTS[name], COMPONENT_SPECS[name]


def test_plugin_run_opens_without_the_plugin_and_imports_only_trusted_code(cli, evaluate, plugin):
    expected = evaluate(*VIGNETTE, "--out=run").json
    assert expected["configuration"]["components"]["vignette"]["plugin"] == str(plugin.absolute())
    unregister("vignette")
    assert cli("verify", "run").status == 0
    unregister("vignette")
    shutil.rmtree("cache")
    cli("verify", "run").assert_rejected("plugin.py", "--plugin")
    assert cli("report", "run", "--format=json").json["results"] == expected["results"]
    assert cli("check", "run", "--save-baseline=baseline.json").status == 0
    assert "vignette=0:0.5#" in cli("rank", "run").out
    # A later command without the plugin keeps the earlier component's record.
    assert evaluate("--suite=hue", *QUICK, "--out=run").status == 0
    assert "vignette+hue" in cli("report", "run").out
    assert "vignette" not in COMPONENTS


def test_changed_component_is_detected(cli, evaluate, plugin):
    evaluate(*VIGNETTE, "--out=run")
    cli("check", "run", "--save-baseline=baseline.json")
    plugin.write_text(plugin.read_text().replace("/ 2", "/ 2.1"))
    cause = "another definition of the component vignette"
    evaluate(*VIGNETTE, "--out=run").assert_rejected(cause)
    cli("verify", "run").assert_rejected(cause)
    evaluate(*VIGNETTE, "--out=changed")
    cli("check", "changed", "--baseline=baseline.json").assert_rejected(cause)
    cli("rank", "run", "changed").assert_rejected("other intervals")


def test_unused_plugin_changes_nothing(evaluate):
    before = evaluate("--suite=semantic", *QUICK).json
    shutil.rmtree("runs")
    after = evaluate("--plugin=plugin.py", "--suite=semantic", *QUICK).json
    for key in ("run", "configuration", "worst_case"):
        assert after[key] == before[key]


def test_worker_process_receives_plugins_and_classes(cli):
    cli("list", "suites", "--plugin=plugin.py")
    register_component(Fade)
    payload = pickle.dumps(Extensions.collect(plan_attacks(EvaluationOptions(suite="fade+vignette"))))
    unregister("fade")
    unregister("vignette")
    pickle.loads(payload).register()
    assert {"fade", "vignette"} <= COMPONENTS.keys()


def test_other_components_are_ranked_separately(cli, evaluate):
    run = evaluate("--suite=semantic,zoom+hue,l2", "--epsilon=1", *QUICK, "--out=run").json
    assert (run["epsilon"], run["norm"]) == (1, "l2")
    titles = [line for line in cli("rank", "run").out.splitlines() if "epsilon" in line]
    assert [title.partition("epsilon ")[2].partition(";")[0] for title in titles] == [
        "8/255",
        "1 (ℓ2)",
        "8/255",
    ]
    evaluate("--suite=full", *QUICK, "--out=run").assert_rejected("another kind of noise")
    linf, l2 = (LeaderboardRow(model="m", suite=name, percent=1, epsilon="0.5") for name in ("linf", "l2"))
    assert "components" in linf.find_conflict(l2)


@pytest.mark.filterwarnings("ignore::caabench.ResultWarning")
def test_l2_attack_breaks_exactly_the_images_within_epsilon():
    # The distance from a constant image of 48 values to the boundary is (0.5 - level) * sqrt(48).
    levels = 0.5 - torch.tensor([0.3, 0.49, 0.51, 0.9]) / 48**0.5
    images = levels.view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
    outcome = caabench.attack(toys.BrighterThanHalf(), images, torch.zeros(4, dtype=torch.long), suite="l2")
    assert outcome.robust.tolist() == [False, False, True, True]
    assert (outcome.images - images).flatten(1).norm(dim=1).max() <= 0.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--suite=l2+linf"], "at most one kind of noise"),
        (["--suite=l2,full"], "a run has one kind of noise"),
        (["--suite=l2", "--attack=pgd"], "runs only on the suite linf"),
        (["--suite=linf", "--epsilon=2"], "Did you mean 2/255"),
        (["--suite=l2", "--interval=l2=-1:1"], "with --epsilon"),
        (["--interval=zoom=0.8:1.2"], "no suite has zoom"),
        (["--plugin=missing.py"], "there is no file"),
    ],
)
def test_invalid_options(evaluate, arguments, cause):
    evaluate(*arguments).assert_rejected(cause)


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        ("cifar10/L2/Rice2020Overfitting", None, {"l2"}),
        ("Gowal2020Uncovering", None, {"l2"}),
        ("Gowal2020Uncovering", "cifar100", {"full", "linf"}),
        ("Rice2020Overfitting", None, {"full", "linf"}),
    ],
)
def test_default_suite_is_the_models_own_threat(model, data, expected):
    specs = plan_attacks(EvaluationOptions(attack="strong,autoattack"), model, data)
    assert {spec.suite for spec in specs} == expected
