"""Where networks run, and in which precision. It imports torch only to answer what torch alone knows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from demur.errors import InputError
from demur.workers import mps_in_use

if TYPE_CHECKING:
    import torch

_ACCELERATOR_BATCH = 32


@dataclass(frozen=True)
class Runtime:
    """`int8` is for a trunk's large products in the engine. All else is then in fp32."""

    device: str
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        if precision not in ("auto", "bf16", "fp32"):
            raise InputError(f"The precision is auto, bf16 or fp32, not {precision!r}.")
        if device == "cpu" and precision != "auto":
            return cls(device, precision)
        from demur.training.nets import devices

        if device == "auto":
            device = devices.best_device()
        else:
            devices.check_device(device)
        if device == "mps":
            mps_in_use.set()
        if precision == "auto":
            precision = "bf16" if devices.has_bf16(device) else "fp32"
        return cls(device, precision)

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def batch(self) -> int:
        """Images per forward pass. It never varies, so that no answer depends on its neighbours."""
        return 1 if self.on_cpu else _ACCELERATOR_BATCH

    def autocast(self) -> "torch.autocast":
        import torch

        return torch.autocast(torch.device(self.device).type, torch.bfloat16, enabled=self.precision == "bf16")


PLAIN = Runtime("cpu", "fp32")
INT8 = Runtime("cpu", "int8")
