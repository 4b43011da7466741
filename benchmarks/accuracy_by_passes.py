"""Plot robust accuracy against the per-image budget of model passes, for every composite attack."""

from pathlib import Path

from common import create_parser, load_model_and_data
from matplotlib.figure import Figure

import caabench
from caabench.reports import plots

ATTACKS = "fixed,random,scheduled,joint,grid,strong"


def main() -> None:
    argument_parser = create_parser(__doc__, limit=500)
    argument_parser.add_argument("--suite", default="semantic,full")
    argument_parser.add_argument("--out", type=Path, default=Path("accuracy-by-passes.png"))
    arguments = argument_parser.parse_args()
    model, images, labels = load_model_and_data(arguments)
    report = caabench.evaluate(model, (images, labels), suite=arguments.suite, attack=ATTACKS, grid_points=3)
    print(
        report.to_frame()[
            ["suite", "attack", "robust_accuracy", "forward_passes", "backward_passes", "seconds"]
        ]
    )
    with plots.use_style():
        figure = Figure((4.6 * len(report.worst_case), 3.6))
        for number, suite in enumerate(report.worst_case, 1):
            plots.plot_accuracy_by_passes(
                report, suite, figure.add_subplot(1, len(report.worst_case), number)
            )
        figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
