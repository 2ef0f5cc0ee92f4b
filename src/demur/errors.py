"""Errors that a user can act on. The command line prints their message and exits with status 2."""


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
