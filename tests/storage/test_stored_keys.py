"""Pins the keys and version of each stored format. A change here requires a new version and a migration."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fixtures.write_fixtures import DIRECTORY
from safetensors import safe_open
from synthetic_runs import write_run
from torch import nn

from caabench.filters.filter_file import write_filter_file
from caabench.models.model_file import read_model_card, write_model_file, write_weights
from caabench.storage.baseline_file import read_baseline_file, write_baseline_file
from caabench.storage.cards import FilterCard, ModelCard
from caabench.storage.leaderboard_file import add_to_leaderboard
from caabench.storage.manifest import FilterRecord
from caabench.storage.schema import Schema
from caabench.training.directory import TrainingDirectory

ATTACK_SPEC_KEYS = "suite attack components revision settings departure knows_filter"


def join_keys(keys):
    return " ".join(keys)


def read_metadata(path, key):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[key])


def test_schema_separates_keys_from_attributes():
    @dataclass
    class Record:
        row_count: int
        name: str = "default"

    schema = Schema(Record, name="title", row_count="rows")
    assert list(schema.encode(Record(3)).items()) == [("title", "default"), ("rows", 3)]
    assert schema.decode({"rows": 3}) == Record(3)
    with pytest.raises(KeyError, match="row_count"):
        schema.decode({"row_count": 3})


def test_run_directory_keys():
    write_run("run", range(2), filter=FilterRecord("filter", "0", [], 0.5, {}))
    stored = json.loads(Path("run/run.json").read_text())
    assert stored["format"] == 3
    assert join_keys(stored) == (
        "format model data epsilon intervals custom_intervals precision cells seeds image_ranges "
        "masks_gradients notes environment earlier_cells filter surrogate_gradient "
        "components attack_plugins index"
    )
    assert join_keys(stored["model"]) == "name fingerprint response classes source class_names"
    assert join_keys(stored["data"]) == "name fingerprint benchmark image_size source channels"
    assert join_keys(stored["filter"]) == "name fingerprint response threshold source"
    assert join_keys(stored["cells"][0]) == ATTACK_SPEC_KEYS
    index = stored["index"]
    assert join_keys(index) == "requests outcome_digests output_probes"
    assert join_keys(index["requests"][0]) == "cells seeds image_ranges backend format is_finished"
    assert (
        join_keys(index["output_probes"]["model"])
        == "image_ids sketches input_error batch_error sampling_error"
    )
    assert join_keys(pq.read_schema("run/outcomes/full.strong.0.0.parquet").names) == (
        "suite attack seed image checksum label clean_prediction prediction robust components values noise "
        "scale forward_passes backward_passes seconds clean_excess witness_excess final_excess violation "
        "clean_outputs"
    )


def test_baseline_keys():
    released_path, path = DIRECTORY / "809f710/baseline.json", Path("baseline.json")
    write_baseline_file(path, read_baseline_file(released_path))
    assert path.read_text() == released_path.read_text()
    stored = json.loads(path.read_text())
    assert stored["caabench_baseline"] == 2
    assert (
        join_keys(stored)
        == "caabench_baseline model data images images_fingerprint intervals seeds cells verdicts metric"
    )
    assert join_keys(stored["cells"][0]) == ATTACK_SPEC_KEYS
    assert join_keys(stored["verdicts"]["clean"]) == "right bits"


def test_leaderboard_columns_after_migration():
    path = Path(shutil.copy(DIRECTORY / "809f710/leaderboard.csv", "."))
    released_rows = path.read_text().splitlines()[1:]
    add_to_leaderboard(path, [])
    header, *rows = path.read_text().splitlines()
    assert header == (
        "format,dataset,model,id,suite,attack,percent,epsilon,intervals,source,images,settings,caveat,"
        "revision,precision,seeds,version,model_fingerprint,data_fingerprint,image_size,image_indices,"
        "image_channels"
    )
    assert rows == [f"2{row[1:]},,," for row in released_rows]


def test_model_card_keys_and_migration():
    path, card = (
        Path("model.safetensors"),
        ModelCard("resnet8-conv", "demo", "half", 32, "text", 1, ["a", "b"], True),
    )
    write_model_file(path, nn.Linear(1, 1), card)
    stored = read_metadata(path, "caabench")
    assert stored == {
        "format": 3,
        "architecture": "resnet8-conv",
        "dataset": "demo",
        "normalize": "half",
        "image_size": 32,
        "class_order": "text",
        "channels": 1,
        "class_names": ["a", "b"],
        "color_invariant": True,
    }
    write_weights(path, {}, {"caabench": json.dumps(stored | {"format": 1, "clean_accuracy": 0.5})})
    assert read_model_card(path) == card


def test_filter_card_keys():
    path = Path("filter.safetensors")
    write_filter_file(path, nn.Linear(1, 1), FilterCard("kde", 0.5, [8, 8], None, "0", [1.0]))
    assert read_metadata(path, "caabench_filter") == {
        "format": 2,
        "kind": "kde",
        "threshold": 0.5,
        "image_size": [8, 8],
        "network": None,
        "classifier": "0",
        "response": [1.0],
    }


def test_training_directory_files():
    """The keys of the settings and the checkpoint are pinned by resuming, in test_released_formats.py."""
    directory = TrainingDirectory(Path("training"), {"command": "train-gat"})
    directory.write_checkpoint({})
    assert sorted(path.name for path in directory.path.iterdir()) == ["checkpoint.pt", "training.json"]
    assert json.loads(Path("training/training.json").read_text()) == {"format": 1, "command": "train-gat"}


def test_check_output_keys(cli):
    arguments = ("check", write_run("run", range(2)), "--min", "full=0", "--format")
    expected = "suite kind passed accuracy reference lost gained p_value can_fail required_images"
    assert join_keys(cli(*arguments, "json").json["checks"][0]) == expected
    assert join_keys(cli(*arguments, "csv").out.splitlines()[0].split(",")) == expected
