"""Messages and progress bars, all on stderr."""

from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

_console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_EVERY_SECONDS = 20


class quiet:
    """Silence progress and notes, from now on or within a `with` block.

    Errors are still raised, and notes are still in each result's `findings["notices"]`.

    Args:
        silent: False turns the messages on again.
    """

    def __init__(self, silent: bool = True) -> None:
        self._before, _console.quiet = _console.quiet, silent

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        _console.quiet = self._before


def say(text: str) -> None:
    """Print one message. Users' text in it is never read as markup."""
    _console.print(text)


def duration(seconds: float) -> str:
    """A rough length of time, in words."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def track(items: Iterable[T], what: str, total: int) -> Iterator[T]:
    """Yield `items`, with a bar on a terminal and an occasional line in a log."""
    if _console.is_terminal and not _console.quiet:
        label = TextColumn("{task.description}", markup=False)
        with Progress(
            label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=_console, transient=True
        ) as bar:
            yield from bar.track(items, total=total, description=what)
        return
    start = shown = monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = monotonic()
        if now - shown > _LOG_EVERY_SECONDS and done < total:
            shown = now
            say(f"{what}: {done}/{total}, about {duration((now - start) / done * (total - done))} left")


class Notices(list[str]):
    """Things that the user is told at once, and again in the report."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet

    def tell(self, text: str, prefix: str = "") -> None:
        if text not in self:
            self.append(text)
            if not self._quiet:
                say(prefix + text)

    def add(self, *texts: str) -> None:
        for text in texts:
            self.tell(text, "Note: ")
