"""Public exception and warning types, and input validation helpers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from numbers import Integral


class InputError(ValueError):
    """The user's options, model or data cannot be used. The message names the cause."""


class ResultWarning(UserWarning):
    """A condition that affects the interpretation of results, such as gradient masking."""


class DivergedError(RuntimeError):
    """Training produced NaN or infinity."""


def resolve_name(name: str, choices: Iterable[str], kind: str) -> str:
    """Return the choice that matches `name` case-insensitively, or raise InputError with suggestions."""
    choices_by_key = {choice.lower(): choice for choice in choices}
    requested_key = name.strip().lower()
    if requested_key in choices_by_key:
        return choices_by_key[requested_key]
    suggestions = get_close_matches(requested_key, choices_by_key) or [
        key for key in choices_by_key if requested_key and requested_key in key
    ]
    message = f"unknown {kind} {name!r}."
    if suggestions:
        message += f" Did you mean {' or '.join(choices_by_key[key] for key in suggestions[:3])}?"
    if len(choices_by_key) <= 24:
        message += f" Choose from: {', '.join(choices_by_key.values())}."
    raise InputError(message)


def validate_int_range(name: str, value: object, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}")


def validate_int_fields(options: object, **ranges: tuple[int, int]) -> None:
    """Validate the named fields of a frozen dataclass, unless None, and convert them to int."""
    for name, (minimum, maximum) in ranges.items():
        if (value := getattr(options, name)) is not None:
            validate_int_range(name.replace("_", " "), value, minimum, maximum)
            object.__setattr__(options, name, int(value))


@contextmanager
def wrap_input_errors(context: str) -> Iterator[None]:
    """Convert an exception from user code or a user file to an InputError prefixed with `context`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{context}: {type(error).__name__}: {cause}") from error
