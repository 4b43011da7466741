"""The discriminator objective of the fast recipe, which trains on many kinds of perturbation."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from caabench.attacks.linf.sign_ascent import project_noise
from caabench.engine.filter_scorer import compute_filter_loss
from caabench.runtime.arrays import IntArray
from caabench.runtime.tensors import to_device
from caabench.training.evasive_noise import generate_evasive_noise
from caabench.training.filter_objectives import DiscriminatorObjective
from caabench.training.objective import Batch
from caabench.training.random_fields import draw_log_uniform, generate_gradient_fields
from caabench.training.synthetic_noise import generate_smooth_noise, generate_synthetic_noise

_EVASIVE_GAIN_RANGE = (0.85, 0.97)


class MixedNoiseObjective(DiscriminatorObjective):
    """Gives each image synthetic noise, evasive noise, or the noise of the surrogate game."""

    def _attack_batch(self, batch: Batch) -> tuple[Tensor, IntArray]:
        assert self._recipe.noise_fractions
        images, generator = batch.images, batch.create_worker_rng(purpose=3)
        # Rounding at random keeps the expected fractions in a batch of any size.
        boundaries = np.cumsum(self._recipe.noise_fractions) * len(images) + generator.random()
        evasive_start, game_start = boundaries.astype(int).tolist()
        evasive_rows, game_rows = slice(evasive_start, game_start), slice(game_start, None)
        fields, epsilon = generate_gradient_fields(images, generator), self._threat.epsilon
        attacked = images + project_noise(
            images, epsilon * generate_synthetic_noise(fields, generator), epsilon
        )
        if evasive_start < game_start:
            attacked[evasive_rows] = self._evade_filter(images[evasive_rows], fields[evasive_rows], generator)
        if game_start < len(images):
            game_batch = replace(batch, ids=batch.ids[game_rows], images=images[game_rows])
            attacked[game_rows], _ = super()._attack_batch(game_batch)
        return attacked, np.zeros(len(images), np.int64)

    def _evade_filter(self, images: Tensor, fields: Tensor, generator: np.random.Generator) -> Tensor:
        epsilon, classes = self._threat.epsilon, images.new_zeros((len(images), 2), dtype=torch.long)

        def compute_score_gradients(noise: Tensor) -> Tensor:
            _, gradients = self._search_model.run_passes(
                images + epsilon * noise, classes, compute_filter_loss
            )
            assert gradients is not None
            return gradients

        bounds = (-images / epsilon).clamp_min(-1), ((1 - images) / epsilon).clamp_max(1)
        gain_fractions = to_device(
            draw_log_uniform(generator, _EVASIVE_GAIN_RANGE, len(images), 1, 1, 1), images
        )
        return images + epsilon * generate_evasive_noise(
            compute_score_gradients,
            fields,
            generate_smooth_noise(fields, generator),
            bounds,
            gain_fractions,
            self._recipe.steps,
        )
