import pytest
import toys

from caabench import InputError
from caabench.registry.suites import COMPOSITE_SUITES, SINGLE_SUITES, parse_suites


def test_groups_contain_the_suites_of_the_paper():
    assert [suite.name for suite in parse_suites("ALL")] == [
        *toys.INTERVALS,
        "3a",
        "3b",
        "3c",
        "semantic",
        "full",
    ]
    assert [len(suite.components) for suite in parse_suites("ladder")] == [1, 2, 3, 4, 5, 6]
    assert len({suite.components for suite in parse_suites("two")}) == 10
    assert parse_suites("3b")[0].components == ("hue", "rotation", "linf")
    with pytest.raises(InputError, match="twice"):
        parse_suites("hue+hue")


def test_suites_are_partitioned_into_single_and_composite():
    assert tuple(toys.INTERVALS) == SINGLE_SUITES
    assert COMPOSITE_SUITES == ("3a", "3b", "3c", "semantic", "full")
