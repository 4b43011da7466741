"""Validation and optimization of a filter's scoring network."""

import pytest
import torch
import toys
from torch import nn

import caabench
from caabench import Filter, InputError
from caabench.engine.filter_scorer import FilterScorer
from caabench.engine.search_model import SearchModel

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    ("scorer", "cause"),
    [
        (lambda _, x: torch.rand(len(x)), "not deterministic"),
        (lambda _, x: x[:, 0, 0, :3], "1 score per image"),
        (lambda _, x: x.mean((1, 2, 3)) * torch.nan, "NaN"),
        (lambda _, x: (x - x.mean(0)).sum((1, 2, 3)), "filter's output .* rest of its batch"),
        (lambda _, x: x @ torch.ones(5), "the filter fails"),
    ],
)
def test_invalid_scorer_raises_input_error(scorer, cause):
    with pytest.raises(InputError, match=cause):
        caabench.evaluate(toys.small_cnn(), toys.data(8), filter=Filter(toys.WrappedModel(scorer), 0))


@pytest.mark.parametrize("column_count", [1, 10])
def test_optimized_scorer_returns_the_columns_of_the_module(column_count):
    module, images = toys.small_cnn(), toys.generate_images(8)
    module.append(nn.Linear(10, column_count)).eval()
    search_model = SearchModel(FilterScorer(module, images, 8), images, optimize=True)
    assert "folded batch norm" in search_model.optimizations
    torch.testing.assert_close(search_model.predict_float32(images), module(images))


def test_scores_that_sum_to_one_are_not_read_as_probabilities():
    module, images = toys.WrappedModel(lambda model, x: model(x).softmax(1)).eval(), toys.generate_images(8)
    torch.testing.assert_close(FilterScorer(module, images, 8).predict_float32(images), module(images))


def test_quantizing_scorer_gets_a_surrogate_gradient():
    module = toys.WrappedModel(lambda model, x: model((x * 255).round() / 255)[:, 0]).eval()
    images = toys.generate_images(8)
    search_model = SearchModel(FilterScorer(module, images, 8), images, optimize=False)
    assert search_model.masks_gradients and search_model.surrogate_name
