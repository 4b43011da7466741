"""The public signatures and the CLI agree with EvaluationOptions."""

import inspect
from dataclasses import fields

import pytest

import caabench
from caabench.cli.curve import curve as curve_command
from caabench.cli.evaluate import evaluate as evaluate_command
from caabench.evaluation.options import EvaluationOptions

FIELDS = {field.name: field for field in fields(EvaluationOptions)}
CURVE_FIELDS = {"max_scale"}
ATTACK_FIELDS = {"attack", "steps", "rounds", "restarts", "early_stop", "grid_points"}
RUN_KEYWORDS = {"out", "runs_dir", "devices", "distributed", "progress"}


def get_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters)
    return {parameter.name: parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("function_name", "own_keywords", "omitted_fields"),
    [
        ("evaluate", RUN_KEYWORDS, CURVE_FIELDS),
        ("compute_curve", RUN_KEYWORDS, ATTACK_FIELDS),
        ("attack", {"attack", "target_labels", "progress"}, CURVE_FIELDS),
    ],
)
def test_keywords_have_the_types_and_defaults_of_the_option_fields(
    function_name, own_keywords, omitted_fields
):
    keywords = get_keywords(getattr(caabench, function_name))
    assert keywords.keys() == (FIELDS.keys() - omitted_fields) | own_keywords
    for name in FIELDS.keys() - own_keywords - omitted_fields:
        assert keywords[name].default == FIELDS[name].default, name
        if not isinstance(FIELDS[name].type, str):
            assert keywords[name].annotation == FIELDS[name].type, name


def test_verify_accepts_every_option_field_and_defaults_to_the_recorded_value():
    defaults = {name: keyword.default for name, keyword in get_keywords(caabench.verify).items()}
    assert defaults == dict.fromkeys(FIELDS)


@pytest.mark.parametrize(
    ("command", "omitted_fields"), [(evaluate_command, CURVE_FIELDS), (curve_command, ATTACK_FIELDS)]
)
def test_cli_has_every_option_field_with_its_default(command, omitted_fields):
    parameters = inspect.signature(command).parameters
    assert not omitted_fields & parameters.keys()
    cli_names = {"filter": "filters", "epsilon": "epsilons", "intervals": "interval"}
    for name in FIELDS.keys() - omitted_fields:
        assert parameters[cli_names.get(name, name)].default == FIELDS[name].default, name


def test_evaluate_documents_every_parameter():
    for name in inspect.signature(caabench.evaluate).parameters:
        assert f" {name}: " in caabench.evaluate.__doc__
