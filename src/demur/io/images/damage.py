"""How the decoding process learns of damage, and says so."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

AGAIN = "Export or copy it again."


class UnreadableError(Exception):
    """Its message goes on from the file's name: "is cut short. Export or copy it again."."""


class DecoderError(UnreadableError):
    """Damage that a C library has been through."""


def cut_short() -> UnreadableError:
    return UnreadableError(f"is cut short or damaged: part of its pixel data is missing. {AGAIN}")


def disagreement(detail: str) -> UnreadableError:
    return UnreadableError(f"has a header that disagrees with its pixels: {detail}. Export it again from its source.")


def reported_damage() -> DecoderError:
    return DecoderError(f"is damaged: its decoder found faults in the compressed pixels. {AGAIN}")


@contextmanager
def complaints_refused() -> Iterator[None]:
    """GDCM and the libraries in it print what they find wrong, and hand back a picture all the same.

    This takes over the process's standard error, so it is for the decoding process alone.
    """
    heard, spoken = os.pipe()
    os.set_blocking(spoken, False)
    before = os.dup(2)
    os.dup2(spoken, 2)
    os.close(spoken)
    try:
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)
        complaint = os.read(heard, 4096)
        os.close(heard)
    if complaint.strip():
        raise reported_damage()
