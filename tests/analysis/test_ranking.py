"""`caabench rank` on the bundled leaderboards, CSV files and run directories."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest
import toys

import caabench
from caabench.analysis.ranking import build_ranking
from caabench.storage.leaderboard_file import add_to_leaderboard, read_bundled_leaderboard, read_leaderboard

PLAIN_CSV = "model,autoattack,full scheduled\nA,50.5,3\nB,40,20.25\nC,45,0.5\nD,30,25\n"


def get_results(result, suite):
    return {
        record["model"]: (record["accuracy"], record["rank"], record["move"])
        for record in result.json["rankings"][0]["figures"]
        if record["suite"] == suite
    }


def rank_csv_text(cli, text, *arguments):
    Path("mine.csv").write_text(text, encoding="utf-8", newline="")
    return cli("rank", "mine.csv", "--format", "json", *arguments)


def test_published_ranks_are_not_significantly_correlated_with_autoattack(cli):
    correlations = {
        c["b"]: c for c in cli("rank", "--format", "json").json["correlations"] if "Published" in c["ranking"]
    }
    for name, rho in (("semantic scheduled", -0.417), ("full scheduled", 0.187)):
        assert (round(correlations[name]["spearman"], 3), correlations[name]["models"]) == (rho, 12)
        assert correlations[name]["spearman_low"] < 0 < correlations[name]["spearman_high"]
        assert "not significant" in next(line for line in cli("rank").out.splitlines() if name in line)


def test_tied_models_share_the_better_rank(cli):
    result = rank_csv_text(cli, "model,full scheduled\nA,5\nB,9\nC,5\nD,2\n")
    assert {model: rank for model, (_, rank, _) in get_results(result, "full").items()} == {
        "A": 2,
        "B": 1,
        "C": 2,
        "D": 4,
    }


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeffOur results;;\r\n\r\nModel;AutoAttack;Full (scheduled)\r\n"
        "A;50,5 %;3%\r\nB;40%;20,25%\r\nC;45%;0,5%\r\nD;30%;25%\r\n;;\r\n",
        "model\tAA\tfull_scheduled\tparams\nA\t0.505\t0.03\t11.2\nB\t.4\t0.2025\t\nC\t0.45\t0.005\t\nD\t0.3\t0.25\t\n",
        'sep=,\nmodel , autoattack, full scheduled\n A ,"50,5",3 ± 0.2\nB,40,"20,25"\nC,45,"0,5"\nD,30,25\n',
        "model,suite,attack,percent\n"
        + "".join(
            f"{m},linf,autoattack,{a}\n{m},full,scheduled,{f}\n"
            for m, a, f in csv.reader(PLAIN_CSV.splitlines()[1:])
        ),
    ],
)
def test_csv_dialects_give_the_same_ranks(cli, text):
    expected = {"A": (0.03, 3, -2), "B": (0.2025, 2, 1), "C": (0.005, 4, -2), "D": (0.25, 1, 3)}
    assert get_results(rank_csv_text(cli, text), "full") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN_CSV + "E,50,5,3\n", "line 6: more cells"),
        (PLAIN_CSV + "E,fifty,3\n", "line 6: 'fifty'"),
        (PLAIN_CSV + "E,150,3\n", "0 to 100"),
        (PLAIN_CSV + "A,50.5,4\n", "two figures"),
        (PLAIN_CSV + "Average,41,12\n", "Average is not a model"),
        ("model,full\nA,30%\nB,0.4\n", "fraction or a percentage"),
        ("model,full\nA,0.8\nB,0.3\n", "fraction or a percentage"),
        ("model,clean,full\nA,87.0,2.1\nB,0.851,0.049\n", "line 3: is 0.851 a fraction"),
        ("model,epsilon,full\nA,1e999999999,3\n", "must be numbers"),
        ("model,full ASR\nA,80\nB,30\n", "no column of accuracies"),
        ("name,full\nA,3\n", "column named model"),
        ("model,epsilon,full strong\nA,8/255,3\nB,4/255,9\n", "epsilons"),
        ("model,dataset,full strong\nA,svhn,3\nB,cifar10,9\n", "data sets"),
        ("model,full strong,full scheduled\nA,3,\nB,,9\n", "one attack"),
    ],
)
def test_ambiguous_or_invalid_csv_is_rejected(cli, text, message):
    rank_csv_text(cli, text).assert_rejected(message)


def test_strong_results_are_not_ranked_with_published_scheduled_results(cli):
    among = ("--among", "paper", "--data", "cifar10")
    rank_csv_text(cli, "model,full strong\nA,3\n", *among).assert_rejected("other attacks")
    rank_csv_text(cli, "model,full\nA,3\n", *among).assert_rejected("--attack")
    assert get_results(rank_csv_text(cli, "model,full scheduled\nA,21\n", *among), "full")["A"] == (
        0.21,
        3,
        None,
    )


def test_robustbench_fallback_and_other_sources_are_marked(cli):
    measured_rows = [
        row
        for row in read_bundled_leaderboard("measured")
        if row.model == "linf_resnet20" and row.attack != "autoattack"
    ]
    madry = [replace(row, model="=Madry", id="cifar10/Linf/Engstrom2019Robustness") for row in measured_rows]
    assert build_ranking("", madry).models[0]["autoattack"].percent == 49.25
    assert "autoattack" not in build_ranking("", [replace(row, epsilon="4/255") for row in madry]).models[0]
    add_to_leaderboard(Path("board.csv"), madry)
    assert read_leaderboard(Path("board.csv")) == madry
    lines = cli("rank", "board.csv", "--among", "paper").out.splitlines()
    assert "49.2‡" in (line_of_model := next(line for line in lines if "=Madry" in line))
    assert "†" not in line_of_model
    assert "3.7†" in next(line for line in lines if "Madry (ResNet-50)" in line)
    rows = csv.DictReader(io.StringIO(cli("rank", "board.csv", "--format", "csv").out))
    assert {row["model"] for row in rows} == {"'=Madry"}


def test_runs_are_ranked_and_added_once_verified(evaluate, cli):
    options = ("--suite", "3c", "--attack", "strong", "--effort", "quick", "--format", "json")
    runs = {name: evaluate(*options, "--out", name, model=name).json for name in ("small_cnn", "other_cnn")}
    ranked = get_results(cli("rank", *runs, "--format", "json"), "3c")
    assert {name: ranked[name][0] for name in runs} == {
        n: r["results"][0]["robust_accuracy"] for n, r in runs.items()
    }
    for _ in range(2):
        assert cli("rank", *runs, "--add-to", "board.csv").status == 0
    assert len(read_leaderboard(Path("board.csv"))) == 4
    assert get_results(cli("rank", "board.csv", "--format", "json"), "3c") == ranked

    evaluate("--suite", "3c", "--attack", "strong", "--out", "runs/harder")
    cli("rank", "runs/harder", "other_cnn").assert_rejected("effort=quick")
    cli("rank", "small_cnn", "--among", "measured").assert_rejected("data sets")
    assert "not comparable: runs/harder" in cli("rank").out
    Path("notes.csv").write_text(PLAIN_CSV)
    cli("rank", "small_cnn", "--add-to", "notes.csv").assert_rejected("left as it is")
    assert Path("notes.csv").read_text() == PLAIN_CSV


def test_run_directory_and_its_csv_rank_each_result_on_all_its_images(evaluate, cli):
    evaluate("--suite", "3a", "--attack", "random", "--out", "run")
    evaluate("--suite", "3c", "--attack", "random", "--out", "run", "--limit", 10, "--seed", 1)
    ranked = cli("rank", "run", "--format", "json")
    assert {f["suite"]: f["images"] for f in ranked.json["rankings"][0]["figures"]} == {
        "clean": 40,
        "3a": 40,
        "3c": 10,
    }
    assert "3c random has a robust accuracy" in cli("report", "run").out
    assert get_results(rank_csv_text(cli, cli("report", "run", "--format", "csv").out), "3a") == get_results(
        ranked, "3a"
    )


def test_parameterless_defense_is_a_distinct_model_with_masking_marked(cli):
    for name, call in (
        ("plain", lambda model, x: model(x)),
        ("rounded", lambda model, x: model((x * 4).round() / 4)),
    ):
        caabench.evaluate(
            toys.WrappedModel(call), toys.data(10), suite="3c", attack="random", normalize="none", out=name
        )
    rows = [line for line in cli("rank", "plain", "rounded").out.splitlines() if "WrappedModel [" in line]
    assert sorted("¶" in row for row in rows) == [False, True]
