"""Where networks run, and in which precision. Only a GPU needs torch to be asked."""

from dataclasses import dataclass

from demur.errors import InputError

_PRECISIONS = ("auto", "int8", "fp32", "bf16")
_ACCELERATOR_BATCH = 32


def _usable_device(device: str) -> str:
    try:
        from demur.training.nets.devices import usable_device
    except ImportError as error:
        if device == "auto":
            return "cpu"
        raise InputError(f"The device {device} needs torch, which can't be imported: {error}") from None
    return usable_device(device)


@dataclass(frozen=True)
class Runtime:
    """`int8` is for the large products of a DINOv2 trunk on a CPU. All else is then in fp32."""

    device: str
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Runtime":
        """The runtime for scoring. `auto` is fp32 here: only a recipe or a model knows whether int8 suits it."""
        if precision not in _PRECISIONS:
            raise InputError(f"The precision is auto, int8, fp32 or bf16, not {precision!r}.")
        if precision == "int8":
            if device not in ("auto", "cpu"):
                raise InputError(f"int8 runs only on a CPU, not on {device}. Choose the precision fp32.")
            return INT8
        return cls(device if device == "cpu" else _usable_device(device), "fp32" if precision == "auto" else precision)

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def batch(self) -> int:
        """Images per forward pass. It never varies, so that no answer depends on its neighbours."""
        return 1 if self.on_cpu else _ACCELERATOR_BATCH


PLAIN = Runtime("cpu", "fp32")
INT8 = Runtime("cpu", "int8")
