"""Ranking by area, and curves in leaderboard files."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import write_curve_run, write_run

from caabench.analysis.ranking_selection import read_run_rows
from caabench.storage.leaderboard_file import add_to_leaderboard, read_bundled_leaderboard, read_leaderboard

SCALES = np.array([0.1, 0.2, 0.3, 0.4])


def get_figures(ranking, suite="full"):
    return {figure["model"]: figure for figure in ranking["figures"] if figure["suite"] == suite}


def test_area_orders_models_that_tie_at_zero_accuracy(cli):
    for name, factor, broken_count in (("a", 1, 0), ("b", 2, 1), ("c", 0.5, 2)):
        write_curve_run(name, factor * SCALES)
        write_run(name, range(4), range(4))
        write_run(name, range(4), range(broken_count), suites="linf", attack="autoattack")
    document = cli("rank", "a", "b", "c", "--format", "json").json
    by_accuracy, by_area = map(get_figures, document["rankings"])
    assert [(figure["accuracy"], figure["rank"]) for figure in by_accuracy.values()] == [(0, 1)] * 3
    assert [(name, f["area"], f["rank"]) for name, f in by_area.items()] == [
        ("b", 0.5, 1),
        ("a", 0.25, 2),
        ("c", 0.125, 3),
    ]
    interval = stats.ttest_1samp(SCALES, 0).confidence_interval()
    assert (by_area["a"]["area_low"], by_area["a"]["area_high"]) == pytest.approx(interval, abs=1e-6)
    assert by_area["a"]["points"][2] == {"scale": 0.25, "robust_accuracy": 0.5}
    assert [(c["b"], c["spearman"]) for c in document["correlations"]] == [
        ("full strong", None),
        ("full area", 0.5),
    ]
    assert "25.00 (4.46–45.54)" in cli("rank", "a", "b", "--attack", "curve", "--format", "markdown").out
    rows = csv.DictReader(cli("rank", "a", "--format", "csv").out.splitlines())
    assert [row["area"] for row in rows if row["suite"] == "full"] == ["", "0.25"]


def test_area_counts_the_witnesses_of_smaller_suites():
    write_curve_run("run", SCALES / 2, suites="semantic")
    write_curve_run("run", SCALES)
    assert {row.suite: row.percent for row in read_run_rows(Path("run"), None) if row.is_area} == {
        "semantic": 12.5,
        "full": 12.5,
    }


def test_incomparable_results_never_share_a_ranking(cli):
    write_curve_run("curve", SCALES)
    cli("rank", "curve", write_curve_run("wider", SCALES, max_scale=2.0)).assert_rejected("max_scale=2.0")
    cli("rank", "curve", write_curve_run("shifted", SCALES, offset=4)).assert_rejected("other images")
    rankings = cli("rank", "curve", write_run("accuracy", range(4)), "--format", "json").json["rankings"]
    assert [list(get_figures(ranking)) for ranking in rankings] == [["accuracy"], ["curve"]]
    cli("rank", "curve", "accuracy", "--attack", "curve").assert_rejected("accuracy has no figure")
    Path("typed.csv").write_text("model,clean,full\nunlabeled,90,40\n")
    (ranking,) = cli("rank", "curve", "typed.csv", "--attack", "curve", "--format", "json").json["rankings"]
    assert list(get_figures(ranking)) == ["curve"]


def test_leaderboard_keeps_a_curve_for_each_max_scale(cli):
    path = Path("board.csv")
    for run in (
        write_run("old/m", range(4)),
        write_curve_run("first/m", SCALES / 2),
        write_curve_run("second/m", SCALES),
        write_curve_run("wider/m", SCALES, max_scale=2.0),
    ):
        add_to_leaderboard(path, read_run_rows(Path(run), None))
    assert path.read_text().splitlines()[0].endswith(",image_channels,area_interval,curve")
    rows = read_leaderboard(path)
    assert [(row.attack, row.percent) for row in rows] == [
        ("", 100),
        ("strong", 100),
        ("curve", 25),
        ("curve", 12.5),
    ]
    assert rows[-1].curve_points[:3] == [(0, 100), (0.25, 50), (0.5, 0)]
    path.write_text(path.read_text().replace("100.0 75.0", "100.0"))
    cli("rank", path).assert_rejected("line 4", "curve must be 9 numbers")


def test_bundled_curves_get_their_own_ranking(cli, monkeypatch):
    rows = [row for row in read_bundled_leaderboard("measured") if not row.is_area]
    rows += [
        replace(row, suite="full", attack="curve", percent=row.percent / 2, settings="")
        for row in rows
        if row.attack == "autoattack"
    ]
    monkeypatch.setattr(
        "caabench.analysis.ranking_selection.read_bundled_leaderboard",
        lambda name: rows if name == "measured" else read_bundled_leaderboard(name),
    )
    document = cli("rank", "--format", "json").json
    assert [ranking["attack"] for ranking in document["rankings"]] == ["scheduled", "strong", "curve"]
    assert (document["correlations"][-1]["spearman"], document["correlations"][-1]["models"]) == (1, 9)
