"""Stored outcomes are reused only for an unchanged model, and a smaller command does not shrink a report."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import caabench
from caabench.analysis.run_reports import read_report
from caabench.engine.search_model import SearchModel
from caabench.evaluation.reloading import reload_inputs
from caabench.storage.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("device")
OPTIONS = {"suite": "brightness", "attack": "fixed", "steps": 1, "precision": "float32", "normalize": "none"}
LABELS = torch.arange(40)
DATA = ((6 * LABELS + 3) / 255).view(-1, 1, 1, 1).expand(-1, 3, 4, 4), LABELS


class LevelModel(nn.Module):
    """Class k is the mean pixel level 6k + 3. It has no weights, so every edit keeps its fingerprint."""

    def __init__(self, preprocess=lambda images: images, postprocess=lambda logits, levels: logits):
        super().__init__()
        self.preprocess, self.postprocess = preprocess, postprocess

    def forward(self, images):
        levels = 255 * self.preprocess(images).mean((1, 2, 3))[:, None]
        return self.postprocess(-(levels - 3 - 6 * LABELS.to(images.device)).abs(), levels)


def swap_last_classes(logits, levels):
    return logits[:, [*range(38), 39, 38]]


def sharpen_one_image(logits, levels):
    return logits * (1 + ((levels - 33).abs() < 1e-3))


def downgrade_to_format_2(run):
    path = Path(run, "run.json")
    stored = json.loads(path.read_text())
    del stored["index"], stored["surrogate_gradient"]
    path.write_text(json.dumps(stored | {"format": 2}))


def test_changed_model_gets_a_new_run_directory():
    models = LevelModel(), LevelModel(postprocess=swap_last_classes), LevelModel()
    first, changed, repeated = (caabench.evaluate(m, DATA, runs_dir="runs", **OPTIONS) for m in models)
    assert (first.clean_accuracy, changed.clean_accuracy) == (1, 38 / 40)
    assert first.directory == repeated.directory != changed.directory


def test_edits_that_keep_clean_predictions_are_refused():
    caabench.evaluate(LevelModel(), DATA, out="run", **OPTIONS)
    stored = Path("run/run.json").read_bytes()
    for model in (
        LevelModel(lambda images: images + ((images * 255).round() / 255 - images).detach()),
        LevelModel(lambda images: images.clamp(2 / 255, 250 / 255)),
        LevelModel(postprocess=sharpen_one_image),
    ):
        with pytest.raises(caabench.InputError, match="another model"):
            caabench.evaluate(model, DATA, out="run", **OPTIONS)
    assert Path("run/run.json").read_bytes() == stored


def test_reopening_refuses_a_changed_model():
    caabench.evaluate(LevelModel(), DATA, out="run", **OPTIONS)
    changed, manifest = LevelModel(postprocess=swap_last_classes), RunDirectory(Path("run")).read_manifest()
    with pytest.raises(caabench.InputError, match="another model"):
        caabench.verify("run", changed, DATA)
    with (
        pytest.raises(caabench.InputError, match="another model"),
        reload_inputs(manifest, changed, DATA, {}),
    ):
        pass


def test_changed_filter_is_refused():
    def evaluate_with_scorer(scorer):
        caabench.evaluate(LevelModel(), DATA, filter=caabench.Filter(scorer, 0.0), out="run", **OPTIONS)

    def select_score(logits, levels):
        return logits[:, 0]

    evaluate_with_scorer(LevelModel(postprocess=select_score))
    with pytest.raises(caabench.InputError, match="another filter"):
        evaluate_with_scorer(LevelModel(lambda images: images.clamp_max(250 / 255), select_score))


def test_format_2_is_checked_by_clean_predictions_and_witnesses():
    caabench.evaluate(LevelModel(), DATA, out="run", **OPTIONS)
    downgrade_to_format_2("run")

    def repair_upper_classes(logits, levels):
        """Class 39 wins wherever the level is perturbed. The test pattern's ten outputs are unchanged."""
        is_perturbed = ((levels - 3) / 6 - ((levels - 3) / 6).round()).abs() > 1e-3
        return torch.cat([logits[:, :39], logits[:, 39:] + 1000 * is_perturbed], 1)

    for edit, evidence in ((swap_last_classes, "clean prediction"), (repair_upper_classes, "witness")):
        with pytest.raises(caabench.InputError, match=evidence):
            caabench.evaluate(LevelModel(postprocess=edit), DATA, out="run", **OPTIONS)


def test_rounding_and_batch_size_do_not_prevent_reuse():
    first = caabench.evaluate(LevelModel(), DATA, runs_dir="runs", **OPTIONS)
    rounded = LevelModel(postprocess=lambda logits, levels: logits * (1 + 1e-5) + 1e-6 * levels)
    assert (
        caabench.evaluate(rounded, DATA, runs_dir="runs", batch_size=7, **OPTIONS).directory
        == first.directory
    )


def test_randomised_model_is_reused_where_it_draws_other_numbers(monkeypatch):
    def evaluate_with_noise(scale):
        model = LevelModel(lambda images: images + scale * torch.randn_like(images))
        return caabench.evaluate(model, DATA, runs_dir="runs", limit=2, **OPTIONS).directory

    first = evaluate_with_noise(0.02)
    assert evaluate_with_noise(0.04) != first
    monkeypatch.setattr("caabench.evaluation.manifest_builder._get_device_name", lambda device: "another GPU")
    assert evaluate_with_noise(-0.02) == first  # the same distribution


def test_outcomes_without_a_surrogate_are_not_reused_with_one(monkeypatch):
    caabench.evaluate(LevelModel(), DATA, out="run", limit=2, **OPTIONS)
    monkeypatch.setattr(SearchModel, "surrogate_name", "straight-through", raising=False)
    with pytest.raises(caabench.InputError, match="no surrogate"):
        caabench.evaluate(LevelModel(), DATA, out="run", limit=2, **OPTIONS)


def test_smaller_commands_keep_the_report_and_are_named_in_it():
    expected = caabench.evaluate(LevelModel(), DATA, out="run", limit=30, **OPTIONS)
    for suite, scope in (
        ("hue", {"limit": 5}),
        ("contrast", {"offset": 30}),
        ("linf", {"limit": 30, "seed": 1}),
    ):
        caabench.evaluate(LevelModel(), DATA, out="run", **OPTIONS | {"suite": suite} | scope)
    report = read_report(RunDirectory(Path("run")))
    assert (report.images, report.results) == (30, expected.results)
    hue, contrast, linf = report.notes[-3:]
    assert hue.startswith("hue fixed has a robust accuracy of 100.0% on 5 images")  # grey has no hue
    assert "on 10 images" in contrast and "seed 1" in linf
    downgrade_to_format_2("run")
    assert read_report(RunDirectory(Path("run"))).results == expected.results
