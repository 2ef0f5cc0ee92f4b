"""Where networks run, in which precision, and on how many threads."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch

from demur.errors import InputError
from demur.progress import say

T = TypeVar("T")
R = TypeVar("R")

_ACCELERATOR_BATCH = 32
_MAX_WORKERS = 16
_mps_in_use = threading.Event()
"""torch aborts the process if two threads drive Apple's GPU at once, so from then on there is one worker."""


def _has_bf16(device: torch.device) -> bool:
    """Hardware support only: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(native())


def _cuda_fault(device: str) -> str:
    """Why a GPU that is present can't be used, or nothing if it can."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of what it then raises.
        try:
            torch.cuda.get_device_capability(device)
            if not torch.cuda.is_available():
                return "torch can't start CUDA. Is the NVIDIA driver too old for this torch?"
            torch.ones(1, device=device).item()
        except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
            return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""


@cache
def _say_once(text: str) -> None:
    say(text)


def _best_device() -> str:
    """Never Apple's MPS, which can't be shared between threads."""
    if not torch.cuda.device_count():
        return "cpu"
    if fault := _cuda_fault("cuda"):
        _say_once(f"Note: Running on the CPU, because the GPU can't be used: {fault}")
        return "cpu"
    return "cuda"


def _check_device(device: str) -> None:
    if device == "cpu":
        return
    present = ["cpu"]
    if count := torch.cuda.device_count():
        present += ["cuda", *(f"cuda:{index}" for index in range(count))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if device not in present:
        raise InputError(f"There is no device {device!r} here. Choose from: auto, {', '.join(present)}.")
    if device.startswith("cuda") and (fault := _cuda_fault(device)):
        raise InputError(f"The device {device} can't be used, so mend it or choose cpu. The cause: {fault}")


@dataclass(frozen=True)
class Runtime:
    device: str
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"The precision is auto, bf16 or fp32, not {precision!r}.")
        if device == "auto":
            device = _best_device()
        else:
            _check_device(device)
        if device == "mps":
            _mps_in_use.set()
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
    """GPUs that can be used. Asking does not take any of their memory."""
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
        return count if count and torch.cuda.is_available() else 0


def thread_count() -> int:
    return torch.get_num_threads()


def worker_count() -> int:
    return 1 if _mps_in_use.is_set() else min(thread_count(), _MAX_WORKERS)


def use_threads(count: int) -> None:
    """Set the calling thread's share of the CPU. Asking first stops torch's lazy start from undoing it."""
    if torch.get_num_threads() != count:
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
    torch.set_num_threads(own)  # The workers also changed the default for threads yet to start.
    return pool


_pools: dict[bool, ThreadPoolExecutor] = {}
"""The usual pool under False, and the single worker for MPS under True."""
_pools_lock = threading.Lock()


def workers() -> ThreadPoolExecutor:
    """One thread per core, each running torch on one core. Ask at each use: a fork ends the threads.

    For small networks that beats splitting every product across cores, it overlaps decoding with
    inference, and results no longer depend on the number of cores.
    """
    with _pools_lock:
        for_mps = _mps_in_use.is_set()
        if for_mps not in _pools:
            _pools[for_mps] = _start_workers()
        return _pools[for_mps]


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
