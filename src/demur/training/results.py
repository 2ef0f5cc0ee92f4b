"""A study's results in the cache: what reading its files found, and how trained networks scored its cases.

With them, a study that is run again decodes no image and runs no network. An entry is named by the work, by the
bytes of every file, and by the software. It holds no crop and no clinical variable.
"""

import base64
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from demur.data.boxes import Box
from demur.data.case import CaseCheck, View, ViewCheck
from demur.files import content_key, file_digest
from demur.io.slides import is_slide
from demur.model.cache import Cache, read_sealed, write_sealed
from demur.model.scoring import Instance, ScoredCase

T = TypeVar("T")
Cases = Sequence[Sequence[View]]

_RECORDS: dict[str, Any] = {own.__name__: own for own in (Box, ViewCheck, CaseCheck, Instance, ScoredCase)}
_MAY_PASS = {"missing_file", "unreadable", "too_large"}
"""Problems that can lie with the machine and not the file. A case that has one is always tried again."""


class _NotToKeepError(Exception):
    """The result tells of a problem that may pass."""


@cache
def _software() -> str:
    """demur's own source, and the name and version of every installed package."""
    source = [file_digest(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    packages = {own.name for folder in filter(None, sys.path) for own in Path(folder).glob("*.dist-info")}
    return content_key(sys.version, source, sorted(packages))


def _anywhere(view: View) -> View:
    return replace(view, box=None, frame=None, values=None)


def _as_json(value: Any, views: Sequence[View]) -> Any:
    """Views and their clinical variables are stored by their place among the case's `views`."""
    if value is None or isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, View):
        place = next(
            at for at, own in enumerate(views) if own.path == value.path and _anywhere(own) == _anywhere(value)
        )
        return {"view": [place, _as_json(value.box, views), value.frame]}
    if isinstance(value, ViewCheck) and value.problems.keys() & _MAY_PASS:
        raise _NotToKeepError
    if type(value) is tuple and value and isinstance(value[0], str):
        return {"values": [own.values for own in views].index(value)}
    if not isinstance(value, list | tuple):
        return {
            type(value).__name__: [_as_json(getattr(value, own.name), views) for own in fields(value) if own.compare]
        }
    items = [_as_json(own, views) for own in value]
    return items if isinstance(value, list) else {type(value).__name__: items}


def _from_json(tagged: dict[str, Any], views: Sequence[View]) -> Any:
    match list(tagged.items()):
        case [("array", [kind, shape, content])]:
            return np.frombuffer(base64.b64decode(content), kind).reshape(shape)
        case [("view", [place, box, frame])]:
            return replace(views[place], box=box, frame=frame)
        case [("values", place)]:
            return views[place].values
        case [("tuple", items)]:
            return tuple(items)
        case [(name, items)] if name in _RECORDS:
            return _RECORDS[name](*items)
    return tagged


def _line(result: object, views: Sequence[View]) -> bytes:
    try:
        return json.dumps(_as_json(result, views)).encode()
    except _NotToKeepError:
        return b""


class Results:
    """For one run, which hashes each file once. With no cache, nothing is kept."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache, self._digests = cache, dict[Path, str | None]()

    def _digest(self, path: Path) -> str | None:
        """None for a slide, which may be many files."""
        if path not in self._digests:
            try:
                self._digests[path] = None if is_slide(path) else file_digest(path)
            except OSError:
                self._digests[path] = ""
        return self._digests[path]

    def _file(self, work: object, cases: Cases) -> Path | None:
        views = [(number, view) for number, own in enumerate(cases) for view in own]
        if self._cache is None or not all(view.on_disk and self._digest(view.path) is not None for _, view in views):
            return None
        shown = [(number, self._digest(view.path), repr(view)) for number, view in views]
        return self._cache.entry("results", _software(), work, shown) / "results"

    def of(self, work: object, cases: Cases, compute: Callable[[Sequence[int]], Iterable[T]]) -> list[T]:
        """A result for each case: the stored one, or else from `compute`, which takes the numbers of those it needs.

        `work` is JSON, and has all that the results depend on besides the cases.
        """
        file, found = self._file(work, cases), dict[int, T]()
        stored = read_sealed(file) if file else None
        for number, line in enumerate(bytes(stored or b"").split(b"\n")):
            if line:
                found[number] = json.loads(line, object_hook=partial(_from_json, views=cases[number]))
        if missing := [number for number in range(len(cases)) if number not in found]:
            found.update(zip(missing, compute(missing), strict=True))
        results = [found[number] for number in range(len(cases))]
        if file and stored is None:
            write_sealed(file, b"\n".join(map(_line, results, cases)))
        return results
