"""Run jobs on Dask's distributed scheduler."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from demur.errors import DemurError, InputError, option
from demur.training.jobs import Job
from demur.training.nets.allocator import keep_freed_memory
from demur.training.nets.devices import gpu_count
from demur.workers import thread_count, worker_count

_LOCAL_WORKERS = 4
_CONNECT_SECONDS = 15


def require_dask() -> None:
    try:
        import distributed  # noqa: F401
    except ImportError:
        raise InputError(f'{option("cluster")} needs Dask. Install the extra: pip install ".[cluster]"') from None


def local_cluster(workers: int | None = None) -> Any:
    """Worker processes on this machine, one for each GPU if it has any. Every port is on loopback."""
    from distributed import Nanny, Scheduler, SpecCluster

    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpu_count())))).split(",")
    places = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible[: gpu_count()]]
    # Workers share the cores, so idle threads must sleep and not spin.
    places = places or [{"OMP_WAIT_POLICY": "PASSIVE"}] * (workers or min(max(worker_count(), 2), _LOCAL_WORKERS))
    threads = {"OMP_NUM_THREADS": str(thread_count()), "MKL_NUM_THREADS": str(thread_count())}
    options = loopback | {"nthreads": 1, "memory_limit": 0}
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": loopback | {"port": 0}},
        workers={
            index: {"cls": Nanny, "options": options | {"env": threads | env}} for index, env in enumerate(places)
        },
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def _client(address: str) -> Iterator[Any]:
    from distributed import Client

    with ExitStack() as stack:
        target = stack.enter_context(local_cluster()) if address == "local" else address
        try:
            client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
        stack.enter_context(client)
        if address == "local":
            client.run(keep_freed_memory)
        yield client


def run_on_cluster(jobs: Sequence[Job], address: str) -> Iterator[None]:
    """Yield as each job ends. The scheduler hands a lost worker's job to another, which resumes it."""
    from distributed import KilledWorker, as_completed

    with _client(address) as client:
        futures = [client.submit(Job.run, job, pure=False) for job in jobs]
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except KilledWorker as error:
                raise DemurError(f"One job lost several workers in a row. Do they run out of memory? {error}") from None
