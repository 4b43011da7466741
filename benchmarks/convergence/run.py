"""Measure how far `strong` is from the best known result, and at how many passes.

pool.json lists, for each setting, the images that no attack has ever broken. Every run updates it.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from filelock import FileLock
from settings import SETTINGS, Setting

import caabench

DIRECTORY = Path(__file__).parent
POOL_PATH = DIRECTORY / "pool.json"


def evaluate_setting(setting: Setting, arguments: argparse.Namespace) -> caabench.Report:
    model = setting.model
    if model.endswith("_cnn"):
        model = f"{DIRECTORY / 'small_models.py'}:{model}"
    elif model.isidentifier():
        model = f"{arguments.catalog}:{model}"
    return caabench.evaluate(
        model,
        getattr(arguments, setting.data),
        suite=setting.suite,
        attack="strong",
        epsilon=setting.epsilon,
        intervals=setting.intervals,
        limit=setting.limit,
        offset=setting.offset,
        image_size=setting.image_size,
        effort=arguments.effort,
        seed=arguments.seed,
        runs_dir=arguments.runs_dir,
    )


def update_pool(setting: Setting, robust_ids: list[int]) -> list[int]:
    """Remove from the pool the images that this run broke, and return the rest."""
    with FileLock(POOL_PATH.with_suffix(".lock")):
        pool = json.loads(POOL_PATH.read_text())
        pool[setting.name] = sorted(set(pool.get(setting.name, robust_ids)) & set(robust_ids))
        lines = (
            f"{json.dumps(name)}: {json.dumps(ids, separators=(',', ':'))}" for name, ids in pool.items()
        )
        POOL_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return pool[setting.name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--catalog", required=True, help="a file with a factory for each external model")
    for data in ("cifar10", "mnist", "imagenet"):
        parser.add_argument(f"--{data}", default=data, help="as --data")
    parser.add_argument("--group", choices=SETTINGS, default="held-out")
    parser.add_argument("--indices", type=int, nargs="+", help="a subset of the group")
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs-dir", help="keep the runs here, so that a later call reuses them")
    arguments = parser.parse_args()
    settings, gaps, passes = SETTINGS[arguments.group], [], []
    print("| setting | images | RA | best known | gap | estimated gap | passes |\n|:--|" + "--:|" * 6)
    for setting in [settings[index] for index in arguments.indices or range(len(settings))]:
        report = evaluate_setting(setting, arguments)
        (result,), outcomes = report.results, report.outcomes
        best_known = len(update_pool(setting, outcomes.image[outcomes.robust].tolist())) / report.images
        gaps.append(100 * (result.robust_accuracy - best_known))
        passes.append(np.array([result.forward_passes, result.backward_passes]) / report.images)
        print(
            f"| {setting.name} | {report.images} | {result.robust_accuracy:.1%} | {best_known:.1%} "
            f"| {gaps[-1]:.1f} | {100 * result.estimated_gap:.1f} "
            f"| {passes[-1][0]:.0f}+{passes[-1][1]:.0f} |",
            flush=True,
        )
    print(f"Gap: mean {np.mean(gaps):.2f} points, max {max(gaps):.2f}. Total passes: {np.sum(passes):.0f}")


if __name__ == "__main__":
    main()
