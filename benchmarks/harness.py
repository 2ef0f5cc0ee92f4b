"""What the benchmarks share: the data, the plain PyTorch baselines, and running a command under watch."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

DATA = Path(os.environ.get("DEMUR_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
GIB = 2**30
_missed: list[str] = []

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any benchmark imports ONNX Runtime


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gib: float


def private_memory(process: psutil.Process) -> int:
    """Resident memory less file-backed pages, such as libraries and the memory-mapped cache."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def demur(*arguments: object) -> Run:
    """Run the command line in a new process, start-up included."""
    start, peak = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, "-m", "demur", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, private_memory(child))
        time.sleep(0.05)
    if child.returncode:
        sys.exit(f"demur {arguments[0]} failed")
    return Run(time.perf_counter() - start, peak / GIB)


def cold_and_cached(out: Path, *arguments: object) -> Run:
    """Train from an empty cache, and then again with another target. Returns the first run."""
    with tempfile.TemporaryDirectory() as scratch:
        train = "train", *arguments, "--cache", Path(scratch) / "cache"
        cold = demur(*train, "--out", out)
        again = demur(*train, "--out", Path(scratch) / "again", "--set", "policy.rule_out.target=0.98")
    check("Study with a cold cache, s", cold.seconds)
    check("Private memory, GiB", cold.peak_gib, at_most=4)
    check("Second run with other targets, s", again.seconds)
    check("  as a share of the first", again.seconds / cold.seconds, at_most=0.1)
    return cold


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    address: str
    port: int
    dicom_port: int | None


@contextlib.contextmanager
def served(*arguments: object) -> Iterator[Server]:
    """`demur serve` on loopback."""
    command = [sys.executable, "-m", "demur", "serve", "--port", "0", *map(str, arguments)]
    server, said = psutil.Popen(command, stderr=subprocess.PIPE, text=True), ""
    try:
        for line in server.stderr:
            said += line
            if line.startswith("Serving"):
                break
        *dicom, port = map(int, re.findall(r"127\.0\.0\.1(?::| port )(\d+)", said))
        yield Server(server, re.findall(r"http://\S+", said)[-1], port, next(iter(dicom), None))
    finally:
        server.terminate()
        server.wait()


def in_turns(rivals: Sequence[Callable[[], object]], turns: int) -> np.ndarray:
    """Seconds, as `(rivals, turns)`, after one more turn to warm up."""
    times = np.zeros((len(rivals), turns + 1))
    for turn in range(turns + 1):
        for number, work in enumerate(rivals):
            start = time.perf_counter()
            work()
            times[number, turn] = time.perf_counter() - start
    return times[:, 1:]


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of a few runs, after one to warm up."""
    return float(in_turns([work], repeats).min())


def convnext_epoch_seconds(images: int) -> float:
    """One plain fp32 training epoch of ConvNeXt-Tiny at 224 px, extrapolated from a few batches of 32.

    Its weights are random, which does not change the time. Loading images is left out, in its favour.
    """
    import timm
    import torch

    network = timm.create_model("convnext_tiny", num_classes=2)
    optimizer = torch.optim.AdamW(network.parameters())
    batch, classes = torch.randn(32, 3, 224, 224), torch.arange(32) % 2

    def step() -> None:
        torch.nn.functional.cross_entropy(network(batch), classes).backward()
        optimizer.step()
        optimizer.zero_grad()

    return seconds(step, 2) / len(batch) * images


def paper_images_per_second() -> float:
    """Five fp32 ConvNeXt-Tiny at 224 px. Reading files is left out, in their favour."""
    import timm
    import torch

    members, batch = (
        [timm.create_model("convnext_tiny", num_classes=2).eval() for _ in range(5)],
        torch.randn(8, 3, 224, 224),
    )
    with torch.inference_mode():
        return len(batch) / seconds(lambda: [member(batch) for member in members], 2)


def check(name: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    """Print a figure, with its target if it has one."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}" if at_most is not None else ""
    print(f"{name}: {value:.4g}" + f"  ({target}: {'met' if met else 'MISSED'})" * bool(target), flush=True)
    _missed.extend([name] * (not met))


def finish() -> None:
    sys.exit(f"Missed: {'; '.join(_missed)}" if _missed else 0)
