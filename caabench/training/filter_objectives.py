"""Adversarial training objectives for filters: the discriminator and the per-class detectors."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from caabench.analysis.statistics import compute_auc
from caabench.attacks.linf.sign_ascent import SignAscent, noise_gradients
from caabench.engine.filter_scorer import FilterScorer, compute_filter_loss
from caabench.engine.optimization import OptimizedModel
from caabench.engine.search_model import SearchModel
from caabench.filters.filter_file import write_filter_file
from caabench.filters.scores import gather_class_scores
from caabench.runtime.arrays import IntArray
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.runtime.tensors import to_device
from caabench.storage.cards import FilterCard
from caabench.threats.chains import ThreatModel
from caabench.threats.components import Linf
from caabench.training.adversaries import TrainingQueryEngine
from caabench.training.filter_recipes import FilterOptions, FilterRecipe
from caabench.training.objective import MIN_MICRO_BATCH_SIZE, Batch, MetricsRow, Objective
from caabench.training.random_fields import draw_log_uniform
from caabench.training.threshold import ValidationSet, compute_threshold

_MAX_ATTACKED_VALIDATION_IMAGES = 500


class FilterObjective(Objective):
    """Trains the filter to give low scores to natural images and high scores to attacked images.

    There is no data augmentation, because augmented images are not natural.
    """

    result_name = "filter.safetensors"

    def __init__(
        self,
        scorer: FilterScorer,
        card: FilterCard,
        validation_set: ValidationSet,
        options: FilterOptions,
        recipe: FilterRecipe,
        epsilon: float,
        batch_size: int,
        workers: WorkerGroup,
    ) -> None:
        """`card` is complete except for its threshold, which `export` sets."""
        self._scorer, self._card, self._validation_set, self._workers = scorer, card, validation_set, workers
        self._recipe, self._threat = recipe, ThreatModel([Linf(-epsilon, epsilon)])
        self._false_rejection_rate = options.false_rejection_rate
        self._search_model = SearchModel(
            scorer, validation_set.sample, optimize=options.input_options.precision == "auto"
        )
        # Checkpoints store the weights under the prefix "scorer.".
        self.network = nn.Sequential(OrderedDict(scorer=scorer.module)).train(scorer.module.training)
        self.micro_batch_size = max(scorer.batch_size, MIN_MICRO_BATCH_SIZE)
        self.schedule = self._recipe.schedule
        learning_rate = options.learning_rate or self.schedule.scale_learning_rate(batch_size)
        self.optimizers = self.schedule.create_optimizers(self.network, learning_rate)
        self.settings = {
            "kind": options.kind,
            "recipe": options.recipe,
            "epsilon": epsilon,
            "steps": self._recipe.steps,
            "delta": self._recipe.delta,
            "learning_rate": learning_rate,
            **options.threshold_settings,
        }
        if (channel_count := validation_set.sample.shape[1]) != 3:  # released runs have no such key
            self.settings["channels"] = channel_count
        if recipe.revision > 1:
            self.settings["revision"] = recipe.revision

    @abstractmethod
    def _attack_batch(self, batch: Batch) -> tuple[Tensor, IntArray]:
        """Return the attacked images and their target classes."""

    def generate_examples(self, batch: Batch) -> tuple[Tensor, ...]:
        self._search_model.sync_weights()
        attacked, target_classes = self._attack_batch(batch)
        labels = self._validation_set.labels[batch.ids]
        return batch.images, attacked, to_device(labels, attacked), to_device(target_classes, attacked)

    def compute_loss(self, network: nn.Module, *examples: Tensor) -> Tensor:
        natural, attacked, labels, target_classes = examples
        # One forward pass, so that batch norm statistics cannot reveal which half is attacked.
        scores = OptimizedModel(network, self._scorer.reader, self._search_model.optimizations)(
            torch.cat([natural, attacked])
        )
        natural_scores, attacked_scores = gather_class_scores(
            scores, torch.cat([labels, target_classes])
        ).chunk(2)
        return F.softplus(natural_scores).mean() + F.softplus(-attacked_scores).mean()

    def validate(self) -> MetricsRow:
        self._search_model.sync_weights()
        natural = self._gather_scores(self._validation_set.iterate_scores(self._scorer, self._workers))
        attacked = self._gather_scores(self._iterate_attacked_scores())
        threshold = compute_threshold(natural, self._false_rejection_rate)
        detection_rate = float((attacked >= threshold).mean())
        return {"auc": compute_auc(natural, attacked), "detection_rate": detection_rate}

    def is_best(self, row: MetricsRow, earlier: list[MetricsRow]) -> bool:
        return all((row["detection_rate"], row["auc"]) >= (r["detection_rate"], r["auc"]) for r in earlier)

    def export(self, path: Path) -> None:
        natural = self._validation_set.compute_scores(self._scorer)
        threshold = compute_threshold(natural, self._false_rejection_rate)
        write_filter_file(path, self._scorer.module, replace(self._card, threshold=threshold))

    def _minimize_score(
        self, batch: Batch, noise: Tensor, update_mask: Tensor | float, target_classes: IntArray
    ) -> Tensor:
        """Run signed gradient descent on the score where `update_mask` is set, at random step sizes."""
        recipe, images = self._recipe, batch.images
        # Validation has too few batches to cover the range of step sizes with one draw per batch.
        is_per_image = recipe.has_per_image_step_size or batch.is_held_out
        generator = batch.create_worker_rng() if is_per_image else batch.create_shared_rng()
        draws = draw_log_uniform(generator, recipe.step_sizes, len(images) if is_per_image else 1, 1, 1, 1)
        step_sizes = to_device(draws / 8, images)
        ascent = SignAscent(
            compute_filter_loss, step_sizes, lambda result: -noise_gradients(result) * update_mask
        )
        engine = TrainingQueryEngine(
            self._search_model, self._threat, images, np.zeros_like(target_classes), batch
        )
        return images + ascent.run(engine, noise, recipe.steps, target_classes)

    def _iterate_attacked_scores(self) -> Iterator[NDArray[np.float32]]:
        """Yield the scores of validation images attacked as at the end of the curriculum."""
        for ids, images in self._validation_set.iterate_batches(
            self._workers, _MAX_ATTACKED_VALIDATION_IMAGES
        ):
            attacked, target_classes = self._attack_batch(
                Batch(ids, images, (0, int(ids[0])), progress_fraction=1, is_held_out=True)
            )
            yield gather_class_scores(
                self._scorer.predict_float32(attacked), torch.from_numpy(target_classes)
            ).numpy()

    def _gather_scores(self, parts: Iterator[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.concatenate(
            [part for worker_parts in self._workers.gather(list(parts)) for part in worker_parts]
        )


class DiscriminatorObjective(FilterObjective):
    """Algorithm 1 of the paper: a fraction δ of the values is random noise that the attack cannot change."""

    def get_delta(self, progress_fraction: float) -> float:
        return 1 - (1 - self._recipe.delta) * min(progress_fraction / self._recipe.curriculum_fraction, 1)

    def _attack_batch(self, batch: Batch) -> tuple[Tensor, IntArray]:
        images, target_classes = batch.images, np.zeros(len(batch.ids), np.int64)
        mask_draws, noise_draws = to_device(
            batch.create_worker_rng(purpose=1).random((2, *images.shape), np.float32), images
        )
        is_fixed, epsilon = mask_draws < self.get_delta(batch.progress_fraction), self._threat.epsilon
        return self._minimize_score(
            batch, (2 * noise_draws - 1) * epsilon * is_fixed, ~is_fixed, target_classes
        ), target_classes


class PerClassObjective(FilterObjective):
    """Each class's detector must reject images of other classes, even after a targeted attack."""

    def _attack_batch(self, batch: Batch) -> tuple[Tensor, IntArray]:
        images, labels, generator = (
            batch.images,
            self._validation_set.labels[batch.ids],
            batch.create_worker_rng(purpose=1),
        )
        scores = self._search_model.search(images, torch.zeros(len(images)), None)[0].numpy().copy()
        scores[np.arange(len(labels)), labels] = np.inf
        # Sample the target from softmax(-scores) with the Gumbel-max trick: a detector that already
        # rejects the image would learn little from it.
        target_classes = (scores - generator.gumbel(size=scores.shape)).argmin(1)
        noise = to_device(2 * generator.random(images.shape, np.float32) - 1, images) * self._threat.epsilon
        return self._minimize_score(batch, noise, 1.0, target_classes), target_classes
