"""Cases to and from manifests. A file's case is matched to a known one by content, or added."""

import io
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pandas as pd

from demur.apps.workbench.cases import Case, Cases, Details, Listed, Opinion, Picture, State, now
from demur.apps.workbench.workspace import Images, Workspace
from demur.data.boxes import Box
from demur.data.case import View
from demur.data.cohort import Cohort
from demur.data.labels import amount, class_key
from demur.data.labels import listed as in_quotes
from demur.errors import InputError
from demur.files import content_key
from demur.io.formats import stem_of
from demur.io.layouts.manifest import BLIND, CHECKSUM, READER, TIME
from demur.io.tables.cells import number_text, write_csv

_SAME_LESION = 0.1
"""The least overlap at which two boxes on one image are taken for one lesion."""
_READERS_COLUMNS = READER, TIME, BLIND
_WITHHELD = "label_withheld"
"""The export's column that says why a case's label is left empty."""

_ALWAYS = ["image", "id", "label"]


def _places(pictures: Sequence[Picture]) -> list[str]:
    return sorted(repr((own.digest, own.frame, own.box and [round(edge, 2) for edge in own.box])) for own in pictures)


def _may_be_one(new: Details, old: Details) -> bool:
    pairs = (new.patient, old.patient), (new.lesion, old.lesion), (new.plan, old.plan)
    return all(not (ours and theirs) or ours.casefold() == theirs.casefold() for ours, theirs in pairs)


def _has_own_id(new: Listed) -> bool:
    """An id that was made from the file's name says nothing of which lesion is meant."""
    return not any(stem_of(PurePosixPath(own.name)).endswith(new.details.id.partition("#")[0]) for own in new.pictures)


def _same_place(new: Listed, old: State) -> bool:
    earlier = [old.pictures, *(own.pictures for own in old.listed.values())]
    return _places(new.pictures) in map(_places, earlier)


def _overlaps(new: Listed, old: State) -> bool:
    pairs = ((ours.box, theirs.box) for ours in new.pictures for theirs in old.pictures if ours.digest == theirs.digest)
    return any(ours and theirs and ours.overlap(theirs) >= _SAME_LESION for ours, theirs in pairs)


def _tests(source: str) -> list[Callable[[Listed, State], bool]]:
    """For cases that share an image, the surest first."""

    def fits(new: Listed, old: State) -> bool:
        return _may_be_one(new.details, old.details)

    def same_id(new: Listed, old: State) -> bool:
        return new.details.id == old.details.id and (_has_own_id(new) or source in old.listed)

    def lacks_a_box(new: Listed, old: State) -> bool:
        return not any(own.box for own in new.pictures) or not any(own.box for own in old.pictures)

    return [
        lambda new, old: fits(new, old) and _same_place(new, old) and new.details.id == old.details.id,
        lambda new, old: fits(new, old) and _same_place(new, old),
        lambda new, old: fits(new, old) and _overlaps(new, old),
        lambda new, old: same_id(new, old) and (fits(new, old) or _same_place(new, old)),
        lambda new, old: fits(new, old) and lacks_a_box(new, old),
    ]


def _matches(cases: Cases, incoming: Sequence[Listed], source: str) -> dict[int, Case]:
    near = [[case for picture in new.pictures for case in cases.showing(picture.digest)] for new in incoming]
    found: dict[int, Case] = {}
    taken: set[int] = set()
    for test in _tests(source):
        for place, new in enumerate(incoming):
            free = (case for case in near[place] if place not in found and case.number not in taken)
            if match := next((case for case in free if test(new, case.state)), None):
                found[place] = match
                taken.add(match.number)
    return found


def _opinion(new: Listed, source: str) -> Opinion:
    """An exported manifest says who gave each label."""
    author, at, blind = (new.details.extra.get(name, "") for name in _READERS_COLUMNS)
    is_blind = {"yes": True, "no": False}.get(blind)
    return Opinion(
        label=new.label, author=author or PurePosixPath(source).name, at=at or now(), blind=is_blind, by_file=True
    )


def _details(new: Details, old: Details | None) -> Details:
    """What the file leaves empty stays as it was."""
    extra = {name: cell for name, cell in new.extra.items() if name not in (*_READERS_COLUMNS, _WITHHELD, "box_source")}
    if old is None:
        return new.replace(extra=extra)
    given = {name: value for name, value in new if value}
    return old.model_copy(update=given | {"extra": old.extra | extra})


def _drawn_on(old: State, new: Listed) -> bool:
    """Whether a reader has boxed the images that the file names."""
    same_images = {own.digest for own in old.pictures} == {own.digest for own in new.pictures}
    return same_images and any(own.by_reader for own in old.pictures)


def _merged(old: State, new: Listed, source: str) -> State:
    before, pictures, opinions = old.listed.get(source), old.pictures, old.opinions
    erases_boxes = not any(own.box or own.fault for own in new.pictures) and any(own.box for own in pictures)
    moved = _places(new.pictures) != _places(before.pictures if before else pictures)
    other_faults = before and [own.fault for own in before.pictures] != [own.fault for own in new.pictures]
    hides_fault = new.details.extra.get(_WITHHELD)  # An export has no cell for the fault itself.
    if ((moved and not erases_boxes) or (other_faults and not hides_fault)) and not _drawn_on(old, new):
        pictures = new.pictures
    if new.label not in ("", old.label, before and before.label):
        opinions = (*(own for own in opinions if not own.by_file), _opinion(new, source))
    details = old.details if before and before.details == new.details else _details(new.details, old.details)
    return old.replace(details=details, pictures=pictures, opinions=opinions, listed=old.listed | {source: new})


@dataclass
class Tally:
    """What taking in files did, for the user."""

    counts: Counter[str] = field(default_factory=Counter)
    changed: dict[str, list[str]] = field(default_factory=dict)

    def compare(self, old: State, new: State, row: Listed, source: str) -> None:
        before = old.listed.get(source)
        has_new_box = any(own.box for own in row.pictures) and not (before and before.pictures == row.pictures)
        moved = {
            "A new label for": old.label != new.label and not new.conflict,
            "The file and a reader disagree on the label of": new.conflict and not old.conflict,
            "A new box or image for": _places(old.pictures) != _places(new.pictures),
            "A reader's box stays, and the file's is not used, for": has_new_box
            and _places(row.pictures) != _places(new.pictures),
            "The file no longer gives a label, and the earlier one stays, for": before
            and before.label
            and not row.label,
            "Another patient for": old.details.patient not in ("", new.details.patient),
            "Still removed from the list:": new.removed,
        }
        self.counts["known"] += 1
        for what in filter(moved.get, moved):
            self.changed.setdefault(what, []).append(new.details.id)

    def in_words(self) -> list[str]:
        known = f", and {self.counts['known']:,} already in the list" if self.counts["known"] else ""
        changes = (f"{what} {amount(len(ids), 'case')}: {in_quotes(ids)}." for what, ids in self.changed.items())
        return [f"{amount(self.counts['new'], 'case')} added{known}.", *changes]


def add_cases(cases: Cases, states: Sequence[State], author: str, tally: Tally) -> None:
    """In random order, so that the order of blind reading owes nothing to how the file was sorted."""
    for state in random.sample(states, len(states)):
        cases.add(state, author)
    tally.counts["new"] += len(states)


def merge(cases: Cases, incoming: Sequence[Listed], source: str, author: str, tally: Tally) -> None:
    """Call it inside a transaction. No case is ever deleted."""
    found, fresh = _matches(cases, incoming, source), []
    for place, new in enumerate(incoming):
        if case := found.get(place):
            if (state := _merged(case.state, new, source)) != case.state:
                cases.change(case.number, "file", state, author)
            tally.compare(case.state, state, new, source)
        else:
            details = _details(new.details, None)
            opinions = (_opinion(new, source),) if new.label else ()
            fresh.append(State(details=details, pictures=new.pictures, opinions=opinions, listed={source: new}))
    add_cases(cases, fresh, author, tally)


def swap_image(cases: Cases, case: Case, old: str, new: str, author: str) -> None:
    """Give a case the file with the digest `new`, wherever it had `old`."""

    def swapped(pictures: Sequence[Picture]) -> tuple[Picture, ...]:
        return tuple(own.replace(digest=new) if own.digest == old else own for own in pictures)

    listed = {name: own.replace(pictures=swapped(own.pictures)) for name, own in case.state.listed.items()}
    cases.change(case.number, "image", case.state.replace(pictures=swapped(case.state.pictures), listed=listed), author)


def dicom_patient(identity: str) -> str:
    """The same name for the same header in every drop and every cohort, without showing the id."""
    return f"dicom-{content_key(identity.casefold())[:10]}"


def listed_cases(cohort: Cohort, classes: Sequence[str], digest_of: Callable[[View], str]) -> list[Listed]:
    """Labels take the model's spelling."""
    spelling, found = {class_key(name): name for name in classes}, []
    extras = cohort.extra.to_dict("index")
    for row, (case, key, views) in enumerate(zip(cohort.cases.itertuples(), cohort.keys, cohort.views, strict=True)):
        from_header = case.patient and key.patient != case.patient.casefold()
        details = Details(
            id=case.id,
            patient=dicom_patient(key.patient) if from_header else case.patient,
            lesion=key.lesion,
            split=case.split,
            extra=extras[row],
        )
        pictures = tuple(
            Picture(
                digest=digest_of(view),
                name=view.path.as_posix(),
                frame=view.frame,
                box=view.box,
                stated_size=view.stated_size,
                mpp=view.mpp,
                fault=view.fault,
            )
            for view in views
        )
        found.append(Listed(details=details, pictures=pictures, label=spelling.get(class_key(case.label), case.label)))
    return found


def _mend_images(workspace: Workspace, incoming: Sequence[Listed], source: str) -> None:
    """A file that was missing or damaged, and is now otherwise, is the same case's. Any other new content is not."""
    for new in incoming:
        for picture in new.pictures:
            if picture.awaited or workspace.cases.showing(picture.digest):
                continue
            for case in workspace.cases.with_file_called(picture.name):
                same_row = source in case.state.listed and case.state.details.id == new.details.id
                for old in case.state.pictures if same_row else ():
                    if old.name == picture.name and (old.awaited or workspace.triage.is_unreadable(case)):
                        swap_image(workspace.cases, case, old.digest, picture.digest, Path(source).name)


def _no_longer_listed(workspace: Workspace, incoming: Sequence[Listed], source: str) -> list[str]:
    digests = {picture.digest for new in incoming for picture in new.pictures}
    states = (case.state for case in workspace.cases.where("NOT removed") if source in case.state.listed)
    gone = [own.details.id for own in states if not any(picture.digest in digests for picture in own.pictures)]
    if not gone:
        return []
    return [
        f"The cohort no longer has the images of {amount(len(gone), 'case')}, which stay in the list and in exports "
        f"until you remove them: {in_quotes(gone)}."
    ]


def open_cohort(workspace: Workspace, cohort: Cohort, source: Path | None) -> list[str]:
    """Its files stay where they are. Gives what changed, in words."""
    name, tally = source.resolve().as_posix() if source else cohort.name, Tally()

    def digest_of(view: View) -> str:
        if digest := workspace.images.link(view.path):
            return digest
        earlier = (own for case in workspace.cases.with_file_called(view.path.name) for own in case.state.pictures)
        return next(
            (own.digest for own in earlier if own.name == view.path.as_posix()),
            f"missing:{content_key(str(view.path))}",
        )

    with workspace.database.transaction():
        incoming = listed_cases(cohort, workspace.predictor.card.classes, digest_of)
        _mend_images(workspace, incoming, name)
        merge(workspace.cases, incoming, name, Path(name).name, tally)
    workspace.triage.images_arrived()
    return [*tally.in_words(), *_no_longer_listed(workspace, incoming, name)]


def _why_withheld(state: State) -> str:
    """Why a case's label can't be used, or nothing. Without its box, a faulty case would pass for a whole frame."""
    if state.removed:
        return "removed"
    return "faulty annotation" if any(picture.fault for picture in state.pictures) else ""


def _who_labelled(state: State) -> dict[str, str]:
    if why := _why_withheld(state):
        return {_WITHHELD: why}
    opinions = state.opinions if state.label else ()
    known = [own.blind for own in state.deciding if opinions and own.blind is not None]
    blind = "yes" if any(known) else "no" if known and not state.blind else ""
    return {
        READER: " and ".join(own.author for own in opinions),
        TIME: max((own.at for own in opinions), default=""),
        BLIND: blind,
    }


def _view_cells(picture: Picture, images: Images) -> dict[str, str]:
    numbers = dict(
        zip(("frame", *Box._fields, "mpp"), (picture.frame, *(picture.box or [None] * 4), picture.mpp), strict=True)
    )
    cells = {name: "" if value is None else number_text(value) for name, value in numbers.items()}
    own = images.last_place(picture.digest) or picture.name
    return {"image": str(own), **cells, CHECKSUM: "" if picture.awaited else picture.digest}


def _rows(states: list[State], images: Images) -> Iterator[dict[str, str]]:
    """Names are made to differ, as rows that share one would be read as one case or one patient."""
    ids, lesions = Counter[str](), Counter[tuple[str, str]]()
    for state in states:
        details = state.details
        ids[details.id] += 1
        name = details.id if ids[details.id] == 1 else f"{details.id} ({ids[details.id]})"
        lesion = details.lesion or (name if len(state.pictures) > 1 else "")
        lesions[details.patient.casefold(), lesion] += 1
        if lesion and (count := lesions[details.patient.casefold(), lesion]) > 1:
            lesion = f"{lesion} ({count})"
        label = "" if _why_withheld(state) else state.label
        front = {"id": name, "label": label, "patient": details.patient, "lesion": lesion, "split": details.split}
        for picture in state.pictures:
            cells = _view_cells(picture, images)
            study = {"study": details.study} if details.study else {}
            yield {"image": cells["image"]} | front | cells | study | details.extra | _who_labelled(state)


def _states(workspace: Workspace, plan: str) -> Iterator[State]:
    """A plan's cases, or all that arrived outside a plan. One that a plan drew later is among both."""
    for case in workspace.cases.where("plan = ? OR ? = ''", plan, plan):
        if case.state.details.plan == plan:
            yield case.state
        elif before := [own.state for own in workspace.cases.history(case.number) if not own.state.details.plan]:
            yield case.state.replace(details=before[-1].details)


def manifest(workspace: Workspace, plan: str) -> tuple[bytes, list[str]]:
    """The CSV file, in order of arrival, and notes on the cases whose label is withheld.

    Every case gets a row, as `evaluate` and `adapt` can allow for missing labels only if they see those cases.
    """
    if not (states := list(_states(workspace, plan))):
        raise InputError("There is no such case to export.")
    withheld = [f"{state.details.id} ({why})" for state in states if (why := _why_withheld(state))]
    notes = [f"Exported without a label, until put back or boxed again: {', '.join(withheld)}."] if withheld else []
    table = pd.DataFrame(list(_rows(states, workspace.images)), dtype=object).fillna("")
    own = {name for state in states for name in state.details.extra}
    text = io.StringIO()
    write_csv(table.loc[:, (table != "").any() | table.columns.isin([*_ALWAYS, *own])], text)
    return text.getvalue().encode("utf-8-sig", "backslashreplace"), notes
