"""What labelling tools write: tell the format by its content, then read it or say how to convert it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io.formats import stem_of
from demur.io.layouts import exports, label_studio, sidecars, yolo
from demur.io.layouts.attributes import apply_attributes
from demur.io.layouts.documents import EXPORT_BYTES, as_fields, as_list, head_of, load_json, load_xml
from demur.io.layouts.shapes import annotations_agree
from demur.io.layouts.yolo import YAML_SUFFIXES, describes
from demur.io.locating import is_file, is_image
from demur.io.rows import Listing, ReadOptions, Row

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
    return apply_attributes(_read_file(path, options), options)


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
    return apply_attributes(_agreed_listing(root, fitting), options) if fitting else None
