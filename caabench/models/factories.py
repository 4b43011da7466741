"""Builds models from user code: FILE.py:factory and package.module:factory."""

import inspect

from torch import nn

from caabench.errors import InputError
from caabench.models.callables import convert_to_module
from caabench.models.timm_models import patch_pinned_timm
from caabench.runtime.user_code import call_factory, is_factory_spec


def is_code_spec(spec: str) -> bool:
    """Return whether loading `spec` executes code: it is a factory or a torch.export program."""
    return spec.lower().endswith(".pt2") or (
        is_factory_spec(spec) and not spec.lower().startswith(("timm:", "hf:"))
    )


def build_from_factory(spec: str) -> nn.Module:
    patch_pinned_timm()  # the factory may import timm
    network = call_factory(spec, _is_model)
    if not callable(network):
        raise InputError(
            f"{spec} must return a torch.nn.Module or a function, but returned {type(network).__name__}"
        )
    return convert_to_module(network)


def _is_model(value: object) -> bool:
    """Return whether `value` is the model itself: a factory takes no argument, and a model takes images."""
    if isinstance(value, nn.Module):
        return True
    if isinstance(value, type) or not callable(value):
        return False
    parameters = inspect.signature(value).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 1
