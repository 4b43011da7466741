from pathlib import Path

import pytest
from typer.core import TyperOption
from typer.main import get_command

from caabench.cli import app
from caabench.errors import InputError

LINF = ("--suite", "linf", "--attack", "fixed", "--steps", 1, "--limit", 4, "--format", "json")


def test_every_single_valued_option_rejects_conflicting_values():
    required_arguments = {"evaluate": ["--model", "demo"], "curve": ["--model", "demo"], "list": ["suites"]}
    required_arguments |= {name: ["run"] for name in ("verify", "report", "check")}
    checked_count = 0
    for name, command in get_command(app).commands.items():
        for option in command.params:
            if isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                flag = option.opts[0]
                valid_values = {
                    "--format": "json",
                    "--metric": "ra",
                    "--layout": "paper",
                    "--plot-format": "png",
                    "--config": "a.toml",
                }
                Path("a.toml").touch()
                arguments = (flag, "2", f"{flag}={valid_values.get(flag, 1)}")
                with pytest.raises(InputError, match=f"{flag} takes one value"):
                    command.make_context(name, [*required_arguments.get(name, ()), *arguments])
                checked_count += 1
    assert checked_count > 80


def test_conflicting_flags_and_intervals_are_rejected_but_equal_values_are_not(cli):
    evaluate = ("evaluate", "--model", "demo")
    cli(*evaluate, "--early-stop", "--no-early-stop").assert_rejected(
        "--early-stop conflicts with --no-early-stop"
    )
    cli(*evaluate, "--interval", "hue=-1:1", "--interval", "Hue=0:1").assert_rejected("once for each name")
    assert cli("list", "suites", "--format", "json", "--format=json").status == 0


def test_evaluate_runs_each_distinct_epsilon(evaluate):
    epsilons = ("--epsilon", "0", "--epsilon", "1/2", "--epsilon", "0.5")
    runs = evaluate(*LINF, *epsilons, "--out", "sweep").json["runs"]
    assert [run["epsilon"] for run in runs] == [0, 0.5]
    assert len({run["run"] for run in runs}) == 2
    assert runs[0]["results"][0]["robust_accuracy"] == runs[0]["clean_accuracy"]
    evaluate(*LINF, "--epsilon", "1/255", "--epsilon", "8", "--out", "invalid").assert_rejected("8/255")
    assert not Path("invalid").exists()
