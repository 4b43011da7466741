"""The plots, the HTML page and the exported images of curves."""

import csv
import re
from pathlib import Path

import numpy as np
import toys
from PIL import Image
from synthetic_runs import write_curve_run, write_run

from caabench.analysis.curves import ComponentUsage, build_curves
from caabench.analysis.run_reports import read_report
from caabench.reports.curve_plots import plot_component_usage, plot_curves
from caabench.reports.illustrations import Illustrations
from caabench.reports.page import build_sections
from caabench.storage.run_directory import RunDirectory


def read_run(name):
    return read_report(RunDirectory(Path(name)))


def test_curve_steps_down_at_each_minimal_scale():
    (curve,) = build_curves(read_run(write_curve_run("run", [0.5, 0.25, 0.25, np.inf], max_scale=2.0)))
    (line,) = plot_curves({"run": curve}, "", ["run"]).axes[0].lines
    assert line.get_xydata().tolist() == [[0, 100], [0.25, 50], [0.5, 25], [2, 25]]


def test_usage_plot_omits_rows_without_witnesses():
    usages = {"a": ComponentUsage(4, {"hue": 0.25, "linf": 1}), "b": ComponentUsage(0, {"hue": None})}
    assert [text.get_text() for text in plot_component_usage(usages).axes[0].texts] == ["25", "100"]


def test_comparable_curves_share_a_plot_apart_from_ordinary_runs():
    runs = [write_curve_run("a", [0.1, 0.2]), write_run("plain", range(2)), write_curve_run("b", [0.3, 0.4])]
    runs.append(write_curve_run("shifted", [0.3, 0.4], offset=2))
    sections = build_sections([read_run(run) for run in runs], [Illustrations()] * 4, "ra")
    assert [s.title for s in sections] == [
        "Overview",
        "plain",
        "Curves",
        "a curves",
        "b curves",
        "shifted curves",
    ]
    figures = [figure for caption, figure in sections[2].figures.items() if caption.startswith("Curves on")]
    assert [len(figure.axes[0].lines) for figure in figures] == [2, 1]


def test_gallery_and_export_replay_the_smallest_witnesses(cli):
    images, labels = toys.data(10)
    np.savez("toy.npz", images=images.numpy(), labels=labels.numpy())
    inputs = "--model", f"{toys.__file__}:small_cnn", "--data", "toy.npz", "--suite", "linf"
    options = "--epsilon", "4/255", "--max-scale", 8, "--effort", "quick", "--out", "run"
    assert cli("curve", *inputs, *options).status == 0
    (curve,) = build_curves(read_run("run"))
    assert cli("report", "run", "--html", "page.html", "--export", "images").status == 0
    gallery_scales = re.findall(r"Image \d+: linf, scale ([\d.e-]+)<", Path("page.html").read_text())
    assert gallery_scales == [f"{scale:.3g}" for scale in sorted(curve.witness_rows.scale)[:9]]
    rows = list(csv.DictReader(Path("images/index.csv").read_text().splitlines()))
    assert len(rows) == len(curve.witness_rows) > 0
    for row in rows:
        clean = 255 * images[int(row["image"])].permute(1, 2, 0).numpy()
        levels = np.abs(np.asarray(Image.open(f"images/{row['file']}")) - clean).max()
        assert abs(levels - 4 * float(row["scale"])) <= 0.51
