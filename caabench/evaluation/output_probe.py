"""Output probes, which detect that a model or filter has changed although its weights have not.

A probe stores sketches (random projections) of the outputs on a few images, and their numerical error.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from caabench.filters.scores import reshape_filter_scores
from caabench.inputs.loading import ModelAndData
from caabench.runtime.arrays import FloatArray, IntArray
from caabench.runtime.devices import force_float32, fork_random_state
from caabench.storage.run_index import OutputProbe

SKETCH_WIDTH = 16
_MASKED_LOGIT_THRESHOLD = -1e4  # lower logits denote masked classes, and would inflate the tolerances
_PROBE_PIXELS, _MIN_PROBE_IMAGES, _MAX_PROBE_IMAGES = 2**14, 4, 16
_PERTURBATION_COUNT, _RANDOM_SAMPLE_COUNT = 8, 8
_RELATIVE_INPUT_PERTURBATION = 1e-6


def sketch_outputs(outputs: Tensor) -> FloatArray:
    """Project `outputs` (images, classes) to at most SKETCH_WIDTH columns. Each class adds to one column."""
    values = outputs.detach().cpu().double().nan_to_num(0, 0, 0).numpy()
    values = np.where(values > _MASKED_LOGIT_THRESHOLD, values, 0)
    if (class_count := values.shape[1]) > SKETCH_WIDTH:
        # Distinct weights expose a permutation of the classes within one sum.
        generator = np.random.RandomState(0)
        weights = generator.uniform(0.5, 1.5, class_count) * generator.choice([-1, 1], class_count)
        terms = np.pad(values * weights, ((0, 0), (0, -class_count % SKETCH_WIDTH)))
        terms = terms.reshape(len(values), -1, SKETCH_WIDTH)
        values = terms.sum(1) / np.sqrt(terms.shape[1])
    return values.astype(np.float32)


def select_probe_images(inputs: ModelAndData, image_ids: IntArray) -> list[int]:
    image_count = min(max(_PROBE_PIXELS // inputs.pixel_count, _MIN_PROBE_IMAGES), _MAX_PROBE_IMAGES)
    if inputs.classifier.is_random:
        image_count = _MIN_PROBE_IMAGES
    return sorted(np.random.RandomState(0).permutation(np.sort(image_ids))[:image_count].tolist())


def measure_probes(inputs: ModelAndData, image_ids: list[int], epsilon: float) -> dict[str, OutputProbe]:
    """Probe the model and, if there is one, the filter."""
    images = _perturb_images(inputs.dataset.load(np.array(image_ids)).numpy(), epsilon)
    measure = partial(_measure_probe, inputs, image_ids, images)
    probes = {"model": measure(inputs.classifier, inputs.classifier.is_random)}
    if (loaded_filter := inputs.filter) is not None:
        probes["filter"] = measure(
            lambda batch: reshape_filter_scores(loaded_filter.scorer(batch.clone()), len(batch)), False
        )
    return probes


def decode_sketches(probe: OutputProbe) -> FloatArray:
    """Return shape (perturbations, images, sketch width)."""
    values = np.frombuffer(b64decode(probe.sketches), "<f4")
    return values.reshape(_PERTURBATION_COUNT, len(probe.image_ids), -1)


def _perturb_images(images: FloatArray, epsilon: float) -> FloatArray:
    """Return (perturbations, N, C, H, W) variants that span the threat model.

    Changing them invalidates the probes stored in existing runs.
    Elementwise NumPy operations and np.random.RandomState give the same bits on every machine.
    """
    noise = np.random.RandomState(0).uniform(-1, 1, images.shape)
    shifted = np.pad(images, ((0, 0), (0, 0), (1, 0), (1, 0)))[:, :, :-1, :-1]
    variants: list[np.ndarray] = [
        # Variant 0 measures numerical error; its noise keeps pixels off rounding boundaries.
        images + max(epsilon, 1 / 255) * noise,
        images,
        images + epsilon * np.sign(noise),
        images + 0.193,
        images - 0.193,
        images * 1.293,
        0.707 * np.roll(images, 1, axis=1) + 0.101 * images,
        0.617 * shifted + 0.383 * images,
    ]
    return np.stack(variants).clip(0, 1).astype(np.float32)


@torch.no_grad()
def _measure_probe(
    inputs: ModelAndData,
    image_ids: list[int],
    variants: FloatArray,
    network: Callable[[Tensor], Tensor],
    is_random: bool,
) -> OutputProbe:
    classifier = inputs.classifier

    def compute_sketches(
        pixels: FloatArray, *, is_batched: bool = not is_random, seed: int = 0
    ) -> FloatArray:
        images = torch.from_numpy(pixels).to(classifier.device)
        with force_float32(classifier.device), fork_random_state(seed, classifier.device):
            if is_batched:
                return sketch_outputs(torch.cat(classifier.batcher.map(network, images)))
            # Use batch size 1, so that the random samples do not depend on the batch size.
            sample_indices = range(_RANDOM_SAMPLE_COUNT if is_random else 1)
            outputs = [torch.cat([network(image[None]) for _ in sample_indices]).mean(0) for image in images]
            return sketch_outputs(torch.stack(outputs))

    all_images, noisy_images = np.concatenate(variants), variants[0]
    sketches = compute_sketches(all_images)

    def measure_error(repeated: FloatArray) -> float:
        return float(np.abs(repeated - sketches[: len(repeated)]).max())

    return OutputProbe(
        image_ids,
        b64encode(sketches.astype("<f4").tobytes()).decode(),
        input_error=measure_error(
            compute_sketches(noisy_images * np.float32(1 - _RELATIVE_INPUT_PERTURBATION))
        ),
        batch_error=0.0 if is_random else measure_error(compute_sketches(noisy_images, is_batched=False)),
        sampling_error=measure_error(compute_sketches(all_images, seed=1)) if is_random else 0.0,
    )
