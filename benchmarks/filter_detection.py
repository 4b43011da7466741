"""Measure filters' LD Rate under the attacks that ignore the filter.

These attacks' final images do not depend on the filter, so they are computed once and kept in --cache.
"""

import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from common import create_parser
from torch import Tensor

from caabench.engine.attack_state import AttackState
from caabench.engine.query_engine import QueryEngine
from caabench.engine.search_model import SearchModel
from caabench.filters.filter_file import load_filter
from caabench.inputs.loading import ModelAndData, load_inputs
from caabench.inputs.options import InputOptions
from caabench.registry.attacks import ATTACKS
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import IntArray
from caabench.threats.chains import Chains, ThreatModel
from caabench.threats.components import Linf
from caabench.threats.intervals import parse_epsilon

CHUNK_SIZE = 50


class FirstRunFinished(Exception):
    pass


class FirstRunEngine(QueryEngine):
    """Stops an attack after its first run, whose last iterates are the final images."""

    records_witnesses = False

    def finish_run(self, chains: Chains) -> None:
        self.final_images = self.state.threat.apply(self.state.images, chains, exact=True)
        raise FirstRunFinished


def compute_final_images(
    inputs: ModelAndData, search_model: SearchModel, attack: str, ids: IntArray
) -> Tensor:
    """Return the final images of `evaluate` at seed 0."""
    epsilon = parse_epsilon(inputs.default_epsilon)
    images, seed = inputs.dataset.load(ids).to(inputs.sample.device), (0, zlib.crc32(attack.encode()))
    threat = ThreatModel([Linf(-epsilon, epsilon)])
    engine = FirstRunEngine(
        search_model, AttackState(threat, images, inputs.labels[ids], ids, seed, early_stop=False)
    )
    with suppress(FirstRunFinished):
        ATTACKS[attack].run(engine, AttackSettings())
    return engine.final_images.cpu()


def load_final_images(
    inputs: ModelAndData, search_model: SearchModel, attack: str, ids: IntArray, cache: Path
) -> Tensor:
    chunks = []
    for chunk_ids in np.split(ids, range(CHUNK_SIZE, len(ids), CHUNK_SIZE)):
        path = cache / f"{attack}-{ATTACKS[attack].revision}-{chunk_ids[0]}-{chunk_ids[-1]}.pt"
        if not path.exists():
            torch.save(compute_final_images(inputs, search_model, attack, chunk_ids), path)
        chunks.append(torch.load(path))
    return torch.cat(chunks)


def main() -> None:
    argument_parser = create_parser(__doc__, limit=1000)
    argument_parser.add_argument("--attack", default="pgd,cw,bim")
    argument_parser.add_argument("--filter", nargs="*", default=["cifar10"], help="discriminators")
    argument_parser.add_argument("--cache", type=Path, required=True, help="one for each model and data set")
    arguments = argument_parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    with load_inputs(arguments.model, arguments.data, InputOptions()) as inputs:
        ids = inputs.dataset.select(arguments.offset, arguments.limit)
        search_model = SearchModel(inputs.classifier, inputs.sample, optimize=True).with_best_gradient
        images_by_attack = {"clean": inputs.dataset.load(ids)} | {
            attack: load_final_images(inputs, search_model, attack, ids, arguments.cache)
            for attack in arguments.attack.split(",")
        }
    print(f"LD Rate in %: {inputs.model.name}, {len(ids)} images\n")
    print(f"| filter | {' | '.join(images_by_attack)} |\n|:--|{'--:|' * len(images_by_attack)}")
    for detector in map(load_filter, arguments.filter):
        with torch.no_grad():
            rates = [
                (torch.cat([*map(detector.scorer, images.split(CHUNK_SIZE))]).double() >= detector.threshold)
                .double()
                .mean()
                for images in images_by_attack.values()
            ]
        print(f"| {detector.name} | {' | '.join(f'{100 * rate:.1f}' for rate in rates)} |")


if __name__ == "__main__":
    main()
