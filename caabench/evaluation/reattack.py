"""Repeating the attacks on a sample of the outcomes that are recorded as robust, or robust below a scale."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import scipy  # loads scipy.special on first use

from caabench.engine.search_model import SearchModel
from caabench.evaluation.assignments import split_into_chunks
from caabench.evaluation.plan import Search, get_search
from caabench.evaluation.records import classify_clean_images
from caabench.evaluation.runner import run_search, split_on_memory_error
from caabench.evaluation.staleness import RunComparison
from caabench.registry.attacks import ATTACKS, CURVE, FINGERPRINT_SETTING
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import BoolArray
from caabench.storage.integrity import ROW_KEY
from caabench.storage.manifest import AttackSpec
from caabench.storage.run_index import FIRST_INDEXED_FORMAT
from caabench.threats.scaling import measure_scales

FALSE_ALARM_PROBABILITY = 1e-4
"""The maximum probability that a valid run fails the check, if the flip rates below hold."""
# Flip rates: upper bounds on the probability that a search fails on a correctly classified image, and that
# repeating the search succeeds.
SAME_ARITHMETIC_FLIP_RATE = 0.005
OTHER_ARITHMETIC_FLIP_RATE = 0.03
INDEPENDENT_FLIP_RATE = 0.25  # the maximum of p(1 - p), which holds for any search

_MAX_SCALE_RATIO = 0.75
"""A curve's witness flips if repeating the search finds one below this multiple of its scale."""

_RUN_SAMPLE_SIZE, _MIN_SPEC_SAMPLE_SIZE, _MAX_SPEC_SAMPLE_SIZE = 512, 16, 64
_SPEC_PASS_BUDGET = 12_800
_MAX_SCREENED_IMAGES = 24


@dataclass(frozen=True)
class _Claim:
    """The wording for one kind of outcome that a repeated search can contradict."""

    outcomes: str
    images: str
    flip: str


_ROBUST = _Claim("robust outcomes", "images that are recorded as robust", "break")
_MINIMAL = _Claim(
    "minimal scales", "images with a recorded minimal scale", f"fall by over {1 - _MAX_SCALE_RATIO:.0%}"
)


def compute_p_value(
    broken_count: int, sample_size: int, survivor_count: int, correct_count: int, flip_rate: float
) -> float:
    """Bound the probability that an unaltered attack spec has `broken_count` or more flips in its sample.

    `survivor_count` of the `correct_count` correctly classified images are recorded as robust. `flip_rate`
    applies to `correct_count`, because when few images are robust, many of those are robust by chance.
    """
    if not broken_count:
        return 1.0
    probability = flip_rate * sample_size / survivor_count
    return float(scipy.special.bdtrc(broken_count - 1, correct_count, probability))


class RobustSampleCheck:
    """Fails an attack spec if repeating it succeeds on more robust images than numerical noise explains."""

    def __init__(self, comparison: RunComparison) -> None:
        self._comparison, self._inputs, self._manifest = comparison, comparison.inputs, comparison.manifest
        self._search_model = SearchModel(
            self._inputs.classifier, self._inputs.sample, optimize=self._manifest.precision == "auto"
        )
        self.failures: list[str] = []
        self.notes: list[str] = []
        self._attacked_counts: Counter[_Claim] = Counter()
        self._flip_counts: Counter[_Claim] = Counter()

    def check_outcomes(self, outcomes: pd.DataFrame) -> None:
        """Attack a sample for each attack spec, and append the results to `failures` and `notes`."""
        correct = outcomes[outcomes.clean_prediction == outcomes.label].sort_values(ROW_KEY)
        # With a filter, an image also counts as robust if the filter accepts it but no witness of it.
        is_protected = (correct.clean_excess < 0) & ~(correct.witness_excess < 0)
        is_survivor = correct.robust | is_protected
        # A witness below `flip_scale` contradicts the row. NaN for a witness that has no scale.
        correct = correct.assign(
            is_survivor=is_survivor, flip_scale=(_MAX_SCALE_RATIO * correct.scale).mask(is_survivor, np.inf)
        )
        for attack_spec in self._manifest.all_attack_specs:
            rows = correct[(correct.suite == attack_spec.suite) & (correct.attack == attack_spec.attack)]
            if rows.flip_scale.notna().any() and (search := self._select_search(attack_spec)):
                for claim, mask in ((_ROBUST, rows.is_survivor), (_MINIMAL, np.isfinite(rows.flip_scale))):
                    if mask.any():
                        self._check_claim(attack_spec, search, claim, rows[mask], len(rows))
        self.notes += [
            f"{self._flip_counts[claim]:,} of {count:,} sampled {claim.outcomes} "
            f"{claim.flip} when attacked again."
            for claim, count in self._attacked_counts.items()
        ]

    def _select_search(self, attack_spec: AttackSpec) -> Search | None:
        """Return the search to repeat: the recorded one, `random` if its own search has changed, or None."""
        name, attack = " ".join(attack_spec.key), ATTACKS.get(attack_spec.attack)
        fingerprint = attack_spec.settings.get(FINGERPRINT_SETTING)
        is_built_in = attack is not None and attack.fingerprint is None
        if fingerprint and not is_built_in and (attack is None or attack.fingerprint != fingerprint):
            self.notes.append(
                f"{name} is not repeated, since that attack is not registered with the recorded code. "
                "Its witnesses are replayed."
            )
            return None
        if attack is None or not 1 <= attack_spec.revision <= attack.revision:
            self.failures.append(
                f"{name}: this caabench has no revision {attack_spec.revision} of that attack to repeat"
            )
            return None
        is_older = attack_spec.revision < attack.revision
        if attack_spec.attack in ("strong", CURVE) and (is_older or self._has_other_gradients()):
            self.notes.append(
                f"{name} was recorded with an older search or other gradients, so the weaker attack "
                "`random` is repeated instead. Evaluate again for the current result."
            )
            settings = AttackSettings(max_scale=attack_spec.max_scale)
            return replace(get_search(attack_spec), attack="random", settings=settings)
        if is_older:
            self.notes.append(f"{name} is not repeated: its revision {attack_spec.revision} is obsolete.")
            return None
        return get_search(attack_spec)

    def _has_other_gradients(self) -> bool:
        is_legacy_format = any(
            request.format < FIRST_INDEXED_FORMAT for request in self._comparison.index.requests
        )
        has_other_surrogate = self._manifest.surrogate_gradient != self._search_model.surrogate_name
        return has_other_surrogate or (is_legacy_format and self._search_model.masks_gradients)

    def _get_flip_rate(self, attack_spec: AttackSpec, search: Search) -> float:
        # A registered attack's random numbers may depend on the batch.
        if self._inputs.classifier.is_random or ATTACKS[search.attack].fingerprint:
            return INDEPENDENT_FLIP_RATE
        optimizations = [*self._search_model.optimizations, *self._manifest.environment["shortcuts"]]
        is_same_arithmetic = (
            self._comparison.is_same_backend
            and search == get_search(attack_spec)
            and search.attack != "autoattack"  # its random numbers depend on the batch
            and not any("float16" in optimization for optimization in optimizations)
            and (self._inputs.detector is None or self._manifest.precision == "float32")
            and not self._search_model.masks_gradients
        )
        return SAME_ARITHMETIC_FLIP_RATE if is_same_arithmetic else OTHER_ARITHMETIC_FLIP_RATE

    def _check_claim(
        self, attack_spec: AttackSpec, search: Search, claim: _Claim, rows: pd.DataFrame, correct_count: int
    ) -> None:
        test_count = sum(2 if spec.is_curve else 1 for spec in self._manifest.all_attack_specs)
        sample_size = min(max(_RUN_SAMPLE_SIZE // test_count, _MIN_SPEC_SAMPLE_SIZE), _MAX_SPEC_SAMPLE_SIZE)
        # Seeded by the stored rows, so that altering one changes the sample.
        digest = hashlib.sha256(rows[["seed", "image"]].to_numpy().tobytes()).digest()
        sample = rows.iloc[np.random.default_rng(list(digest)).permutation(len(rows))[:sample_size]]
        attacked = self._fit_budget(search, sample)
        broken_ids = attacked.image[self._attack_rows(search, attacked)].tolist()
        self._attacked_counts[claim] += len(sample)
        self._flip_counts[claim] += len(broken_ids)
        flip_rate = self._get_flip_rate(attack_spec, search)
        p_value = compute_p_value(len(broken_ids), len(sample), len(rows), correct_count, flip_rate)
        if p_value < FALSE_ALARM_PROBABILITY / test_count:
            self.failures.append(
                f"{' '.join(attack_spec.key)}: {len(broken_ids)} of {len(sample)} sampled {claim.images} "
                f"{claim.flip} when attacked again, such as image {min(broken_ids)} (p = {p_value:.1g})"
            )

    def _fit_budget(self, search: Search, sample: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `sample` to attack with `search`.

        If `sample` exceeds `_SPEC_PASS_BUDGET`, return up to `_MAX_SCREENED_IMAGES` rows on which a quick
        search succeeds, and as many other rows as the budget allows.
        """
        threat = search.build_threat_model(self._manifest)
        row_count = int(_SPEC_PASS_BUDGET / ATTACKS[search.attack].typical_passes(threat, search.settings))
        if row_count >= len(sample):
            return sample
        screening = replace(
            search,
            attack=CURVE if search.attack == CURVE else "strong",
            settings=AttackSettings(effort="quick", max_scale=search.settings.max_scale),
        )
        is_broken = self._attack_rows(screening, sample)
        return pd.concat([sample[is_broken][:_MAX_SCREENED_IMAGES], sample[~is_broken][: max(row_count, 1)]])

    def _attack_rows(self, search: Search, rows: pd.DataFrame) -> BoolArray:
        """Return a mask of the `rows` for which `search` finds a witness below their `flip_scale`."""
        inputs, threat = self._inputs, search.build_threat_model(self._manifest)
        attack = partial(
            run_search,
            self._search_model,
            inputs.detector,
            search,
            threat,
            allows_surrogate=self._manifest.surrogate_gradient is not None,
        )
        scales_by_key = {}
        for seed, group in rows.groupby("seed"):
            for image_ids in split_into_chunks(group.image.to_numpy(copy=True), _MAX_SPEC_SAMPLE_SIZE, 1):
                chunk = classify_clean_images(inputs, image_ids, inputs.dataset.load(image_ids))
                for _, state, _ in split_on_memory_error(
                    partial(attack, int(seed), chunk), np.arange(len(image_ids)), inputs.classifier
                ):
                    scales = measure_scales(threat, state.witnesses[state.is_successful])
                    for image_id, scale in zip(state.image_ids[state.is_successful], scales, strict=True):
                        scales_by_key[seed, image_id] = scale
        new_scales = [scales_by_key.get(key, np.inf) for key in zip(rows.seed, rows.image, strict=True)]
        return np.asarray(new_scales < rows.flip_scale.to_numpy())
