import math

import pytest
import toys

from caabench import InputError
from caabench.threats.intervals import build_components, parse_epsilon

COMPONENTS = build_components(8 / 255, {})


def test_default_intervals_match_the_paper():
    assert {name: (component.low, component.high) for name, component in COMPONENTS.items()} == toys.INTERVALS


@pytest.mark.parametrize(
    ("text", "value"), [("8/255", 8 / 255), (" 8 / 255", 8 / 255), ("0.031", 0.031), (0, 0)]
)
def test_epsilon_is_parsed_exactly(text, value):
    assert parse_epsilon(text) == value


@pytest.mark.parametrize(
    ("text", "cause"), [("8", "8/255"), ("-0.1", "negative"), ("nan", "number"), ("1/0", "number")]
)
def test_invalid_epsilon_is_rejected(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_epsilon(text)


def test_interval_must_contain_the_identity():
    assert build_components(0, {"Hue": "-pi/2:pi/4"})["hue"].high == math.pi / 4
    with pytest.raises(InputError, match="must contain 1"):
        build_components(0, {"contrast": "1.1:1.3"})
