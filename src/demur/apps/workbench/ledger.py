"""Which entries count toward Standing, and why each other one does not.

It reads only the entries that changed since it last looked, so a look costs the same in a list of any length.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from demur.apps.workbench.cases import IS_ENTRY
from demur.apps.workbench.database import Database
from demur.apps.workbench.triage import WITH_TRIAGE, Trial
from demur.data.labels import class_key
from demur.model.card import Boxes, Unit
from demur.model.predictor import Predictor

Outcome = Literal["positive", "negative", "unlabelled", "image_labels", "conflict", "sighted", "removed", "no_class"]
LeftOut = Literal["", "waiting", "chosen", "absent", "trained", "copy", "later"]
_Link = tuple[bool, str, str]
"""Whether it is between exams, then "patient" or "picture", then which."""

_CHANGED = f"""
    SELECT cases.number, touched, {IS_ENTRY}, images IS NOT NULL, patient, trial, removed, conflict, label, blind,
        image_labels
    FROM {WITH_TRIAGE} WHERE touched > ?
"""


class Status(NamedTuple):
    """Entries with one status are alike to the sequential test."""

    is_exam: bool
    left_out: LeftOut
    outcome: Outcome
    has_label: bool
    names_patient: bool
    kind: tuple[Unit, Boxes] | None
    tier: str


class _Entry(NamedTuple):
    by_itself: Status
    """Before it is compared with the others."""
    links: tuple[_Link, ...]

    @property
    def is_removed(self) -> bool:
        return self.by_itself.outcome == "removed"


class Ledger:
    def __init__(self, database: Database, predictor: Predictor) -> None:
        card = predictor.card
        self._database, self._answer_key = database, predictor.answer_key
        self._used = {*card.provenance.images, *card.adaptation_images}
        self._is_positive = {class_key(name): name in card.positive for name in card.classes}
        self.forget()

    def forget(self) -> None:
        self._touched = 0
        self._entries: dict[int, _Entry] = {}
        self._sharing: dict[_Link, set[int]] = defaultdict(set)
        self._status: dict[int, Status] = {}
        self._numbers: dict[Status, list[int]] = defaultdict(list)

    def _outcome(self, removed: bool, conflict: bool, label: str, blind: bool, image_labels: int) -> Outcome:
        if removed or conflict:
            return "removed" if removed else "conflict"
        if not label:
            return "image_labels" if image_labels else "unlabelled"
        if class_key(label) not in self._is_positive:
            return "no_class"
        return "sighted" if not blind else "positive" if self._is_positive[class_key(label)] else "negative"

    def _entry(self, is_exam: bool, patient: str, trial: Trial | None, outcome: Outcome, has_label: bool) -> _Entry:
        status = Status(is_exam, "waiting", outcome, has_label, bool(patient), None, "")
        if trial is None:
            return _Entry(status, ())
        if trial.chosen or trial.tier == "absent":
            return _Entry(status._replace(left_out="chosen" if trial.chosen else "absent"), ())
        links = [(is_exam, "picture", own) for own in trial.fingerprints]
        links += [(is_exam, "patient", patient.casefold())] if patient else []
        left_out: LeftOut = "" if self._used.isdisjoint(trial.fingerprints) else "trained"
        return _Entry(status._replace(left_out=left_out, kind=(trial.unit, trial.boxes), tier=trial.tier), tuple(links))

    def _is_removed_copy(self, entry: _Entry) -> bool:
        """Removing a case takes it out of the count only if its images are in the list again."""
        pictures = (link for link in entry.links if link[1] == "picture")
        others = (self._entries[number] for link in pictures for number in self._sharing[link])
        return entry.is_removed and not all(other.is_removed for other in others)

    def _linked_to(self, links: Iterable[_Link]) -> set[int]:
        return {number for link in set(links) for number in self._sharing[link]}

    def _set_status(self, number: int, status: Status | None) -> None:
        if old := self._status.pop(number, None):
            del self._numbers[old][bisect_left(self._numbers[old], number)]
        if status:
            self._status[number] = status
            insort(self._numbers[status], number)

    def _compare(self, numbers: set[int]) -> None:
        """Of the entries that share a patient or a picture, only the first counts."""
        first = {
            link: min((own for own in self._sharing[link] if not self._is_removed_copy(self._entries[own])), default=0)
            for link in {link for number in numbers for link in self._entries[number].links}
        }
        for number in sorted(numbers):
            entry = self._entries[number]
            status, shared = entry.by_itself, {link[1] for link in entry.links if first[link] != number}
            if shared and not status.left_out:
                status = status._replace(left_out="copy" if "picture" in shared else "later")
            self._set_status(number, status)

    def catch_up(self) -> None:
        with self._database.transaction():
            changed, links = set[int](), set[_Link]()
            rows = self._database.rows(_CHANGED, self._answer_key, self._touched)
            for number, touched, is_entry, is_exam, patient, trial, *labels in rows:
                self._touched = max(self._touched, touched)
                if old := self._entries.pop(number, None):
                    links.update(old.links)
                    self._set_status(number, None)
                    for link in old.links:
                        self._sharing[link].remove(number)
                if is_entry:
                    tested, has_label = trial and Trial.model_validate_json(trial), bool(labels[1] or labels[2])
                    entry = self._entry(bool(is_exam), patient, tested, self._outcome(*labels), has_label)
                    self._entries[number] = entry
                    changed.add(number)
                    links.update(entry.links)
                    for link in entry.links:
                        self._sharing[link].add(number)
            neighbours = self._linked_to(links)
            self._compare(changed | self._linked_to(own for at in neighbours for own in self._entries[at].links))

    def by_status(self) -> dict[Status, list[int]]:
        """The entries' numbers, in order of arrival."""
        with self._database.transaction():
            self.catch_up()
            return {status: numbers.copy() for status, numbers in self._numbers.items() if numbers}
