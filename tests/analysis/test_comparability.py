"""Rankings, tables and plots contain only comparable results, and list what they omit."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from fixtures import write_fixtures as fixtures
from synthetic_runs import write_run

from caabench.analysis.ranking_selection import read_run_rows
from caabench.storage.image_sets import decode_image_set, encode_image_set
from caabench.storage.leaderboard_file import add_to_leaderboard, read_bundled_leaderboard, read_leaderboard


def get_ranking(cli, *arguments):
    return cli("rank", *arguments, "--format", "json").json["rankings"][0]


def write_measured_copy(suite="full", attack="strong", **changes):
    """Write the results of a bundled model to a CSV file, as if the user had measured it again."""
    rows = [row for row in read_bundled_leaderboard("measured") if row.model == "linf_resnet20"]
    clean, robust = rows[0], next(row for row in rows if row.attack == "strong")
    robust = replace(robust, suite=suite, attack=attack, percent=7.0)
    changes = {"images": "100", "image_indices": "0..99"} | changes
    add_to_leaderboard(Path("mine.csv"), [replace(row, **changes) for row in (clean, robust)])
    return "mine.csv"


@pytest.mark.parametrize(
    ("indices", "image_size", "message"),
    [
        (range(40, 80), 8, "0..39 and 40..79, with 0 in common"),
        (range(35, 75), 8, "5 in common"),
        (range(1, 80, 2), 8, "a sample of 40, with 20 in common"),
        (range(40), 16, "image sizes (8x8 and 16x16)"),
    ],
)
def test_runs_on_different_images_share_no_ranking_or_table(cli, indices, image_size, message):
    runs = write_run("a", range(40)), write_run("b", indices, image_size=image_size)
    cli("rank", *runs).assert_rejected(message)
    Path("table.csv").write_text(cli("report", *runs, "--format", "csv").out)
    cli("rank", "table.csv").assert_rejected(message)
    add_to_leaderboard(Path("board.csv"), [row for run in runs for row in read_run_rows(Path(run), None)])
    cli("rank", "board.csv").assert_rejected(message)
    tables = cli("report", *runs, "--format", "markdown").out
    assert message in tables
    assert [table.count("\n| a |") + table.count("\n| b |") for table in tables.split("| model |")[1:]] == [
        1
    ] * 4


def test_nested_images_rank_together_unless_two_subsets_are_disjoint(cli):
    runs = write_run("a", range(20), [0]), write_run("b", range(40), [0])
    ranks = {f["model"]: f["rank"] for f in get_ranking(cli, *runs)["figures"] if f["suite"] == "full"}
    assert ranks == {"a": 2, "b": 1}
    assert "group" not in cli("report", *runs).out
    cli("rank", *runs, write_run("c", range(20, 40))).assert_rejected("a and c")


def test_images_of_an_unranked_attack_are_ignored(cli):
    write_run("a", range(50, 90), attack="random")
    results = get_ranking(cli, write_run("a", range(20)))["figures"]
    assert [(f["suite"], f["images"]) for f in results] == [("clean", 20), ("full", 20)]


def test_revisions_of_an_attack_share_no_table(cli):
    runs = write_run("a", range(4)), write_run("b", range(4), revision=2)
    assert "Not comparable with a: other revisions of strong" in cli("report", *runs).out


@pytest.mark.parametrize("ranges", [[(0, 3), (8, 9)], [(i, i + 1) for i in range(3, 400, 3)]])
def test_image_sets_round_trip(ranges):
    expected = sum(2**index for start, stop in ranges for index in range(start, stop))
    assert decode_image_set(encode_image_set(ranges)) == expected


@pytest.mark.parametrize("cell", ["9..1", "0..999999999999", "mask:AAAA", "first"])
def test_invalid_image_indices_are_rejected(cli, cell):
    Path("mine.csv").write_text(f"model,full strong,image_indices\nA,3,{cell}\n")
    cli("rank", "mine.csv").assert_rejected("line 2: invalid image_indices")


def test_published_results_cover_the_full_test_set_at_native_size(cli):
    Path("mine.csv").write_text(
        "model,dataset,full scheduled,image_size,image_indices\nA,cifar10,3,32,500..599\n"
    )
    assert len({f["model"] for f in get_ranking(cli, "mine.csv", "--among", "paper")["figures"]}) == 13
    Path("mine.csv").write_text("model,dataset,full scheduled,image_size\nA,cifar10,3,64\n")
    cli("rank", "mine.csv", "--among", "paper").assert_rejected("image sizes (64x64 and 32x32)")


@pytest.mark.parametrize("suite", ["full", "linf"])
def test_a_smaller_run_of_a_bundled_model_is_shown(cli, suite):
    ranking = get_ranking(cli, write_measured_copy(suite), "--among", "measured")
    (result,) = (f for f in ranking["figures"] if f["images"] == 100 and f["suite"] == suite)
    assert result["accuracy"] == 0.07
    assert "your figures replace" in ranking["notes"][0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"image_indices": "1000..1099"}, (), "0 in common"),
        ({"image_size": "64x64"}, (), "image sizes"),
        ({}, ("--attack", "scheduled"), "no figure under `scheduled`"),
    ],
)
def test_incomparable_run_is_not_ranked_among_measured_models(cli, changes, options, message):
    cli("rank", write_measured_copy(**changes), "--among", "measured", *options).assert_rejected(message)


def test_omitted_results_are_listed_in_notes(cli):
    ranking = get_ranking(
        cli, write_measured_copy(image_indices="500..599"), "--among", "measured", "--suite", "3a"
    )
    assert "mine.csv is left out" in str(ranking["notes"])
    assert "autoattack figures are left out" in str(ranking["notes"])
    runs = write_run("small/a", range(10), [0]), write_run("large/a", range(20), [0])
    assert "95.0 on 20 images supersedes 90.0 on 10" in cli("rank", *runs, "--format", "csv").err


def test_result_with_masked_gradients_has_no_rank(cli):
    runs = [write_run(name, range(10), range(count), attack="random") for name, count in (("a", 5), ("b", 6))]
    runs.append(write_run("masked", range(10), attack="random", masks_gradients=True))
    ranks = {f["model"]: f["rank"] for f in get_ranking(cli, *runs)["figures"] if f["suite"] == "full"}
    assert ranks == {"a": 1, "b": 2, "masked": None}


def test_adding_to_a_format_1_leaderboard_preserves_its_rows(cli):
    def read_csv_rows():
        return list(csv.DictReader(leaderboard.read_text().splitlines()))

    leaderboard = Path(shutil.copy(fixtures.DIRECTORY / "809f710" / "leaderboard.csv", "board.csv"))
    old_rows, strong = read_csv_rows(), read_leaderboard(leaderboard)[-1]
    add_to_leaderboard(leaderboard, [replace(strong, image_size="8x8", images="30", image_indices="24..53")])
    assert read_csv_rows()[:3] == [
        row | {"format": "2", "image_size": "", "image_indices": "", "image_channels": ""} for row in old_rows
    ]
    cli("rank", leaderboard).assert_rejected("0 in common")
    add_to_leaderboard(leaderboard, [replace(strong, image_size="8x8", images="25", image_indices="0..24")])
    assert [row["image_indices"] for row in read_csv_rows()] == ["", "", "0..24", "24..53"]
