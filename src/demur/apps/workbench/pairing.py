"""Which dropped file a manifest's row means. Only a path within the drop is sure; any other match is a question."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from demur.apps.workbench.cases import plain_path
from demur.io.formats import stem_of


def beside(table: str, image: str) -> str:
    """The path that a row's image has in the drop, if it lies where its table says."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(table), image))


def _spellings(path: str) -> set[str]:
    """A row may leave out the file's suffix."""
    own = PurePosixPath(plain_path(path))
    return {str(own), str(own.parent / stem_of(own))}


def _only(found: Iterable[str]) -> str:
    distinct = set(found)
    return distinct.pop() if len(distinct) == 1 else ""


def exact_matches(wanted: Iterable[str], files: Iterable[str]) -> dict[str, str]:
    """For each wanted path, the one file that has it. Letter case counts only between two files."""
    known, by_spelling = set(files), defaultdict(list)
    for file in known:
        for spelling in _spellings(file):
            by_spelling[spelling].append(file)
    found = {path: path if path in known else _only(by_spelling[plain_path(path)]) for path in wanted}
    return {path: file for path, file in found.items() if file}


def _one_ends_the_other(one: str, other: str) -> bool:
    ours, theirs = ([part for part in path.split("/") if part not in ("", ".", "..")] for path in (one, other))
    return all(own == their for own, their in zip(reversed(ours), reversed(theirs), strict=False))


def likely_matches(wanted: Iterable[str], files: Mapping[tuple[str, str], str]) -> dict[str, str]:
    """For each wanted path, the digest of a file whose path ends it or ends with it, if neither has a rival.

    `files` gives each file's digest by its path and anything that tells namesakes apart.
    """
    by_name = defaultdict(list)
    for file in files:
        for spelling in _spellings(file[0]):
            by_name[posixpath.basename(spelling)].append((spelling, file))
    fitting = {
        path: {
            file
            for spelling, file in by_name[posixpath.basename(plain_path(path))]
            if _one_ends_the_other(plain_path(path), spelling)
        }
        for path in set(wanted)
    }
    claims = Counter(file for own in fitting.values() for file in own)
    uncontested = {path: own for path, own in fitting.items() if all(claims[file] == 1 for file in own)}
    return {path: digest for path, own in uncontested.items() if (digest := _only(map(files.__getitem__, own)))}
