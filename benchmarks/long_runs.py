"""Run one evaluation in one process, under torchrun, with --devices, and with repeated SIGKILLs.

Each process has one thread. Other options go to `caabench evaluate`.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from common import CAABENCH, build_evaluate_arguments, create_parser, measure_command


def read_robust_flags(run: str) -> pd.Series:
    keys = ["suite", "attack", "seed", "image"]
    return pd.read_parquet(f"{run}/outcomes", columns=[*keys, "robust"]).set_index(keys).robust.sort_index()


def kill_repeatedly(command: list[str], run: str, kills: int, seconds_alone: float) -> None:
    """Start and SIGKILL `command` `kills` times, then run it to completion.

    Kills alternate between a random delay after startup and at most 10 ms after a new outcome file appears.
    `seconds_alone` is the duration of an uninterrupted single-process run.
    """
    generator, outcomes_directory = random.Random(0), Path(run, "outcomes")
    for kill_index in range(kills):
        initial_file_count = len(list(outcomes_directory.glob("*.parquet")))
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while (
                kill_index % 2
                and len(list(outcomes_directory.iterdir() if outcomes_directory.exists() else ()))
                <= initial_file_count
                and process.poll() is None
            ):
                time.sleep(0.0005)
            time.sleep(
                generator.uniform(0, 0.01)
                if kill_index % 2
                else generator.uniform(0, 2 * seconds_alone / kills)
            )
            process.kill()
        if process.returncode != -signal.SIGKILL:
            sys.exit(f"the run ended before kill {kill_index + 1}; give it more images or suites")
    measure_command(command)


def main() -> None:
    argument_parser = create_parser(__doc__, limit=2000)
    argument_parser.add_argument("--kills", type=int, default=20)
    argument_parser.add_argument("--modes", nargs="*", default=["torchrun", "devices"])
    arguments, options = argument_parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "caabench",
    ]
    modes = {
        "alone": (CAABENCH, []),
        "torchrun": (torchrun, []),
        "devices": (CAABENCH, ["--devices=cpu,cpu"]),
    }
    print("| mode | seconds | rate | outcomes that differ |\n|:--|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        seconds = {}

        def compare(mode: str, timing: str) -> None:
            actual, expected = (
                read_robust_flags(f"{directory}/{mode}"),
                read_robust_flags(f"{directory}/alone"),
            )
            measure_command([*CAABENCH, "verify", f"{directory}/{mode}"])
            print(f"| {mode} | {timing} | {(actual != expected).sum()} of {len(expected):,} |", flush=True)

        for mode in ("alone", *arguments.modes):
            program, extra_arguments = modes[mode]
            seconds[mode], _ = measure_command(
                [
                    *program,
                    *build_evaluate_arguments(arguments, f"{directory}/{mode}", options),
                    *extra_arguments,
                ]
            )
            compare(mode, f"{seconds[mode]:.1f} | {seconds['alone'] / seconds[mode]:.2f}×")
        if arguments.kills:
            run = f"{directory}/killed"
            kill_repeatedly(
                [*CAABENCH, *build_evaluate_arguments(arguments, run, options)],
                run,
                arguments.kills,
                seconds["alone"],
            )
            compare("killed", " | ")


if __name__ == "__main__":
    main()
