"""Asynchronous messages between the processes of an evaluation, through a torch.distributed store.

Collectives are unsuitable here: they block every process on the slowest one and cannot be interrupted.
"""

import hmac
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import Store

from caabench.runtime.distributed.environment import ProcessRank, open_torchrun_store, read_process_rank

_MAX_VALUE_BYTES = 2**22  # TCPStore limits a value to 8 MiB
_DIGEST, _DIGEST_BYTES = "sha256", 32
_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


@dataclass
class MessageChannel:
    store: Store
    process: ProcessRank
    secret: bytes = b""
    """The HMAC key. Messages are authenticated because any local user can connect to the store."""
    check_alive: Callable[[], None] = lambda: None
    """Raises if a process is known to have died."""
    _received_count: int = 0

    def fetch_and_increment(self, name: str) -> int:
        """Atomically increment a counter shared by all processes, and return its previous value."""
        return int(self.store.add(name, 1)) - 1

    def read_counter(self, name: str) -> int:
        return int(self.store.add(name, 0))

    def publish(self, key: str, value: object) -> None:
        """Store `value` under `key`, pickled, signed and split into parts."""
        content = pickle.dumps(value)
        signed = hmac.digest(self.secret, content, _DIGEST) + content
        offsets = range(0, len(signed), _MAX_VALUE_BYTES)
        for part, start in enumerate(offsets):
            self.store.set(f"{key}/{part}", signed[start : start + _MAX_VALUE_BYTES])  # type: ignore[arg-type]
        self.store.set(key, str(len(offsets)))

    def has_key(self, key: str) -> bool:
        return bool(self.store.check([key]))

    def read(self, key: str, *, remove: bool = False) -> Any:
        """Return the value published under `key`. Raise OSError if its signature is invalid."""
        parts = [f"{key}/{part}" for part in range(int(self.store.get(key)))]
        signed = b"".join(map(self.store.get, parts))
        for stored_key in (key, *parts) if remove else ():
            self.store.delete_key(stored_key)
        signature, content = signed[:_DIGEST_BYTES], signed[_DIGEST_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self.secret, content, _DIGEST)):
            raise OSError(
                "a message between the processes has an invalid signature: it came from another program"
            )
        return pickle.loads(content)

    def send(self, message: object) -> None:
        """Queue `message` for rank 0."""
        self.publish(f"message/{self.fetch_and_increment('messages')}", (self.process.rank, message))

    def receive(self) -> Iterator[tuple[int, Any]]:
        """Yield the sender's rank and the message for each queued message, without blocking."""
        while self.has_key(key := f"message/{self._received_count}"):
            self._received_count += 1
            yield self.read(key, remove=True)


def open_torchrun_channel() -> MessageChannel:
    """Connect the processes of torchrun. Every rank must make this call."""
    return MessageChannel(open_torchrun_store(_RENDEZVOUS_TIMEOUT), read_process_rank())
