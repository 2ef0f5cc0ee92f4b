"""Which images make an exam: a DICOM study or one side of it, or the rows that a manifest groups."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from demur.apps.workbench.cases import Case, Cases, Details, FrozenRecord, State
from demur.data.labels import is_missing
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import dicom_header, read_elements, reading_elements
from demur.io.exams import side_named, sides_apart
from demur.io.tables.patient_ids import is_placeholder
from demur.io.tables.table import key

_READ = (
    *("SOPClassUID", "Modality", "Manufacturer", "SeriesDescription", "PatientID", "IssuerOfPatientID"),
    *("StudyInstanceUID", "StudyDate", "AccessionNumber", "InstanceNumber", "ImageLaterality", "Laterality"),
)
EXAM_HEADERS = {
    "accession": r"acc(ession)?(no|nr|num|number|#)?\.?",
    "side": r"side|laterality",
    "date": r"(study|exam|scan)?date",
}


def text_of(header: Any, name: str) -> str:
    """As it was sent. pydicom splits a text at each backslash."""
    value = header.get(name) or ""
    return "\\".join(map(str, value)) if isinstance(value, Sequence) and not isinstance(value, str) else str(value)


def header_texts(file: bytes | Path) -> dict[str, str]:
    """Empty texts for a damaged header. Triage says what is wrong with it."""
    with suppress(InputError), reading_elements(""):
        header = dicom_header(file) if isinstance(file, Path) else read_elements(io.BytesIO(file), "")
        return {name: text_of(header, name).strip() for name in _READ}
    return dict.fromkeys(_READ, "")


def dicom_patient(identity: str) -> str:
    """The name of a patient who is known only by a study. Release 0.2.0 also named dropped files' patients so."""
    return f"dicom-{content_key(identity.casefold())[:10]}"


def without_issuer(patient: str) -> str:
    return re.sub(r" \(.*\)$", "", patient)


def same_patient(one: str, other: str) -> bool:
    def names(patient: str) -> set[str]:
        return {patient.casefold(), dicom_patient(without_issuer(patient))}

    return one.casefold() in names(other) or other.casefold() in names(one)


def _iso_date(dicom_date: str) -> str:
    return "-".join(found.groups()) if (found := re.match(r"(\d{4})(\d\d)(\d\d)\b", dicom_date)) else ""


class Study(FrozenRecord):
    """What a DICOM header says of an image's exam. `key` is empty if it names no study."""

    key: str = ""
    patient: str = ""
    name: str = ""
    date: str = ""
    accession: str = ""
    side: str = ""

    @classmethod
    def of(cls, header: dict[str, str]) -> "Study":
        own_id, uid, accession = header["PatientID"], header["StudyInstanceUID"], header["AccessionNumber"]
        if own_id and not is_placeholder(own_id):
            patient = f"{own_id} ({header['IssuerOfPatientID']})" if header["IssuerOfPatientID"] else own_id
        else:
            patient = uid and dicom_patient(uid)
        return cls(
            key=uid and content_key(patient, uid),
            patient=patient,
            name=uid and f"{header['StudyDate']} {accession or content_key(uid)[:6]}".strip(),
            date=_iso_date(header["StudyDate"]),
            accession=accession,
            side=side_named(header["ImageLaterality"] or header["Laterality"]),
        )

    def added_to(self, details: Details) -> Details:
        """What a table says stays."""
        own = {name: getattr(details, name) or getattr(self, name) for name in ("patient", *EXAM_HEADERS)}
        return details.replace(study=self.name, **own)


def with_its_columns(details: Details) -> Details:
    """With the accession number, side and date that a manifest's further columns give."""
    cells = {key(header): cell for header, cell in details.extra.items() if not is_missing(cell)}
    own = {
        name: next((cell for header, cell in cells.items() if re.fullmatch(usual, header)), "")
        for name, usual in EXAM_HEADERS.items()
    }
    return details.replace(**own | {"side": side_named(own["side"]), "date": own["date"].removesuffix(" 00:00:00")})


def exam_details(images: Sequence[Details], name: str = "") -> Details:
    """What an exam's images have in common. With no `name`, it is called by its study."""

    def common(values: Collection[str]) -> str:
        return min(values) if len(set(values)) == 1 else ""

    study, side = common([own.study for own in images]), common([own.side for own in images])
    accession = common([own.accession for own in images])
    return Details(
        id=name or " ".join(filter(None, [accession or f"study {study.rpartition(' ')[2]}", side])),
        patient=images[0].patient,
        split=images[0].split,
        study=study,
        date=common([own.date for own in images]) or _iso_date(study),
        accession=accession,
        side=side,
        extra={"plan": plan} if (plan := images[0].plan) else {},
    )


def gather(cases: Cases, images: Sequence[Case], details: Details, author: str, taken: Collection[int] = ()) -> Case:
    """The exam of these images: one that some of them are in and that is not `taken`, or else a new one.

    An exam's label is for the images that it had, so it is set aside if images move between exams.
    """
    before = [image.exam for image in images if image.exam]
    if free := [number for number in before if number not in taken]:
        number = max(sorted(set(free)), key=free.count)
    else:
        removed = all(image.state.removed for image in images)
        number = cases.add(State(details=details, pictures=(), removed=removed), author).number
    if moving := [image for image in images if image.exam != number]:
        cases.put_in_exam(number, moving)
    for exam in map(cases.__getitem__, set(before) if set(before) - {number} else ()):
        if readers := [own for own in exam.state.opinions if not own.by_file or own.joined]:
            kept = tuple(own for own in exam.state.opinions if own not in readers)
            cases.change(exam.number, "regrouped", exam.state.replace(opinions=kept), author)
    return cases[number]


def gather_study(cases: Cases, study_key: str, author: str) -> list[Case]:
    """The exams of a DICOM study, brought up to date. Left and right are two if every image says which it shows."""
    images, groups, exams = cases.where("study_key = ?", study_key), defaultdict(list), []
    apart = sides_apart(image.state.details.side for image in images)
    for image in images:
        groups[apart and image.state.details.side].append(image)
    for own in groups.values():
        details = exam_details([image.state.details for image in own])
        exam = gather(cases, own, details, author)
        if exam.state.details.side != details.side:
            exam = cases.change(exam.number, "file", exam.state.replace(details=details), author)
        exams.append(exam)
    return exams
