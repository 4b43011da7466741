"""Builds the reports of finished and unfinished runs, and selects the outcomes that each covers."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from caabench.analysis.curves import build_curves, is_curve_report
from caabench.analysis.report import Report
from caabench.errors import InputError
from caabench.storage.integrity import describe_scope
from caabench.storage.manifest import Manifest, to_ranges
from caabench.storage.run_directory import RunDirectory
from caabench.storage.run_index import Request, find_incomplete_specs, find_widest_requests


def read_report(directory: RunDirectory) -> Report:
    """Build the report of `caabench evaluate`, or that of `caabench curve` if the run has only curves."""
    return read_reports(directory)[0]


def read_curve_report(directory: RunDirectory) -> Report:
    """Build the report of `caabench curve`. Raise InputError if the run has no finished curve."""
    if not is_curve_report(report := read_reports(directory)[-1]):
        raise InputError(f"{directory.path} has no finished curve. Run `caabench curve` on its model")
    return report


def read_reports(directory: RunDirectory) -> list[Report]:
    """Build the report of `caabench evaluate` and then that of `caabench curve`, where the run has them.

    Each is on its command's largest request, with every attack that covers those images and seeds.
    """
    manifest, index, outcomes = directory.read_finished_run()
    return [
        Report(scope, outcomes, directory.path) for scope in select_scopes(manifest, index.requests, outcomes)
    ]


def read_largest_reports(directory: RunDirectory, *, selects_curves: bool = False) -> list[Report]:
    """Build one report per attack spec, each on the largest image set that the spec was run on.

    The specs are those of `caabench curve` with `selects_curves`, and otherwise those of `caabench evaluate`.
    """
    manifest, _, outcomes = directory.read_finished_run()
    return [
        Report(request.restrict_manifest(manifest), outcomes, directory.path)
        for request in find_widest_requests(_select_command(manifest, selects_curves), outcomes)
    ]


def select_scopes(manifest: Manifest, requests: list[Request], outcomes: pd.DataFrame) -> list[Manifest]:
    """Restrict `manifest` to the largest complete request of `evaluate`, and to that of `curve`.

    The two never share a report, since their threat models may differ in scale.
    """
    # Later requests win ties. A repeated request keeps its old position, so append the latest one again.
    requests = [*requests, Request.from_manifest(manifest, is_finished=True)]
    attack_scope, curve_scope = (
        _select_scope(_select_command(manifest, is_curve), requests, outcomes) for is_curve in (False, True)
    )
    if attack_scope and curve_scope:
        curve_notes = _describe_curve_witnesses(attack_scope, curve_scope, outcomes)
        attack_scope = replace(attack_scope, notes=[*attack_scope.notes, *curve_notes])
    return [scope for scope in (attack_scope, curve_scope) if scope]


def _describe_curve_witnesses(
    scope: Manifest, curve_scope: Manifest, outcomes: pd.DataFrame
) -> Iterator[str]:
    """Describe the images that the attacks of `scope` leave robust, but a curve breaks within scale 1."""
    combined = replace(
        scope,
        attack_specs=[*scope.attack_specs, *curve_scope.attack_specs],
        seeds=[*scope.seeds, *curve_scope.seeds],
    )
    rows = pd.concat([scope.select_outcomes(outcomes), curve_scope.select_outcomes(outcomes)])
    is_robust_with_curves = Report(combined, rows).behind_filter.robust_in_worst_case
    for suite, is_robust in Report(scope, outcomes).behind_filter.robust_in_worst_case.items():
        if count := (is_robust & ~is_robust_with_curves[suite]).sum():
            yield (
                f"Witnesses of `caabench curve` are left out of these figures. Within scale 1, they break "
                f"{count:,} of the images that the worst case on {suite} counts as robust."
            )


def _select_command(manifest: Manifest, is_curve: bool) -> Manifest:
    specs = [spec for spec in manifest.all_attack_specs if spec.is_curve == is_curve]
    return replace(manifest, attack_specs=specs, earlier_attack_specs=[])


def _select_scope(manifest: Manifest, requests: list[Request], outcomes: pd.DataFrame) -> Manifest | None:
    """Restrict `manifest` to the largest complete request, with every attack spec that covers it.

    The outcomes that this excludes are described in the notes of the result.
    """
    scopes = [
        replace(
            requested,
            attack_specs=[spec for spec in manifest.all_attack_specs if spec in covering],
            earlier_attack_specs=[],
        )
        for requested in (request.restrict_manifest(manifest) for request in requests)
        if requested.attack_specs
        and not find_incomplete_specs(requested, outcomes)
        and (covering := requested.get_complete_specs(outcomes))
    ]
    if not scopes:
        return None
    selected = scopes[0]
    for scope in scopes[1:]:
        if _is_superseded(selected, scope):
            selected = scope
    notes = _describe_excluded_rows(manifest, Report(selected, outcomes), outcomes)
    return replace(selected, notes=[*manifest.notes, *notes])


def _is_superseded(earlier: Manifest, later: Manifest) -> bool:
    """Return whether `later` has more images, or as many with no fewer seeds and all the same attacks."""
    if len(later.image_ids) != len(earlier.image_ids):
        return len(later.image_ids) > len(earlier.image_ids)
    return len(later.seeds) >= len(earlier.seeds) and all(
        spec in later.attack_specs for spec in earlier.attack_specs
    )


def _describe_excluded_rows(manifest: Manifest, report: Report, outcomes: pd.DataFrame) -> Iterator[str]:
    excluded = outcomes.drop(index=report.manifest.select_outcomes(outcomes).index)
    requests = find_widest_requests(manifest, excluded)
    for request in requests:
        excluded_report = Report(request.restrict_manifest(manifest), excluded)
        (result,) = excluded_report.results
        curves = build_curves(excluded_report)
        figure = (
            f"an area of {curves[0].area:.1%}"
            if curves
            else f"a robust accuracy of {result.robust_accuracy:.1%}"
        )
        note = (
            f"{result.suite} {result.attack} has {figure} on "
            f"{describe_scope(excluded_report.manifest)}, from another command. Those outcomes are left "
            f"out of these figures, which are on {describe_scope(report.manifest)}."
        )
        if not curves and (is_robust := report.robust_in_worst_case.get(result.suite)) is not None:
            adversarial_ids = excluded_report.outcomes.image[~excluded_report.outcomes.robust]
            if count := report.by_image.image[is_robust].isin(adversarial_ids).sum():
                note += f" They break {count:,} of the images that the worst case counts as robust."
        yield note
    for spec in manifest.all_attack_specs:
        if spec not in report.manifest.attack_specs and all(
            list(spec.key) not in r.attack_specs for r in requests
        ):
            yield f"{' '.join(spec.key)}, from an interrupted command, has no outcomes and is left out."


def build_partial_report(manifest: Manifest, outcomes: pd.DataFrame, directory: Path | None) -> Report | None:
    """Report on the attacks and seeds that have started, and the images that all of them have completed.

    Returns None if there is no such image.
    """
    image_sets = (
        manifest.select_outcomes(outcomes).groupby(["suite", "attack", "seed"]).image.agg(frozenset).to_dict()
    )
    attack_specs = [spec for spec in manifest.attack_specs if (*spec.key, manifest.seeds[0]) in image_sets]
    if not attack_specs:
        return None
    seeds = [seed for seed in manifest.seeds if all((*spec.key, seed) in image_sets for spec in attack_specs)]
    common_ids = frozenset.intersection(
        *(image_sets[*spec.key, seed] for spec in attack_specs for seed in seeds)
    )
    if not common_ids:
        return None
    note = f"PARTIAL: {len(common_ids):,} of {len(manifest.image_ids):,} images"
    if len(seeds) < len(manifest.seeds):
        note += f", and {len(seeds)} of {len(manifest.seeds)} seeds"
    if not_started := [" ".join(spec.key) for spec in manifest.attack_specs if spec not in attack_specs]:
        effect = "It" if attack_specs[0].is_curve else "The worst case may be far too high, as it"
        note += f". {effect} lacks {', '.join(not_started)}"
    restricted = replace(
        manifest,
        attack_specs=attack_specs,
        seeds=seeds,
        image_ranges=to_ranges(np.array(list(common_ids))),
        notes=[f"{note}.", *manifest.notes],
    )
    return Report(restricted, outcomes, directory, is_partial=True)
