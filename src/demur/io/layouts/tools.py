"""What labelling tools write: tell the format by its content, then read it or say how to convert it.

One rule, for every tool, says when an attribute of an object is its label, patient, lesion or split.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

from demur.data.boxes import Box
from demur.data.cohort import SetAside
from demur.data.labels import class_key, class_names, is_missing, listed
from demur.errors import InputError
from demur.io.formats import stem_of
from demur.io.layouts import exports, label_studio, sidecars, yolo
from demur.io.layouts.documents import AND, EXPORT_BYTES, as_fields, as_list, head_of, load_json, load_xml, ticked
from demur.io.layouts.shapes import annotations_agree
from demur.io.layouts.yolo import YAML_SUFFIXES, describes
from demur.io.locating import is_file, is_image
from demur.io.rows import Listing, ReadOptions, Row
from demur.io.tables.table import column_option, key

_AS_MANIFEST = "List its boxes in a manifest, with the columns image, label, xmin, ymin, xmax and ymax."
_VIA = ("a VGG Image Annotator (VIA) file", "In VIA, choose Annotation > Export Annotations (COCO format).")

SUFFIXES = (".json", ".xml", *YAML_SUFFIXES)
"""Of the files that `read_tool_file` takes."""

_SAMPLE = 12
_SAME_BOX = 0.8
_EXPORT_MARKS = re.compile(r'"(images|annotations|categories|licenses|annotation_id)"\s*:|<annotations>')
_LABELBOX = ("a Labelbox export", f"Convert it to COCO JSON. Or else: {_AS_MANIFEST}")
_BY_KEYS = {
    ("_via_img_metadata",): _VIA,
    ("filename", "regions"): _VIA,
    ("project", "file", "metadata"): _VIA,
    ("data_row",): _LABELBOX,
    ("Labeled Data",): _LABELBOX,
    ("objects", "size"): ("a Supervisely annotation", "Download the project as COCO or Pascal VOC."),
    ("classes", "tags"): ("a Supervisely project", "Download it as COCO or Pascal VOC."),
    ("markups",): ("a 3D Slicer markups file", "Draw a segmentation, and give its .seg.nrrd file as a mask."),
    ("items", "categories"): ("a Datumaro file", "Export it as COCO, or run: datum convert -f coco -i FOLDER"),
    ("image_id", "bbox", "score"): ("a list of a detector's results", "Give the COCO file that lists the images."),
}

_ROLES = ("label", "patient", "lesion", "split", "id")
_MANIFEST_COLUMNS = {*_ROLES, *Box._fields, "image", "group", "frame", "mask", "mpp"}
_OWN_NAME = "object"
"""What the user calls an object's own class name, in place of an attribute's."""
_DIAGNOSES = {"benign", "malignant"}
_DIAGNOSIS_WORDS = ("benign", "malignan", "diagnos", "patholog", "histolog", "cancer")


def _refusal(document: object, path: Path) -> str:
    """What a document of another format is, if that is known, and how to convert it."""
    if isinstance(document, Element):
        if document.find("track") is not None:
            return f"{path.name} is CVAT for video. Export the task as 'CVAT for images 1.1', with its images."
        return f"{path.name} is neither Pascal VOC nor CVAT XML: its root is <{document.tag}>. {_AS_MANIFEST}"
    inner = as_list(document) or list(as_fields(document).values())
    for fields in map(as_fields, [document, *inner[:1]]):
        for keys, (kind, way_out) in _BY_KEYS.items():
            if all(key in fields for key in keys):
                return f"{path.name} is {kind}, which demur does not read. {way_out}"
    return f"{path.name} is not COCO JSON, nor a LabelMe or Label Studio file. {_AS_MANIFEST}"


def _load(path: Path, encoding: str) -> object:
    return load_xml(path, EXPORT_BYTES) if path.suffix.lower() == ".xml" else load_json(path, encoding)


def _read_export(document: object, path: Path, options: ReadOptions) -> Listing | None:
    if isinstance(document, Element) and exports.is_cvat(document):
        return exports.read_cvat(document, path, options)
    if isinstance(document, dict) and exports.is_coco(document):
        return exports.read_coco(document, path, options)
    if label_studio.is_label_studio(document):
        return label_studio.read_label_studio(document, path, options)
    if label_studio.is_json_min(document):
        return label_studio.read_label_studio(label_studio.as_tasks(document, path), path, options)
    return None


def _read_file(path: Path, options: ReadOptions) -> Listing:
    if path.suffix.lower() in YAML_SUFFIXES:
        return yolo.read_yolo_data(path, options)
    document = _load(path, options.encoding)
    if export := _read_export(document, path, options):
        return export
    beside = [own for own in sorted(path.parent.iterdir()) if stem_of(own) == path.stem and is_image(own)]
    if isinstance(document, Element) and document.tag == "annotation":
        return sidecars.read_voc(path.parent, [path], beside, [], options)
    if sidecars.is_labelme(document):
        return sidecars.read_labelme(path.parent, [path], beside, options)
    raise InputError(_refusal(document, path))


def read_tool_file(path: Path, options: ReadOptions) -> Listing:
    """One JSON, XML or YAML file that was given as the input."""
    return _apply_attributes(_read_file(path, options), options)


def _is_voc(path: Path) -> bool:
    first = re.search(r"<(?:\w+:)?([A-Za-z][\w.-]*)", re.sub(r"(?s)<!--.*?-->", "", head_of(path)))
    return first is not None and first[1].lower() == "annotation"


def _is_labelme(path: Path, encoding: str) -> bool:
    head = head_of(path)
    if not any(f'"{key}"' in head for key in ("shapes", "imagePath", "imageData")):
        return False
    try:
        return sidecars.is_labelme(load_json(path, encoding))
    except InputError:
        return '"shapes"' in head


def _sidecars(files: Sequence[Path], stems: set[str], fits: Callable[[Path], bool]) -> list[Path]:
    """The files of one format. Of those named after an image, a sample speaks for each folder, damaged ones too."""
    twins, found = defaultdict(list), set()
    for path in files:
        if path.stem.casefold() in stems:
            twins[path.parent].append(path)
        elif fits(path):
            found.add(path)
    fitting = {folder for folder, own in twins.items() if any(map(fits, own[:: len(own) // _SAMPLE + 1]))}
    # A folder may hold a single file, and that one damaged.
    found.update(
        path for folder, own in twins.items() if folder in fitting or (fitting and len(own) == 1) for path in own
    )
    return [path for path in files if path in found]


def _is_yolo(root: Path, texts: Sequence[Path], others: Sequence[Path], stems: set[str]) -> bool:
    """A data file vouches for labels that are empty or wrong. Without one, they must look like YOLO's."""
    twins = [path for path in texts if path.stem.casefold() in stems or not stems]
    usual = ("classes.txt", "obj.names", "data.yaml", "data.yml", "dataset.yaml")
    if twins and stems and any(path.name in usual for path in (*texts, *others)):
        return True
    described = any(map(describes, (*texts, *others)))
    filled = [path for path in twins if is_file(path) and path.stat().st_size]
    sample = filled[:: len(filled) // (4 * _SAMPLE) + 1]
    depth = max(len(root.parts) - 1, 0)
    return any(yolo.is_label_file(path, described or "labels" in path.parts[depth:]) for path in sample)


def _export_in(path: Path, options: ReadOptions) -> Listing | None:
    """A file that can't be read is passed over, unless it begins like an export: that would lose its cases."""
    try:
        document = _load(path, options.encoding)
    except InputError:
        if _EXPORT_MARKS.search(head_of(path)):
            raise
        return None
    return None if exports.is_captions(document) else _read_export(document, path, options)


def _rows_by_image(listing: Listing) -> dict[Path, list[Row]]:
    rows = defaultdict(list)
    for row in listing.rows:
        if is_file(row.path):
            rows[row.path.resolve()].append(row)
    return rows


def _join_exports(root: Path, by_file: dict[Path, Listing], images: Sequence[Path]) -> Listing:
    """Exports of different images are one cohort. An image beside theirs that none lists is an unlabelled row."""
    joined = Listing(" and ".join(dict.fromkeys(own.layout for own in by_file.values())), [])
    owners: dict[Path, Path] = {}
    as_listed = {path.resolve(): path for path in images}
    for path, export in by_file.items():
        for image in _rows_by_image(export):
            if (other := owners.setdefault(image, path)) != path:
                raise InputError(f"{other} and {path} both annotate {image.name}. Give the one to use as the input.")
        for row in export.rows:
            if is_file(row.path):
                row.path = as_listed.get(row.path.resolve(), row.path)
                row.image = sidecars.relative_name(row.path, root) if len(by_file) > 1 else row.image
        joined.extend(export)
    folders = {image.parent for image in owners}
    unlisted = (path for place, path in as_listed.items() if place.parent in folders and place not in owners)
    joined.rows += [sidecars.image_row(path, root) for path in unlisted]
    return joined


def _annotates_an_image(listing: Listing) -> bool:
    described = (row for row in listing.rows if row.stated_size or row.label or row.box or row.fault or row.extra)
    return any(is_file(row.path) for row in described)


def _agreed_listing(root: Path, readings: Sequence[Listing]) -> Listing:
    """A download often holds its annotations in two formats. That needs no question if they say the same."""
    first, *others = readings
    rows = _rows_by_image(first) if others else {}
    for other in others:
        own = _rows_by_image(other)
        if own.keys() != rows.keys() or not all(annotations_agree(rows[path], own[path], _SAME_BOX) for path in rows):
            raise InputError(
                f"{root} holds annotations in several formats, which differ: {first.layout} and {other.layout}. "
                "Choose one: give its own file or folder, or move the other's files away."
            )
        reason = f"the same annotations in {other.layout}"
        first.set_aside += [SetAside(path, reason) for path in sorted(other.annotations - first.annotations)]
    return first


def read_tool_folder(root: Path, files: list[Path], options: ReadOptions) -> Listing | None:
    """The cohort in a labelling tool's folder, or None if it is not one. `files` are all those under `root`."""
    by_suffix = defaultdict(list)
    for path in files:
        by_suffix[path.suffix.lower()].append(path)
    xmls, jsons, texts = by_suffix[".xml"], by_suffix[".json"], by_suffix[".txt"]
    if not (xmls or jsons or texts):
        return None
    others = [path for path in files if path.suffix.lower() not in (".xml", ".txt")]
    images = [path for path in others if path.suffix.lower() != ".json" and is_image(path)]
    others = list(filter(describes, others))
    stems = {stem_of(path).casefold() for path in images}
    readings = []
    if in_voc := _sidecars(xmls, stems, _is_voc):
        readings.append(sidecars.read_voc(root, in_voc, images, texts, options))
    if in_labelme := _sidecars(jsons, stems, lambda path: _is_labelme(path, options.encoding)):
        readings.append(sidecars.read_labelme(root, in_labelme, images, options))
    if _is_yolo(root, texts, others, set() if options.image_dir else stems):
        description = yolo.describe(root, sorted([*texts, *others]), options.encoding)
        readings.append(yolo.read_yolo(root, texts, images, description, options))
    taken = {*in_voc, *in_labelme}
    left = [path for path in (*jsons, *xmls) if path not in taken]
    marked = set(_sidecars(left, stems, lambda path: bool(_EXPORT_MARKS.search(head_of(path)))))
    loose = [path for path in left if path in marked or path.stem.casefold() not in stems]
    if by_file := {path: export for path in loose if (export := _export_in(path, options))}:
        readings.append(_join_exports(root, by_file, images))
    # One file that annotates none of the images here is a stray, and does not make this a tool's folder.
    fitting = [own for own in readings if _annotates_an_image(own)]
    if not fitting:
        fitting = [own for own in readings if not images or len(own.annotations) > 1][:1]
    return _apply_attributes(_agreed_listing(root, fitting), options) if fitting else None


def _diagnoses_in(value: str) -> list[str]:
    return [part for part in value.split(AND) if part.casefold() in _DIAGNOSES]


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
        if role in ("exam", "side"):
            continue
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


def _contradict_the_objects(listing: Listing, holders: list[str]) -> Iterator[str]:
    for name in holders:
        stated = ((row.label, own) for row in listing.rows for own in _diagnoses_in(row.extra.get(name, "")))
        if any(class_key(label) != class_key(own) for label, own in stated):
            yield name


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
        if rivals := list(_contradict_the_objects(listing, holders)):
            _ask(listing, classes, rivals)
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
        labels = _diagnoses_in(value) or value.split(AND)
        row.label = labels[0] if len(labels) == 1 else ""
        if len(labels) > 1 and not row.fault:
            row.fault = f"{row.image} is marked both {labels[0]} and {labels[1]} under {name!r}. Keep one."
    boxes = Counter(row.path for row in listing.rows if row.box and row.label)
    shared = sum(count > 1 for count in boxes.values())
    if shared and name in listing.image_classes:
        listing.notes.append(f"{name!r} is said of a whole image, so the boxes of an image ({shared} such) share it.")


def _apply_attributes(listing: Listing, options: ReadOptions) -> Listing:
    """Give attributes the roles that the user names, or that are plain. The others stay in `extra`.

    A tool's reader gives rows with their objects' own names in `label`, and every attribute in `extra`.
    """
    rows = listing.rows
    for row in rows:
        row.label, row.extra = _present(row.label), {name: _present(own) for name, own in row.extra.items()}
    classes = list({class_key(name): name for name in class_names(row.label for row in rows)}.values())
    if len(classes) <= 1 and not any(map(_diagnoses_in, classes)):
        _add_class_folders(rows)
    for row in () if options.checked_boxes else rows:
        scores = (own for name, own in row.extra.items() if key(name) in ("score", "confidence", "conf"))
        if any(own.startswith(("0.", "0,", ".")) for own in scores):
            listing.doubt_detection(row)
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
