"""One reader at one workspace: what they may see, and what they do to a case.

The rule of blindness: until a reader says that they are not blind, they get nothing that rests on the model or on
another's label. An entry's labels open with their own, and its answer when they then ask. Whatever shows more is
recorded first, and no later label of theirs on those entries is blind. `seen` is the revision on their screen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from demur.apps.workbench.cases import IS_ENTRY, Case, Change, Kind, Opinion, now
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.data.labels import amount, class_key
from demur.errors import ConflictError, InputError

_PART = {"label": "opinions", "box": "pictures", "image": "pictures", "removed": "removed"}
"""The part of a state that each kind of change touches."""
_STILL_BLIND = f"""
    SELECT count(*) FROM cases WHERE {IS_ENTRY} AND number > ?1 AND number <= ?2
    AND NOT EXISTS (SELECT 1 FROM own_labels WHERE reader = ?3 AND own_labels.number = cases.number)
"""


class QuestionError(InputError):
    """Nothing was changed. The same request goes through once it has the user's answer under `key`."""

    def __init__(self, key: str, question: str, yes: str, no: str = "") -> None:
        super().__init__(question)
        self.key, self.yes, self.no = key, yes, no


@dataclass(frozen=True)
class Desk:
    workspace: Workspace
    name: str
    blind: bool
    saw_answers_to: int
    """The number of the last entry of the list as they saw it with its answers."""

    @classmethod
    def of(cls, workspace: Workspace, name: str) -> Self:
        known = workspace.database.rows("SELECT blind, saw_answers_to FROM readers WHERE name = ?", name.casefold())
        blind, saw_answers_to = known[0] if known else (True, 0)
        return cls(workspace, name, bool(blind), saw_answers_to)

    @property
    def key(self) -> str:
        return self.name.casefold()

    @property
    def stamp(self) -> str:
        """What an open page must still agree with."""
        return f"{self.workspace.predictor.answer_key}.{self.workspace.id}"

    def _record(self, blind: bool, saw_answers_to: int) -> None:
        database = self.workspace.database
        with database.transaction():
            database.write("INSERT OR IGNORE INTO readers (name, saw_answers_to) VALUES (?, 0)", self.key)
            changes = "blind = ?, saw_answers_to = max(saw_answers_to, ?)"
            database.write(f"UPDATE readers SET {changes} WHERE name = ?", blind, saw_answers_to, self.key)

    def set_blind(self, blind: bool) -> None:
        self._record(blind, self.saw_answers_to)

    def note_answers_shown(self) -> None:
        """Called round each request. One who is not blind is taken to have seen the whole list."""
        newest = 0 if self.blind else self.workspace.database.value("SELECT max(number) FROM cases") or 0
        if newest > self.saw_answers_to:
            self._record(Desk.of(self.workspace, self.name).blind, newest)

    def may_see_up_to(self, last: int) -> bool:
        return not self.blind or last <= self.saw_answers_to

    def disclose(self, what: str, last: int, agreed: bool) -> None:
        """Before showing something that rests on the entries up to `last`. A blind reader must have `agreed`."""
        if self.may_see_up_to(last):
            return
        if not agreed:
            lost = self.workspace.database.value(_STILL_BLIND, self.saw_answers_to, last, self.key)
            cost = f"Your label will not count as blind on {amount(lost, 'case')} that you have yet to label, nor"
            cost = f"{cost} will one" if lost else "A label will not count as blind"
            raise QuestionError("unblind", f"{what} {cost} that you change afterwards.", "Go on")
        self._record(True, last)

    def own_label(self, case: Case) -> str:
        return next((own.label for own in reversed(case.state.opinions) if own.reader == self.key), "")

    def sees_labels(self, entry: Case) -> bool:
        return not self.blind or bool(self.own_label(entry))

    def sees_answer(self, entry: Case) -> bool:
        return not self.blind or (self.sees_labels(entry) and self._was_revealed(entry))

    def _was_revealed(self, entry: Case) -> bool:
        query = "SELECT 1 FROM revealed WHERE name = ? AND number = ?"
        return bool(self.workspace.database.value(query, self.key, entry.number))

    def has_seen_answer(self, entry: Case) -> bool:
        return self.may_see_up_to(entry.number) or self._was_revealed(entry)

    def reveal(self, number: int) -> Case:
        """For a blind reader who asks for the answer. A label that they change afterwards is no longer blind."""
        cases = self.workspace.cases
        if not self.sees_labels(entry := cases.entry_of(cases[number])):
            raise InputError("Give your own label first.")
        self.workspace.database.write("REPLACE INTO revealed VALUES (?, ?)", self.key, entry.number)
        return entry

    def _changed(self, case: Case, kind: Kind, value: object, undoes: int | None = None) -> Case:
        if value == getattr(case.state, _PART[kind]) and not undoes:
            return case
        state = case.state.model_copy(update={_PART[kind]: value})
        return self.workspace.cases.change(case.number, kind, state, self.name, undoes)

    def _as_seen(self, case: Case, seen: int) -> Change:
        history = self.workspace.cases.history(case.number)
        return next((change for change in reversed(history) if change.revision <= seen), history[0])

    def _opinion(self, case: Case, label: str, known: Sequence[Opinion]) -> Opinion:
        """Other labels are in sight once the reader has labelled the entry, and one of them may not be blind."""
        cases = self.workspace.cases
        entry = cases.entry_of(case)
        earlier = (own for change in cases.history(entry.number) for own in change.state.opinions)
        in_sight = known if any(own.reader == self.key for own in earlier) else ()
        blind = not (self.has_seen_answer(entry) or any(own.blind is False for own in in_sight))
        revised = any(own.reader != self.key for own in in_sight)
        return Opinion(label=label, author=self.name, at=now(), blind=blind, revised=revised)

    def label(self, number: int, label: str, seen: int, source: str = "reading", settles: bool = False) -> Case:
        """It replaces only labels that the reader had before them: their own, or to settle a conflict, all."""
        cases = self.workspace.cases
        with self.workspace.database.transaction():
            case = cases[number]
            if settles and not self.sees_labels(cases.entry_of(case)):
                raise InputError("Give your own label first.")
            known = self._as_seen(case, seen).state.opinions
            same = [own for own in known if class_key(own.label) == class_key(label)]
            mine = [own for own in known if own.reader == self.key]
            if settles:
                replaced = [own for own in known if own in mine or own not in same]
                source = next((own.source for own in same if own.source not in ("", "reading")), source)
            else:
                replaced = [own for own in mine if own not in same or own.source != source]
            kept = [own for own in case.state.opinions if own not in replaced]
            if label and not any(own.reader == self.key and class_key(own.label) == class_key(label) for own in kept):
                kept.append(self._opinion(case, label, known).replace(source=source, settles=settles))
            return self._changed(case, "label", tuple(kept))

    def _editable(self, number: int, view: int, seen: int) -> Case:
        case = self.workspace.cases[number]
        if not 0 <= view < len(case.state.pictures):
            raise InputError(f"This case has no view {view + 1}.")
        if case.state.pictures != self._as_seen(case, seen).state.pictures:
            raise ConflictError("Someone has just changed this case's box or image. Theirs is shown now.")
        return case

    def _with_picture(self, case: Case, kind: Kind, view: int, **changes: object) -> Case:
        pictures = list(case.state.pictures)
        pictures[view] = pictures[view].replace(**changes)
        return self._changed(case, kind, tuple(pictures))

    def set_box(self, number: int, view: int, box: Box | None, frame: int | None, seen: int) -> Case:
        with self.workspace.database.transaction():
            case = self._editable(number, view, seen)
            if case.state.details.plan:
                raise InputError("A plan chose this case by its score with this box, so the box can't be changed.")
            drawn = {"box": box, "frame": frame, "stated_size": None, "fault": "", "by_reader": box is not None}
            return self._with_picture(case, "box", view, **drawn)

    def replace_image(self, number: int, view: int, digest: str, name: str, seen: int) -> Case:
        with self.workspace.database.transaction():
            return self._with_picture(self._editable(number, view, seen), "image", view, digest=digest, name=name)

    def set_removed(self, number: int, removed: bool) -> Case:
        with self.workspace.database.transaction():
            return self._changed(self.workspace.cases[number], "removed", removed)

    def undoable(self, entry: Case) -> tuple[Case, Change] | None:
        """The reader's latest change to an entry or its images that still stands."""
        cases, standing = self.workspace.cases, []
        for case in {own.number: own for own in (entry, *cases.images_of(entry))}.values():
            history = cases.history(case.number)
            undone = {change.undoes for change in history}
            mine = (own for own in history if own.author.casefold() == self.key and own.kind in _PART)
            standing += [(case, own) for own in mine if not own.undoes and own.revision not in undone]
        return max(standing, key=lambda pair: pair[1].revision, default=None)

    def undo(self, number: int) -> Case:
        cases = self.workspace.cases
        with self.workspace.database.transaction():
            if (found := self.undoable(cases.entry_of(cases[number]))) is None:
                raise InputError("You have made no change to this case that could be undone.")
            (case, change), history = found, cases.history(found[0].number)
            part, before = _PART[change.kind], history[history.index(change) - 1]
            if getattr(change.state, part) != getattr(case.state, part):
                raise ConflictError("Someone has changed this since you did, so undoing yours would lose theirs.")
            return self._changed(case, change.kind, getattr(before.state, part), change.revision)
