"""Resolves and loads published models: RobustBench's and those of Hsiung et al. (2023)."""

import os
from dataclasses import dataclass
from pathlib import Path

from caabench.data.dataset import Resize
from caabench.errors import InputError, resolve_name, wrap_input_errors
from caabench.models.architectures import load_architecture
from caabench.models.checkpoints import read_checkpoint, read_downloaded_file
from caabench.models.model import Model
from caabench.models.paper_baselines import BASELINES
from caabench.models.robustbench_adapter import (
    build_zoo_network,
    import_robustbench,
    load_zoo_network,
    require_robustbench,
    suppress_build_side_effects,
)
from caabench.registry.benchmarks import BENCHMARKS
from caabench.runtime import downloads
from caabench.storage.leaderboard_file import get_published_clean_accuracy, list_robustbench_ids

PAPER_NAMES = {
    "cifar10": {
        "Madry": "Engstrom2019Robustness",
        "Trades": "Zhang2019Theoretically",
        "AWP": "Wu2020Adversarial",
        "FAT": "Zhang2020Attacks",
        "Normal": "Standard",
        "GAT-f": "GAT-f_ResNet-50",
        "GAT-fs": "GAT-fs_ResNet-50",
    },
    "imagenet": {
        "Madry": "Engstrom2019Robustness",
        "Fast-AT": "Wong2020Fast",
        "Normal": "Standard_R50",
        "GAT-f": "GAT-f_ResNet-50",
    },
    "svhn": {name: f"{name}_WRN-34-10" for name in ("Normal", "Trades", "GAT-f", "GAT-fs")},
}
_COMPOSITE = "composite"  # the `ZooEntry.threat` of the checkpoints of Hsiung et al. (2023)
_COMPOSITE_DRIVE_IDS = {
    ("cifar10", "GAT-f_ResNet-50"): "1mRkSYN8WVUkBHDUSCnjt8tHvZIFaNWg-",
    ("cifar10", "GAT-fs_ResNet-50"): "1-CNguIejKc3Mm8D0lMYHIciYBWCZbQvf",
    ("cifar10", "GAT-f_WRN-34-10"): "1iJXdbzvNbBsTuCOtxzjtWSPUBfWOnQ01",
    ("cifar10", "GAT-fs_WRN-34-10"): "19iy_r1jLbA7ldqSJSo4Ulk2w6U5w85JF",
    ("imagenet", "GAT-f_ResNet-50"): "1vwvjaonPeeyYMEdiIG3KEGE51DkwoXdW",
    ("svhn", "GAT-f_WRN-34-10"): "16XORUNOrUZCkB17VoqqXT79fikTnmYPz",
    ("svhn", "GAT-fs_WRN-34-10"): "1JArjUhbxr7HCJ-O-viseL3mwPVB6ic_f",
    ("svhn", "Normal_WRN-34-10"): "1aPIw6sqjpI5x1fbIKdcUa9o-lBNz5gg_",
    ("svhn", "Trades_WRN-34-10"): "1O1lui_3y3540bPKGSxCaV5afBdfgARgD",
}


@dataclass(frozen=True)
class ZooEntry:
    dataset: str
    threat: str
    id: str

    def __str__(self) -> str:
        return f"{self.dataset}/{self.threat}/{self.id}"

    @property
    def paper_name(self) -> str | None:
        names = PAPER_NAMES.get(self.dataset, {}) if self.threat in ("Linf", _COMPOSITE) else {}
        return next((name for name, id_ in names.items() if id_ == self.id), None)

    @property
    def needs_extra(self) -> bool:
        return self.threat != _COMPOSITE and str(self) not in BASELINES

    @property
    def clean_accuracy(self) -> float | None:
        return get_published_clean_accuracy(str(self))


def list_entries() -> list[ZooEntry]:
    """List all entries, with the defaults (CIFAR-10, Linf) first."""
    zoo_entries = [ZooEntry(*zoo_id.split("/")) for zoo_id in list_robustbench_ids()]
    zoo_entries += [ZooEntry(dataset, _COMPOSITE, id_) for dataset, id_ in _COMPOSITE_DRIVE_IDS]
    return sorted(zoo_entries, key=lambda entry: (entry.dataset, entry.threat not in ("Linf", _COMPOSITE)))


def find_entry(spec: str, benchmark: str | None, other_names: list[str]) -> ZooEntry:
    """Resolve NAME, DATASET/NAME or DATASET/THREAT/ID. `other_names` are extra spelling suggestions."""
    *qualifiers, name = spec.split("/", 2)
    candidates = list_entries()
    if qualifiers:
        dataset = resolve_name(
            qualifiers[0], dict.fromkeys(entry.dataset for entry in candidates), "model data set"
        )
        candidates = [entry for entry in candidates if entry.dataset == dataset]
    if len(qualifiers) > 1:
        threat = resolve_name(
            qualifiers[1], dict.fromkeys(entry.threat for entry in candidates), "threat model"
        )
        candidates = [entry for entry in candidates if entry.threat == threat]
    names = [alias for entry in candidates for alias in (entry.id, entry.paper_name) if alias]
    resolve_name(name, names + other_names, "model")
    candidates = [
        entry for entry in candidates if name.lower() in (entry.id.lower(), str(entry.paper_name).lower())
    ]
    matches = [entry for entry in candidates if qualifiers or benchmark in (None, entry.dataset)]
    if not matches:
        raise InputError(f"there is no {name} for {benchmark}. There is {', '.join(map(str, candidates))}")
    return matches[0]


def is_l2_model(model: object, data: object) -> bool:
    """Return whether the arguments `model` and `data` select one of RobustBench's ℓ2 models."""
    if not isinstance(model, str) or os.path.exists(model):  # noqa: PTH110 (a long name raises no OSError)
        return False
    benchmark = data.strip().lower() if isinstance(data, str) else None
    try:
        return find_entry(model.strip(), benchmark if benchmark in BENCHMARKS else None, []).threat == "L2"
    except InputError:
        return False


def load_entry(entry: ZooEntry, directory: Path) -> Model:
    if entry.threat == _COMPOSITE:
        path = directory / f"{entry}.pt"
        downloads.download_file(
            downloads.GOOGLE_DRIVE_URL.format(_COMPOSITE_DRIVE_IDS[entry.dataset, entry.id]),
            path,
            read_checkpoint,
        )
        architecture = "resnet50" if entry.id.endswith("ResNet-50") else "wrn-34-10"
        model = load_architecture(architecture, read_downloaded_file(read_checkpoint, path))
    else:
        model = build_robustbench_model(entry, directory)
    model.name = f"{entry.paper_name} ({entry})" if entry.paper_name else str(entry)
    model.benchmark, model.clean_accuracy = entry.dataset, entry.clean_accuracy
    model.size = None if model.resize else (BENCHMARKS[entry.dataset].image_size,) * 2
    return model


def build_robustbench_model(entry: ZooEntry, directory: Path | None = None) -> Model:
    """Build a RobustBench model, with its published weights if their cache `directory` is given."""
    if baseline := BASELINES.get(str(entry)):
        network = baseline.load_network(directory / f"{entry}.pt") if directory else baseline.build_network()
    else:
        require_robustbench(str(entry))
        with wrap_input_errors(
            f"{entry} cannot be " + (f"loaded from {directory}" if directory else "built")
        ):
            network = (
                load_zoo_network(entry.dataset, entry.threat, entry.id, directory)
                if directory
                else build_zoo_network(entry.dataset, entry.threat, entry.id)
            )
    return Model(str(entry), network, resize=get_zoo_resize(entry), architecture=str(entry))


def get_zoo_resize(entry: ZooEntry) -> Resize | None:
    if entry.dataset != "imagenet":
        return None
    if baseline := BASELINES.get(str(entry)):
        return baseline.build_resize()
    from torchvision.transforms import Compose

    robustbench_data = import_robustbench("data")
    with suppress_build_side_effects():
        preprocessing = robustbench_data.get_preprocessing(
            robustbench_data.BenchmarkDataset.imagenet,
            robustbench_data.ThreatModel(entry.threat),
            entry.id,
            None,
        )
    *steps, _to_tensor = preprocessing.transforms
    return Resize(steps[-1].size[0], Compose(steps))
