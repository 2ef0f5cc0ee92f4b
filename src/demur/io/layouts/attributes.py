"""One rule, for every tool, on when an attribute of an object is its label, patient, lesion or split."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePosixPath

from demur.data.boxes import Box
from demur.data.labels import class_key, class_names, is_missing, listed
from demur.errors import InputError
from demur.io.rows import Listing, ReadOptions, Row
from demur.io.tables.table import column_option, key

_ROLES = ("label", "patient", "lesion", "split", "id")
_MANIFEST_COLUMNS = {*_ROLES, *Box._fields, "image", "group", "frame", "mask", "mpp"}
_OWN_NAME = "object"
"""What the user calls an object's own class name, in place of an attribute's."""
_DIAGNOSES = {"benign", "malignant"}
_DIAGNOSIS_WORDS = ("benign", "malignan", "diagnos", "patholog", "histolog", "cancer")
_AND = " + "


def ticked(names: Iterable[str]) -> str:
    """Several tags, flags or choices as one attribute's value."""
    return _AND.join(sorted(set(names) - {""}))


def _diagnoses_in(value: str) -> list[str]:
    return [part for part in value.split(_AND) if part.casefold() in _DIAGNOSES]


def _present(value: str) -> str:
    """CVAT writes `__undefined__` for an attribute that nobody set."""
    return "" if is_missing(value) or value == "__undefined__" else value


def _values(rows: Iterable[Row]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for row in rows:
        for name, value in row.extra.items():
            values.setdefault(name, set()).add(value)
    return {name: own - {""} for name, own in values.items()}


def _chosen_by_user(listing: Listing, names: list[str], options: ReadOptions) -> dict[str, str]:
    chosen = {}
    for role, wanted in options.columns.items():
        given = column_option(role, wanted)
        if role not in _ROLES:
            raise InputError(f"{given}: in {listing.layout}, an attribute can be the {', '.join(_ROLES)}.")
        matches = [wanted] if wanted in names else [name for name in names if key(name) == key(wanted)]
        if matches:
            chosen[role] = matches[0]
        elif (role, key(wanted)) != ("label", _OWN_NAME):
            found = f"Its attributes are: {', '.join(names)}." if names else "It has no attributes."
            raise InputError(f"{given}: this {listing.layout} has no attribute {wanted!r}. {found}")
    return chosen


def _add_class_folders(rows: list[Row]) -> None:
    for row in rows:
        if folders := [part for part in PurePosixPath(row.image).parts[:-1] if part.casefold() in _DIAGNOSES]:
            row.extra = {"folder": ticked(folders)} | row.extra


def _note_other_diagnoses(listing: Listing, holders: list[str]) -> None:
    for name in holders:
        stated = ((row.label, own) for row in listing.rows for own in _diagnoses_in(row.extra.get(name, "")))
        if any(class_key(label) != class_key(own) for label, own in stated):
            listing.notes.append(
                f"The labels are the objects' own names, though the attribute {name!r} differs from them. "
                f"If that is the diagnosis, give {column_option('label', name)}."
            )


def _ask(listing: Listing, classes: list[str], candidates: list[str]) -> None:
    question = f"Which attribute is the diagnosis: {listed(candidates)}? Name it with {column_option('label')}"
    if classes:
        question += f", or keep the objects' own names ({listed(classes)}) with {column_option('label', _OWN_NAME)}"
    listing.questions.append(f"{question}.")
    for row in listing.rows:
        row.label = ""


def _label_attribute(listing: Listing, classes: list[str], values: dict[str, set[str]]) -> str | None:
    """The attribute that is plainly the label, if one is. Where that is in doubt, ask."""
    holders = [name for name, own in values.items() if any(map(_diagnoses_in, own))]
    if any(map(_diagnoses_in, classes)) or set(map(class_key, classes)) == {"0", "1"}:
        _note_other_diagnoses(listing, holders)
        return None
    if len(classes) <= 1 and len(holders) == 1 and all(map(_diagnoses_in, values[holders[0]])):
        return holders[0]
    of_images = [name for name in values if name in listing.image_classes and values[name]]
    if not classes and not holders and len(of_images) == 1:
        return of_images[0]
    varied = [name for name, own in values.items() if len(own) > 1]
    suggestive = [name for name in varied if any(word in name.casefold() for word in _DIAGNOSIS_WORDS)]
    if candidates := holders or suggestive or ([] if classes else varied):
        _ask(listing, classes, candidates)
    elif len(classes) == 1 and varied:
        listing.notes.append(
            f"Every object is called {classes[0]!r}. If one of the attributes {listed(varied)} is the diagnosis, "
            f"name it with {column_option('label')}."
        )
    return None


def _take_label(listing: Listing, name: str, keep_own_names: bool) -> None:
    for row in listing.rows:
        value = row.extra.get(name, "")
        if keep_own_names:
            row.extra.setdefault(_OWN_NAME, row.label)
        labels = _diagnoses_in(value) or value.split(_AND)
        row.label = labels[0] if len(labels) == 1 else ""
        if len(labels) > 1 and not row.fault:
            row.fault = f"{row.image} is marked both {labels[0]} and {labels[1]} under {name!r}. Keep one."
    boxes = Counter(row.path for row in listing.rows if row.box and row.label)
    shared = sum(count > 1 for count in boxes.values())
    if shared and name in listing.image_classes:
        listing.notes.append(f"{name!r} is said of a whole image, so the boxes of an image ({shared} such) share it.")


def apply_attributes(listing: Listing, options: ReadOptions) -> Listing:
    """Give attributes the roles that the user names, or that are plain. The others stay in `extra`.

    A tool's reader gives rows with their objects' own names in `label`, and every attribute in `extra`.
    """
    rows = listing.rows
    for row in rows:
        row.label, row.extra = _present(row.label), {name: _present(own) for name, own in row.extra.items()}
    classes = list({class_key(name): name for name in class_names(row.label for row in rows)}.values())
    if len(classes) <= 1 and not any(map(_diagnoses_in, classes)):
        _add_class_folders(rows)
    values = _values(rows)
    chosen = _chosen_by_user(listing, list(values), options)
    free = {name: own for name, own in values.items() if name not in chosen.values()}
    patients = [name for name in free if key(name) in ("patient", "patientid") and free[name]]
    agree = all(len({row.extra.get(name, "") for name in patients}) <= 1 for row in rows)
    if "patient" not in chosen and not agree:
        listing.questions.append(f"Which attribute is the patient: {listed(patients)}? Add {column_option('patient')}.")
    elif "patient" not in chosen and patients:
        chosen["patient"] = patients[0]
        del free[patients[0]]
        listing.notes.append(f"Patients are taken from the attribute {patients[0]!r}.")
    if "label" not in options.columns and (plain := _label_attribute(listing, classes, free)) is not None:
        chosen["label"] = plain
        since = f", since every object is called {classes[0]!r}" if classes else ""
        listing.notes.append(f"Labels are taken from {plain!r}{since}. {column_option('label')} picks another.")
    if "label" in chosen:
        _take_label(listing, chosen["label"], keep_own_names=len(classes) > 1)
    # An attribute that was given no role must not gain one in the manifest that audit writes.
    renamed = {name: f"{name} attribute" for name in values if key(name) in _MANIFEST_COLUMNS}
    for row in rows:
        for role in chosen.keys() - {"label"}:
            setattr(row, role, row.extra.get(chosen[role], ""))
        row.extra = {renamed.get(name, name): own for name, own in row.extra.items() if name not in chosen.values()}
    return listing
