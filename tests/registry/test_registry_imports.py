import subprocess
import sys

import pytest

from caabench.registry.attacks import ATTACKS
from caabench.registry.settings import AttackSettings
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_components

IMPORT_REGISTRY = """
import importlib, pkgutil, sys
import caabench.registry
for module in pkgutil.iter_modules(caabench.registry.__path__, "caabench.registry."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_registry_does_not_import_torch():
    modules = subprocess.check_output([sys.executable, "-c", IMPORT_REGISTRY], text=True).split()
    assert "caabench.registry.attacks" in modules
    assert "torch" not in modules


@pytest.mark.parametrize("name", ATTACKS)
def test_attack_entry_points_resolve(name):
    threat = ThreatModel([build_components(8 / 255, {})["linf"]])
    assert ATTACKS[name].typical_passes(threat, AttackSettings()) > 0
    # An unresolvable entry point would raise ImportError or AttributeError instead.
    with pytest.raises(TypeError, match="'engine' and 'settings'"):
        ATTACKS[name].run()
