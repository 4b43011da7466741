"""Makes the user's components and attacks available in worker processes, and for a stored run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from caabench.errors import InputError
from caabench.registry.attacks import ATTACKS, Attack
from caabench.registry.components import BUILT_IN_COMPONENTS, sort_components
from caabench.registry.plugins import find_plugin, load_plugins
from caabench.runtime.user_code import require_trusted_code
from caabench.storage.component_record import find_component_conflict
from caabench.storage.manifest import AttackSpec, Manifest
from caabench.threats.components import COMPONENTS, Component
from caabench.threats.registration import build_component_records, register_component


@dataclass(frozen=True)
class Extensions:
    """The picklable form of what a spawned process must register."""

    plugins: list[str]
    component_classes: list[type[Component]]
    attacks: dict[str, Attack]
    """Like `component_classes`, only those that were registered from Python."""

    @classmethod
    def collect(cls, attack_specs: Sequence[AttackSpec]) -> "Extensions":
        names = sort_components(name for spec in attack_specs for name in spec.components)
        classes = [COMPONENTS[name] for name in names if name not in BUILT_IN_COMPONENTS]
        attacks = {spec.attack: ATTACKS[spec.attack] for spec in attack_specs}
        declarations = [*(item.spec for item in classes), *attacks.values()]
        return cls(
            [*filter(None, map(find_plugin, declarations))],
            [item for item in classes if find_plugin(item.spec) is None],
            {name: item for name, item in attacks.items() if item.fingerprint and find_plugin(item) is None},
        )

    def register(self) -> None:
        load_plugins(self.plugins)
        ATTACKS.update(self.attacks)
        for component_class in self.component_classes:
            register_component(component_class)


def load_recorded_components(manifest: Manifest) -> None:
    """Import the plugins of the run's unregistered components, if the user has named them on this machine."""
    for name, record in manifest.components.items():
        if name not in COMPONENTS and record.plugin is not None:
            _load_trusted_plugin(record.plugin)
        if name not in COMPONENTS:
            raise InputError(
                f"the run uses the component {name}, which is not registered. Give its file as --plugin, or "
                "call caabench.register_component first"
            )


def load_recorded_attacks(manifest: Manifest) -> None:
    """Import the plugins of the run's unregistered attacks, if the user has named them on this machine."""
    for name, location in manifest.attack_plugins.items():
        if name not in ATTACKS:
            with suppress(InputError):  # `verify` then replays the attack's witnesses, and says so
                _load_trusted_plugin(location)


def find_component_change(manifest: Manifest) -> str | None:
    """Describe the first registered component that no longer behaves as `manifest` records."""
    components = (COMPONENTS[n](*manifest.intervals[n]) for n in manifest.components if n in COMPONENTS)
    records = build_component_records(components, (manifest.data.channel_count, *manifest.data.image_size))
    return find_component_conflict(manifest.components, records)


def _load_trusted_plugin(location: str) -> None:
    require_trusted_code(location, "plugin")
    load_plugins([location])
