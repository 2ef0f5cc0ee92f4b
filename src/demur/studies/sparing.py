"""Keep outputs off inputs, under whatever name either goes by."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from demur.errors import InputError
from demur.files import PathLike

_Identity = tuple[int, int] | str


def is_model(folder: Path) -> bool:
    return os.path.lexists(folder / "model.json")


def _identity(path: Path) -> _Identity | None:
    """The same for hard links, and for spellings that the file system takes as one. A link is its own."""
    try:
        status = path.lstat()
    except (OSError, ValueError):
        return None  # What is not there can't be destroyed.
    if status.st_ino == 0:  # Some network drives number no files.
        return os.path.normcase(Path(os.path.realpath(path.parent), path.name))
    return status.st_dev, status.st_ino


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def _route(path: Path, seen: set[Path]) -> Iterator[_Identity]:
    """Every file, folder and link that opening `path` goes through, apart from those already `seen`."""
    while path not in seen:
        seen.add(path)
        if (identity := _identity(path)) is not None:
            yield identity
            if path.is_symlink():
                yield from _route(path.parent / path.readlink(), seen)
        path = path.parent


def spare_inputs(targets: Iterable[Path], inputs: Iterable[PathLike]) -> None:
    """Refuse to replace an input, a folder or link that leads to one, or anything in a model that is being read."""
    places = {place for target in targets for place in (target, _real(target))}
    replaced = {_identity(place) for place in places}
    written_into = {_identity(folder) for place in places for folder in (_real(place.parent) / place.name).parents}
    seen: set[Path] = set()
    for source in map(Path, inputs):
        parts, holds_target = [source], False
        if is_model(source):
            parts += source.iterdir()
            holds_target = _identity(_real(source)) in written_into
        if holds_target or any(step in replaced for part in parts for step in _route(part.absolute(), seen)):
            raise InputError(
                f"Writing there would change or destroy {source}, which is an input. Choose another --out."
            )
