"""Which exam or patient each row belongs to: by a column, a DICOM header or a folder. A gap is never guessed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import PurePosixPath

from demur.data.checked import plan_of
from demur.data.exams import Per, agreed
from demur.data.labels import amount, listed
from demur.errors import InputError, option
from demur.io.rows import Listing, Row
from demur.io.tables.patient_ids import exam_ids
from demur.io.tables.table import column_option, key, other_column
from demur.progress import Notices

_HEADERS = {"exam": ("exam", "exam_id"), "side": ("side", "laterality")}
_SIDES = dict.fromkeys(("l", "lt", "left"), "left") | dict.fromkeys(("r", "rt", "right"), "right")
_DIGEST_BYTES = 6


def side_named(text: str) -> str:
    """`left`, `right` or empty text."""
    return _SIDES.get(key(text).rstrip("."), "")


def sides_apart(sides: Iterable[str]) -> bool:
    """Whether an exam is two cases: it has both sides, and all its images say which."""
    return set(sides) == {"left", "right"}


def has_exam_column(headers: Sequence[str]) -> bool:
    return bool(other_column(headers, "exam", {}, _HEADERS["exam"]))


def _cells(rows: Sequence[Row], role: str, columns: Mapping[str, str]) -> list[str]:
    headers = list(dict.fromkeys(header for row in rows for header in row.extra))
    header = other_column(headers, role, columns, _HEADERS[role])
    return [row.extra.get(header, "") for row in rows]


def _grouped(rows: Iterable[Row], by: Callable[[Row], object]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[by(row)].append(row)
    return list(groups.values())


def _refuse_gaps(gaps: Sequence[Row], column: str) -> None:
    if gaps:
        raise InputError(
            f"The {column} is missing in {amount(len(gaps), 'row')}, such as that of {min(row.image for row in gaps)}, "
            f"though other rows name theirs. If cells were merged, fill the {column} down: every row needs one."
        )


def _join_dicom_neighbours(rows: Sequence[Row], per: Per, by_study: bool) -> None:
    """Give a file with no header, such as a damaged one, the study and patient of the files that it is listed with."""
    for group in _grouped(rows, lambda row: (row.exam, row.folder, "" if row.hidden_patient else row.patient_key)):
        known = {(row.patient_key, row.study if by_study else ""): row for row in group if row.study}
        others = [row for row in group if not (row.study or row.hidden_patient)]
        if not (known and others):
            continue
        if len(known) > 1 or not (group[0].exam or group[0].folder or others[0].patient):
            raise InputError(
                f"{min(row.image for row in others)} is missing or names no DICOM study, so its {per} is unknown. "
                f"Mend or remove it, or list the files in a manifest with the columns image and {per}."
            )
        (found,) = known.values()
        for row in others:
            row.study, row.patient, row.hidden_patient = found.study, found.patient, found.hidden_patient


def _anonymous_name(kind: str, study: str) -> str:
    """From a study's UID, since a hash of a patient's short id could be undone by trying every id."""
    return f"{kind}-{hashlib.blake2b(study.encode(), digest_size=_DIGEST_BYTES).hexdigest()}"


def _patient_names(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """One name for each patient. DICOM's is from their first study, or else from their first file."""
    names = {}
    for group in _grouped(rows, lambda row: (row.source, row.patient_key)):
        first, study = group[0], min(row.study or row.image for row in group)
        name = _anonymous_name("patient", study) if first.hidden_patient else min(row.patient for row in group)
        names[first.source, first.patient_key] = name
    return names


def _nothing_tells(image: str, layout: str, per: Per) -> InputError:
    if layout == "class folders":
        return InputError(
            f"{image} lies directly in a class folder, which is no {per}. Give each {per} a folder within its class, "
            f"as in benign/001/a.png, or list the images in a manifest with the columns image, label and {per}."
        )
    return InputError(
        f"Nothing says which {per} {image} belongs to. Give a manifest with the columns image and {per} (name another "
        f"column with {column_option(per)}), DICOM files, or a folder for each {per}."
    )


def find_exams(listing: Listing, columns: Mapping[str, str], per: Per) -> None:
    """Give each of one input's rows its `exam` and `side`, or with `per` "patient" only a patient."""
    rows = listing.rows
    if any(row.patient and not row.hidden_patient for row in rows):
        _refuse_gaps([row for row in rows if not row.patient], "patient")
    if per == "exam":
        for row, exam, side in zip(
            rows, exam_ids(_cells(rows, "exam", columns)), _cells(rows, "side", columns), strict=True
        ):
            row.exam, row.side = exam, side_named(side or row.side)
    if has_column := any(row.exam for row in rows):
        _refuse_gaps([row for row in rows if not row.exam], "exam")
    for row in rows:
        # A study only stands in for an unknown patient, and must not cut the exams that a table names.
        if has_column and row.study and row.hidden_patient == row.study:
            row.patient = row.hidden_patient = row.study = ""
    _join_dicom_neighbours(rows, per, by_study=per == "exam" and not has_column)
    if lost := [row.image for row in rows if not (row.exam or row.study or row.folder or row.patient)]:
        raise _nothing_tells(min(lost), listing.layout, per)
    if per == "exam" and not has_column and any(row.patient and not row.study for row in rows):
        listing.notes.append(
            "There is no exam column, so all of a patient's images are one exam. If a column tells their visits "
            f"apart, name it with {column_option('exam')}."
        )
    if per == "exam" and not all(row.patient for row in rows):
        listing.notes.append(
            "Exams that name no patient count as one patient each. If a patient has several, the results are too "
            "good and the bounds too narrow: list the images in a manifest with the columns exam and patient."
        )
    for row in rows:
        if per == "patient":
            row.patient = row.patient or row.folder
        elif not row.exam:
            row.exam = _anonymous_name("study", row.study) if row.study else row.folder


def _shortest_names(choices: Sequence[Sequence[str]]) -> list[str]:
    """Each exam's first choice of name if those all differ, else its second, and so on. The last may grow `#2`."""
    for names in zip(*choices, strict=True):
        if len({name.casefold() for name in names}) == len(names):
            return list(names)
    taken, numbered = set[str](), [own[-1] for own in choices]
    for place in sorted(range(len(choices)), key=lambda place: list(choices[place])):
        candidates = chain([numbered[place]], (f"{choices[place][-1]}#{number}" for number in count(2)))
        numbered[place] = next(name for name in candidates if name.casefold() not in taken)
        taken.add(numbered[place].casefold())
    return numbered


def _by_side(exams: Mapping[str, list[Row]], notices: Notices) -> dict[str, list[Row]]:
    """The rows of each case, by its name. An exam with both sides makes two."""
    cases, partly, both = [], 0, 0
    for name, rows in exams.items():
        # A plan drew its exam as one case, whatever the files' headers say.
        sides = set() if plan_of(name, {}) else {row.side for row in rows}
        partly += "" in sides and len(sides) > 1
        if sides_apart(sides):
            cases += [(f"{name} {own[0].side}", own) for own in _grouped(rows, lambda row: row.side)]
            both += 1
            if len(labelled := [row for row in rows if row.label]) == 1:
                labelled[0].label = ""
                notices.add("One label can't be both sides', so exams with just one have none. Give each side its own.")
        else:
            cases.append((name, rows))
    if both:
        notices.add(
            f"Left and right are separate cases in {amount(both, 'exam')}, so a label there must be that side's. To "
            f"keep them together, use {option('per', 'patient')} or {column_option('side', 'none')}."
        )
    if partly:
        notices.add(f"In {amount(partly, 'exam')} only some images say left or right, so the sides stay together.")
    return dict(zip(_shortest_names([[name] for name, _ in cases]), (rows for _, rows in cases), strict=True))


def name_exams(rows: Sequence[Row], per: Per, notices: Notices) -> None:
    """Give every row its `exam_name`, which no other exam or patient has, and the split that its exam's rows name."""
    patients, choices = _patient_names(rows), []
    groups = _grouped(rows, lambda row: (row.source, row.patient_key, row.exam.casefold()))
    for own in groups:
        first = own[0]
        patient, exam = patients[first.source, first.patient_key], min(row.exam for row in own)
        short = PurePosixPath(first.folder).name if first.folder == (exam or patient) else exam or patient
        longer = ("/".join(filter(None, parts)) for parts in ((patient, exam), (first.source, patient, exam)))
        choices.append([short, *longer])
    exams = dict(zip(_shortest_names(choices), groups, strict=True))
    for name, own in (_by_side(exams, notices) if per == "exam" else exams).items():
        split = agreed((row.split for row in own), "split", f"{per} {name}")
        for row in own:
            row.exam_name, row.split = name, split
    folders = Counter(PurePosixPath(name).name for name in {row.folder for row in rows if row.folder and not row.study})
    if repeated := sorted(name for name, uses in folders.items() if uses > 1):
        notices.add(
            f"Folders with the same name in different places ({listed(repeated[:3])}) are taken for different "
            "patients'. If they are not, list the images in a manifest with a patient column."
        )
