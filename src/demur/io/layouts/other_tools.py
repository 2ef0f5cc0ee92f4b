"""Annotation files that demur does not read, known by their content, and how to convert each."""

from pathlib import Path
from xml.etree.ElementTree import Element

from demur.errors import InputError
from demur.io.layouts.documents import as_fields, as_list

_AS_COCO = "Export it as COCO JSON."
_AS_MANIFEST = "List its boxes in a manifest, with the columns image, label, xmin, ymin, xmax and ymax."
_VIA = ("a VGG Image Annotator (VIA) file", "In VIA, choose Annotation > Export Annotations (COCO format).")
_LABELBOX = ("a Labelbox export", f"Convert it to COCO JSON. Or else: {_AS_MANIFEST}")
_GEOJSON = ("GeoJSON, as QuPath writes it", "Export each region as a mask or a tile.")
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
