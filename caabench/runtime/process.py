"""Process-wide settings for the CLI and its workers. API calls do not change the caller's process."""

import ctypes
import gc
import sys
import warnings
from importlib import import_module

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def configure_process() -> None:
    # torch's FutureWarnings concern library authors, not CLI users.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    # By default, glibc returns freed activation memory to the kernel; the page faults cost 10% of run time.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # glibc's maximum
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def preload_module(name: str) -> None:
    """Import `name`, and exclude the objects that this creates from garbage collection.

    torch, pandas and kornia create hundreds of thousands of permanent objects. Traversing them during the
    import and at exit takes about a second.
    """
    if "torch" in sys.modules:  # the caller has run other code, whose garbage must remain collectable
        return
    gc.disable()
    try:
        import_module(name)
        if "triton" not in sys.modules:  # its bindings would print their frozen objects as leaks at exit
            gc.freeze()
    finally:
        gc.enable()
