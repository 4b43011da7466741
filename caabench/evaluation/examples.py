"""Images and loss curves for the report of a stored run."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from caabench.analysis.curves import build_curves, is_curve_report
from caabench.analysis.report import Report
from caabench.attacks.linf.sign_ascent import SIGN_ASCENT_STEP_SIZE, project_noise
from caabench.evaluation.records import read_witness
from caabench.inputs.loading import ModelAndData
from caabench.registry.settings import SIGN_ASCENT_STEPS
from caabench.reports.illustrations import AdversarialExample, ImagePair, LossCurves
from caabench.runtime.files import write_text
from caabench.storage.csv_files import to_csv
from caabench.storage.integrity import ROW_KEY
from caabench.storage.run_directory import RunDirectory
from caabench.threats.chains import Chains
from caabench.threats.intervals import build_threat_model
from caabench.threats.witnesses import Witness, describe_witness, replay_witnesses

_CURVE_POINTS, _CURVE_PIXELS, _MAX_CURVES = 33, 2**16, 8
_UNNATURAL_IMAGE_COUNT = 6


def build_gallery(report: Report, inputs: ModelAndData, count: int) -> list[AdversarialExample]:
    """Select up to `count` adversarial examples of distinct images, round-robin over the suites."""
    if is_curve_report(report):
        return _build_curve_gallery(report, inputs, count)
    successes = report.behind_filter.outcomes.dropna(subset="components")
    if successes.empty:
        return []
    suites = list(report.worst_case)[::-1]
    preferred_suite = successes.image.rank(method="dense").astype(int) % len(suites)
    prioritized = successes.assign(
        suite_priority=(successes.suite.map(suites.index) - preferred_suite) % len(suites)
    )
    selected = (
        prioritized.sort_values(["image", "suite_priority"], kind="stable")
        .drop_duplicates("image")
        .head(count)
    )
    return sorted(_load_examples(report, inputs, selected), key=lambda example: example.image)


def _build_curve_gallery(report: Report, inputs: ModelAndData, count: int) -> list[AdversarialExample]:
    """Select the smallest witnesses of distinct images, round-robin over the suites, by ascending scale."""
    ranked = [
        curve.witness_rows.nsmallest(count, "scale").reset_index(drop=True)
        for curve in reversed(build_curves(report))
    ]
    selected = pd.concat(ranked).sort_index(kind="stable").drop_duplicates("image").head(count)
    return sorted(_load_examples(report, inputs, selected), key=lambda e: (e.scale, e.image))


def _load_exported_examples(report: Report, inputs: ModelAndData) -> Iterator[AdversarialExample]:
    if is_curve_report(report):
        for curve in build_curves(report):
            for example in _load_examples(report, inputs, curve.witness_rows):
                yield replace(example, suite=curve.suite)  # its witness may be that of a smaller suite
    else:
        successes = report.behind_filter.outcomes.dropna(subset="components")
        yield from _load_examples(report, inputs, successes.drop_duplicates(["suite", "image"], keep="last"))


def export(report: Report, inputs: ModelAndData, output_directory: Path) -> tuple[int, int]:
    """Save a PNG for each image and suite with an adversarial example; for a curve, its smallest.

    Return the number of files, and the number that remain adversarial after 8-bit quantization.
    """
    rows, names, has_scales = [], report.class_names, is_curve_report(report)
    for example in _load_exported_examples(report, inputs):
        relative_path = Path(example.suite, f"{example.image}.png")
        (output_directory / example.suite).mkdir(parents=True, exist_ok=True)
        Image.fromarray(example.adversarial).save(output_directory / relative_path)
        rows.append(
            [
                relative_path.as_posix(),
                example.image,
                example.attack,
                example.label,
                example.rounded_prediction,
                example.steps,
                example.rounded_prediction != example.label and not example.rounded_is_rejected,
                *([example.scale] if has_scales else []),
                *([names[example.label], names[example.rounded_prediction]] if names else []),
            ]
        )
    header = ["file", "image", "attack", "label", "prediction", "witness", "still_misclassified"]
    header += ["scale"] if has_scales else []
    header += ["label_name", "prediction_name"] if names else []
    write_text(output_directory / "index.csv", to_csv([header, *sorted(rows)]))
    return len(rows), sum(bool(row[header.index("still_misclassified")]) for row in rows)


def compute_loss_curves(report: Report, inputs: ModelAndData) -> list[LossCurves]:
    """Sweep each scalar component alone, and return the losses of a few correctly classified images.

    This corresponds to Figure 3 of the paper.
    """
    image_ids = report.by_image.image.to_numpy()[report.is_correct][
        : min(max(_CURVE_PIXELS // inputs.pixel_count, 2), _MAX_CURVES)
    ]
    if not len(image_ids):
        return []
    images = inputs.dataset.load(image_ids).to(inputs.classifier.device)
    curves = []
    for name in report.manifest.intervals:
        threat = build_threat_model([name], report.manifest.intervals)
        if threat.noise_index is None:
            values = threat.denormalize_values(np.linspace(0, 1, _CURVE_POINTS)[:, None])
            sweep = Chains(np.zeros((_CURVE_POINTS, 1), np.int64), values)
            losses = [
                _compute_losses(
                    inputs, threat.apply(image.expand(_CURVE_POINTS, -1, -1, -1), sweep, exact=True), label
                )
                for image, label in zip(images, inputs.labels[image_ids].tolist(), strict=True)
            ]
            curves.append(LossCurves(name, values[:, 0], torch.stack(losses).numpy()))
    return curves


def find_most_unnatural(report: Report, inputs: ModelAndData) -> list[ImagePair]:
    """Pair a few clean images with the L-infinity perturbation that maximizes the filter's score.

    This corresponds to Figure 3 of the discriminator paper.
    """
    if inputs.detector is None:
        return []
    selected = report.by_image.head(_UNNATURAL_IMAGE_COUNT)
    clean = inputs.dataset.load(selected.image.to_numpy()).to(inputs.classifier.device)
    noise, epsilon = torch.zeros_like(clean), report.manifest.intervals["linf"][1]
    for _ in range(SIGN_ASCENT_STEPS):
        _, gradients = inputs.detector.search(
            clean + noise, torch.tensor(selected.label.tolist()), gradients=True
        )
        assert gradients is not None
        noise = project_noise(clean, noise + SIGN_ASCENT_STEP_SIZE * epsilon * gradients.sign(), epsilon)
    pairs = zip(_to_uint8(clean).cpu(), _to_uint8(clean + noise).cpu(), strict=True)
    return [
        ImagePair(_to_hwc_array(clean_image), _to_hwc_array(perturbed_image))
        for clean_image, perturbed_image in pairs
    ]


def _compute_losses(inputs: ModelAndData, images: Tensor, label: int) -> Tensor:
    logits = inputs.classifier.compute_outputs(images).cpu()
    return F.cross_entropy(logits, torch.full((len(logits),), label), reduction="none")


def _load_examples(
    report: Report, inputs: ModelAndData, outcomes: pd.DataFrame
) -> Iterator[AdversarialExample]:
    """Replay the stored witnesses of the rows of `outcomes`."""
    assert report.directory is not None
    keys = set(outcomes[ROW_KEY].itertuples(index=False, name=None))
    # The attacks of one report have one `max_scale`, which may be out of range for an unused component.
    specs, intervals = report.manifest.attack_specs, report.manifest.intervals
    components = [name for name in intervals if any(name in spec.components for spec in specs)]
    threat = build_threat_model(components, intervals, specs[0].max_scale)
    for table in RunDirectory(report.directory).read_tables():
        row_keys = zip(*(table[column].to_pylist() for column in ROW_KEY), strict=True)
        if not (rows := table.filter([key in keys for key in row_keys]).to_pylist()):
            continue
        clean = inputs.dataset.load(np.array([row["image"] for row in rows]))
        witnesses: list[Witness] = [read_witness(row, threat.epsilon, clean.shape[1:]) or [] for row in rows]
        adversarial = _to_uint8(replay_witnesses(threat, clean.to(inputs.classifier.device), witnesses))
        rounded = adversarial.float() / 255
        predictions = inputs.classifier.predict_float32(rounded).argmax(1)
        rejection_mask = (
            inputs.detector.predict_float32(rounded, predictions) >= 0
            if inputs.detector
            else torch.zeros(len(rows))
        )
        for row, witness, clean_image, perturbed_image, prediction, is_rejected in zip(
            rows,
            witnesses,
            _to_uint8(clean),
            adversarial.cpu(),
            predictions.tolist(),
            rejection_mask,
            strict=True,
        ):
            metadata = row["image"], row["suite"], row["attack"], row["label"], row["prediction"]
            yield AdversarialExample(
                _to_hwc_array(clean_image),
                _to_hwc_array(perturbed_image),
                *metadata,
                describe_witness(witness),
                prediction,
                bool(is_rejected),
                row.get("scale"),
            )


def _to_uint8(images: Tensor) -> Tensor:
    return (images * 255).round().clamp(0, 255).byte()


def _to_hwc_array(image: Tensor) -> NDArray[np.uint8]:
    """Return shape (H, W, 3), or (H, W) for one channel, which Pillow and Matplotlib read as grayscale."""
    return (image[0] if len(image) == 1 else image.permute(1, 2, 0)).contiguous().numpy()
