"""A setting of the C allocator, for processes that demur owns. Importing this does not import torch."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Have glibc reuse a training step's large buffers, and not return them and fault them in again.

    It holds for the whole process and can't be undone, so only the command line and a cluster's
    workers call it, and never code that runs in someone else's program.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)
