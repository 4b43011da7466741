"""Filter training: recipes, the training attack, thresholds and validation metrics."""

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu
from torch import nn

import caabench
from caabench.analysis.statistics import compute_auc
from caabench.filters.scorers import Discriminator, KernelDensity
from caabench.training import filter_objectives
from caabench.training.filter_recipes import FILTER_RECIPES
from caabench.training.threshold import compute_threshold

pytestmark = pytest.mark.usefixtures("device")
EPSILON = 8 / 255


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=30), st.lists(st.integers(0, 9), min_size=1, max_size=30)
)
def test_auc_equals_the_normalized_mann_whitney_statistic(natural, attacked):
    expected = mannwhitneyu(attacked, natural).statistic / (len(natural) * len(attacked))
    assert compute_auc(natural, attacked) == pytest.approx(expected)


@given(st.integers(100, 3000), st.integers(0, 99))
def test_threshold_rejects_the_given_fraction(count, seed):
    scores = np.random.default_rng(seed).permutation(count).astype(np.float32)
    assert (scores >= compute_threshold(scores, 0.01)).sum() == count // 100
    assert (scores >= compute_threshold(scores, 0.25)).sum() == count // 4


def test_kde_matches_the_analytic_density():
    centres = torch.tensor([[[0.0, 0], [3, 4]]])
    density = KernelDensity(nn.Identity(), centres, torch.tensor([[0.5, 0.5]]).log(), torch.tensor(5.0))
    assert float(density(torch.zeros(1, 2))) == pytest.approx(-np.log((1 + np.exp(-1)) / 2))


def test_paper_recipe_has_the_published_architecture_and_curriculum():
    recipe = FILTER_RECIPES["paper"]
    convolutions = [
        m for m in Discriminator(**recipe.network).modules() if getattr(m, "kernel_size", 0) == (3, 3)
    ]
    assert [m.out_channels for m in convolutions] == [16] + [32] * 4 + [64] * 4 + [128] * 4
    objective = object.__new__(filter_objectives.DiscriminatorObjective)
    objective._recipe = recipe
    assert [objective.get_delta(epoch / 140) for epoch in (0, 12.5, 25, 140)] == pytest.approx(
        [1, 0.505, 0.01, 0.01]
    )


def test_training_attack_keeps_masked_values_fixed(monkeypatch):
    calls = []
    minimize_score = filter_objectives.FilterObjective._minimize_score

    def record_call(objective, batch, noise, update_mask, target_classes):
        calls.append(
            (
                batch,
                noise,
                update_mask,
                attacked := minimize_score(objective, batch, noise, update_mask, target_classes),
            )
        )
        return attacked

    monkeypatch.setattr(filter_objectives.FilterObjective, "_minimize_score", record_call)
    data = toys.generate_images(164) * 0.8 + 0.1, np.zeros(164)
    caabench.train_filter(data, recipe="paper", epochs=2, steps=2, delta=0.2)
    for batch, noise, update_mask, attacked in calls:
        change = attacked - batch.images
        assert (
            torch.allclose(change[~update_mask], noise[~update_mask], atol=1e-7)
            and change.abs().max() <= EPSILON + 1e-7
        )
        assert float((~update_mask).float().mean()) == pytest.approx(
            1 if batch.progress_fraction == 0 else 0.2, abs=0.02
        )
    assert {batch.progress_fraction for batch, *_ in calls} == {0, 0.5, 1}


def test_paper_recipe_draws_step_sizes_per_batch_in_training_and_per_image_in_validation(monkeypatch):
    step_size_counts, run = [], filter_objectives.SignAscent.run

    def record_call(ascent, *arguments):
        step_size_counts.append(len(ascent.step_size.unique()))
        return run(ascent, *arguments)

    monkeypatch.setattr(filter_objectives.SignAscent, "run", record_call)
    caabench.train_filter((toys.generate_images(108), np.zeros(108)), recipe="paper", epochs=1, steps=1)
    assert step_size_counts == [100, 1, 100]  # validation, training, validation
