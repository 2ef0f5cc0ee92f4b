"""Which devices torch can use here, and the precision of its arithmetic."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch

from demur.errors import InputError
from demur.model.runtime import Runtime
from demur.progress import say
from demur.workers import mps_in_use

_tf32_lock = threading.RLock()


def _has_bf16(name: str) -> bool:
    """Hardware support only: emulated bf16 is slower than fp32."""
    device = torch.device(name)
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


_say_once = cache(say)


def usable_device(device: str) -> str:
    """The best device for `auto`, or the named one once it is known to work."""
    if device == "auto":  # Never Apple's MPS, which can't be shared between threads.
        if not torch.cuda.device_count():
            return "cpu"
        if fault := _cuda_fault("cuda"):
            _say_once(f"Note: Running on the CPU, because the GPU can't be used: {fault}")
        return "cpu" if fault else "cuda"
    present = ["cpu"]
    if count := torch.cuda.device_count():
        present += ["cuda", *(f"cuda:{index}" for index in range(count))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if device not in present:
        raise InputError(f"There is no device {device!r} here. Choose from: auto, {', '.join(present)}.")
    if device.startswith("cuda") and (fault := _cuda_fault(device)):
        raise InputError(f"The device {device} can't be used, so mend it or choose cpu. The cause: {fault}")
    if device == "mps":
        mps_in_use.set()
    return device


def gpu_count() -> int:
    """GPUs that can be used. Asking does not take any of their memory."""
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
        return count if count and torch.cuda.is_available() else 0


def training_runtime(device: str = "auto", precision: str = "auto") -> Runtime:
    """The runtime for optimiser steps: bf16 where the hardware has it, unless fp32 or bf16 is named."""
    chosen = Runtime.choose(device, precision)
    if precision in ("fp32", "bf16"):
        return chosen
    return Runtime(chosen.device, "bf16" if _has_bf16(chosen.device) else "fp32")


def float_type(runtime: Runtime) -> torch.dtype:
    return torch.bfloat16 if runtime.precision == "bf16" else torch.float32


def autocast(runtime: Runtime) -> torch.autocast:
    return torch.autocast(torch.device(runtime.device).type, torch.bfloat16, enabled=runtime.precision == "bf16")


@contextmanager
def exact_arithmetic(runtime: Runtime) -> Iterator[None]:
    """On CUDA, fp32 is never TF32 and convolutions repeat. The switches are the process's, so threads take turns."""
    with ExitStack() as stack:
        if runtime.device.startswith("cuda"):
            stack.enter_context(_tf32_lock)
            for owner, name, value in (*_tf32_switches(), (torch.backends.cudnn, "deterministic", True)):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


@contextmanager
def scoring(runtime: Runtime) -> Iterator[None]:
    with torch.inference_mode(), exact_arithmetic(runtime):
        yield


def _tf32_switches() -> list[tuple[object, str, object]]:
    """Each switch's owner, name and off position. torch 2.9 renamed them."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if convolutions := getattr(cudnn, "conv", None):
        return [(matmul, "fp32_precision", "ieee"), (convolutions, "fp32_precision", "ieee")]
    return [(matmul, "allow_tf32", False), (cudnn, "allow_tf32", False)]
