"""Help and listing commands."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("arguments", [["--help"], ["evaluate", "--help"], ["rank"]])
def test_light_commands_do_not_import_torch(arguments):
    code = f"import sys; from caabench.cli import run; sys.exit(run({arguments}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("models", "cifar10/Linf/Engstrom2019Robustness"),
        ("datasets", "svhn"),
        ("suites", "3a"),
        ("attacks", "strong"),
    ],
)
def test_list(cli, kind, name):
    assert name in [row["name"] for row in cli("list", kind, "--format", "json").json[kind]]


def test_a_small_evaluation_imports_no_slow_library_that_it_does_not_need():
    code = (
        "import sys; from caabench.cli import run; "
        "arguments = 'evaluate --model demo --limit 2 --suite hue+contrast --attack scheduled --steps 1'; "
        "slow_modules = {'scipy.special', 'scipy.linalg', 'sympy', 'triton'}; "
        "sys.exit(run(arguments.split()) or ' '.join(slow_modules & set(sys.modules)) or 0)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
