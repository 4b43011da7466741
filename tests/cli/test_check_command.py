"""`caabench check`: regressions against a baseline, floors and CI summaries."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from synthetic_runs import write_run

from caabench.registry.attacks import ATTACKS
from caabench.storage.baseline_file import read_baseline_file, write_baseline_file

LINF_OPTIONS = ("--suite", "linf", "--attack", "strong", "--effort", "quick", "--epsilon", "2/255")


@pytest.fixture
def baseline(evaluate, cli):
    evaluate(*LINF_OPTIONS, "--out", "before")
    assert cli("check", "before", "--save-baseline", "baseline.json").status == 0
    return "baseline.json"


def test_another_seed_and_more_attacks_pass(evaluate, cli, baseline):
    evaluate(*LINF_OPTIONS, "--attack", "fixed", "--suite", "hue", "--seed", 5, "--out", "after")
    for reference in (baseline, "before"):
        result = cli("check", "after", "--baseline", reference, "--format", "json")
        assert (result.status, [check["suite"] for check in result.json["checks"]]) == (0, ["clean", "linf"])


def test_regression_fails_and_writes_summaries(evaluate, cli, baseline):
    evaluate(*LINF_OPTIONS, "--out", "after", model="other_cnn")
    saved = Path(baseline).read_bytes()
    file_options = ("--junit", "out/junit.xml", "--markdown", "summary.md", "--save-baseline", baseline)
    assert cli("check", "after", "--baseline", baseline, *file_options).status == 1
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert len(suite.findall("testcase/failure")) == int(suite.get("failures")) > 0
    assert "FAIL" in Path("summary.md").read_text()
    assert Path(baseline).read_bytes() == saved
    assert cli("check", "after", "--baseline", baseline, "--tolerance", 100).status == 0
    assert cli("check", "before", "--baseline", "after").status == 0


@pytest.mark.parametrize(("lost", "status"), [(5, 0), (6, 1)])
def test_a_drop_must_be_significant(cli, baseline, lost, status):
    """With two tests, five images lost give p = 2/32 and six give 2/64."""
    stored = read_baseline_file(Path(baseline))
    stored.correct_masks["linf"][(~stored.correct_masks["linf"]).nonzero()[0][:lost]] = True
    write_baseline_file(Path(baseline), stored)
    result = cli("check", "before", "--baseline", baseline, "--max-drop", 100, "--format", "json")
    assert (result.status, result.json["checks"][1]["p_value"]) == (status, pytest.approx(2 / 2**lost))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*LINF_OPTIONS, "--limit", 30), "other images"),
        ((*LINF_OPTIONS[:4], "--effort", "standard", "--epsilon", "2/255"), "another --effort"),
        ((*LINF_OPTIONS[:6], "--epsilon", "1/255"), "another epsilon"),
        (("--suite", "linf", "--attack", "fixed", "--epsilon", "2/255"), "no result for linf strong"),
    ],
)
def test_incompatible_runs_are_rejected(evaluate, cli, baseline, arguments, cause):
    evaluate(*arguments, "--out", "after")
    cli("check", "after", "--baseline", baseline, "--junit", "junit.xml").assert_rejected(cause)
    assert cause in ElementTree.parse("junit.xml").find(".//error").get("message")


def test_another_attack_revision_is_rejected(evaluate, cli, baseline, monkeypatch):
    monkeypatch.setitem(ATTACKS, "strong", replace(ATTACKS["strong"], revision=99))
    evaluate(*LINF_OPTIONS, "--out", "after")
    cli("check", "after", "--baseline", baseline).assert_rejected("another revision")


def test_floor_checks(cli, baseline):
    accuracy = read_baseline_file(Path(baseline)).correct_masks["linf"].mean()
    assert cli("check", "before", "--min", f"linf={accuracy}", "--min", "clean=100%").status == 0
    assert cli("check", "before", "--min", f"linf={accuracy + 0.001}").status == 1
    cli("check", "before", "--min", "").assert_rejected("give --baseline")
    assert "even a fall to 0%" in cli("check", "before", "--baseline", baseline, "--tolerance", 90).out
    cli("check", "before", "--min", "linf=10").assert_rejected("0.10, or 10%")
    cli("check", "before", "--min", "full=0.1").assert_rejected("unknown suite")


def test_only_a_valid_baseline_is_read_or_overwritten(cli, baseline):
    Path("settings.json").write_text("{}")
    cli("check", "before", "--save-baseline", "settings.json").assert_rejected("not a baseline")
    assert Path("settings.json").read_text() == "{}"
    stored = json.loads(Path(baseline).read_text())
    stored["verdicts"]["linf"]["bits"] = "AAAA"
    Path(baseline).write_text(json.dumps(stored))
    cli("check", "before", "--baseline", baseline).assert_rejected("damaged")


SUMMARY_OPTIONS = ("--junit", "junit.xml", "--markdown", "summary.md")


def read_summary_status():
    """Return the exit status that the JUnit and Markdown files both report."""
    suite, summary = ElementTree.parse("junit.xml").find("testsuite"), Path("summary.md").read_text()
    status = 2 if int(suite.get("errors")) else min(int(suite.get("failures")), 1)
    assert ("FAIL" in summary, "Not checked" in summary) == (status == 1, status == 2)
    return status


@pytest.mark.parametrize(
    ("lost", "options", "status"),
    [
        (3, (), 0),
        (4, (), 1),
        (4, ("--max-drop", 4), 0),
        (4, ("--tolerance", 4), 0),
        (5, ("--tolerance", 4), 1),
        (4, ("--tolerance", 10, "--max-drop", 3), 1),
        (1, ("--max-drop", 0), 1),
    ],
)
def test_a_large_drop_fails_without_being_significant(cli, lost, options, status):
    runs = write_run("after", range(100), range(lost)), "--baseline", write_run("before", range(100))
    result = cli("check", *runs, *options, *SUMMARY_OPTIONS, "--format", "json")
    assert (result.status, read_summary_status(), result.json["passed"]) == (status, status, not status)
    # Two comparisons need six lost images: 2 / 2**6 <= 0.05.
    assert result.json["checks"][1]["required_images"] == 600 // lost
    assert f"about {600 // lost} images" in Path("summary.md").read_text()
    assert (f"about {600 // lost} images" in Path("junit.xml").read_text()) == bool(status)


def test_a_significant_drop_of_a_low_accuracy_to_zero_fails(cli):
    """From 0.8% to 0%, which is within a tolerance of 1 point."""
    runs = (
        write_run("after", range(1000), range(1000)),
        "--baseline",
        write_run("before", range(1000), range(992)),
    )
    assert cli("check", *runs).status == 1
    assert cli("check", *runs, "--tolerance", 1).status == 0


def test_masked_gradients_pass_only_under_strong(cli):
    before = write_run("before", range(10), range(5), attack="random")
    after = write_run("after", range(10), [0], attack="random", masks_gradients=True)
    cli("check", after, "--min", "full=0.5").assert_rejected("masks its gradients", "--attack strong")
    assert cli("check", after, "--min", "full=0.95").status == 1
    assert cli("check", after, "--min", "clean=0.5").status == 0
    write_run(after, range(10), [0], masks_gradients=True)
    assert cli("check", after, "--min", "full=0.5").status == 0
    cli("check", after, "--baseline", before).assert_rejected("both the run and the baseline")


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--min", "full=0", "--save-baseline", "run"),
        ("--min", "full=0", "--max-drop", "nan"),
        ("--min", "full=0", "--tolerance", "many"),
        ("--baseline", "run", "--baseline", "other"),
    ],
)
def test_no_summary_reports_a_pass_after_an_error(cli, options):
    assert cli("check", write_run("run", range(4)), "--min", "full=0", *SUMMARY_OPTIONS).status == 0
    assert read_summary_status() == 0
    assert cli("check", "run", *options, *SUMMARY_OPTIONS).status == read_summary_status() == 2
