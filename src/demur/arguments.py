"""The types that an option can have, and public functions made from a record of options.

`demur.options` declares the records. This module is imported for `demur --help`, so it imports nothing heavy.
"""

import dataclasses
import inspect
import os
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial, wraps
from numbers import Integral, Real
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Concatenate,
    NamedTuple,
    ParamSpec,
    TypeVar,
    dataclass_transform,
    get_args,
)

from demur.errors import ArgumentError, option
from demur.files import PathLike

if TYPE_CHECKING:
    from demur.io.reading import CohortSource, Source
    from demur.model.loaded import Model

P = ParamSpec("P")
Given = TypeVar("Given")
Returned = TypeVar("Returned")
Owner = TypeVar("Owner")


@dataclass_transform(frozen_default=True)
class Options:
    """Every subclass is a frozen dataclass. A group of options, which commands inherit, is `kw_only`."""

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=kw_only)


class Takes(NamedTuple):
    """The values that an option accepts from Python, and the type that the command line parses it as."""

    description: str
    accepts: Callable[[Any], bool]
    parsed_as: Any = str
    metavar: str | None = None


class Help(NamedTuple):
    """What an option does. On the command line, a required option without a `metavar` is a positional argument."""

    text: str
    metavar: str | None = None
    envvar: str | None = None


def _is_a(value: object, *class_names: str) -> bool:
    """`isinstance` for classes that are slow to import."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def _all_are(values: Any, *types: type) -> bool:
    listed = isinstance(values, Collection) and not isinstance(values, str | bytes) and getattr(values, "ndim", 1) == 1
    return listed and all(isinstance(value, types) for value in values)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_table(value: object) -> bool:
    return _is_path(value) or _is_a(value, "DataFrame")


def _is_cohort(value: object) -> bool:
    return _is_table(value) or _is_a(value, "Cohort")


def _one_or_more(accepts: Callable[[object], bool], value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    return len(value) > 0 and all(map(accepts, value)) if isinstance(value, list | tuple) else accepts(value)


def _is_names(value: object) -> bool:
    return isinstance(value, str | Integral) or _all_are(value, str, Integral)


def _is_pairs(value: object) -> bool:
    return isinstance(value, Mapping) and _all_are([*value, *value.values()], str, Integral)


def _whole(description: str, allowed: range) -> Takes:
    return Takes(description, lambda value: isinstance(value, Integral) and int(value) in allowed, int)


def one_of(*words: str) -> Takes:
    description = f"{', '.join(words[:-1])} or {words[-1]}"
    return Takes(description, lambda value: isinstance(value, str) and value in words, metavar="|".join(words))


Text = Annotated[str, Takes("text", lambda value: isinstance(value, str))]
Switch = Annotated[bool, Takes("True or False", lambda v: isinstance(v, Integral) or _is_a(v, "bool", "bool_"), bool)]
AboveZero = Annotated[float, Takes("a number above 0", lambda v: isinstance(v, Real) and float(v) > 0, float)]
FromZero = Annotated[int, _whole("a whole number from 0", range(2**63))]
FromOne = Annotated[int, _whole("a whole number from 1", range(1, 2**63))]
Port = Annotated[int, _whole("a port from 0 to 65535", range(2**16))]
Location = Annotated[PathLike, Takes("a path", _is_path, Path)]
NameOrPath = Annotated[PathLike, Takes("a name or a path", _is_path)]
Names = Annotated[str | Collection[str] | None, Takes("a name or a list of names", _is_names, list[str])]
Grades = Annotated[
    str | float | Collection[str] | None,
    Takes("a grade or a number", lambda value: isinstance(value, float) or _is_names(value), list[str]),
]
Pairs = Annotated[Mapping[str, str], Takes("a dict of names", _is_pairs, dict[str, str])]
Changes = Annotated[
    Mapping[str, Any] | Sequence[str],
    Takes("a dict of settings, or a list of key=value", lambda v: isinstance(v, str) or _all_are(v, str), list[str]),
]
Edges = Annotated[
    Sequence[float],
    Takes("four numbers: xmin, ymin, xmax, ymax", lambda v: _all_are(v, Real) and len(v) == 4, list[float]),
]
OneCohort = Annotated["CohortSource", Takes("a path, a DataFrame or a Cohort", _is_cohort, Path)]
Cohorts = Annotated[
    "CohortSource | Sequence[CohortSource] | Mapping[str, CohortSource]",
    Takes(
        "a path, a DataFrame or a Cohort, or a list or a dict of them", partial(_one_or_more, _is_cohort), list[Path]
    ),
]
Tables = Annotated[
    Cohorts, Takes("a path or a DataFrame, or a list or a dict of them", partial(_one_or_more, _is_table), list[Path])
]
AnyModel = Annotated[
    "Model | PathLike", Takes("a model folder or a Model", lambda value: _is_path(value) or _is_a(value, "Model"), Path)
]
_REST = Takes("paths, DataFrames, Cohorts, NumPy arrays or PIL images, or lists of them", lambda _: True, list[Path])
Inputs = Annotated["Source | Sequence[Source]", _REST]
"""All remaining positional arguments. The reader checks them."""


def names(value: Names) -> list[str]:
    """An option of the type `Names`, as a list."""
    if value is None:
        return []
    return [str(value)] if isinstance(value, str | Integral) else list(map(str, value))


class Declared(NamedTuple):
    """One field of a record of options."""

    parameter: inspect.Parameter
    takes: Takes
    help: Help


def _metadata(annotation: object) -> Iterator[object]:
    for part in get_args(annotation):
        yield part
        yield from _metadata(part)


def declared(record: Any) -> dict[str, Declared]:
    """A record's options by name, its own before those of its groups."""
    options = {}
    for name, parameter in inspect.signature(record).parameters.items():
        metadata = {type(part): part for part in _metadata(parameter.annotation)}
        takes, text = metadata[Takes], metadata[Help]
        assert isinstance(takes, Takes) and isinstance(text, Help)
        kind = parameter.VAR_POSITIONAL if takes is _REST else parameter.kind
        options[name] = Declared(parameter.replace(kind=kind, annotation=parameter.empty), takes, text)
    own = inspect.get_annotations(record)
    return dict(sorted(options.items(), key=lambda item: item[0] not in own))


def values_of(options: object, group: Any) -> dict[str, Any]:
    """The keywords of one group, as they were given to a command."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(group)}


def _check(function: str, wanted: Declared, value: object) -> None:
    if not (value is wanted.parameter.default or wanted.takes.accepts(value)):
        found = repr(value) if isinstance(value, str | Real | tuple | None) else f"a {type(value).__name__}"
        raise ArgumentError(
            f"{function}: {option(wanted.parameter.name)} takes {wanted.takes.description}, not {found}."
        )


def _docstring(body: Callable[..., object], options: Mapping[str, Declared]) -> str:
    lines = (f"{name}: {own.help.text} Takes {own.takes.description}." for name, own in options.items())
    wrapped = (textwrap.fill(line, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines)
    return "\n".join([inspect.getdoc(body) or "", "", "Args:", *wrapped])


def _public(record: Callable[..., object], body: Callable[..., Returned], *leading: str) -> Callable[..., Returned]:
    options, name = declared(record), body.__qualname__.removesuffix(".__init__")
    passed_on = [inspect.Parameter(own, inspect.Parameter.POSITIONAL_OR_KEYWORD) for own in leading]
    signature = inspect.Signature([*passed_on, *(own.parameter for own in options.values())])

    @wraps(body, assigned=("__module__", "__name__", "__qualname__"))
    def public(*positional: object, **keywords: object) -> Returned:
        if unknown := [keyword for keyword in keywords if keyword not in options]:
            raise ArgumentError(f"{name} has no argument {unknown[0]}. It takes: {', '.join(options)}.")
        try:
            bound = signature.bind(*positional, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{name}: {error}.") from None
        bound.apply_defaults()
        given = {keyword: bound.arguments[keyword] for keyword in options}
        for keyword, value in given.items():
            _check(name, options[keyword], value)
        return body(*positional[: len(leading)], record(**given))

    public.__doc__ = _docstring(body, options)
    public.__signature__ = signature  # type: ignore[attr-defined]
    return public


def command(record: Callable[P, Given]) -> Callable[[Callable[[Given], Returned]], Callable[P, Returned]]:
    """Turn a function of one record into a function of the record's fields, which checks and documents them."""
    return lambda body: _public(record, body)


def method(
    record: Callable[P, Given],
) -> Callable[[Callable[[Owner, Given], Returned]], Callable[Concatenate[Owner, P], Returned]]:
    """`command`, for a method."""
    return lambda body: _public(record, body, "self")
