"""The module that combines a classifier with a filter."""

import pytest
import torch
import toys
from filter_toys import (
    RED_GREEN_FILTER,
    RedModel,
    make_flat_images,
)

import caabench
from caabench import InputError

pytestmark = pytest.mark.usefixtures("device")


def test_guarded_predicts_or_abstains():
    decision = caabench.Guarded(RedModel(), RED_GREEN_FILTER)(make_flat_images((-1, 0), (1, 2), (1, 0)))
    assert decision.classes.tolist() == [0, 1, caabench.ABSTAIN]
    assert decision.scores.tolist() == pytest.approx([-1, -1, 1], abs=1e-4)


def test_guarded_rejects_images_of_another_size():
    with pytest.raises(InputError, match="for 32×32 images, not 8×8"):
        caabench.Guarded(toys.small_cnn(), caabench.load_filter("cifar10"))(toys.generate_images(2))


def test_guarded_accepts_a_function():
    images, labels = toys.data(8)
    network, scorer = toys.small_cnn(), toys.WrappedModel(lambda _, x: x.mean((1, 2, 3)))
    guarded = caabench.Guarded(lambda x: network(x), caabench.Filter(scorer, 0.5))
    assert torch.equal(guarded(images).classes, labels.where(images.mean((1, 2, 3)) < 0.5, -1))
