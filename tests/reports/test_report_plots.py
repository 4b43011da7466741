"""The data that the plots of a report display."""

from pathlib import Path

import numpy as np
import pytest
import toys
from synthetic_runs import write_run

import caabench
from caabench.analysis.run_reports import read_report
from caabench.reports import page, plots
from caabench.storage.run_directory import RunDirectory


def test_success_plot_connects_only_nested_suites():
    write_run("run", range(10), [0], suites="hue,3c,hue+rotation,semantic")
    write_run("run", range(10), [1, 2], suites="full")
    lines = plots.plot_success_by_components([read_report(RunDirectory(Path("run")))], ["run"]).axes[0].lines
    segments = [np.round(line.get_xydata()).tolist() for line in lines if line.get_linestyle() != "None"]
    assert sorted(segments) == [
        [[1, 10], [2, 10]],
        [[2, 10], [5, 10]],
        [[3, 10], [6, 30]],
        [[5, 10], [6, 30]],
    ]


def test_overview_plots_incomparable_runs_separately():
    runs = write_run("a", range(4)), write_run("b", range(4)), write_run("c", range(4, 8))
    figures = page._plot_overview([read_report(RunDirectory(Path(run))) for run in runs])
    assert [len(figure.legends[0].texts) for figure in figures.values() if figure] == [2, 1]


@pytest.mark.usefixtures("device")
def test_accuracy_by_passes_spans_clean_to_robust_accuracy():
    report = caabench.evaluate(toys.other_cnn(), toys.data(30), suite="rotation", attack="fixed")
    (line,) = plots.plot_accuracy_by_passes(report, "rotation").axes[0].lines
    expected_endpoints = 100 * report.clean_accuracy, 100 * report.results[0].robust_accuracy
    assert tuple(line.get_ydata()[[0, -1]]) == pytest.approx(expected_endpoints)
