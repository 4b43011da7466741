"""Expanding the options into attack specs, and mapping each spec to the search that computes it."""

from dataclasses import dataclass, fields, replace

from caabench.errors import InputError, resolve_name
from caabench.evaluation.options import EvaluationOptions
from caabench.models.zoo import is_l2_model
from caabench.registry.attacks import ATTACKS, COMP_PGD_ATTACKS, CURVE, DEFAULT_ATTACKS, FINGERPRINT_SETTING
from caabench.registry.components import sort_components
from caabench.registry.settings import AttackSettings
from caabench.registry.suites import (
    Suite,
    get_suite_components,
    parse_suites,
    require_suite_components,
    split_names,
)
from caabench.storage.manifest import AttackSpec, Manifest
from caabench.storage.schema import omit_keys
from caabench.threats.chains import ThreatModel
from caabench.threats.components import Component
from caabench.threats.intervals import build_run_components, build_threat_model


@dataclass(frozen=True)
class Search:
    """The canonical form of an attack spec. Specs with equal searches share one execution."""

    attack: str
    components: tuple[str, ...]
    settings: AttackSettings

    def build_threat_model(self, manifest: Manifest) -> ThreatModel:
        return build_threat_model(self.components, manifest.intervals, self.settings.max_scale)


def plan_attacks(options: EvaluationOptions, model: object = None, data: object = None) -> list[AttackSpec]:
    """Return one attack spec for each pair of suite and attack. `model` and `data` set the default suite."""
    requested = None
    if options.attack is not None:
        requested = [resolve_name(name, ATTACKS, "attack") for name in split_names(options.attack)]
        if CURVE in requested:
            raise InputError(
                f"{CURVE} is a command, not an attack. Run `caabench curve`, or call caabench.compute_curve"
            )
    suites = _parse_suite_option(options, model, data)
    pairs = [(suite, attack) for suite in suites for attack in _select_attacks(suite, requested, options)]
    for attack in requested or ():
        if ATTACKS[attack].requires_filter and options.filter is None:
            raise InputError(f"{attack} attacks a filter. Give --filter")
        required_suite = ATTACKS[attack].required_suite
        if required_suite and all(name != attack for _, name in pairs):
            names = " or ".join([required_suite, *ATTACKS[attack].alternative_suites])
            if not pairs and options.suite is not None:
                raise InputError(f"{attack} runs only on the suite {names}")
            if options.suite is None and suites[0].name == "l2":  # --epsilon would be read in another norm
                raise InputError(
                    f"{attack} runs only on the suite {names}, but this is an l2 model. Give --suite"
                )
            # It joins the run on the run's own kind of noise, if it supports that.
            has_l2 = ATTACKS[attack].supports_suite("l2") and any(
                "l2" in suite.components for suite in suites
            )
            pairs.append((parse_suites("l2" if has_l2 else required_suite)[0], attack))
    attack_specs = [_build_attack_spec(suite, attack, options) for suite, attack in pairs]
    _reject_unused_settings(attack_specs, options)
    _build_components(attack_specs, options)
    return list({attack_spec.key: attack_spec for attack_spec in attack_specs}.values())


def plan_curves(options: EvaluationOptions, model: object = None, data: object = None) -> list[AttackSpec]:
    """Return one curve spec for each requested suite. Raise InputError if `max_scale` is too large.

    The default epsilon and the channel count depend on the inputs, so `Runner` repeats the check.
    """
    suites = _parse_suite_option(options, model, data)
    attack_specs = [_build_attack_spec(suite, CURVE, options) for suite in suites]
    components = _build_components(attack_specs, options)
    for spec in attack_specs:
        names = get_suite_components(spec.suite, channel_count=1) or spec.components
        ThreatModel((components[name] for name in names), options.max_scale)
    return list({spec.key: spec for spec in attack_specs}.values())


def restrict_to_channels(attack_specs: list[AttackSpec], channel_count: int) -> list[AttackSpec]:
    """Remove the components that do not apply to images with `channel_count` channels.

    A suite that does not apply is skipped if it is a group member, and otherwise raises InputError.
    """
    return [
        replace(spec, components=require_suite_components(spec.suite, channel_count))
        for spec in attack_specs
        if not spec.is_group_member or get_suite_components(spec.suite, channel_count)
    ]


def _parse_suite_option(options: EvaluationOptions, model: object, data: object) -> list[Suite]:
    if options.suite is None:
        return parse_suites("l2" if is_l2_model(model, data) else "full")
    return parse_suites(options.suite)


def _build_components(attack_specs: list[AttackSpec], options: EvaluationOptions) -> dict[str, Component]:
    """Validate the epsilon and the intervals before the inputs are loaded."""
    names = {name for spec in attack_specs for name in spec.components}
    return build_run_components(names, options.epsilon, options.intervals)


def _select_attacks(suite: Suite, requested: list[str] | None, options: EvaluationOptions) -> list[str]:
    if suite.compares_orders and not requested:
        return ["fixed"] if options.filter is None else ["fixed", "strong"]
    names = [name for name in requested or DEFAULT_ATTACKS if ATTACKS[name].supports_suite(suite.name)]
    return ["fixed" if suite.compares_orders and name in COMP_PGD_ATTACKS else name for name in names]


def _build_attack_spec(suite: Suite, name: str, options: EvaluationOptions) -> AttackSpec:
    settings = {setting: getattr(options, setting) for setting in ATTACKS[name].settings}
    if fingerprint := ATTACKS[name].fingerprint:
        settings[FINGERPRINT_SETTING] = fingerprint
    is_filter_aware = ATTACKS[name].is_filter_aware and options.filter is not None
    return AttackSpec(
        suite.name,
        name,
        list(suite.components),
        ATTACKS[name].revision,
        settings,
        is_filter_aware=is_filter_aware,
        is_group_member=suite.is_group_member,
    )


def _reject_unused_settings(attack_specs: list[AttackSpec], options: EvaluationOptions) -> None:
    """Reject a non-default setting that no attack uses, since the user would assume that it applied."""
    for field in fields(AttackSettings):
        if getattr(options, field.name) != field.default and all(
            field.name not in spec.settings for spec in attack_specs
        ):
            attack_names = ", ".join(
                name for name, attack in ATTACKS.items() if field.name in attack.settings and name != CURVE
            )
            raise InputError(
                f"--{field.name.replace('_', '-')} applies only to these attacks: {attack_names}"
            )


def get_search(attack_spec: AttackSpec) -> Search:
    settings = AttackSettings(**omit_keys(attack_spec.settings, FINGERPRINT_SETTING))
    if (
        len(attack_spec.components) == 1 and attack_spec.attack in COMP_PGD_ATTACKS
    ):  # one component has only one order
        return Search("fixed", tuple(attack_spec.components), replace(settings, rounds=1))
    if ATTACKS[attack_spec.attack].preserves_order:
        return Search(attack_spec.attack, tuple(attack_spec.components), settings)
    return Search(attack_spec.attack, sort_components(attack_spec.components), settings)
