"""Loads the files of --plugin, and records which components and attacks each one registers."""

from collections.abc import Iterable

from caabench.registry.attacks import ATTACKS
from caabench.registry.components import COMPONENT_SPECS
from caabench.runtime.files import PathLike, get_absolute_path
from caabench.runtime.user_code import import_user_module, mark_code_trusted

# By the id of a declaration: the declaration, which keeps that id in use, and the location of its plugin.
_origins: dict[int, tuple[object, str]] = {}


def load_plugins(plugins: Iterable[PathLike] | None) -> None:
    """Import each FILE.py or package.module that the user has named."""
    locations = (str(get_absolute_path(p)) if str(p).endswith(".py") else str(p) for p in plugins or ())
    for location in dict.fromkeys(locations):
        previous = _get_declarations()
        import_user_module(location)
        _origins.update(
            {key: (item, location) for key, item in _get_declarations().items() if key not in previous}
        )
        mark_code_trusted(location)


def find_plugin(declaration: object) -> str | None:
    """Return the location of the plugin that registered a `ComponentSpec` or an `Attack`, if one did."""
    origin = _origins.get(id(declaration))
    return origin[1] if origin else None


def _get_declarations() -> dict[int, object]:
    return {id(item): item for item in (*COMPONENT_SPECS.values(), *ATTACKS.values())}
