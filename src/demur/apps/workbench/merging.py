"""Cases from manifests. A file's case is matched to a known one by content, or added."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from demur.apps.workbench.cases import Case, Cases, Details, Listed, Opinion, Picture, State, now
from demur.apps.workbench.exams import Study, exam_details, gather, header_texts, same_patient, with_its_columns
from demur.apps.workbench.workspace import Workspace
from demur.data.case import View
from demur.data.cohort import Cohort
from demur.data.exams import Per, exam_rows, lacks_a_lesions_label
from demur.data.labels import amount, class_key, spelt_as
from demur.data.labels import listed as in_quotes
from demur.data.policy import label_source
from demur.errors import option
from demur.files import content_key
from demur.io.exams import has_exam_column
from demur.io.formats import is_dicom, stem_of
from demur.io.layouts.manifest import BLIND, READER, SOURCE, TIME
from demur.io.tables.table import key

_SAME_LESION = 0.1
"""The least overlap at which two boxes on one image are taken for one lesion."""
WITHHELD, IMAGE_LABEL, OF_EXAM = "label_withheld", "image_label", "of_exam"
_WRITTEN_BY_EXPORT = READER, TIME, BLIND, WITHHELD, IMAGE_LABEL, OF_EXAM, "box_source"


def _places(pictures: Sequence[Picture]) -> list[str]:
    return sorted(repr((own.digest, own.frame, own.box and [round(edge, 2) for edge in own.box])) for own in pictures)


def _may_be_one(new: Details, old: Details) -> bool:
    pairs = (new.lesion, old.lesion), (new.plan, old.plan)
    agree = all(not (ours and theirs) or ours.casefold() == theirs.casefold() for ours, theirs in pairs)
    return agree and (not (new.patient and old.patient) or same_patient(new.patient, old.patient))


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


def source_in(extra: Mapping[str, str]) -> str:
    return next((label_source(cell) for name, cell in extra.items() if key(name) == key(SOURCE)), "")


def _opinion(new: Listed, source: str) -> Opinion:
    """An exported manifest says who gave each label."""
    extra = new.details.extra
    return Opinion(
        label=new.label,
        author=extra.get(READER) or PurePosixPath(source).name,
        at=extra.get(TIME) or now(),
        blind={"yes": True, "no": False}.get(extra.get(BLIND, "")),
        source=source_in(extra),
        by_file=True,
    )


def _details(new: Details, old: Details | None) -> Details:
    """What the file leaves empty stays as it was."""
    extra = {name: cell for name, cell in new.extra.items() if name not in _WRITTEN_BY_EXPORT}
    if old is None:
        return new.replace(extra=extra)
    given = {name: value for name, value in new if value}
    return old.model_copy(update=given | {"extra": old.extra | extra})


def _drawn_on(old: State, new: Listed) -> bool:
    """Whether a reader has boxed the images that the file names."""
    same_images = {own.digest for own in old.pictures} == {own.digest for own in new.pictures}
    return same_images and any(own.by_reader for own in old.pictures)


def _is_another_exam(new: Details, old: Details) -> bool:
    """Whether a name has changed by which a table of outcomes may have found it."""
    names = (new.id, old.id), (new.accession, old.accession), (new.side, old.side)
    renamed = any(before and now.casefold() != before.casefold() for now, before in names)
    return renamed or bool(old.patient and not same_patient(new.patient, old.patient))


def _merged(old: State, new: Listed, source: str) -> State:
    before, pictures, opinions = old.listed.get(source), old.pictures, old.opinions
    erases_boxes = not any(own.box or own.fault for own in new.pictures) and any(own.box for own in pictures)
    moved = _places(new.pictures) != _places(before.pictures if before else pictures)
    other_faults = before and [own.fault for own in before.pictures] != [own.fault for own in new.pictures]
    hides_fault = new.details.extra.get(WITHHELD)  # An export has no cell for the fault itself.
    if ((moved and not erases_boxes) or (other_faults and not hides_fault)) and not _drawn_on(old, new):
        pictures = new.pictures
    if new.label and class_key(new.label) not in map(class_key, (old.label, before.label if before else "")):
        opinions = (*(own for own in opinions if own.joined or not own.by_file), _opinion(new, source))
    details = old.details if before and before.details == new.details else _details(new.details, old.details)
    if _is_another_exam(details, old.details):
        opinions = tuple(own for own in opinions if not own.joined)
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
            "A new label for": old.label != new.label and new.label,
            "The file and a reader disagree on the label of": new.conflict and not old.conflict,
            "A new box or image for": _places(old.pictures) != _places(new.pictures),
            "A reader's box stays, and the file's is not used, for": has_new_box
            and _places(row.pictures) != _places(new.pictures),
            "The file no longer gives a label, and the earlier one stays, for": before
            and before.label
            and not row.label,
            "Another patient for": old.details.patient and not same_patient(old.details.patient, new.details.patient),
            "A joined label was for other ids, and is set aside. Join its table again for": any(
                own.joined and own not in new.opinions for own in old.opinions
            ),
            "Still removed from the list:": new.removed,
        }
        for what in filter(moved.get, moved):
            self.changed.setdefault(what, []).append(new.details.id)

    def in_words(self) -> list[str]:
        counts, noun = self.counts, "image" if self.counts["exams"] else "case"
        known = f", and {counts['known']:,} already in the list" if counts["known"] else ""
        exams = f" They are in {amount(counts['exams'], 'exam')}." if counts["exams"] else ""
        changes = (f"{what} {amount(len(ids), 'case')}: {in_quotes(ids)}." for what, ids in self.changed.items())
        return [f"{amount(counts['new'], noun)} added{known}.{exams}", *changes]


def shuffled(count: int) -> list[int]:
    """Cases are added in random order, so that the order of blind reading owes nothing to how a file was sorted."""
    return random.sample(range(count), count)


def _update(cases: Cases, case: Case, new: Listed, source: str, author: str, tally: Tally) -> Case:
    state = _merged(case.state, new, source)
    tally.compare(case.state, state, new, source)
    return case if state == case.state else cases.change(case.number, "file", state, author)


def merge(cases: Cases, incoming: Sequence[Listed], source: str, author: str, tally: Tally) -> list[Case]:
    """Each listed case as it now stands. Call it inside a transaction. No case is ever deleted."""
    found = _matches(cases, incoming, source)
    tally.counts.update(known=len(found), new=len(incoming) - len(found))
    merged = {place: _update(cases, found[place], incoming[place], source, author, tally) for place in sorted(found)}
    for place in (own for own in shuffled(len(incoming)) if own not in found):
        new = incoming[place]
        opinions = (_opinion(new, source),) if new.label else ()
        state = State(details=_details(new.details, None), pictures=new.pictures, opinions=opinions)
        merged[place] = cases.add(state.replace(listed={source: new}), author)
    return [merged[place] for place in range(len(incoming))]


def _exam_as_listed(name: str, images: Sequence[Listed]) -> Listed:
    """Its rows' label is the exam's only if they agree on it, and no box lacks one."""
    details, labelled = exam_details([own.details for own in images], name), [own for own in images if own.label]
    boxed = [any(picture.box for picture in own.pictures) for own in images]
    is_partial = not details.plan and lacks_a_lesions_label([own.label for own in images], boxed)
    if len({own.label for own in labelled}) != 1 or is_partial:
        return Listed(details=details, pictures=())
    extra = min((own.details.extra for own in labelled), key=lambda cells: cells.get(BLIND) != "no")
    about = {name: cell for name, cell in extra.items() if name in (READER, TIME, BLIND) or key(name) == key(SOURCE)}
    return Listed(details=details.replace(extra=details.extra | about), pictures=(), label=labelled[0].label)


def merge_exams(
    cases: Cases, cohort: Cohort, incoming: Sequence[Listed], source: str, author: str, tally: Tally
) -> None:
    """For a cohort that was read by exam, and its `incoming` cases. Rows whose labels differ keep them as images'."""
    groups, listed = exam_rows(cohort, "exam"), list(incoming)
    exams = []
    for rows in groups:
        images = [incoming[row] for row in rows]
        is_a_study = cohort.keys[rows[0]].exam.startswith("study-") and all(own.details.study for own in images)
        exams.append(exam := _exam_as_listed("" if is_a_study else cohort.keys[rows[0]].exam, images))
        if exam.label:
            for row in rows:
                listed[row] = listed[row].replace(label="")
        elif any(own.label for own in images):
            tally.changed.setdefault("The labels are the images', and the exam has none, for", []).append(
                exam.details.id
            )
    merged, taken = merge(cases, listed, source, author, tally), set[int]()
    for place in shuffled(len(groups)):
        new = exams[place]
        found = gather(cases, [merged[row] for row in groups[place]], _details(new.details, None), author, taken)
        _update(cases, found, new, source, author, tally if found.state.listed or found.state.opinions else Tally())
        taken.add(found.number)
    tally.counts["exams"] += len(groups)


def are_exams(cases: Cases, cohort: Cohort, incoming: Sequence[Listed], source: str) -> bool | None:
    """For a cohort that was read image by image. None if only the user can tell whose its labels are."""
    known = list(_matches(cases, incoming, source).values())
    if any(source in cases[exam].state.listed for exam in {case.exam for case in known if case.exam}):
        return True
    if has_exam_column(list(cohort.extra)):
        return None if any(not case.exam and case.state.opinions for case in known) else True
    files = defaultdict(set)
    for new in incoming:
        if new.details.patient and not any(picture.box for picture in new.pictures):
            files[new.details.patient.casefold()].add(new.pictures[0].digest)
    return None if any(len(own) > 1 for own in files.values()) else False


def listed_cases(
    cohort: Cohort, classes: Sequence[str], digest_of: Callable[[View], str], study_of: Callable[[View], Study]
) -> list[Listed]:
    """Labels take the model's spelling."""
    extras, found = cohort.extra.to_dict("index"), []
    for row, (case, known, views) in enumerate(zip(cohort.cases.itertuples(), cohort.keys, cohort.views, strict=True)):
        from_header = known.patient != case.patient.casefold()
        patient = "" if from_header else case.patient
        details = Details(id=case.id, patient=patient, lesion=known.lesion, split=case.split, extra=extras[row])
        pictures = tuple(
            Picture(
                digest=digest_of(view),
                name=view.path.as_posix(),
                **{name: getattr(view, name) for name in ("frame", "box", "stated_size", "mpp", "spacing", "fault")},
            )
            for view in views
        )
        details = study_of(views[0]).added_to(with_its_columns(details))
        found.append(Listed(details=details, pictures=pictures, label=spelt_as(classes, case.label)))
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
                        workspace.cases.swap_image(case, old.digest, picture.digest, Path(source).name)


def _no_longer_listed(workspace: Workspace, incoming: Sequence[Listed], source: str) -> list[str]:
    digests = {picture.digest for new in incoming for picture in new.pictures}
    states = (own.state for own in workspace.cases.where("images ISNULL AND NOT removed") if source in own.state.listed)
    gone = [own.details.id for own in states if not any(picture.digest in digests for picture in own.pictures)]
    if not gone:
        return []
    return [
        f"The cohort no longer has the images of {amount(len(gone), 'case')}, which stay in the list and in exports "
        f"until you remove them: {in_quotes(gone)}."
    ]


def open_cohort(workspace: Workspace, read: Callable[[Per], Cohort], source: Path | None, per: Per | None) -> list[str]:
    """Its files stay where they are. Without `per`, an `exam` column makes exams. Gives what changed, in words."""
    cases, classes, cohort = workspace.cases, workspace.predictor.card.classes, read(per or "image")
    name, tally = source.resolve().as_posix() if source else cohort.name, Tally()

    def digest_of(view: View) -> str:
        if digest := workspace.images.link(view.path):
            return digest
        earlier = (own for case in cases.with_file_called(view.path.name) for own in case.state.pictures)
        return next(
            (own.digest for own in earlier if own.name == view.path.as_posix()),
            f"missing:{content_key(str(view.path))}",
        )

    def study_of(view: View) -> Study:
        return Study.of(header_texts(view.path)) if is_dicom(view.path) else Study()

    with workspace.database.transaction():
        incoming = listed_cases(cohort, classes, digest_of, study_of)
        _mend_images(workspace, incoming, name)
        as_exams = per == "exam" if per else are_exams(cases, cohort, incoming, name)
        if as_exams and not per:
            incoming = listed_cases(cohort := read("exam"), classes, digest_of, study_of)
        if as_exams:
            merge_exams(cases, cohort, incoming, name, Path(name).name, tally)
        else:
            merge(cases, incoming, name, Path(name).name, tally)
    workspace.triage.images_arrived()
    hint = f"Each image is a case. If they make exams, and the labels are the exams', add {option('per', 'exam')}."
    return [*tally.in_words(), *_no_longer_listed(workspace, incoming, name), *[hint] * (as_exams is None)]
