"""Where networks run, in which precision, and on how many threads."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch

from demur.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

_ACCELERATOR_BATCH = 32
_MAX_WORKERS = 16


def _has_bf16(device: torch.device) -> bool:
    """Hardware support only: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(native())


@dataclass(frozen=True)
class Runtime:
    device: str
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        present = ["cuda"] * bool(present) + ["mps"] * torch.backends.mps.is_available() + ["cpu", *present]
        if device not in ("auto", *present):
            raise InputError(f"There is no device {device!r} here. Choose from: auto, {', '.join(present)}.")
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"The precision is auto, bf16 or fp32, not {precision!r}.")
        device = present[0] if device == "auto" else device
        if precision == "auto":
            precision = "bf16" if _has_bf16(torch.device(device)) else "fp32"
        return cls(device, precision)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def batch(self) -> int:
        """Images per forward pass. It never varies, so that no answer depends on its neighbours."""
        return 1 if self.on_cpu else _ACCELERATOR_BATCH

    def autocast(self) -> torch.autocast:
        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.precision == "bf16")


def gpu_count() -> int:
    return torch.cuda.device_count()


def thread_count() -> int:
    return torch.get_num_threads()


def worker_count() -> int:
    return min(thread_count(), _MAX_WORKERS)


def use_threads(count: int) -> None:
    """Set the calling thread's share of the CPU. Asking first stops torch's lazy start from undoing it."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def keep_freed_memory() -> None:
    """Have glibc reuse a training step's large buffers, and not return them and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((-1, 2**31 - 1), (-4, 0)):  # M_TRIM_THRESHOLD, M_MMAP_MAX
            ctypes.CDLL(None).mallopt(parameter, value)


@cache
def workers() -> ThreadPoolExecutor:
    """One thread per core, each running torch on one core.

    For small networks that beats splitting every product across cores, it overlaps decoding with
    inference, and results no longer depend on the number of cores.
    """
    own, count = thread_count(), worker_count()
    pool, all_started = ThreadPoolExecutor(count, "demur"), threading.Barrier(count)

    def start(_: int) -> None:
        use_threads(1)
        all_started.wait()

    list(pool.map(start, range(count)))
    torch.set_num_threads(own)  # The workers also changed the default for threads yet to start.
    return pool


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
