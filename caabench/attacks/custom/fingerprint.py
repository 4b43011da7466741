"""A digest of a registered attack, so that outcomes of other code or images are never resumed."""

import hashlib
import inspect
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

_MAX_DEPTH = 8


def compute_attack_fingerprint(function: object) -> str:
    """Hash the source of `function`, and the constants, tensors and same-module code that it uses."""
    digest = hashlib.sha256()
    for part in _iterate_parts(function, _MAX_DEPTH, set()):
        digest.update(part.encode() if isinstance(part, str) else part)
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def _iterate_parts(value: object, depth: int, visited: set[object]) -> Iterator[str | memoryview]:
    """Yield the text and bytes that identify `value`. `visited` holds the functions already covered."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic | PurePath):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield np.ascontiguousarray(value).data
    elif depth:
        if isinstance(value, FunctionType):
            if value in visited:
                return
            visited.add(value)
            yield _get_source(value.__code__)
        for child in _list_children(value):
            yield from _iterate_parts(child, depth - 1, visited)


def _list_children(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [item for pair in value.items() for item in pair]
    if isinstance(value, Namespace | SimpleNamespace):
        return _list_attributes(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.items()]
    if isinstance(value, MethodType):
        return [value.__func__, *_list_attributes(value.__self__)]
    if isinstance(value, FunctionType):
        return _list_references(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        # Other special attributes, such as the line number, change without any effect.
        return [
            item
            for base in value.__mro__
            if base.__module__ == value.__module__
            for name, item in vars(base).items()
            if name in ("__init__", "__call__") or not name.startswith("__")
        ]
    if isinstance(value, nn.Module):  # its private attributes hold weights and hooks
        settings = [item for name, item in vars(value).items() if not name.startswith(("_", "training"))]
        return [type(value).forward, *settings]
    if callable(value) or is_dataclass(value):
        return [type(value).__call__ if callable(value) else None, *_list_attributes(value)]
    return []


def _list_attributes(instance: object) -> list[object]:
    return list(getattr(instance, "__dict__", {}).values())


def _list_references(function: FunctionType) -> list[object]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    global_values = [function.__globals__.get(name) for code in codes for name in code.co_names]
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            closure_values.append(cell.cell_contents)
    return [
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *closure_values,
        *(value for value in global_values if value is not None and not _is_foreign_code(value, function)),
        *(type(value) for value in global_values if type(value).__module__ == function.__module__),
    ]


def _is_foreign_code(value: object, function: FunctionType) -> bool:
    # A decorated function has the module of the function that it wraps.
    return isinstance(value, FunctionType | type) and value.__module__ != function.__module__


def _get_source(code: CodeType) -> str:
    """Return the source text, which is the same on every Python version, or else the compiled code."""
    try:
        return inspect.getsource(code)
    except OSError:  # the function was defined by `exec` or `python -c`
        constants = [_get_source(item) if isinstance(item, CodeType) else item for item in code.co_consts]
        return repr((code.co_code, code.co_names, constants))
