"""Results on stdout; progress and messages on stderr."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import rich.progress
from rich.console import Console

from caabench.cli.parameters import Format
from caabench.reports.table import Table, escape_control_characters
from caabench.runtime.progress import Progress

if TYPE_CHECKING:
    from caabench.training.command import Trained

_SECONDS_BETWEEN_LOG_LINES = 20


def print_results(
    output: Format, tables: list[Table], as_json: Callable[[], object], as_csv: Callable[[], str]
) -> None:
    match output:
        case Format.table:
            console = Console(width=None if sys.stdout.isatty() else 240)
            for number, table in enumerate(tables):
                console.print(*([""] if number else []), table.to_terminal())
        case Format.json:
            print(json.dumps(as_json(), allow_nan=False))
        case Format.csv:
            print(as_csv(), end="")
            for note in (note for table in tables for note in table.notes):  # CSV has no field for notes
                print_message(note)
        case Format.markdown:
            print("\n".join(table.to_markdown() for table in tables), end="")
        case Format.latex:
            print("\n".join(table.to_latex() for table in tables), end="")


def run_training(train: Callable[..., "Trained"], options: dict[str, Any]) -> None:
    """Call `train` with a progress display, and print the result's path and validation metrics."""
    from caabench.training.loop import format_metrics

    with show_progress() as progress:
        trained = train(progress=progress, **options)
    if trained.is_written_here:
        epoch_prefix = f"epoch {trained.best['epoch']:.3g}; " if "epoch" in trained.best else ""
        print(
            escape_control_characters(
                f"{trained.path} ({epoch_prefix}on held-out images, {format_metrics(trained.best)})"
            )
        )


def print_message(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


class _ConsoleProgress(Progress):
    """Shows a progress bar on a terminal, and otherwise prints a status line periodically."""

    def __init__(self) -> None:
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self._task = self.bar.add_task("", total=1)
        self._start_time: float | None = None
        self._initial_fraction = self._last_log_time = 0.0

    def message(self, text: str) -> None:
        print_message(text)

    warn = message  # without the Python warning, which would repeat the text

    def update(self, progress_fraction: float, label: str, estimate: float) -> None:
        self._render(progress_fraction, f"{label}: at most {estimate:.1%} robust so far")

    def trained(self, progress_fraction: float, status: str) -> None:
        self._render(progress_fraction, status)

    def _render(self, progress_fraction: float, status: str) -> None:
        now = time.monotonic()
        if self._start_time is None:
            self._start_time = self._last_log_time = now
            self._initial_fraction = progress_fraction  # above zero in a resumed run
        estimated_total_seconds = (now - self._start_time) / max(
            progress_fraction - self._initial_fraction, 1e-6
        )
        remaining = timedelta(seconds=round(estimated_total_seconds * (1 - progress_fraction)))
        text = f"{progress_fraction:4.0%}, {remaining} left; {status}"
        if self.bar.console.is_terminal:
            self.bar.start()  # started late, since a download may show its own bar
            self.bar.update(self._task, completed=progress_fraction, description=text)
        elif now - self._last_log_time > _SECONDS_BETWEEN_LOG_LINES:
            self._last_log_time = now
            print_message(text)


class StopSignal:
    """Treats SIGTERM, with which clusters pre-empt a job, like Ctrl-C."""

    number = 0

    @contextmanager
    def handle_sigterm(self) -> Iterator[None]:
        previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        try:
            yield
        finally:
            # After a signal the handler stays installed, so that a second SIGTERM (Slurm and torchrun each
            # send one) cannot truncate the output.
            if not self.number:
                signal.signal(signal.SIGTERM, previous_handler)

    def _handle_signal(self, number: int, frame: object) -> None:
        if not self.number:
            self.number = number
            raise KeyboardInterrupt


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Show progress, and redirect stdout to stderr so that the model's prints stay out of the results."""
    progress = _ConsoleProgress()
    with redirect_stdout(sys.stderr):
        try:
            yield progress
        finally:
            if progress.bar.live.is_started:
                progress.bar.stop()
