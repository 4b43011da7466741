"""The API signature, the command line and the option dataclasses agree."""

import inspect
from dataclasses import fields

import pytest
from typer.main import get_command

import caabench
from caabench.cli import app
from caabench.training.filter_recipes import FilterOptions
from caabench.training.gat_recipes import GatOptions

API_FUNCTIONS = [(caabench.train_gat, GatOptions), (caabench.train_filter, FilterOptions)]


def get_defaults(options_class):
    return {field.name: field.default for field in fields(options_class)}


@pytest.mark.parametrize(("function", "options_class"), API_FUNCTIONS)
def test_function_has_a_keyword_with_the_same_default_for_each_option(function, options_class):
    parameters = inspect.signature(function).parameters
    defaults = {
        name: parameters[name].default for name in parameters.keys() - {"model", "data", "out", "progress"}
    }
    assert defaults == get_defaults(options_class)
    assert all(f"{name}: " in function.__doc__ for name in parameters)


@pytest.mark.parametrize(("function", "options_class"), API_FUNCTIONS)
def test_function_forwards_every_option(monkeypatch, function, options_class):
    expected = {name: object() for name in get_defaults(options_class)}

    def check_options(**options):
        assert options == expected
        raise caabench.InputError("options checked")

    monkeypatch.setattr(inspect.getmodule(function), options_class.__name__, check_options)
    with pytest.raises(caabench.InputError, match="options checked"):
        function(**expected)


@pytest.mark.parametrize(
    ("name", "options_class"), [("train-gat", GatOptions), ("train-filter", FilterOptions)]
)
def test_command_has_the_same_default_for_each_option(name, options_class):
    defaults = {
        "intervals" if option.name == "interval" else option.name: option.default
        for option in get_command(app).commands[name].params
        if option.name not in ("model", "data", "out", "config", "plugin")
    }
    assert defaults == get_defaults(options_class)
