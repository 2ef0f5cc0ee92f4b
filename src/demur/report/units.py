"""Reports are written about cases. Where a case is an exam or a patient, this puts that word in its place."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from demur.model.card import Unit
from demur.report.page import Block, Bullets, Chart, Report, Section, Table
from demur.report.text import WHOLE, Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CASE = r"(?<![\w/.-])(?P<article>[Aa] )?(?P<word>[Cc]ase)(?P<plural>s?)(?![\w/-]|\.\w)"
_OF_ANOTHER_UNIT = "the model's own cases", "kind of case"


@dataclass(frozen=True)
class UnitWords:
    """`names` are the user's own, of models and cohorts, and stay as they are."""

    unit: Unit
    names: Sequence[str] = ()

    def _word(self, found: re.Match[str]) -> str:
        if not found["word"]:
            return found[0]
        article = (found["article"] or "").replace(" ", "n " if self.unit == "exam" else " ")
        return article + (self.unit.capitalize() if found["word"] == "Case" else self.unit) + found["plural"]

    def _sets_them_apart(self, text: str) -> bool:
        """Such as "one case for each patient", which the new word would make into nonsense."""
        return self.unit == "patient" and "patient" in text.casefold()

    def text(self, text: str) -> str:
        if self.unit not in WHOLE:
            return text
        kept = [re.escape(name) for name in (*self.names, *_OF_ANOTHER_UNIT) if " " in name]
        pattern, sentences = re.compile("|".join([*kept, _CASE])), re.split(r"(?<=[.?] )", text)
        return "".join(own if self._sets_them_apart(own) else pattern.sub(self._word, own) for own in sentences)

    def _verdict(self, verdict: Verdict) -> Verdict:
        return verdict._replace(text=self.text(verdict.text))

    def _figure(self, draw: Callable[[], "Figure"]) -> "Figure":
        figure = draw()
        for axis in figure.axes:
            axis.set(xlabel=self.text(axis.get_xlabel()), ylabel=self.text(axis.get_ylabel()))
        return figure

    def _block(self, block: Block) -> Block:
        """A table's cells stay, as they may be the user's ids."""
        if isinstance(block, str):
            return self.text(block)
        if isinstance(block, Verdict):
            return self._verdict(block)
        if isinstance(block, Bullets):
            return Bullets(list(map(self.text, block.items)))
        if isinstance(block, Table) and not self._sets_them_apart(" ".join(block.header)):
            block = replace(block, header=list(map(self.text, block.header)))
        if isinstance(block, Chart):
            block = replace(block, draw=partial(self._figure, block.draw))
        return replace(block, caption=self.text(block.caption)) if isinstance(block, Table | Chart) else block

    def report(self, report: Report) -> Report:
        """Section titles stay, as they name the files of their tables."""
        sections = [Section(own.title, list(map(self._block, own.blocks))) for own in report.sections]
        return replace(report, verdicts=list(map(self._verdict, report.verdicts)), sections=sections, words=self.text)
