"""Check the Python API's arguments, so that a wrong one gets a message and not a traceback from deep inside."""

import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import pandas as pd

from demur.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")


class _Expected(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _instance(description: str, *types: type) -> _Expected:
    return _Expected(description, lambda value: isinstance(value, types))


def _optional(expected: _Expected) -> _Expected:
    return _Expected(expected.description, lambda value: value is None or expected.accepts(value))


def _all_are(values: Any, *types: type) -> bool:
    listed = isinstance(values, Collection) and not isinstance(values, str | bytes) and getattr(values, "ndim", 1) == 1
    return listed and all(isinstance(value, types) for value in values)


_PATH = _instance("a path", str, os.PathLike)
_TABLE = _instance("a path or a DataFrame", str, os.PathLike, pd.DataFrame)
_TEXT = _instance("text", str)
_TABLES = _Expected(
    "a path or a DataFrame, or a list or a dict of them",
    lambda value: (
        _TABLE.accepts(value)
        or (
            isinstance(value, Mapping | list | tuple)
            and len(value) > 0
            and all(map(_TABLE.accepts, value.values() if isinstance(value, Mapping) else value))
        )
    ),
)
_SWITCH = _optional(_instance("True or False", Integral, np.bool_))
_NAMES = _Expected("a name or a list of names", lambda v: isinstance(v, str | Integral) or _all_are(v, str, Integral))
_PAIRS = _Expected("a dict of names", lambda v: isinstance(v, Mapping) and _all_are([*v, *v.values()], str, Integral))
_ABOVE_ZERO = _Expected("a number above 0", lambda value: isinstance(value, Real) and float(value) > 0)
_PORT = _Expected("a port from 0 to 65535", lambda value: isinstance(value, Integral) and 0 <= int(value) < 2**16)
READING = {
    "split": _optional(_TEXT),
    "columns": _optional(_PAIRS),
    "encoding": _optional(_TEXT),
    "label_map": _optional(_PAIRS),
    "mpp": _optional(_ABOVE_ZERO),
    "image_dir": _optional(_PATH),
    "mask_dir": _optional(_PATH),
    "class_level": _optional(
        _Expected("a whole number from 0", lambda value: isinstance(value, Integral) and int(value) >= 0)
    ),
}
_EXPECTED = {
    **READING,
    **dict.fromkeys(("out", "path", "recipe", "suite"), _PATH),
    **dict.fromkeys(("cache", "dicom_ca", "dicom_cert", "dicom_key", "explain", "plan", "workspace"), _optional(_PATH)),
    **dict.fromkeys(("cohort", "pool", "scores"), _TABLE),
    **dict.fromkeys(("device", "dicom_host", "dicom_title", "precision", "host"), _TEXT),
    **dict.fromkeys(
        ("cluster", "description", "explain_with", "name", "resize", "send_to", "site", "token"), _optional(_TEXT)
    ),
    **dict.fromkeys(
        (
            "clear",
            "cropped",
            "find",
            "force",
            "images",
            "independent",
            "logits",
            "robustness",
            "sequential",
            "skip_bad",
        ),
        _SWITCH,
    ),
    **dict.fromkeys(
        ("backbone", "by", "cohort_description", "cohort_name", "compare", "dicom_allow", "keep", "positive"),
        _optional(_NAMES),
    ),
    "compare_from": _optional(_Expected("a grade or a number", lambda v: isinstance(v, float) or _NAMES.accepts(v))),
    **dict.fromkeys(("against", "no_lesion"), _optional(_TABLE)),
    "box": _optional(_Expected("four numbers: xmin, ymin, xmax, ymax", lambda v: _all_are(v, Real) and len(v) == 4)),
    "labels": _Expected("a whole number from 1", lambda value: isinstance(value, Integral) and int(value) >= 1),
    "model": _Expected("a model folder or a Model", lambda value: _PATH.accepts(value) or hasattr(value, "card")),
    "overrides": _optional(
        _Expected("a dict of settings, or a list of key=value", lambda v: isinstance(v, str) or _all_are(v, str))
    ),
    "keep_days": _optional(_ABOVE_ZERO),
    **dict.fromkeys(("port", "dicom_port"), _PORT),
}


def checks_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """A parameter's name decides what it takes, as each name means one thing throughout the API."""
    signature = inspect.signature(function)
    name = function.__qualname__.removesuffix(".__init__")
    known = [own for own in signature.parameters if own not in ("self", "reading")]
    if "reading" in signature.parameters:
        known += READING
    optional = [own.name for own in signature.parameters.values() if own.default is None]
    expectations = _EXPECTED | dict.fromkeys(("cohort", "scores") if "site" in known else (), _TABLES)

    @functools.wraps(function)
    def checked(*positional: P.args, **keywords: P.kwargs) -> R:
        if unknown := [keyword for keyword in keywords if keyword not in known]:
            raise ArgumentError(f"{name} has no argument {unknown[0]}. It takes: {', '.join(known)}.")
        try:
            given = signature.bind(*positional, **keywords).arguments | keywords
        except TypeError as error:
            raise ArgumentError(f"{name}: {error}.") from None
        for parameter, value in given.items():
            if value is None and parameter in optional:
                continue
            if (expected := expectations.get(parameter)) and not expected.accepts(value):
                found = repr(value) if isinstance(value, str | Real | tuple | None) else f"a {type(value).__name__}"
                raise ArgumentError(f"{name}: {parameter} takes {expected.description}, not {found}.")
        return function(*positional, **keywords)

    return checked
