"""--config: a command's options in a TOML file."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from caabench.errors import InputError, resolve_name, wrap_input_errors

_MAX_FILE_BYTES = 2**20


def _load_defaults(context: Context, path: Path | None) -> None:
    """Install the file's values as option defaults, which the command line overrides.

    They are converted to strings, so that they are validated like command-line arguments.
    """
    if path is None:
        return
    import tomllib

    with wrap_input_errors(f"{path} cannot be read as a TOML file in UTF-8"):
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 MiB")
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    options = {p.opts[0].lstrip("-"): p for p in context.command.params if p.name != "config"}
    defaults: dict[str, object] = {}
    for key, value in stored.items():
        option = options[resolve_name(key.replace("_", "-"), options, f"setting in {path}:")]
        items = value if isinstance(value, list) else [value]
        if option.name in defaults:
            raise InputError(f"{path} sets {key} twice")
        texts = [str(item) for item in items]
        if getattr(option, "is_flag", False):
            if not isinstance(value, bool):
                raise InputError(f"{key} in {path} must be true or false, not {value!r}")
        elif not all(type(item) in (str, int, float) for item in items):
            raise InputError(f"{key} in {path} must be a number, a string or a list of those, not {value!r}")
        defaults[str(option.name)] = texts if option.multiple else ",".join(texts)
    context.default_map = defaults


ConfigFile = Annotated[
    Path | None,
    Option(
        "--config",
        metavar="FILE",
        is_eager=True,
        callback=_load_defaults,
        help="A TOML file with these options as its keys. The command line wins over it.",
    ),
]


def get_api_options(context: Context) -> dict[str, Any]:
    """Return a training command's options as keyword arguments of its API function."""
    options = {name: value for name, value in context.params.items() if name != "config"}
    sources = {name: context.get_parameter_source(name) for name in ("epochs", "minutes")}
    explicit = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    # --epochs or --minutes on the command line overrides both keys of the file.
    return options | {name: None for name in sources if explicit and name not in explicit}
