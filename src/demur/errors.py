"""Errors that a user can act on. The command line prints their message and exits with status 2."""

import json
import threading
from collections.abc import Mapping

on_command_line = threading.Event()
"""Set while the command line runs a command."""

_IRREGULAR_FLAGS = {"overrides": "--set", "columns": "--column", "images": "--no-images"}


def flag(keyword: str) -> str:
    """The command line's name for a keyword of the Python API."""
    return _IRREGULAR_FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")


def option(keyword: str, value: str | float | Mapping[str, object] | None = None) -> str:
    """An option as this user would write it, for a message: as a flag, or as a keyword.

    `option("skip_bad", True)` is `--skip-bad` or `skip_bad=True`, and `option("columns", {"label": "NAME"})` is
    `--column label=NAME` or `columns={'label': 'NAME'}`. Without a value it is just the name.
    """
    if not on_command_line.is_set():
        return keyword if value is None else f"{keyword}={value!r}"
    if isinstance(value, Mapping):
        pairs = (f"{name}={json.dumps(own) if isinstance(own, bool) else own}" for name, own in value.items())
        return " ".join(f"{flag(keyword)} {pair}" for pair in pairs)
    return flag(keyword) if value is None or isinstance(value, bool) else f"{flag(keyword)} {value}"


class DemurError(Exception):
    """Base of every error that demur raises on purpose."""


class InputError(DemurError):
    """A file, an option or a recipe is wrong or ambiguous."""


class ArgumentError(InputError, TypeError):
    """A Python function was given an argument that it does not take, or one of the wrong type."""


class LimitError(InputError):
    """An input is past one of the stated size limits."""


class WeightsError(DemurError):
    """A backbone's pretrained weights could not be had."""


class ModelError(DemurError):
    """A model folder is damaged, too new, or no longer gives the answers it was saved with."""


class FitError(DemurError):
    """A calibration or a network did not converge."""


class StorageError(DemurError):
    """A workspace could not be read or written, as when its disk is full."""


class ConflictError(InputError):
    """A case has changed since the reader last saw it."""
