"""Fixtures for the tests that register components."""

from unittest.mock import patch

import pytest

from caabench.registry.components import COMPONENT_SPECS
from caabench.threats.components import COMPONENTS


@pytest.fixture(autouse=True)
def restore_components():
    """Unregisters the components that a test registers."""
    with patch.dict(COMPONENT_SPECS), patch.dict(COMPONENTS):
        yield
