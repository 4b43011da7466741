"""Imports the user's code from FILE.py:name and package.module:name, and records which code is trusted."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from caabench.errors import InputError, resolve_name, wrap_input_errors
from caabench.runtime.files import get_absolute_path, get_cache_directory


def is_factory_spec(spec: str) -> bool:
    """Return whether `spec` has the form LOCATION:name and is not an existing path."""
    location, _, name = spec.rpartition(":")
    return bool(location) and all(part.isidentifier() for part in name.split(".")) and not Path(spec).exists()


def make_spec_absolute(spec: str) -> str:
    """Return `spec` with an absolute file path, so that it resolves from any working directory."""
    location, _, name = spec.rpartition(":")
    return f"{get_absolute_path(location)}:{name}" if location.endswith(".py") else spec


def import_user_module(location: str) -> ModuleType:
    """Import FILE.py or package.module. A file is executed again on each call."""
    with _run_user_code(location, f"{location} cannot be imported"):
        return (
            _import_file(get_absolute_path(location)) if location.endswith(".py") else import_module(location)
        )


def call_factory(spec: str, is_instance: Callable[[Any], bool]) -> object:
    """Return the object that `spec` names if it satisfies `is_instance`, else the result of calling it."""
    location, _, name = spec.rpartition(":")
    module = import_user_module(location)
    if not hasattr(module, name.partition(".")[0]):
        defined_names = [
            n for n, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        name = resolve_name(
            name, [n for n in defined_names if not n.startswith("_")], f"factory in {location}:"
        )
    with _run_user_code(location, f"{spec} failed"):
        factory = attrgetter(name)(module)
        return factory if is_instance(factory) else factory()


def mark_code_trusted(spec: str) -> None:
    """Record that the user specified this code, so that `verify` may load it from a run's manifest."""
    with suppress(OSError):  # if the cache is read-only, the user must specify the code again
        _get_trust_marker_path(spec).parent.mkdir(parents=True, exist_ok=True)
        _get_trust_marker_path(spec).touch()


def require_trusted_code(spec: str, option: str) -> None:
    """Reject code that the user never specified, so that an untrusted run directory cannot execute it.

    `option` is the name of the option that takes `spec`, such as "model".
    """
    if not _get_trust_marker_path(spec).exists():
        raise InputError(
            f"this run's {option} is the code {spec}, which you have not named on this machine, "
            "or, for a module, not in this working directory. "
            f"If you trust it, give it as --{option}"
        )


def _get_trust_marker_path(spec: str) -> Path:
    # A module name is imported from the working directory first, so elsewhere it may be other code.
    is_file = spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")
    key = spec if is_file else f"{Path.cwd()}\0{spec}"
    return (
        get_cache_directory("named-code") / hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
    )


@contextmanager
def _run_user_code(location: str, error_prefix: str) -> Iterator[None]:
    directory = get_absolute_path(location).parent if location.endswith(".py") else Path.cwd()
    with _use_project_imports(directory), wrap_input_errors(error_prefix):
        try:
            yield
        except SystemExit:
            raise InputError(
                f'{location} exits when imported; put its script under `if __name__ == "__main__":`'
            ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    # Use a unique module name, since user files often collide with other modules (models.py).
    spec = spec_from_file_location(f"caabench_factory_{hashlib.sha256(bytes(path)).hexdigest()[:12]}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@dataclass
class _ProjectImports:
    directory: Path
    preexisting_modules: set[str] = field(default_factory=lambda: set(sys.modules))
    added_paths: list[str] = field(default_factory=list)

    def unload(self) -> None:
        import_roots = {self.directory, *(Path(entry).resolve() for entry in self.added_paths)}
        new_modules = sys.modules.keys() - self.preexisting_modules
        packages = {
            name
            for name in new_modules
            if "." not in name and _find_import_root(sys.modules[name]) in import_roots
        }
        for name in new_modules:
            if name.partition(".")[0] in packages:
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry not in self.added_paths]


_active_project: _ProjectImports | None = None


@contextmanager
def _use_project_imports(directory: Path) -> Iterator[None]:
    """Put `directory` on sys.path, and unload the modules of the previous project directory.

    Two checkouts of one project share module names, and Python would reuse the first import. The path
    stays active after exit, until another directory is used, since a model may import lazily.
    """
    global _active_project
    directory = directory.resolve()
    if _active_project is None or _active_project.directory != directory:
        if _active_project:
            _active_project.unload()
        _active_project = _ProjectImports(directory)
    original_paths = list(sys.path)
    if str(directory) not in original_paths:
        sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        _active_project.added_paths += [entry for entry in sys.path if entry not in original_paths]


def _find_import_root(module: ModuleType) -> Path | None:
    """Return the sys.path entry that a top-level module was imported from."""
    spec = getattr(module, "__spec__", None)
    location = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(location).parent.resolve() if location and Path(location).exists() else None
