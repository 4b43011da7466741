"""The tables, HTML page and exported images of `caabench report`."""

import csv
import io
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import caabench

pytestmark = pytest.mark.usefixtures("device")
NAME_WITH_MARKUP = "=cmd() <script>a_b&c [red] $x$ |\x1b"
OPTIONS = (
    "--suite",
    "rotation,rotation+linf,3c",
    "--attack",
    "random,strong",
    "--effort",
    "quick",
    "--epsilon",
    "1/255",
)


def evaluate_model(evaluate, name):
    """Evaluate the toy model `name` into a run directory of the same name, and return its JSON report."""
    return evaluate(*OPTIONS, "--out", name, "--format", "json", model=name).json


def evaluate_model_with_markup_name(evaluate):
    result = evaluate_model(evaluate, "other_cnn")
    manifest = json.loads(Path("other_cnn/run.json").read_text())
    manifest["model"]["name"] = NAME_WITH_MARKUP
    Path("other_cnn/run.json").write_text(json.dumps(manifest))
    return result


@pytest.fixture
def runs(evaluate):
    return [evaluate_model(evaluate, "small_cnn"), evaluate_model_with_markup_name(evaluate)]


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_csv_has_a_row_per_model_and_a_column_per_suite_and_attack(cli, runs):
    for metric, key, suffix in (("ra", "robust_accuracy", "%"), ("asr", "attack_success_rate", "ASR %")):
        table = cli("report", "small_cnn", "other_cnn", "--metric", metric, "--format", "csv").out
        for row, run in zip(csv.DictReader(io.StringIO(table)), runs, strict=True):
            for result in run["results"]:
                attack = result["attack"].replace("strong", "strong (effort=quick)")
                cell = row[f"{result['suite']} {attack} {suffix}"]
                assert float(cell) == pytest.approx(100 * result[key], abs=1e-3)


def test_model_name_is_escaped_in_every_format(cli, evaluate):
    evaluate_model_with_markup_name(evaluate)

    def format_report(output):
        return cli("report", "other_cnn", "--format", output).out

    assert "=cmd() <script>a_b&c [red] $x$ |" in format_report("table")
    assert "\x1b" not in format_report("table")
    assert "\n'=cmd()" in format_report("csv")
    assert r"\<script\>a\_b\&c \[red\] \$x\$ \|" in format_report("markdown")
    assert r"\textless{}script\textgreater{}a\_b\&c {[}red{]} \$x\$" in format_report("latex")
    cli("check", "other_cnn", "--min", "3c=0", "--junit", "junit.xml")
    assert ElementTree.parse("junit.xml").find(".//testcase").get("classname") == NAME_WITH_MARKUP.replace(
        "\x1b", " "
    )


def test_html_page_is_self_contained(cli, runs):
    assert cli("report", "small_cnn", "other_cnn", "--html", "page.html", "--plots", "plots").status == 0
    page = ParsedPage("page.html")
    assert NAME_WITH_MARKUP[:-1] in page.text
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    images = [attributes for tag, attributes in page.tags if tag == "img"]
    assert all(image["src"].startswith("data:image/") for image in images)
    assert {"Ranks", "The loss along each component", "adversarial"} <= {image["alt"] for image in images}
    assert ", then " in page.text
    saved = [file.read_bytes()[:4] for file in Path("plots").iterdir()]
    assert saved == [b"%PDF"] * sum("svg" in image["src"][:20] for image in images)


def test_html_page_omits_gallery_if_model_cannot_be_reloaded(cli):
    caabench.evaluate(toys.small_cnn(), toys.data(10), suite="hue", attack="fixed", out="run")
    assert "--model" in cli("report", "run", "--html", "page.html").err
    assert "No gallery" in ParsedPage("page.html").text


def test_html_page_renders_without_adversarial_examples(evaluate, cli):
    evaluate("--suite", "linf", "--epsilon", 0, "--attack", "strong,autoattack", "--limit", 1, "--out", "run")
    assert cli("report", "run", "--html", "page.html", "--export", "exported").status == 0
    assert "100.0%" in ParsedPage("page.html").text


def test_export_index_records_whether_each_png_is_misclassified(cli, evaluate):
    evaluate_model(evaluate, "small_cnn")
    cli("report", "small_cnn", "--export", "exported")
    with Path("exported/index.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(list(Path("exported").glob("*/*.png"))) > 10
    for row in rows:
        image = torch.from_numpy(np.array(Image.open(f"exported/{row['file']}"))).permute(2, 0, 1) / 255
        is_misclassified = toys.small_cnn()(image[None]).argmax().item() != int(row["label"])
        assert row["still_misclassified"] == str(is_misclassified)
    cli("report", "small_cnn", "--export", "exported").assert_rejected("not an empty directory")


def test_class_names_are_stored_and_escaped(cli):
    names = ["$\\dark<script>", "=light&"]  # in sorted order
    for name, level in zip(names, (120, 135), strict=True):
        Path("images", name).mkdir(parents=True)
        Image.new("RGB", (4, 4), (level,) * 3).save(Path("images", name, "0.png"))
    model = f"{toys.__file__}:BrighterThanHalf"
    report = caabench.evaluate(model, "./images", suite="brightness", attack="fixed", out="run")
    assert report.class_names == names
    assert cli("report", "run", "--html", "page.html", "--export", "exported").status == 0
    page = ParsedPage("page.html")
    assert f"clean: {names[0]}seen as {names[1]}" in page.text.replace("\n        ", "")
    assert "script" not in {tag for tag, _ in page.tags}
    with Path("exported/index.csv").open(encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    assert (row["label_name"], row["prediction_name"]) == (names[0], f"'{names[1]}")
