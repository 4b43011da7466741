"""How robust is an image classifier to several perturbations at once?"""

from importlib import import_module
from typing import TYPE_CHECKING

from caabench.errors import DivergedError, InputError, ResultWarning

if TYPE_CHECKING:
    from caabench.analysis.report import Report
    from caabench.attacks.custom.registration import register_attack
    from caabench.evaluation.api import Outcome, attack, evaluate
    from caabench.evaluation.curve_api import CurveResult, compute_curve
    from caabench.evaluation.interruption import Interrupted
    from caabench.evaluation.verification import verify
    from caabench.filters.filter import ABSTAIN, Filter, Guarded
    from caabench.filters.filter_file import load_filter
    from caabench.models.color_invariance import ColorInvariant
    from caabench.runtime.progress import Progress
    from caabench.threats.components import Component
    from caabench.threats.registration import register_component
    from caabench.training.command import Trained
    from caabench.training.composite_attack import CompositeAttack
    from caabench.training.filter_api import train_filter
    from caabench.training.gat_api import train_gat

__version__ = "0.2.0"
__all__ = [
    "ABSTAIN",
    "ColorInvariant",
    "Component",
    "CompositeAttack",
    "CurveResult",
    "DivergedError",
    "Filter",
    "Guarded",
    "InputError",
    "Interrupted",
    "Outcome",
    "Progress",
    "Report",
    "ResultWarning",
    "Trained",
    "attack",
    "compute_curve",
    "evaluate",
    "load_filter",
    "register_attack",
    "register_component",
    "train_filter",
    "train_gat",
    "verify",
]

# Imported on first use: torch takes seconds to load, and `caabench --help` should not wait for it.
_MODULE_BY_NAME = {
    "Interrupted": "evaluation.interruption",
    "Outcome": "evaluation.api",
    "attack": "evaluation.api",
    "evaluate": "evaluation.api",
    "CurveResult": "evaluation.curve_api",
    "compute_curve": "evaluation.curve_api",
    "Progress": "runtime.progress",
    "verify": "evaluation.verification",
    "Report": "analysis.report",
    "Trained": "training.command",
    "CompositeAttack": "training.composite_attack",
    "register_attack": "attacks.custom.registration",
    "Component": "threats.components",
    "register_component": "threats.registration",
    "train_gat": "training.gat_api",
    "train_filter": "training.filter_api",
    "ColorInvariant": "models.color_invariance",
    "ABSTAIN": "filters.filter",
    "Filter": "filters.filter",
    "Guarded": "filters.filter",
    "load_filter": "filters.filter_file",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'caabench' has no attribute {name!r}")
        return getattr(import_module(f"caabench.{_MODULE_BY_NAME[name]}"), name)
