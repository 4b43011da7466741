"""Generalized adversarial training (GAT), as an objective of the training loop."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from caabench.attacks.strong.attack import run_strong_attack
from caabench.data.class_names import NUMERIC
from caabench.engine.attack_state import AttackState
from caabench.engine.optimization import OptimizedModel
from caabench.engine.query_engine import QueryEngine
from caabench.engine.search_model import SearchModel
from caabench.errors import InputError
from caabench.inputs.loading import ModelAndData
from caabench.models.model_file import write_model_file
from caabench.registry.components import sort_components
from caabench.registry.settings import AttackSettings
from caabench.registry.suites import require_suite_components
from caabench.runtime.arrays import IntArray
from caabench.runtime.distributed.worker_group import WorkerGroup
from caabench.runtime.tensors import take_rows, to_device
from caabench.storage.cards import ModelCard
from caabench.threats.chains import ThreatModel
from caabench.threats.intervals import build_suite_threat
from caabench.threats.registration import build_component_records
from caabench.training.adversaries import NoAttack, TrainingQueryEngine
from caabench.training.augmentation import crop_randomly, flip_horizontally
from caabench.training.fast_adversary import DEFAULT_MIN_NOISE, compute_damped_cross_entropy
from caabench.training.gat_recipes import RECIPES, GatOptions
from caabench.training.objective import MIN_MICRO_BATCH_SIZE, Batch, MetricsRow, Objective

_TRADES_BETA = 6.0
# Ratios between the clean accuracies of two validations, for `has_collapsed` and `is_best` respectively.
_COLLAPSE_ACCURACY_RATIO, _COMPARABLE_ACCURACY_RATIO = 0.5, 0.8
_MICRO_BATCHES_PER_VALIDATION_CHUNK = 8


class GatObjective(Objective):
    result_name = "model.safetensors"

    def __init__(
        self,
        inputs: ModelAndData,
        options: GatOptions,
        batch_size: int,
        validation_ids: IntArray,
        workers: WorkerGroup,
    ) -> None:
        self._inputs, self._options, self._workers = inputs, options, workers
        self._validation_ids = validation_ids[workers.rank :: workers.count]
        self._validation_size = len(validation_ids)
        self._majority_class_fraction = float(
            np.bincount(inputs.labels[validation_ids]).max() / len(validation_ids)
        )
        recipe, benchmark = RECIPES[options.recipe], inputs.dataset.benchmark or inputs.model.benchmark
        self.schedule = recipe.get_schedule(benchmark)
        self._augmentations = options.get_augmentations(
            inputs.dataset.benchmark or inputs.dataset.training_benchmark
        )
        self._beta = (options.beta or _TRADES_BETA) if options.loss == "trades" else None

        names = sort_components(require_suite_components(options.selected_suite.name, inputs.channel_count))
        self._threat = build_suite_threat(
            names, options.epsilon, options.intervals, inputs.default_epsilon, inputs.channel_count
        )
        adversary_options = {} if options.min_noise is None else {"min_noise": options.min_noise}
        if adversary_options and self._threat.noise_index is None:
            raise InputError(
                f"--min-noise does not apply to the suite {options.selected_suite.name}, which has no noise"
            )
        self._adversary = recipe.adversary(
            self._threat, options.steps or recipe.steps, workers, inputs, **adversary_options
        )
        self._search_model = self._create_search_model()

        self.network = inputs.classifier.module
        self.micro_batch_size = max(inputs.classifier.batch_size, MIN_MICRO_BATCH_SIZE)
        learning_rate = options.learning_rate or self.schedule.scale_learning_rate(batch_size)
        self.optimizers = self.schedule.create_optimizers(self.network, learning_rate)
        self.settings = {
            "recipe": options.recipe,
            "loss": options.loss,
            "beta": self._beta,
            "threat_model": {
                component.name: [component.low, component.high] for component in self._threat.components
            },
            "steps": self._adversary.steps,
            "augmentation": self._augmentations,
            "learning_rate": learning_rate,
            # Defaults are stored as None, so that a training.json without these two keys still matches.
            "color_invariant": inputs.model.is_color_invariant or None,
            "min_noise": None if options.min_noise == DEFAULT_MIN_NOISE else options.min_noise,
        }
        if records := build_component_records(self._threat.components, inputs.sample.shape[1:]):
            self.settings["component_checksum"] = {name: record.checksum for name, record in records.items()}

    def generate_examples(self, batch: Batch) -> tuple[Tensor, ...]:
        images, labels = self._adversary.prepare_images(batch), self._inputs.labels[batch.ids]
        random = batch.create_worker_rng()
        if "crop" in self._augmentations:
            images = crop_randomly(images, random, *RECIPES[self._options.recipe].crop)
        if "flip" in self._augmentations:
            is_flipped = random.random(len(images)) < 0.5
            images, batch = flip_horizontally(images, is_flipped), replace(batch, is_flipped=is_flipped)
        self._search_model.sync_weights()
        engine = TrainingQueryEngine(self._search_model, self._adversary.threat, images, labels, batch)
        return self._adversary.attack(engine, batch).detach().clamp(0, 1), to_device(labels, images), images

    def compute_loss(self, network: nn.Module, *examples: Tensor) -> Tensor:
        attacked, labels, natural = examples
        # Train with the memory format and precision that were verified for the search model.
        optimized_model = OptimizedModel(
            network, self._inputs.classifier.reader, self._search_model.optimizations
        )
        if self._beta is None:
            loss_function = (
                compute_damped_cross_entropy if self._options.loss == "damped" else F.cross_entropy
            )
            return loss_function(optimized_model(attacked), labels)
        natural_logits, attacked_logits = optimized_model(torch.cat([natural, attacked])).chunk(2)
        return compute_trades_loss(natural_logits, attacked_logits, labels, self._beta)

    def validate(self) -> MetricsRow:
        inputs, threats = self._inputs, self._get_validation_threats()
        search_model = self._create_search_model()
        counts, chunk_size = (
            np.zeros(2 + len(threats)),
            _MICRO_BATCHES_PER_VALIDATION_CHUNK * self.micro_batch_size,
        )
        for start in range(0, len(self._validation_ids), chunk_size):
            ids = self._validation_ids[start : start + chunk_size]
            images, labels = inputs.dataset.load(ids).to(inputs.classifier.device), inputs.labels[ids]
            rows = np.flatnonzero(inputs.classifier.predict_float32(images).argmax(1).numpy() == labels)
            counts[:2] += len(ids), len(rows)
            # Each threat model contains the previous one, so misclassified images are not attacked again.
            for column, threat in enumerate(threats.values(), 2):
                if len(rows):
                    engine = QueryEngine(
                        search_model,
                        AttackState(threat, take_rows(images, rows), labels[rows], ids[rows], (0,)),
                    )
                    # A model in training can learn to mask its gradients against a short noise attack.
                    run_strong_attack(
                        engine, AttackSettings(effort="quick" if threat.noise_index is None else "standard")
                    )
                    rows = rows[~engine.state.is_misclassified]
                counts[column] += len(rows)
        image_count, *correct_counts = self._workers.sum(counts).tolist()
        return {
            name: count / image_count
            for name, count in zip(["clean_accuracy", *threats], correct_counts, strict=True)
        }

    def is_best(self, row: MetricsRow, earlier: list[MetricsRow]) -> bool:
        """Ignore collapsed models: a constant classifier is trivially robust on the class it predicts."""
        uncollapsed = [other for other in earlier if not self.has_collapsed(other, [])]
        if uncollapsed and self.has_collapsed(row, uncollapsed):
            return False
        metric = "clean_accuracy" if type(self._adversary) is NoAttack else "robust_accuracy"
        min_clean_accuracy = _COMPARABLE_ACCURACY_RATIO * row["clean_accuracy"]
        best_accuracy = max(
            (other[metric] for other in uncollapsed if other["clean_accuracy"] >= min_clean_accuracy),
            default=0,
        )
        # Within one standard error, prefer the model that has trained longer.
        return row[metric] >= best_accuracy - self._compute_standard_error(best_accuracy)

    def has_collapsed(self, row: MetricsRow, earlier: list[MetricsRow]) -> bool:
        """Return whether clean accuracy is at the majority-class baseline, or far below an earlier value."""
        clean_accuracy, baseline = row["clean_accuracy"], self._majority_class_fraction
        has_dropped = any(
            clean_accuracy < _COLLAPSE_ACCURACY_RATIO * other["clean_accuracy"] for other in earlier
        )
        return has_dropped or clean_accuracy <= baseline + self._compute_standard_error(baseline)

    def export(self, path: Path) -> None:
        model, dataset = self._inputs.model, self._inputs.dataset
        image_size = self._options.image_size or model.image_size
        if image_size is None and dataset.resize and "imagenet" not in (model.benchmark, dataset.benchmark):
            image_size = dataset.resize.image_size
        class_order = None if dataset.class_order == NUMERIC else dataset.class_order
        # The names of a fine-tuned model's earlier classes no longer apply.
        class_names = dataset.get_class_names(self._inputs.classifier.classes) or self._inputs.class_names
        card = ModelCard(
            model.architecture,
            dataset.benchmark,
            str(model.normalization),
            image_size,
            class_order,
            dataset.channel_count,
            class_names,
            model.is_color_invariant,
        )
        write_model_file(path, self._inputs.network, card)

    def state_dict(self) -> dict[str, Any]:
        return self._adversary.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adversary.load_state_dict(state)

    def _create_search_model(self) -> SearchModel:
        return SearchModel(
            self._inputs.classifier,
            self._inputs.sample,
            optimize=self._options.input_options.precision == "auto",
        ).with_best_gradient

    def _compute_standard_error(self, rate: float) -> float:
        return math.sqrt(rate * (1 - rate) / self._validation_size)

    def _get_validation_threats(self) -> dict[str, ThreatModel]:
        scalars = [component for component in self._threat.components if not component.is_per_pixel]
        semantic = {"semantic_accuracy": ThreatModel(scalars)} if 0 < len(scalars) < len(self._threat) else {}
        return {**semantic, "robust_accuracy": self._threat}


def compute_trades_loss(natural: Tensor, attacked: Tensor, labels: Tensor, beta: float) -> Tensor:
    divergence = F.kl_div(
        attacked.log_softmax(1), natural.log_softmax(1), reduction="batchmean", log_target=True
    )
    return F.cross_entropy(natural, labels) + beta * divergence
