"""Runs a user's attack function on each batch, and submits its valid results for confirmation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caabench.attacks.counting_model import CountingModel
from caabench.attacks.custom.results import convert_results
from caabench.engine.criteria import TargetedMisclassification
from caabench.engine.query_engine import QueryEngine
from caabench.errors import InputError, wrap_input_errors
from caabench.models.module_state import freeze_parameters, preserve_module_state
from caabench.registry.settings import AttackSettings
from caabench.runtime.arrays import IntArray, are_responses_close
from caabench.runtime.tensors import take_rows, to_device
from caabench.threats.chains import NO_STEP, Chains, ThreatModel

OPTIONAL_KEYWORDS = ("intervals", "image_ids", "target_labels")
_ASSUMED_PASSES = 100
_PROBE_IMAGE_COUNT = 2


@dataclass(frozen=True)
class CustomAttack:
    name: str
    function: Callable[..., Any]
    keywords: tuple[str, ...]
    """Those of OPTIONAL_KEYWORDS that `function` declares."""

    def estimate_passes(self, threat: ThreatModel, settings: AttackSettings) -> float:
        return _ASSUMED_PASSES

    def run(self, engine: QueryEngine, settings: AttackSettings) -> None:
        state, classifier = engine.state, engine.search_model.classifier
        chains, probe_images = state.threat.create_chains(state.images), state.images[:_PROBE_IMAGE_COUNT]
        expected_outputs = classifier.predict_float32(probe_images).flatten().tolist()
        network = engine.search_model.get_float32_network()
        for block in engine.split_into_blocks(len(state), batches=1):
            rows = np.arange(len(state))[block]
            state.report_progress(rows[0] / len(state))
            results = self._call_function(engine, network, rows)
            chains[rows] = self._validate_results(engine, rows, results)
            if len(rows := rows[chains.order[rows, 0] != NO_STEP]):
                engine.confirm_exact_candidates(rows, chains[rows])
        # The function cannot reach the weights through its argument, but may hold its own reference to them.
        outputs = classifier.predict_float32(probe_images).flatten().tolist()
        if not are_responses_close(expected_outputs, outputs):
            raise InputError(f"the attack {self.name} has changed the model, so its results are not valid")
        if engine.detector is not None:
            engine.record_final_iterates(chains)

    def _call_function(self, engine: QueryEngine, network: Callable[[Tensor], Tensor], rows: IntArray) -> Any:
        """Call the function with copies of the images and labels of `rows`, and count its passes."""
        state, classifier, threat = engine.state, engine.search_model.classifier, engine.state.threat

        def copy_rows(values: IntArray) -> Tensor:
            return to_device(values[rows], state.images)

        labels, target_labels = copy_rows(state.labels), None
        if isinstance(criterion := state.criterion, TargetedMisclassification):
            labels, target_labels = copy_rows(criterion.true_labels), copy_rows(criterion.target_labels)
        options = {
            "intervals": {component.name: (component.low, component.high) for component in threat.components},
            "image_ids": copy_rows(state.image_ids),
            "target_labels": target_labels,
        }
        epsilon = 0.0 if threat.noise_index is None else threat.components[threat.noise_index].high
        model = _ModelProxy(engine, network)
        try:
            with (
                preserve_module_state(classifier.module, classifier.device),
                freeze_parameters(classifier.module),
                torch.enable_grad(),
            ):
                results = self.function(
                    model,
                    take_rows(state.images, rows),
                    labels,
                    epsilon,
                    **{keyword: options[keyword] for keyword in self.keywords},
                )
        except Exception as error:
            if error is not model.progress_error:
                with wrap_input_errors(f"the attack {self.name} failed"):
                    classifier.batcher.reduce_batch_size(error, len(rows))  # raises unless out of memory
            raise  # after a memory error, the runner retries
        model.record_passes(state, rows)
        return results

    def _validate_results(self, engine: QueryEngine, rows: IntArray, results: object) -> Chains:
        state = engine.state
        try:
            chains, state.violations[rows] = convert_results(
                state.threat, take_rows(state.images, rows), results
            )
        except InputError as error:
            raise InputError(f"the attack {self.name} {error}") from error
        return chains


class _ModelProxy(CountingModel):
    """Has no submodules, so that `train`, `to` and `parameters` do not reach the user's model."""

    def __init__(self, engine: QueryEngine, network: Callable[[Tensor], Tensor]) -> None:
        super().__init__(network)
        self._state, self.training = engine.state, False
        # Libraries read the device from the first parameter.
        self.device_marker = nn.Parameter(engine.state.images.new_zeros(1), requires_grad=False)
        self.progress_error: Exception | None = None
        """An error of the progress callback, such as a worker's failure, which is not the attack's own."""

    def _compute_logits(self, images: Tensor) -> Tensor:
        try:
            self._state.report_progress(self._state.progress_fraction)
        except Exception as error:
            self.progress_error = error
            raise
        return self._network(images.to(self._state.images)).to(images.device)
