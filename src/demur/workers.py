"""The threads that decode images and run networks, and their memory. They share the CPU with torch, if loaded."""

import ctypes
import gc
import os
import platform
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_WORKERS = 16
mps_in_use = threading.Event()
"""torch aborts the process if two threads drive Apple's GPU at once, so from then on there is one worker."""


_pools: dict[tuple[bool, bool], ThreadPoolExecutor] = {}
"""By whether MPS is in use, and whether torch was there to be told its share."""
_pools_lock = threading.Lock()

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def _torch() -> Any:
    """None until something has imported it, and while another thread is still doing so."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_num_threads") else None


def thread_count() -> int:
    if torch := _torch():
        return int(torch.get_num_threads())
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count() -> int:
    return 1 if mps_in_use.is_set() else min(thread_count(), _MAX_WORKERS)


def use_threads(count: int) -> None:
    """Set the calling thread's share of the CPU. Asking first stops torch's lazy start from undoing it."""
    if (torch := _torch()) and torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def one_thread() -> Iterator[None]:
    """So that what is trained does not depend on the number of cores."""
    own = thread_count()
    use_threads(1)
    try:
        yield
    finally:
        use_threads(own)


def _start_workers() -> ThreadPoolExecutor:
    own, count = thread_count(), worker_count()
    pool, all_started = ThreadPoolExecutor(count, "demur"), threading.Barrier(count)

    def start(_: int) -> None:
        use_threads(1)
        all_started.wait()

    list(pool.map(start, range(count)))
    if torch := _torch():
        torch.set_num_threads(own)  # The workers also changed the default for threads yet to start.
    return pool


def workers() -> ThreadPoolExecutor:
    """One thread per core, each running its networks on one core. Ask at each use: a fork ends the threads.

    For small networks that beats splitting every product across cores, it overlaps decoding with
    inference, and results no longer depend on the number of cores.
    """
    with _pools_lock:
        kind = mps_in_use.is_set(), _torch() is not None
        if kind not in _pools:
            _pools[kind] = _start_workers()
        return _pools[kind]


def _forget_threads() -> None:
    """A forked child has none of its parent's threads: neither our workers nor OpenMP's.

    OpenMP would wait for its own for ever, so the child runs torch on one thread, as the workers of
    torch's DataLoader do.
    """
    global _pools_lock
    _pools_lock = threading.Lock()
    _pools.clear()
    use_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def parallel_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on the workers, in order, holding only a few items at a time."""
    pending: deque[Future[R]] = deque()
    ahead = 4 * worker_count()
    try:
        for item in items:
            pending.append(workers().submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def keep_freed_memory() -> None:
    """Have glibc reuse a training step's large buffers, and not return them and fault them in again.

    It holds for the whole process and can't be undone, so only the command line and a cluster's
    workers call it, and never code that runs in someone else's program.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


@contextmanager
def never_collected() -> Iterator[None]:
    """Spare the garbage collector what is made inside, such as libraries that stay loaded until the process ends.

    Searching torch's modules again and again costs a command seconds. Like `keep_freed_memory`, it is not for code
    that runs in someone else's program.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
