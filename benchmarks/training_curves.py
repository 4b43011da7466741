"""Plot the validation curves of several training directories against time."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from caabench.reports import plots

PANELS = {"clean_accuracy": "clean", "semantic_accuracy": "semantic", "robust_accuracy": "full"}


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("directories", type=Path, nargs="+")
    argument_parser.add_argument("--out", type=Path, default=Path("training-curves.png"))
    arguments = argument_parser.parse_args()
    runs = {directory.name: pd.read_csv(directory / "metrics.csv") for directory in arguments.directories}
    with plots.use_style():
        figure = Figure((10, 3.4))
        for axes, (column, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
            lines = [axes.plot(run.minutes, 100 * run[column], ".-")[0] for run in runs.values()]
            axes.set(xlabel="minutes", ylabel=f"{title} accuracy, held out (%)")
            axes.grid()
        figure.legend(lines, runs, loc="outside upper center", ncols=len(runs))
        figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
