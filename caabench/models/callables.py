"""Adapts any function from images to scores to an nn.Module."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from caabench.errors import InputError

_MAX_SEARCH_DEPTH, _MAX_CONTAINER_ITEMS = 12, 256
_LIBRARY_PACKAGES = {"torch", "torchvision", "numpy", "scipy", *sys.stdlib_module_names}


def convert_to_module(model: Callable[..., object]) -> nn.Module:
    if isinstance(model, type):
        raise InputError(f"the model is the class {model.__name__}; give an instance of it")
    return model if isinstance(model, nn.Module) else CallableModule(model)


def get_callable_name(function: Callable[..., object]) -> str:
    function = function.function if isinstance(function, CallableModule) else function
    function = function.func if isinstance(function, partial) else function
    is_routine = inspect.isroutine(function)
    return function.__name__.strip("<>") if is_routine else type(function).__name__


class CallableModule(nn.Module):
    """Runs a function, with the modules that it references as submodules.

    They are thus set to eval mode, fingerprinted and trained like the layers of any network. They keep their
    device and dtype, on which the function's own code may depend; the images are moved instead.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        references = list(_find_references(function, (), set(), _MAX_SEARCH_DEPTH))
        modules = list(dict.fromkeys(value for value in references if isinstance(value, nn.Module)))
        descendants = {inner for outer in modules for inner in islice(outer.modules(), 1, None)}
        roots = [module for module in modules if module not in descendants]
        # The attribute is `module`, as in DataParallel, so checkpoint matching strips it from the keys.
        self.module = roots[0] if len(roots) == 1 else nn.ModuleList(roots)
        tensors = chain(self.parameters(), self.buffers(), (v for v in references if isinstance(v, Tensor)))
        self.input_device = next((tensor.device for tensor in tensors), None)
        self.function = function
        self.substitutes = {module: module for module in modules}
        """Maps each module that `function` references to the one that runs in its stead."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the submodules. The function cannot be copied, so `forward` substitutes the copies in it."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        state = {name: value for name, value in vars(self).items() if name not in ("function", "substitutes")}
        vars(duplicate).update(
            copy.deepcopy(state, memo),
            function=self.function,
            substitutes={module: copy.deepcopy(other, memo) for module, other in self.substitutes.items()},
        )
        return duplicate

    def forward(self, images: Tensor) -> object:
        known_ids = {id(module) for module in chain(self.modules(), self.substitutes)}
        with ExitStack() as stack:
            for module, substitute in self.substitutes.items():
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", vars(substitute))

            def set_eval_mode(module: nn.Module, inputs: object) -> None:
                """Cover the modules that the function obtains at run time, as from a cached loader."""
                if module.training and id(module) not in known_ids:
                    stack.callback(setattr, module, "training", True)
                    module.training = False

            stack.enter_context(register_module_forward_pre_hook(set_eval_mode))
            output = self.function(images.to(self.input_device or images.device))
        return _convert_to_tensors(output, images.device)


def _convert_to_tensors(output: object, device: torch.device) -> object:
    """Convert NumPy arrays, floats and nested lists of floats to tensors, and move tensors to `device`."""

    def convert(value: Any) -> Tensor:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return tensor.to(device, torch.float32 if tensor.dtype == torch.float64 else None)

    if isinstance(output, list | float) and all(isinstance(leaf, float) for leaf in tree_leaves(output)):
        return convert(output)
    return tree_map_only((Tensor, np.ndarray, np.floating), convert, output)


def _find_references(
    value: object, names: tuple[str, ...], visited: set[tuple[int, tuple[str, ...]]], depth: int
) -> Iterator[nn.Module | Tensor]:
    """Yield the modules and tensors reachable from `value`, through those attributes that are in `names`."""
    if isinstance(value, nn.Module | Tensor):
        yield value
        return
    if (
        depth == 0
        or (id(value), names) in visited
        or isinstance(value, str | bytes | int | float | np.ndarray)
    ):
        return
    visited.add((id(value), names))
    children, names = _list_children(value, names)
    for child in children:
        yield from _find_references(child, names, visited, depth - 1)


def _list_children(value: object, names: tuple[str, ...]) -> tuple[list[object], tuple[str, ...]]:
    """Return the objects that `value` references, and the attribute names to follow in them."""
    if isinstance(value, FunctionType):
        names = _list_names(value)
        children = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                children.append(cell.cell_contents)
        if not _is_library(value.__globals__.get("__name__")):
            children += [value.__globals__.get(name) for name in names]
        return children, names
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__], _list_names(value.__func__)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()], _list_names(value.func)
    if isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        return list(islice(items, _MAX_CONTAINER_ITEMS)), names
    if isinstance(value, ModuleType) and _is_library(value.__name__):
        return [], names
    # Methods of the object may use further attributes of it.
    attributes: dict[str, object] = {}
    pending_names = ["__call__", *names]
    for name in pending_names:
        if name not in attributes:
            attributes[name] = inspect.getattr_static(value, name, None)
            pending_names += _list_names(attributes[name])
    return list(attributes.values()), tuple(attributes)


def _list_names(function: object) -> tuple[str, ...]:
    """Return the global and attribute names in the code of `function`, including its nested functions."""
    function = function.fget if isinstance(function, property) else function
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else function
    codes = [function.__code__] if isinstance(function, FunctionType) else []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return tuple(dict.fromkeys(name for code in codes for name in code.co_names))


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARY_PACKAGES
