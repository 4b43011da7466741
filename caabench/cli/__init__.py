"""The command line. Commands import torch only when they run, so that --help is fast."""

import sys
import traceback
from collections.abc import Callable
from io import TextIOWrapper
from typing import Annotated

import typer

import caabench
from caabench.cli import check, curve, evaluate, listing, rank, report, train_filter, train_gat, verify
from caabench.cli.parameters import StrictCommand
from caabench.errors import DivergedError, InputError
from caabench.runtime.process import configure_process

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
_COMMANDS: dict[str, Callable[..., None]] = {
    "evaluate": evaluate.evaluate,
    "curve": curve.curve,
    "verify": verify.verify,
    "report": report.report,
    "rank": rank.rank,
    "check": check.check,
    "train-gat": train_gat.train_gat,
    "train-filter": train_filter.train_filter,
    "list": listing.list_names,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=StrictCommand)(command)


@app.callback(invoke_without_command=True)
def show_overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Measure how robust an image classifier is to several perturbations at once.

    Try: caabench evaluate --model demo
    """
    if version or context.invoked_subcommand is None:
        print(f"caabench {caabench.__version__}" if version else context.get_help())
        raise typer.Exit


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status.

    0: success. 1: a check failed. 2: invalid input. 3: any other error. 128 + N: signal N.
    """
    try:
        return int(app(arguments, prog_name="caabench", standalone_mode=False) or 0)
    except typer.TyperException as error:
        return _report_error(error.format_message(), 2)
    except InputError as error:
        return _report_error(str(error), 2)
    except (OSError, MemoryError, DivergedError) as error:
        return _report_error(str(error) or "out of memory", 3)
    except Exception:
        traceback.print_exc()
        return 3


def main() -> None:
    configure_process()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a Windows pipe cannot otherwise encode the tables
    sys.exit(run(sys.argv[1:]))


def _report_error(message: str, status: int) -> int:
    print("error:", "".join(c if c.isprintable() else " " for c in message), file=sys.stderr)
    return status
