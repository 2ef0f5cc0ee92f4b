"""Messages and progress bars, all on stderr."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

_console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True)
_SHORTEST_SILENCE, _LONGEST_SILENCE = 4.0, 60.0
"""Seconds. Between them, a step may be silent for a tenth of the time that it has run."""
_last_said = 0.0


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
    global _last_said
    _last_said = monotonic()
    _console.print(text)


def duration(seconds: float) -> str:
    """A rough length of time, in words."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@dataclass(eq=False)
class _Step:
    what: str
    total: int = 0
    done: int = 0
    has_bar: bool = False
    started: float = field(default_factory=monotonic)

    def news(self) -> str:
        taken = monotonic() - self.started
        if not 0 < self.done < self.total:
            return f"{self.what}: {duration(taken)} so far"
        left = taken / self.done * (self.total - self.done)
        return f"{self.what}: {self.done}/{self.total}, about {duration(left)} left"


_steps: list[_Step] = []
"""Those under way, the innermost last."""


def _break_silences(step: _Step, ended: threading.Event) -> None:
    while not ended.wait(_SHORTEST_SILENCE / 8):
        allowed = min(max((monotonic() - step.started) / 10, _SHORTEST_SILENCE), _LONGEST_SILENCE)
        steps = _steps.copy()  # Another thread may end them meanwhile.
        if steps[-1:] == [step] and monotonic() - max(_last_said, steps[0].started) > allowed:
            say(step.news())


@contextmanager
def _under_way(step: _Step) -> Iterator[None]:
    ended = threading.Event()
    _steps.append(step)
    if not step.has_bar:
        threading.Thread(target=_break_silences, args=(step, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        _steps.remove(step)


@contextmanager
def working(what: str) -> Iterator[None]:
    """A step that can't be counted. It is named whenever nothing else has been said for a few seconds."""
    with _under_way(_Step(what)):
        yield


def track(items: Iterable[T], what: str, total: int) -> Iterator[T]:
    """Yield `items`, with a bar on a terminal and an occasional line in a log."""
    step = _Step(what, total, has_bar=_console.is_terminal and not _console.quiet)
    with _under_way(step):
        if step.has_bar:
            label = TextColumn("{task.description}", markup=False)
            with Progress(
                label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=_console, transient=True
            ) as bar:
                yield from bar.track(items, total=total, description=what)
            return
        for item in items:
            yield item
            step.done += 1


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
