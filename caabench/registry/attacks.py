"""Metadata and revision of each attack. An implementation is imported when it is first called."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from caabench.registry.settings import (
    AUTOATTACK_PASSES,
    DEEPFOOL_STEPS,
    SIGN_ASCENT_STEPS,
    SQUARE_QUERIES,
    AttackSettings,
)


def _describe_no_departure(classifier: Any) -> None:
    return None


@dataclass(frozen=True)
class Attack:
    """The declaration of one attack. The `Any` arguments are types of layers that import torch."""

    summary: str
    run: Callable[[Any, AttackSettings], None]
    """Attacks the images of a QueryEngine, whose state records the results."""
    typical_passes: Callable[[Any, AttackSettings], float]
    """Estimates the passes per robust image for a ThreatModel. Sets the time forecast and the chunk size."""
    settings: tuple[str, ...]
    """The fields of AttackSettings that the attack reads."""
    preserves_order: bool = False
    """Whether it applies the components in the suite's order."""
    uses_surrogate: bool = True
    """Whether it uses a surrogate gradient if the model masks its gradient."""
    required_suite: str | None = None
    """The suite that it runs on by default, or None if it supports all."""
    alternative_suites: tuple[str, ...] = ()
    """The suites that it supports besides `required_suite`."""
    supports_targets: bool = True
    """Whether it can search for a given target class."""
    is_filter_aware: bool = False
    """Whether it also optimizes against the filter, if there is one."""
    requires_filter: bool = False
    runs_all_steps: bool = False
    """Whether its first run disables early stopping if there is a filter, as LD Rate needs final iterates."""
    departure: Callable[[Any], str | None] = _describe_no_departure
    """Describes how the attack deviates from its published form for a Classifier, if it does."""
    revision: int = 1
    """Increment when a change alters the attack's results, so that old and new results are never mixed."""
    fingerprint: str | None = None
    """For an attack from `register_attack`, a digest of its code or images. None for a built-in one."""

    def supports_suite(self, suite_name: str) -> bool:
        return self.required_suite in (None, suite_name) or suite_name in self.alternative_suites


def _import_lazily(entry_point: str) -> Callable[..., Any]:
    """Return a proxy for `entry_point`, which is `module:attribute` relative to `caabench.attacks`."""
    return lambda *arguments: resolve_name(f"caabench.attacks.{entry_point}")(*arguments)


def _define_composite_attack(summary: str, variant: str, *, preserves_order: bool = False) -> Attack:
    return Attack(
        summary,
        _import_lazily(f"composite.attack:{variant}.run"),
        _import_lazily(f"composite.attack:{variant}.estimate_passes"),
        ("steps", "rounds", "restarts", "early_stop"),
        preserves_order=preserves_order,
    )


def _define_linf_attack(
    summary: str,
    entry_point: str,
    steps: int,
    passes_per_step: int = 1,
    revision: int = 1,
    *,
    supports_targets: bool = True,
) -> Attack:
    """Declare an attack on the suite `linf` that typically takes `steps` steps."""
    return Attack(
        summary,
        _import_lazily(f"linf.{entry_point}"),
        lambda threat, settings: (settings.steps or steps) * passes_per_step,
        ("steps",),
        required_suite="linf",
        supports_targets=supports_targets,
        runs_all_steps=True,
        revision=revision,
    )


def _define_adaptive_attack(summary: str, variant: str) -> Attack:
    return Attack(
        f"with a filter: {summary}",
        _import_lazily(f"linf.adaptive:{variant}.run"),
        _import_lazily(f"linf.adaptive:{variant}.estimate_passes"),
        ("steps", "effort"),
        required_suite="linf",
        is_filter_aware=True,
        requires_filter=True,
        supports_targets=False,
        runs_all_steps=True,
    )


FINGERPRINT_SETTING = "fingerprint"
"""The key of `Attack.fingerprint` in the stored settings of a registered attack."""
CURVE = "curve"
ATTACKS = {
    "random": _define_composite_attack("Comp-PGD, one round in a shuffled order", "RANDOM"),
    "scheduled": _define_composite_attack("Comp-PGD, five rounds in learnt orders", "SCHEDULED"),
    "fixed": _define_composite_attack(
        "Comp-PGD, one round in the suite's order", "FIXED", preserves_order=True
    ),
    "joint": _define_composite_attack("Ensemble-PGD: all parameters at once, shuffled order", "JOINT"),
    "grid": Attack(
        "every point of a grid over the scalars",
        _import_lazily("composite.grid:run_grid_attack"),
        _import_lazily("composite.grid:count_grid_points"),
        ("steps", "grid_points", "early_stop"),
        preserves_order=True,
    ),
    "strong": Attack(
        "caabench's own search: the lowest figure, for the least work",
        _import_lazily("strong.attack:run_strong_attack"),
        lambda threat, settings: {"quick": 20, "standard": 60, "thorough": 1000}[settings.effort],
        settings=("effort",),
        is_filter_aware=True,
        revision=2,
    ),
    CURVE: Attack(
        "each image's smallest witness, for `caabench curve`",
        _import_lazily("minimal_scale:run_curve_attack"),
        lambda threat, settings: {"quick": 50, "standard": 100, "thorough": 1000}[settings.effort],
        settings=("effort", "max_scale"),
        is_filter_aware=True,
    ),
    "autoattack": Attack(
        "standard AutoAttack, on the suites linf and l2 only",
        _import_lazily("autoattack:run_autoattack"),
        lambda threat, settings: AUTOATTACK_PASSES,
        settings=(),
        required_suite="linf",
        alternative_suites=("l2",),
        supports_targets=False,
        uses_surrogate=False,
        departure=_import_lazily("autoattack:describe_deviation"),
    ),
    "pgd": _define_linf_attack(
        "PGD on the noise, from ten random starts", "sign_ascent:run_pgd", SIGN_ASCENT_STEPS, 10, revision=2
    ),
    "cw": _define_linf_attack(
        "PGD on Carlini and Wagner's loss", "sign_ascent:run_cw", SIGN_ASCENT_STEPS, revision=2
    ),
    "bim": _define_linf_attack("PGD from the clean image", "sign_ascent:run_bim", SIGN_ASCENT_STEPS),
    "mifgsm": _define_linf_attack("BIM with momentum", "sign_ascent:run_mifgsm", SIGN_ASCENT_STEPS),
    "deepfool": _define_linf_attack(
        "steps to the nearest boundary", "classics:run_deepfool", DEEPFOOL_STEPS, 5, supports_targets=False
    ),
    "jsma": _define_linf_attack(
        "the most salient pixels, one a step", "classics:run_jsma", 100, supports_targets=False
    ),
    "square": _define_linf_attack(
        "random squares, without gradients", "classics:run_square_attack", SQUARE_QUERIES
    ),
    "f-prior": _define_adaptive_attack("fool the model, then hide", "F_PRIOR"),
    "g-prior": _define_adaptive_attack("stay hidden, then fool the model", "G_PRIOR"),
    "margin": _define_adaptive_attack("g-prior with a smooth switch", "MARGIN"),
    "penalty": _define_adaptive_attack("a weighted sum of both goals", "PENALTY"),
    "orthogonal": _define_adaptive_attack("each goal at right angles to the other", "ORTHOGONAL"),
}
DEFAULT_ATTACKS = ("random", "scheduled", "strong")
COMP_PGD_ATTACKS = ("random", "scheduled", "fixed")
