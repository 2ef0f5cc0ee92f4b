"""What labelling tools write: tell the format by its content, then read it or say how to convert it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io.formats import stem_of
from demur.io.layouts import coco, cvat, label_studio, labelme, sidecars, voc, yolo
from demur.io.layouts.attributes import Annotated, apply_attributes
from demur.io.layouts.documents import EXPORT_BYTES, as_fields, as_list, head_of, load_json, load_xml
from demur.io.layouts.shapes import annotations_agree
from demur.io.layouts.yolo_data import YAML_SUFFIXES, describes
from demur.io.locating import is_file, is_image
from demur.io.rows import Listing, ReadOptions, Row

_AS_COCO = "Export it as COCO JSON."
_AS_MANIFEST = "List its boxes in a manifest, with the columns image, label, xmin, ymin, xmax and ymax."
_VIA = ("a VGG Image Annotator (VIA) file", "In VIA, choose Annotation > Export Annotations (COCO format).")
_GEOJSON = ("GeoJSON, as QuPath writes it", "Export each region as a mask or a tile.")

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
    ("item", "annotations"): ("a V7 Darwin export", _AS_COCO),
    ("asset", "regions"): ("a VoTT file", "Export the project as Pascal VOC."),
    ("image", "annotations"): ("a Create ML file", "Export it as Pascal VOC or COCO."),
    ("labelGroups", "datasets"): ("an MD.ai export", _AS_MANIFEST),
    ("type", "features"): _GEOJSON,
    ("type", "geometry"): _GEOJSON,
    ("image_id", "bbox", "score"): ("a list of a detector's results", "Give the COCO file that lists the images."),
}
_BY_ELEMENT = {
    "track": ("CVAT for video", "Export the task as 'CVAT for images 1.1', with its images."),
    "annotation/regions": ("an Aperio ImageScope annotation", "Give the slide, or export its regions as tiles."),
    "annotations/annotation/coordinates": ("an ASAP annotation", "Give the slide, or export its regions as tiles."),
    "mark/svg": ("a DDTI case file", _AS_MANIFEST),
}


def _refusal(path: Path, kind: str, way_out: str) -> InputError:
    return InputError(f"{path.name} is {kind}, which demur does not read. {way_out}")


def json_refusal(document: object, path: Path) -> InputError:
    inner = as_list(document) or list(as_fields(document).values())
    for fields in map(as_fields, [document, *inner[:1]]):
        for keys, (kind, way_out) in _BY_KEYS.items():
            if all(key in fields for key in keys):
                return _refusal(path, kind, way_out)
    return InputError(f"{path.name} is not COCO JSON, nor a LabelMe or Label Studio file. {_AS_MANIFEST}")


def xml_refusal(root: Element, path: Path) -> InputError:
    for element, (kind, way_out) in _BY_ELEMENT.items():
        if root.find(element) is not None:
            return _refusal(path, kind, way_out)
    return InputError(f"{path.name} is neither Pascal VOC nor CVAT XML: its root is <{root.tag}>. {_AS_MANIFEST}")


def _json_export(document: object, path: Path, options: ReadOptions) -> Annotated | None:
    if isinstance(document, dict) and coco.is_coco(document):
        return coco.read_coco(document, path, options)
    if label_studio.is_label_studio(document):
        return label_studio.read_label_studio(document, path, options)
    if label_studio.is_json_min(document):
        return label_studio.read_label_studio(label_studio.as_tasks(document, path), path, options)
    return None


def _images_beside(path: Path) -> list[Path]:
    return [own for own in sorted(path.parent.iterdir()) if stem_of(own) == path.stem and is_image(own)]


def _read_file(path: Path, options: ReadOptions) -> Annotated:
    if path.suffix.lower() in YAML_SUFFIXES:
        return yolo.read_yolo_data(path, options)
    if path.suffix.lower() == ".xml":
        root = load_xml(path, EXPORT_BYTES)
        if root.tag == "annotation":
            return voc.read_voc(path.parent, [path], _images_beside(path), [], options)
        if cvat.is_cvat(root):
            return cvat.read_cvat(root, path, options)
        raise xml_refusal(root, path)
    document = load_json(path, options.encoding)
    if labelme.is_labelme(document):
        return labelme.read_labelme(path.parent, [path], _images_beside(path), options)
    if export := _json_export(document, path, options):
        return export
    raise json_refusal(document, path)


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
        return labelme.is_labelme(load_json(path, encoding))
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


def _export_in(path: Path, options: ReadOptions) -> Annotated | None:
    """A file that can't be read is passed over, unless it begins like an export: that would lose its cases."""
    is_xml = path.suffix.lower() == ".xml"
    try:
        document = load_xml(path, EXPORT_BYTES) if is_xml else load_json(path, options.encoding)
    except InputError:
        if _EXPORT_MARKS.search(head_of(path)):
            raise
        return None
    if is_xml:
        return cvat.read_cvat(document, path, options) if cvat.is_cvat(document) else None
    return None if coco.is_captions(document) else _json_export(document, path, options)


def _rows_by_image(listing: Listing) -> dict[Path, list[Row]]:
    rows = defaultdict(list)
    for row in listing.rows:
        if is_file(row.path):
            rows[row.path.resolve()].append(row)
    return rows


def _join_exports(root: Path, exports: dict[Path, Annotated], images: Sequence[Path]) -> Annotated:
    """Exports of different images are one cohort. An image beside theirs that none lists is an unlabelled row."""
    joined = Annotated(" and ".join(dict.fromkeys(own.layout for own in exports.values())), [])
    owners: dict[Path, Path] = {}
    as_listed = {path.resolve(): path for path in images}
    for path, export in exports.items():
        for image in _rows_by_image(export):
            if (other := owners.setdefault(image, path)) != path:
                raise InputError(f"{other} and {path} both annotate {image.name}. Give the one to use as the input.")
        for row in export.rows:
            if is_file(row.path):
                row.path = as_listed.get(row.path.resolve(), row.path)
                row.image = sidecars.relative_name(row.path, root) if len(exports) > 1 else row.image
        joined.rows += export.rows
        joined.annotations |= export.annotations
        joined.set_aside += export.set_aside
        joined.notes += export.notes
        joined.image_classes |= export.image_classes
    folders = {image.parent for image in owners}
    unlisted = (path for place, path in as_listed.items() if place.parent in folders and place not in owners)
    joined.rows += [sidecars.image_row(path, root) for path in unlisted]
    return joined


def _read_exports(root: Path, files: Sequence[Path], images: Sequence[Path], options: ReadOptions) -> Annotated | None:
    exports = {path: export for path in files if (export := _export_in(path, options))}
    return _join_exports(root, exports, images) if exports else None


def _annotates_an_image(listing: Listing) -> bool:
    described = (row for row in listing.rows if row.stated_size or row.label or row.box or row.fault or row.extra)
    return any(is_file(row.path) for row in described)


def _how_to_choose(listing: Listing, root: Path) -> str:
    files = sorted(listing.annotations)
    whole = [path for path in files if path.suffix.lower() in YAML_SUFFIXES] or files
    if listing.layout in ("Pascal VOC", "LabelMe") or (listing.layout == "YOLO" and whole is files):
        folders = [path.parent for path in files if path.suffix.lower() != ".txt" or listing.layout == "YOLO"]
        whole = [Counter(folders).most_common(1)[0][0]]
    if whole[0] == root:
        return f"for {listing.layout}, move the other files away"
    return f"for {listing.layout}, give {whole[0]}"


def _agreed_listing(root: Path, readings: Sequence[Annotated]) -> Annotated:
    """A download often holds its annotations in two formats. That needs no question if they say the same."""
    first, *others = readings
    rows = _rows_by_image(first) if others else {}
    for other in others:
        own = _rows_by_image(other)
        if own.keys() != rows.keys() or not all(annotations_agree(rows[path], own[path], _SAME_BOX) for path in rows):
            ways = "; ".join(_how_to_choose(reading, root) for reading in readings)
            raise InputError(f"{root} holds annotations in several formats, which differ. Choose one: {ways}.")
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
        readings.append(voc.read_voc(root, in_voc, images, texts, options))
    if in_labelme := _sidecars(jsons, stems, lambda path: _is_labelme(path, options.encoding)):
        readings.append(labelme.read_labelme(root, in_labelme, images, options))
    if _is_yolo(root, texts, others, set() if options.image_dir else stems):
        readings.append(yolo.read_yolo(root, texts, images, others, options))
    taken = {*in_voc, *in_labelme}
    left = [path for path in (*jsons, *xmls) if path not in taken]
    marked = set(_sidecars(left, stems, lambda path: bool(_EXPORT_MARKS.search(head_of(path)))))
    loose = [path for path in left if path in marked or path.stem.casefold() not in stems]
    if exports := _read_exports(root, loose, images, options):
        readings.append(exports)
    # One file that annotates none of the images here is a stray, and does not make this a tool's folder.
    fitting = [own for own in readings if _annotates_an_image(own)]
    if not fitting:
        fitting = [own for own in readings if not images or len(own.annotations) > 1][:1]
    return apply_attributes(_agreed_listing(root, fitting), options) if fitting else None
