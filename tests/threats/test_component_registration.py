"""The checks of `register_component`, gradient detection, and the built-in extra components."""

import pytest
import torch
import toys
from component_fixtures import restore_components  # noqa: F401
from hypothesis import given
from hypothesis import strategies as st

import caabench
from caabench.errors import InputError
from caabench.registry.suites import parse_suites
from caabench.threats.component_checks import detect_gradients, validate_component
from caabench.threats.components import COMPONENTS, Component
from caabench.threats.registration import register_component

EXTRA_SCALARS = ["translate_x", "translate_y", "zoom", "blur", "gamma"]


def define_component(operation=lambda x, v: (x + v).clamp(0, 1), **attributes):
    attributes = {"name": "offset", "interval": (0, 0.2), "identity": 0} | attributes
    attributes["apply"] = lambda self, images, values: operation(images, values.view(-1, 1, 1, 1))
    return type("Offset", (Component,), attributes)


def add_with_numpy(images, values):
    return torch.from_numpy((images.numpy() + values.numpy()).clip(0, 1))


def add_in_steps(images, values):
    return (images + (values * 20).floor() / 20).clamp(0, 1)


def build_default(name):
    return COMPONENTS[name](*COMPONENTS[name].interval)


@pytest.mark.parametrize(
    ("component_class", "cause"),
    [
        (define_component(lambda x, v: x + v), r"must stay in \[0, 1\]"),
        (define_component(lambda x, v: x * (0.9 - v)), "changes images at its identity"),
        (define_component(lambda x, v: x + v * (x.mean() - x)), "affect each other"),
        (define_component(lambda x, v: x * (1 - v[0])), "affect each other"),
        (define_component(lambda x, v: x * (1 - v * torch.rand_like(x))), "is random"),
        (define_component(lambda x, v: x.mul_(1 - v)), "in place"),
        (define_component(lambda x, v: x.mean(1)), "must return"),
        (define_component(lambda x, v: x / 0 * v), "pixel value nan"),
        (define_component(lambda x, v: x @ v), "failed on images"),
        (define_component(identity=1), "must contain 1"),
        (define_component(interval=(0.2, 0)), "low < high"),
        (define_component(resolution=0), "above 0"),
        (define_component(name="full"), "built in"),
        (define_component(name="a+b"), "lowercase letters"),
        (type("Empty", (Component,), {}), "no attribute 'name'"),
        (torch.nn.Identity, "subclass of caabench.Component"),
    ],
)
def test_invalid_component_is_rejected_and_not_registered(component_class, cause):
    with pytest.raises(InputError, match=cause):
        register_component(component_class)
    assert "offset" not in COMPONENTS


def test_registration_changes_no_named_suite_or_group():
    expected = parse_suites("all,two,ladder")
    register_component(define_component())
    assert parse_suites("all,two,ladder") == expected
    assert {name for suite in expected for name in suite.components} == set(toys.INTERVALS)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x, v: x * (1 - v), (True, True)),
        (add_in_steps, (False, True)),
        (add_with_numpy, (False, False)),
    ],
)
def test_gradient_detection(operation, expected):
    component_class = register_component(define_component(operation))
    assert (component_class.has_value_gradient, component_class.has_image_gradient) == expected


@pytest.mark.filterwarnings("ignore::caabench.ResultWarning")
@pytest.mark.parametrize("operation", [add_with_numpy, add_in_steps])
def test_attacks_find_the_worst_case_without_a_gradient(operation):
    register_component(define_component(operation, interval=(0, 0.21)))
    levels = torch.tensor([0.2, 0.25, *[0.32] * 6])
    report = caabench.evaluate(
        toys.BrighterThanHalf(),
        (levels.view(-1, 1, 1, 1).expand(-1, 3, 4, 4), torch.zeros(8, dtype=torch.long)),
        suite="offset+linf",
        attack="strong,scheduled,joint",
        epsilon=0.005,
    )
    assert [result.robust_accuracy for result in report.results] == [2 / 8] * 3


@pytest.mark.parametrize("name", EXTRA_SCALARS)
@pytest.mark.parametrize("shape", [(3, 12, 17), (1, 5, 5)])
def test_built_in_component_passes_the_registration_checks(name, shape):
    validate_component(build_default(name), shape)
    assert detect_gradients(build_default(name), shape) == (True, True)


@given(name=st.sampled_from(EXTRA_SCALARS), seed=st.integers(0, 1000))
def test_built_in_component_is_exact_at_its_identity_and_has_a_gradient_there(name, seed):
    component, images = build_default(name), toys.generate_images(2, 7, 9, seed)
    values = torch.full((2,), component.identity, requires_grad=True)
    outputs = component.apply(images, values)
    assert outputs.equal(images)
    assert torch.autograd.grad(outputs, values, torch.randn_like(images))[0].abs().min() > 0


@pytest.mark.parametrize(
    ("name", "value", "pixel", "expected"),
    [
        ("translate_x", 2 / 21, (5, 14), 0.25),
        ("translate_y", -1 / 11, (4, 12), 0.25),
        ("zoom", 2.0, (5, 14), 0.25),
        ("blur", 1.0, (5, 12), 0.25 / (2 * torch.pi)),
        ("gamma", 0.5, (5, 12), 0.5),
    ],
)
def test_built_in_component_on_a_single_pixel(name, value, pixel, expected):
    image = torch.zeros(1, 1, 11, 21)
    image[0, 0, 5, 12] = 0.25
    assert build_default(name).apply(image, torch.tensor([value]))[0, 0][pixel] == pytest.approx(
        expected, 1e-4
    )
