import json
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from hypothesis import HealthCheck, settings

from caabench.cli import run
from caabench.runtime.process import configure_process

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"
AVAILABLE_DEVICES = [
    "cpu",
    *["cuda"] * torch.cuda.is_available(),
    *["mps"] * torch.backends.mps.is_available(),
]


def pytest_addoption(parser):
    parser.addoption("--device", choices=AVAILABLE_DEVICES, help="run the device tests on this device only")


def pytest_collection_finish():
    configure_process()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        selected = metafunc.config.getoption("device")
        metafunc.parametrize("device", [selected] if selected else AVAILABLE_DEVICES, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Each available device in turn, as the default of every call, command and child process."""
    selected = torch.zeros(1, device=request.param).device
    monkeypatch.setattr("caabench.runtime.devices.get_default_device", lambda: selected)
    if selected.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return selected


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Each test has its own working directory and cache, starts from one seed, and reaches only loopback."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    monkeypatch.setattr("caabench.runtime.files.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("caabench.runtime.downloads._RETRY_DELAYS", (0, 0, 0))
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            raise socket.gaierror("the tests are offline")
        return getaddrinfo(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture
def torchrun():
    """The command that starts two processes, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]


@pytest.fixture
def shared():
    if not (SHARED / "models" / "catalog.py").exists():
        pytest.skip("the real data and models of ../shared are absent")
    return SHARED


@dataclass
class CliResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    def assert_rejected(self, *causes):
        """Bad input gets exit status 2 and one line that names the cause."""
        assert self.status == 2, self.err
        assert not self.out
        assert "Traceback" not in self.err
        last = self.err.splitlines()[-1]
        assert last.startswith("error: ")
        for cause in causes:
            assert cause in last


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return CliResult(status, *capsys.readouterr())

    return call


@pytest.fixture
def evaluate(cli, tmp_path):
    """`caabench evaluate` on a toy model and forty toy images."""
    images, labels = toys.data(40)
    np.savez(tmp_path / "toy.npz", images=images.numpy(), labels=labels.numpy())

    def call(*arguments, model="small_cnn"):
        return cli("evaluate", "--model", f"{toys.__file__}:{model}", "--data", "toy.npz", *arguments)

    return call
