"""Cache paths, atomic writes and directory locks."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from caabench.errors import InputError, resolve_name, wrap_input_errors

PathLike = str | os.PathLike[str]


def get_cache_directory(name: str, override: PathLike | None = None) -> Path:
    """Return `override` if it is given, else the subdirectory `name` of the platform's cache."""
    return get_absolute_path(override) if override else user_cache_path("caabench") / name


def get_absolute_path(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def resolve_builtin_name(specification: PathLike, names: Collection[str], kind: str) -> str | None:
    """Return the entry of `names` that `specification` matches, or None if `specification` is a path.

    A name takes precedence over a file of the same name; "./name" is always a path.
    """
    if (
        not isinstance(specification, str)
        or get_absolute_path(text := specification.strip()).name != text
        or Path(text).suffix
    ):
        return None
    return (
        resolve_name(text, names, kind)
        if text.lower() in names or not get_absolute_path(specification).exists()
        else None
    )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` once the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, find_conflict: Callable[[], str | None]) -> Iterator[None]:
    """Lock `directory` for one command, and delete temporary files left by a killed process.

    `find_conflict` describes any contents that this command must not overwrite.
    """

    def raise_on_conflict() -> None:
        if reason := "is a file" if directory.is_file() else find_conflict():
            raise InputError(f"{directory} {reason}, and is left as it is. Choose another --out")

    raise_on_conflict()  # check before creating the lock file, so that a conflict writes nothing
    lock = FileLock(directory / ".lock", blocking=False)
    with wrap_input_errors(f"cannot write to {directory}"):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another command is writing to {directory}") from None
    try:
        raise_on_conflict()
        for stale_file in directory.rglob(".*.[0-9]*.partial"):
            stale_file.unlink()
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: Path, content: bytes) -> None:
    with wrap_input_errors(f"cannot write {path}"):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
            return
        with write_atomically(path.resolve()) as temporary_path:
            temporary_path.write_bytes(content)


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
