"""Consistency of the bundled leaderboards."""

import csv

import pytest

from caabench.registry.suites import COMPOSITE_SUITES, SINGLE_SUITES, SUITES
from caabench.storage.leaderboard_file import LEADERBOARD_DIRECTORY, read_bundled_leaderboard


def test_leaderboard_suites_match_the_registry():
    assert (*SINGLE_SUITES, *COMPOSITE_SUITES) == tuple(SUITES)


def read_published_rows(name):
    with (LEADERBOARD_DIRECTORY / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_published_accuracies_and_success_rates_are_consistent():
    """RA = clean × (1 - ASR), except for misclassified images that the authors' attack makes correct."""
    accuracies, compared_count = {}, 0
    for row in read_published_rows("composite-paper.csv"):
        key, percent = (row["dataset"], row["model"], row["suite"], row["attack"]), float(row["percent"])
        clean = accuracies.get((*key[:2], "clean", ""), percent)
        if row["metric"] == "accuracy":
            assert percent <= clean
            assert accuracies.setdefault(key, percent) == pytest.approx(percent, abs=2)
        elif key in accuracies:
            assert clean * (1 - percent / 100) == pytest.approx(accuracies[key], abs=2), key
            compared_count += 1
    assert compared_count == 20 * 14


def test_published_accuracy_gaps_match_published_accuracies():
    tables = {}
    for row in read_published_rows("discriminator-paper.csv"):
        column = tables.setdefault((row["source"], row["model"], row["filter"], row["metric"]), {})
        column[row["attack"]] = float(row["percent"])
    gap_columns = [column for column in tables.values() if "gap" in column]
    assert len(gap_columns) == 12
    for column in gap_columns:
        assert column[""] - column["worst-case"] == pytest.approx(column["gap"], abs=2)


def test_robustbench_agrees_with_the_paper_on_the_same_checkpoints():
    robustbench_percents = {
        (row.id, row.suite): row.percent for row in read_bundled_leaderboard("robustbench")
    }
    shared = [
        row
        for row in read_bundled_leaderboard("paper")
        if (row.id, row.suite) in robustbench_percents and row.attack in ("", "autoattack")
    ]
    assert len({row.id for row in shared}) == 4
    for row in shared:
        assert row.percent == pytest.approx(robustbench_percents[row.id, row.suite], abs=2)


def test_measured_rows_record_provenance():
    rows = read_bundled_leaderboard("measured")
    assert len({row.model for row in rows}) == 10
    for row in rows:
        assert int(row.images) >= {"autoattack": 200, "curve": 300}.get(row.attack, 1000)
        assert all((row.model_fingerprint, row.data_fingerprint, row.seeds, row.version))
