"""`caabench verify`, and reloading the inputs that a run records."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from evaluation_helpers import (
    QUICK,
)

import caabench

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("column", "alter_value", "expected_message"),
    [
        ("values", lambda values: [0.0], "classifies the replayed image correctly"),
        ("values", lambda values: [0.21], "leaves its interval"),
        ("components", lambda names: ["hue"], "not in the suite"),
        ("components", lambda names: None, "disagree"),
    ],
)
def test_verify_detects_an_altered_witness(evaluate, cli, column, alter_value, expected_message):
    evaluate("--suite", "brightness", "--attack", "fixed", "--out", "run")
    assert cli("verify", "run").status == 0
    (file,) = Path("run/outcomes").iterdir()
    table = pq.read_table(file)
    rows = table.to_pylist()
    successful_row = next(row for row in rows if row["components"])
    successful_row[column] = alter_value(successful_row[column])
    pq.write_table(pa.Table.from_pylist(rows, table.schema), file)
    result = cli("verify", "run")
    assert result.status == 1
    assert expected_message in result.out


@pytest.mark.parametrize("ending", ["", " ", "\n"])
def test_verify_does_not_execute_code_named_only_by_the_manifest(evaluate, cli, ending):
    evaluate(*QUICK, "--out", "run")
    Path("untrusted.py").write_text("open('executed', 'w')")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["model"]["source"]["model"] = f"{Path('untrusted.py').absolute()}:build{ending}"
    Path("run/run.json").write_text(json.dumps(manifest))
    cli("verify", "run").assert_rejected("have not named")
    assert not Path("executed").exists()
    cli("verify", "run", "--model", f"{toys.__file__}:other_cnn").assert_rejected("does not have the weights")
    assert cli("verify", "run", "--model", f"{toys.__file__}:small_cnn").status == 0


def test_verify_repeats_the_scaling_and_the_weights_of_a_run():
    model, options = toys.other_cnn(), {"suite": "hue", "attack": "random"}
    data = toys.data(8, model)
    caabench.evaluate(model, data, image_size=12, out="scaled", **options)
    torch.export.save(torch.export.export(toys.small_cnn(), (data[0],)), "net.pt2")
    torch.save(model.state_dict(), "weights.pt")
    caabench.evaluate("net.pt2", data, weights="weights.pt", out="exported", **options)
    for checked in (caabench.verify("scaled", model, data), caabench.verify("exported", "net.pt2", data)):
        assert checked.breaks and not checked.failures


def test_verify_takes_the_normalisation_that_a_run_did_not_record(evaluate, cli):
    evaluate(*QUICK, "--normalize", "half", "--out", "run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["model"]["source"]["normalize"] = None
    Path("run/run.json").write_text(json.dumps(manifest))
    cli("verify", "run").assert_rejected("does not have the weights")
    assert cli("verify", "run", "--normalize", "half").status == 0
