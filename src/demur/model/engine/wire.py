"""The few ONNX messages that a graph needs, in protobuf's wire format.

Importing the `onnx` package would take longer than all the rest of a start. The numbers are those of the fields
in onnx.proto, and the tests have `onnx` read back what is written here.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

Attribute = int | float | list[int]

_IR_VERSION = 9
_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int64": 7}
_FLOAT, _INT, _INTS = 1, 2, 7


def _varint(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def _message(*fields: tuple[int, int | float | str | bytes]) -> bytes:
    parts: list[bytes] = []
    for number, value in fields:
        if isinstance(value, int):
            parts += _varint(number << 3), _varint(value % 2**64)
        elif isinstance(value, float):
            parts += _varint(number << 3 | 5), struct.pack("<f", value)
        else:
            content = value.encode() if isinstance(value, str) else value
            parts += _varint(number << 3 | 2), _varint(len(content)), content
    return b"".join(parts)


def tensor(name: str, values: NDArray[Any]) -> bytes:
    content = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    return _message(
        *((1, side) for side in values.shape), (2, _ELEMENT_TYPES[values.dtype.name]), (8, name), (9, content)
    )


def _attribute(name: str, value: Attribute) -> bytes:
    if isinstance(value, list):
        return _message((1, name), *((8, item) for item in value), (20, _INTS))
    return (
        _message((1, name), (2, value), (20, _FLOAT))
        if isinstance(value, float)
        else _message((1, name), (3, value), (20, _INT))
    )


def node(
    operator: str, domain: str, inputs: Iterable[str], outputs: Iterable[str], attributes: Mapping[str, Attribute]
) -> bytes:
    return _message(
        *((1, name) for name in inputs),
        *((2, name) for name in outputs),
        (4, operator),
        *((5, _attribute(*own)) for own in attributes.items()),
        (7, domain),
    )


def float_value(name: str, shape: Sequence[int] = ()) -> bytes:
    sides = [(2, _message(*((1, _message((1, side))) for side in shape)))] if shape else []
    kind = _message((1, _ELEMENT_TYPES["float32"]), *sides)
    return _message((1, name), (2, _message((1, kind))))


def model(
    nodes: Iterable[bytes],
    constants: Iterable[bytes],
    source: bytes,
    outputs: Iterable[bytes],
    opsets: Mapping[str, int],
) -> bytes:
    graph = _message(
        *((1, own) for own in nodes),
        (2, "demur"),
        *((5, own) for own in constants),
        (11, source),
        *((12, own) for own in outputs),
    )
    return _message((1, _IR_VERSION), (7, graph), *((8, _message((1, name), (2, own))) for name, own in opsets.items()))
