"""Measure the time and peak memory of each command that writes or reads a run, for several image counts."""

import sys
import tempfile

from common import CAABENCH, build_evaluate_arguments, create_parser, measure_command


def main() -> None:
    argument_parser = create_parser(__doc__, limit=None)
    argument_parser.add_argument("--limits", type=int, nargs="+", default=[10, 1000, 10_000], help="images")
    arguments, options = argument_parser.parse_known_args()
    print("| images | command | seconds | peak MB |\n|--:|:--|--:|--:|")
    import_seconds, megabytes = min(measure_command([sys.executable, "-c", "import torch"]) for _ in range(3))
    print(f"| | import torch | {import_seconds:.1f} | {megabytes:.0f} |")
    for limit in arguments.limits:
        arguments.limit = limit
        with tempfile.TemporaryDirectory() as directory:
            run, baseline = f"{directory}/run", f"{directory}/baseline.json"
            commands = {
                "evaluate": build_evaluate_arguments(arguments, run, options),
                "evaluate, again": build_evaluate_arguments(arguments, run, options),
                "verify": ["verify", run],
                "report": ["report", run],
                "report --html": ["report", run, "--html", f"{directory}/page.html"],
                "rank": ["rank", run],
                "check --save-baseline": ["check", run, "--save-baseline", baseline],
                "check": ["check", run, "--baseline", baseline],
            }
            for name, command in commands.items():
                seconds, megabytes = measure_command([*CAABENCH, *command])
                print(f"| {arguments.limit:,} | {name} | {seconds:.1f} | {megabytes:.0f} |", flush=True)
                if name == "evaluate" and limit == min(arguments.limits):
                    print(f"| {limit:,} | evaluate / import torch | {seconds / import_seconds:.2f}× | |")


if __name__ == "__main__":
    main()
