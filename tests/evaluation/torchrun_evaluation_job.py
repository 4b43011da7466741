"""Run under torchrun by test_distributed_evaluation.py. Each rank writes its results to <rank>.json."""

import json
import os
import time
from pathlib import Path

import toys

import caabench
from caabench.cli import run
from caabench.evaluation.runner import Runner
from caabench.runtime.distributed.worker_group import open_worker_group

RANK = int(os.environ["RANK"])
OPTIONS = {
    "suite": "saturation+linf",
    "epsilon": "1/255",
    "attack": "random,strong",
    "precision": "float32",
    "distributed": True,
}


def get_input_error(model, **options):
    try:
        caabench.evaluate(model, toys.data(40), **OPTIONS | options)
    except caabench.InputError as error:
        return str(error)


def load_chunk_with_delay(runner, assignment, images, load_chunk=Runner._load_chunk):
    """Block rank 0 in its first chunk until rank 1 has claimed all other chunks."""
    claimed_counts.append(len(assignment.image_ids))
    deadline = time.monotonic() + 60
    while not RANK and not Path("all claimed").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    if RANK and sum(claimed_counts) >= 40 - 14:
        Path("all claimed").touch()
    return load_chunk(runner, assignment, images)


if __name__ == "__main__":
    claimed_counts, original = [], Runner._load_chunk
    Runner._load_chunk = load_chunk_with_delay
    report = caabench.evaluate(toys.small_cnn(), toys.data(40), **OPTIONS)
    Runner._load_chunk = original
    results = {
        "images": sum(claimed_counts),
        "robust": report.outcomes.robust.tolist(),
        "other model": get_input_error(toys.other_cnn() if RANK else toys.small_cnn()),
        "other seed": get_input_error(toys.small_cnn(), seed=RANK),
        "no model": get_input_error("missing.py:build" if RANK else toys.small_cnn()),
        "no directory": get_input_error(toys.small_cnn(), out="toy.npz"),
    }
    results["rank sums"] = []
    for _ in range(2):  # training creates its process group on the same store, once for each call
        with open_worker_group() as workers:
            results["rank sums"].append(workers.sum([workers.rank + 1]).item())
    if not RANK:  # as in a training script that evaluates on one process
        results["single process"] = caabench.evaluate(toys.small_cnn(), toys.data(4), attack="random").images
    Path(f"{RANK}.json").write_text(json.dumps(results))
    raise SystemExit(run(json.loads(os.environ["ARGUMENTS"])))
