import numpy as np
import pytest
import torch
import toys

from caabench.attacks.composite.pgd import run_comp_pgd
from caabench.engine.attack_state import AttackState
from caabench.engine.classifier import Classifier
from caabench.engine.query_engine import QueryEngine
from caabench.engine.search_model import SearchModel
from caabench.threats.chains import Chains
from caabench.threats.intervals import build_threat_model


def create_engine(levels, search_bias=0.0):
    """The model flips above a mean of 0.5. The search model sees each image brighter by `search_bias`."""
    images = torch.tensor(levels).view(-1, 1, 1, 1).repeat(1, 3, 4, 4)
    search_model = SearchModel(Classifier(toys.BrighterThanHalf(), images), images, optimize=False)
    run_passes = search_model.run_passes
    search_model.run_passes = lambda images, *arguments: run_passes(images + search_bias, *arguments)
    threat = build_threat_model(["brightness"], {"brightness": (-0.2, 0.2)})
    ids = np.arange(len(levels))
    return QueryEngine(search_model, AttackState(threat, images, np.zeros_like(ids), ids, (0,)))


def create_chains(offsets):
    return Chains(np.zeros((len(offsets), 1), np.int64), np.float32(offsets)[:, None])


def test_deferred_candidates_are_confirmed_in_one_batch(monkeypatch):
    engine, batch_sizes = create_engine([0.45, 0.35, 0.1]), []
    predict = engine.search_model.predict_float32
    monkeypatch.setattr(
        engine.search_model,
        "predict_float32",
        lambda images: batch_sizes.append(len(images)) or predict(images),
    )
    with engine.defer_confirmation():
        for offset in (0.1, 0.2):
            rows = engine.state.get_active_rows()
            engine.query(rows, create_chains([offset] * len(rows)))
        assert engine.state.is_active.tolist() == [False, False, True]
        assert not engine.state.is_misclassified.any()
    assert batch_sizes == [2]
    assert engine.state.is_misclassified.tolist() == [True, True, False]
    assert engine.state.witnesses.values[:2, 0] == pytest.approx([0.1, 0.2])


def test_search_resumes_after_a_false_candidate():
    engine = create_engine([0.35, 0.25], search_bias=0.1)
    run_comp_pgd(engine, create_chains([0.0, 0.0]), steps=10)
    assert engine.state.is_misclassified.tolist() == [True, False]
    assert engine.state.witnesses.values[0, 0] > 0.15
    assert engine.state.is_active.tolist() == [False, True]


@pytest.mark.parametrize("offsets", [(0.051, 0.049), (0.049, 0.051)])
def test_no_candidate_near_the_boundary_is_discarded(monkeypatch, offsets):
    engine = create_engine([0.45])
    monkeypatch.setattr(SearchModel, "margin_tolerance", 1e3)
    with engine.defer_confirmation():
        for offset in offsets:
            engine.query(np.array([0]), create_chains([offset]))
    assert engine.state.is_misclassified.all()
    assert engine.state.witnesses.values[0, 0] == pytest.approx(0.051)
