"""A temporary file that gives random access to images whose source is read sequentially."""

import os
import tempfile
import weakref
from threading import Lock

from caabench.errors import wrap_input_errors


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="caabench-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = Lock()
        self.byte_count = 0

    def append(self, content: bytes) -> tuple[int, int]:
        """Store `content`, and return the offset and size with which to `read` it."""
        with self._lock, wrap_input_errors("cannot write a temporary copy of the images; set TMPDIR"):
            offset = self._file.seek(0, os.SEEK_END)
            self.byte_count += self._file.write(content)
        return offset, len(content)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)
