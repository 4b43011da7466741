"""These tests need the robustbench extra. `make test-robustbench` runs them in an environment that has it."""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("robustbench") else ["*.py"]
