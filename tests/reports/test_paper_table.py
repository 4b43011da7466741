"""`caabench report --layout paper`."""

from dataclasses import replace
from statistics import fmean, stdev

import toys
from synthetic_runs import write_run

import caabench
from caabench.reports.paper_table import build_paper_tables


def test_latex_has_the_columns_of_the_paper_with_mean_and_deviation():
    options = {"suite": "3c,semantic", "attack": "random,scheduled", "steps": 1, "rounds": 1, "repeats": 2}
    report = caabench.evaluate(toys.small_cnn(), toys.data(8), precision="float32", **options)
    report.manifest = replace(report.manifest, model=replace(report.manifest.model, name="[a]_b & 5%"))
    accuracies = 100 * report.outcomes.groupby(["suite", "attack", "seed"]).robust.mean()
    expected_cells = [
        rf"{fmean(accuracies[key]):.1f} $\pm$ {stdev(accuracies[key]):.1f}"
        for key in (("3c", "scheduled"), ("semantic", "random"), ("semantic", "scheduled"))
    ]
    (table,) = build_paper_tables([report], "ra")
    lines = table.to_latex().splitlines()
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r" &  & \multicolumn{1}{c}{Three attacks} & \multicolumn{2}{c}{Semantic attacks} \\",
        r"\cmidrule(lr){3-3} \cmidrule(lr){4-5}",
        r"Model & Clean & CAA$_{3c}$ & Rand. & Sched. \\",
        r"\midrule",
        r"{[}a{]}\_b \& 5\% & 100.0 & " + " & ".join(expected_cells) + r" \\",
    ]


def test_missing_results_and_caveats_are_marked(cli):
    write_run("a", range(4), [0], suites="linf", attack="autoattack")
    write_run("b", range(4), [0, 1], suites="full", attack="random", masks_gradients=True, notes=["x\ny"])
    write_run("c", range(4), [0, 1, 2], suites="full", attack="strong")
    latex = cli("report", "a", "b", "c", "--layout", "paper", "--format", "latex").out
    for expected_line in (
        "% b: x y",
        r"Model & Clean & AutoAttack & Rand. & Worst \\",
        r"a & 100.0 & 75.0 & -- & -- \\",
        r"b & 100.0 & -- & 50.0\P{} & 50.0\P{} \\",
        r"c & 100.0 & -- & -- & 25.0 \\",
    ):
        assert expected_line in latex.splitlines()


def test_runs_without_a_column_are_rejected(cli):
    write_run("run", range(2), suites="hue")
    cli("report", "run", "--layout", "paper").assert_rejected("--suite three,semantic,full")
    cli("report", "run", "--layout", "paper", "--format", "csv").assert_rejected("not to csv")
