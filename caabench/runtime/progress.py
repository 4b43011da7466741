"""Callbacks for the messages, warnings and progress of a run."""

import contextlib
import os
import warnings
from pathlib import Path

from caabench.errors import ResultWarning

# A warning is attributed to the first stack frame whose file path has none of these prefixes.
_INTERNAL_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


class Progress:
    """Emits warnings and ignores the rest. Subclass it to show or record a run's progress."""

    def message(self, text: str) -> None:
        """Receive an informational message, such as the forecast of a long run."""

    def warn(self, text: str) -> None:
        """Pass a caveat about the result to `message`, and issue it as a ResultWarning."""
        self.message(text)
        warnings.warn(text.removeprefix("Warning: "), ResultWarning, skip_file_prefixes=_INTERNAL_PREFIXES)

    def update(self, progress_fraction: float, label: str, estimate: float) -> None:
        """`estimate` is the robust accuracy so far of the suite and attack that `label` names."""

    def trained(self, progress_fraction: float, status: str) -> None:
        """Receive the completed fraction and a status line after each training step."""


class SilentProgress(Progress):
    """Discards warnings. Used on ranks above 0, which would repeat the warnings of rank 0."""

    def warn(self, text: str) -> None:
        pass
