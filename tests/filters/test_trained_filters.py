"""Filters from train-filter, through the command line and the API."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from torch import nn

import caabench
from caabench import InputError

pytestmark = pytest.mark.usefixtures("device")
CNN_SPEC = f"{toys.__file__}:small_cnn"


@pytest.fixture(scope="module")
def filter_directory(tmp_path_factory):
    """A directory with toy data and a filter of each kind."""
    directory = tmp_path_factory.mktemp("filters")
    images, labels = toys.data(700)
    np.savez(directory / "train.npz", images=images[:640].numpy(), labels=labels[:640].numpy())
    np.savez(directory / "test.npz", images=images[640:].numpy(), labels=labels[640:].numpy())
    caabench.train_filter(
        directory / "train.npz",
        out=directory / "discriminator",
        epochs=5,
        validation=200,
        batch_size=16,
        learning_rate=0.05,
    )
    caabench.train_filter(directory / "train.npz", toys.small_cnn(), out=directory / "kde", kind="kde")
    caabench.train_filter(
        directory / "train.npz", toys.small_cnn(), out=directory / "per-class", kind="per-class"
    )
    return directory


@pytest.fixture
def evaluate_filters(cli, filter_directory):
    def call(kinds, *arguments, model=CNN_SPEC):
        filters = [part for kind in kinds.split() for part in ("--filter", filter_directory / kind)]
        return cli(
            "evaluate", "--model", model, "--data", filter_directory / "test.npz", *filters, *arguments
        )

    return call


def test_a_trained_discriminator_rejects_pgd_and_few_clean_images(evaluate_filters):
    summary = evaluate_filters("discriminator", "--attack", "bim", "--format", "json").json
    assert summary["ld_rate"] < 0.1 and summary["results"][0]["ld_rate"] > 0.9


@pytest.mark.parametrize("kind", ["discriminator", "kde"])
def test_false_rejection_rate_sets_the_threshold(kind):
    images, labels = toys.data(600)
    model, options = (toys.small_cnn(), {}) if kind == "kde" else (None, {"epochs": 1})
    options |= {"data": (images[:400], labels[:400]), "model": model, "kind": kind, "validation": 200}
    trained = caabench.train_filter(false_rejection_rate=0.5, **options)
    guarded = caabench.Guarded(toys.small_cnn(), caabench.load_filter(trained.path, toys.small_cnn()))
    assert 0.35 < (guarded(images[400:]).classes == caabench.ABSTAIN).float().mean() < 0.65
    with pytest.raises(InputError, match="another false rejection rate"):
        caabench.train_filter(**options)
    with pytest.raises(InputError, match="needs --validation 1000"):
        caabench.train_filter(false_rejection_rate=0.001, **options)


@pytest.mark.parametrize("kind", ["kde", "per-class"])
def test_classifier_specific_filter_rejects_other_weights(evaluate_filters, filter_directory, kind):
    evaluate_filters(kind, model=f"{toys.__file__}:other_cnn").assert_rejected("for another classifier")
    loaded = pickle.loads(pickle.dumps(caabench.load_filter(filter_directory / kind, toys.small_cnn())))
    assert caabench.Guarded(toys.small_cnn(), loaded)(toys.generate_images(2)).classes.shape == (2,)
    with pytest.raises(InputError, match="for another classifier"):
        caabench.Guarded(toys.other_cnn(), loaded)
    with pytest.raises(InputError, match="for another classifier"):
        caabench.evaluate(toys.other_cnn(), toys.data(4), filter=loaded)


def test_bundled_filter_name_that_is_also_a_directory_is_ambiguous(filter_directory):
    shutil.copytree(filter_directory / "discriminator", "demo")
    with pytest.raises(InputError, match=r"Write \./demo"):
        caabench.load_filter("demo")
    assert caabench.load_filter("./demo").image_size == (8, 8)


def test_several_filters_give_one_table_and_runs_that_verify(evaluate_filters, cli):
    options = (
        "--suite",
        "linf",
        "--attack",
        "bim,strong",
        "--effort",
        "quick",
        "--limit",
        20,
        "--out",
        "runs",
    )
    result = evaluate_filters("discriminator kde per-class", *options)
    assert result.status == 0, result.err
    assert (
        "HD-Acc kde" in result.out and "LD Rate per-class" in result.out and "linf accuracy gap" in result.out
    )
    runs = list(Path("runs").iterdir())
    assert len(runs) == 3
    for run in runs:
        assert cli("verify", run).status == 0
    assert cli("report", *runs, "--html", "page.html", "--format", "csv").out.count("HD-Acc") == 5
    page = Path("page.html").read_text()
    assert all(page.count(f"<h3>{title}") == 3 for title in ("ROC curves", "What the filter finds"))


def test_verify_catches_a_witness_that_the_filter_rejects(evaluate_filters, cli):
    evaluate_filters("discriminator", "--attack", "bim", "--epsilon", "16/255", "--out", "run")
    (file,) = Path("run/outcomes").glob("*.parquet")
    table = pq.read_table(file)
    column_index = table.schema.get_field_index("witness_excess")
    pq.write_table(table.set_column(column_index, "witness_excess", pa.array([-1.0] * len(table))), file)
    result = cli("verify", "run")
    assert result.status == 1 and "the filter rejects the replayed image" in result.out


def test_hd_accuracy_without_strong_is_rejected_or_flagged(evaluate_filters, evaluate, cli):
    assert evaluate_filters("kde", "--attack", "bim", "--limit", 4, "--out", "blind").status == 0
    cli("rank", "blind").assert_rejected("knew about the filter")
    cli("rank", "blind", "--add-to", "board.csv").assert_rejected("knew about the filter")
    evaluate("--attack", "bim", "--limit", 4, "--out", "bare")
    cli("rank", "bare", "--add-to", "board.csv", "--metric", "hd").assert_rejected("no HD-Acc")
    assert not Path("board.csv").exists()

    weak_options = ("--suite", "linf", "--limit", 4, "--effort", "quick", "--format", "json", "--attack")
    assert "far too high" in str(evaluate_filters("kde", *weak_options, "penalty").json["notes"])
    assert "far too high" not in str(evaluate_filters("kde", *weak_options, "penalty,strong").json["notes"])


def test_invalid_filter_options_are_rejected(evaluate_filters, cli, filter_directory):
    evaluate_filters("", "--attack", "f-prior").assert_rejected("Give --filter")
    evaluate_filters("", "--filter", "cifar").assert_rejected("Did you mean cifar10")
    evaluate_filters("discriminator", "--image-size", 16).assert_rejected("is for 8×8 images")
    evaluate_filters("train.npz").assert_rejected("not a filter file")
    train = ("train-filter", "--data", filter_directory / "train.npz")
    cli(*train, "--kind", "kde").assert_rejected("needs --model")
    cli(*train, "--model", CNN_SPEC).assert_rejected("takes no --model")
    cli(*train, "--kind", "kde", "--model", CNN_SPEC, "--epochs", 2).assert_rejected("does not apply")
    cli(*train, "--validation", 50).assert_rejected("100 or more")
    assert not Path("runs").exists()


def test_classifier_specific_filter_rejects_another_architecture_with_the_same_weights(filter_directory):
    other_architecture = toys.small_cnn()
    other_architecture[2] = nn.SiLU()
    with pytest.raises(InputError, match="for another classifier"):
        caabench.load_filter(filter_directory / "kde", other_architecture)
