"""Selection of the class scores from multiple model outputs, and the warnings of `caabench.evaluate`."""

from collections import namedtuple

import pytest
import torch
import toys

import caabench

DATA = toys.data(40)
OPTIONS = {"suite": "contrast", "attack": "fixed", "precision": "float32"}
NamedOutputs = namedtuple("Pair", "embedding scores")

OUTPUT_FORMATS = {
    "features first": lambda model, x: (model[:-1](x), model(x)),
    "features of the same width": lambda model, x: (model[:-1](x)[:, :10], model(x)),
    "too few columns first": lambda model, x: [model(x)[:, :2], model(x)],
    "probabilities, then logits": lambda model, x: (model(x).softmax(1), model(x)),
    "nested dict": lambda model, x: {"maps": [x], "heads": {"hidden": model[:-1](x), "main": model(x)}},
    "named tuple": lambda model, x: NamedOutputs(model[:-1](x), model(x)[..., None, None]),
}


def get_predictions(model, **options):
    outcomes = caabench.evaluate(model, DATA, **OPTIONS, **options).outcomes
    return outcomes[["clean_prediction", "prediction"]].to_numpy().tolist()


@pytest.mark.parametrize("name", OUTPUT_FORMATS)
def test_class_scores_are_selected_by_label_accuracy(name):
    assert get_predictions(toys.WrappedModel(OUTPUT_FORMATS[name])) == get_predictions(toys.small_cnn())


def test_exported_program_may_return_features_first():
    model = toys.WrappedModel(OUTPUT_FORMATS["features first"])
    program = torch.export.export(model, (toys.generate_images(16),))
    torch.export.save(program, "model.pt2")
    assert get_predictions("model.pt2") == get_predictions(toys.small_cnn())


def test_ambiguous_heads_require_model_output_and_verify_reuses_it():
    model = toys.WrappedModel(lambda model, x: (model(0.97 * x), model(x)))
    with pytest.raises(caabench.InputError, match=r"output 0 of shape \(2, 10\), output 1 .*--model-output"):
        get_predictions(model)
    with pytest.raises(caabench.InputError, match="Choose from: 0, 1"):
        get_predictions(model, model_output=2)
    assert get_predictions(model, model_output=1, out="run") == get_predictions(toys.small_cnn())
    assert caabench.verify("run", model, DATA)


def test_guarded_requires_model_output_for_multiple_outputs():
    model, accept_all = (
        toys.WrappedModel(OUTPUT_FORMATS["features first"]),
        caabench.Filter(toys.WrappedModel(lambda _, x: x[:, 0, 0, 0]), 2),
    )
    with pytest.raises(caabench.InputError, match="model_output"):
        caabench.Guarded(model, accept_all)(DATA[0])
    assert torch.equal(caabench.Guarded(model, accept_all, model_output=1)(DATA[0]).classes, DATA[1])


def test_result_warning_is_attributed_to_the_calling_file():
    with pytest.warns(caabench.ResultWarning, match="gradients are masked") as caught_warnings:
        caabench.evaluate(toys.WrappedModel(lambda model, x: model(x.detach())), DATA, **OPTIONS)
    assert [warning.filename for warning in caught_warnings] == [__file__]


def test_lookup_table_model_receives_no_out_of_range_input(device):
    def apply_lookup_table(model, images):
        return model(torch.linspace(0, 1, 256, device=images.device)[(255 * images).round().long()])

    labels = DATA[1].where(torch.arange(40) % 2 == 0, (DATA[1] + 1) % 10)
    assert (
        caabench.evaluate(toys.WrappedModel(apply_lookup_table), (DATA[0], labels), **OPTIONS).clean_accuracy
        == 0.5
    )
