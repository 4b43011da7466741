"""The torchrun environment: this process's rank, its device, and the rendezvous with the other ranks."""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from caabench.errors import InputError, wrap_input_errors

_POLL_INTERVAL_SECONDS = 0.02
_SINGLE_PROCESS_HINT = "To run a command on one process of a job, unset RANK for that command"


@dataclass(frozen=True)
class ProcessRank:
    """A process's rank among `count` processes. The default describes a single process."""

    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 accesses the output directory, so the nodes need no shared file system."""
        return self.rank == 0


def read_process_rank() -> ProcessRank:
    """Read torchrun's RANK and WORLD_SIZE. Without them, the process is rank 0 of 1."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    return (
        ProcessRank(int(os.environ["RANK"]), count) if count > 1 and "RANK" in os.environ else ProcessRank()
    )


def get_local_device(requested: str | torch.device | None) -> str | torch.device | None:
    """Under torchrun, select the GPU of LOCAL_RANK unless `requested` names a specific device."""
    if read_process_rank().count == 1 or str(requested) not in ("None", "auto", "cuda"):
        return requested
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else requested or "cpu"


def wait_until(condition: Callable[[], object], timeout_seconds: float = float("inf")) -> bool:
    """Poll `condition`, and return False on timeout. Unlike `Store.wait`, this can be interrupted."""
    deadline = time.monotonic() + timeout_seconds
    while not (is_met := bool(condition())) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return is_met


def open_torchrun_store(timeout: timedelta) -> dist.Store:
    """Rendezvous with all ranks, and return an empty key namespace of torchrun's store.

    The store outlives restarts and commands, so rank 0 generates a unique prefix for each call. Every other
    rank requests it with a nonce, and acknowledges the response.
    """
    with wrap_input_errors(f"the rendezvous of the torchrun processes failed. {_SINGLE_PROCESS_HINT}"):
        store = _connect_to_store(timeout)
    process, nonce = read_process_rank(), secrets.token_hex()

    def serve_request(rank: int) -> bool:
        """Send the prefix to `rank`, and return whether `rank` has acknowledged it.

        The stored request may be from an earlier call, so each poll responds again.
        """
        if not (has_acknowledged := bool(store.check([f"{nonce}/ack/{rank}"]))) and store.check(
            [f"request/{rank}"]
        ):
            store.set(f"response/{store.get(f'request/{rank}').decode()}", nonce)
        return has_acknowledged

    def wait_for_peers(condition: Callable[[], object]) -> None:
        if not wait_until(condition, timeout.total_seconds()):
            raise InputError(
                f"not all {process.count} processes joined within {timeout}. {_SINGLE_PROCESS_HINT}"
            )

    if process.is_main:
        wait_for_peers(lambda: all(map(serve_request, range(1, process.count))))
        return dist.PrefixStore(nonce, store)
    store.set(f"request/{process.rank}", nonce)
    wait_for_peers(lambda: store.check([f"response/{nonce}"]))
    namespace = dist.PrefixStore(store.get(f"response/{nonce}").decode(), store)
    namespace.set(f"ack/{process.rank}", "")
    return namespace


@cache
def _connect_to_store(timeout: timedelta) -> dist.Store:
    return dist.PrefixStore("caabench", next(dist.rendezvous("env://", timeout=timeout))[0])
