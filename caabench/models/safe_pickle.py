"""Reads a torch checkpoint without executing the code that its pickle references."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch._utils
import torch.serialization

from caabench.errors import InputError, wrap_input_errors

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


class _StubMetaclass(type):
    def __setitem__(cls, key: object, value: object) -> None: ...


class UnpicklingStub(metaclass=_StubMetaclass):
    """Replaces every class, function and object outside the allowlist, and ignores all operations."""

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls

    @staticmethod
    def __setstate__(*args: object) -> None: ...

    append = extend = add = __setstate__


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            # Wrap the function, so that a pickle cannot set attributes on the original.
            return partial(getattr(torch._utils, name))
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return UnpicklingStub


_RESTRICTED_PICKLE_MODULE = SimpleNamespace(
    __name__="pickle",
    Unpickler=_RestrictedUnpickler,
    load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
)


def read_pickled_checkpoint(path: Path) -> Any:
    """Return the file's tensors, containers and primitives, with UnpicklingStub for other objects.

    torch's weights_only mode would reject the whole file for one unknown object, such as an optimizer.
    """
    with (
        wrap_input_errors(f"{path} is damaged or is not a checkpoint"),
        warnings.catch_warnings(action="ignore"),
    ):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch.load would hand such an archive to the TorchScript interpreter.
                if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                    raise InputError(
                        f"{path} is a TorchScript program, which torch 2.16 and later cannot load. Save the "
                        "network's state_dict, or export it with torch.export as a .pt2 file"
                    )
        return torch.serialization.load(path, "cpu", cast(Any, _RESTRICTED_PICKLE_MODULE), weights_only=False)
