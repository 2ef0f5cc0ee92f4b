"""Which devices torch can use here, and in which precision."""

import warnings
from functools import cache

import torch

from demur.errors import InputError
from demur.progress import say


def has_bf16(name: str) -> bool:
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


@cache
def _say_once(text: str) -> None:
    say(text)


def best_device() -> str:
    """Never Apple's MPS, which can't be shared between threads."""
    if not torch.cuda.device_count():
        return "cpu"
    if fault := _cuda_fault("cuda"):
        _say_once(f"Note: Running on the CPU, because the GPU can't be used: {fault}")
        return "cpu"
    return "cuda"


def check_device(device: str) -> None:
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


def gpu_count() -> int:
    """GPUs that can be used. Asking does not take any of their memory."""
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
        return count if count and torch.cuda.is_available() else 0
