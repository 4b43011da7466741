"""Spawning a worker process for each of --devices."""

import io
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from sys import stderr

import torch
import torch.distributed as dist

from caabench.errors import InputError, wrap_input_errors
from caabench.runtime.distributed.environment import ProcessRank
from caabench.runtime.distributed.message_channel import MessageChannel
from caabench.runtime.process import configure_process

Devices = str | Sequence[int | str | torch.device]
WorkerFunction = Callable[[MessageChannel, str], object]
"""Called in each spawned process with its message channel and its device."""

_MAX_DEVICES = 64
_LOOPBACK = "127.0.0.1"


def parse_devices(devices: Devices) -> list[str]:
    """Return validated device names. A bare integer is a CUDA device index."""
    names = [
        str(name).strip()
        for name in (devices if isinstance(devices, list | tuple | range) else str(devices).split(","))
    ]
    names = [f"cuda:{name}" if name.isdecimal() else name for name in names if name]
    if not 1 <= len(names) <= _MAX_DEVICES:
        raise InputError(f"--devices takes 1 to {_MAX_DEVICES} devices, such as 0,1 or cpu,cpu")
    for name in names:
        with wrap_input_errors(f"device {name!r} cannot be used"):
            device = torch.device(name)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"device {name!r} cannot be used: torch sees {torch.cuda.device_count()} GPUs")
    return names


@contextmanager
def spawn_workers(devices: list[str], worker_function: WorkerFunction) -> Iterator[MessageChannel]:
    """Run `worker_function` on each device but the first, and yield the channel of rank 0.

    The CPU threads are divided equally among the processes. The workers are killed when the context exits.
    """
    payload = io.BytesIO()
    with wrap_input_errors(
        "the model and the data cannot be pickled for the worker processes; pass them as files"
    ):
        # The pickler of multiprocessing would move the caller's tensors to shared memory.
        torch.save(worker_function, payload, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    listener = socket.create_server((_LOOPBACK, 0))  # by default, TCPStore binds to all interfaces
    port, secret = listener.getsockname()[1], secrets.token_bytes()
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    thread_count = max(torch.get_num_threads() // len(devices), 1)
    processes = {
        rank: multiprocessing.get_context("spawn").Process(
            target=_run_worker_process, args=(port, secret, rank, devices, thread_count)
        )
        for rank in range(1, len(devices))
    }

    def check_workers_alive() -> None:
        for rank, process in processes.items():
            if process.exitcode is not None:
                raise ChildProcessError(
                    f"process {rank}, on {devices[rank]}, exited with code {process.exitcode}"
                )

    channel = MessageChannel(store, ProcessRank(0, len(devices)), secret, check_workers_alive)
    channel.publish("task", payload.getvalue())
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(thread_count)
        for process in processes.values():
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield channel


def _run_worker_process(port: int, secret: bytes, rank: int, devices: list[str], thread_count: int) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # sent to the process group; rank 0 handles them
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_process()
    torch.set_num_threads(thread_count)
    channel = MessageChannel(dist.TCPStore(_LOOPBACK, port), ProcessRank(rank, len(devices)), secret)
    worker_function: WorkerFunction = torch.load(io.BytesIO(channel.read("task")), "cpu", weights_only=False)
    with redirect_stdout(stderr), suppress(BaseException):  # rank 0 reports the same error
        worker_function(channel, devices[rank])


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
