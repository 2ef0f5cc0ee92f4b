"""DICOM objects that are no single picture, by their SOP class (PS3.4, table B.5-1)."""

_STORAGE = "1.2.840.10008.5.1.4.1.1"
_ITS_IMAGES = "Give the images that it belongs to."
WHOLE_SLIDE = f"{_STORAGE}.77.1.6"

_KINDS = (
    (("66.4", "66.7", "66.8"), "segmentation", "Give its image as the case, and this file as the mask."),
    (("77.1.6",), "whole-slide image", "Export the slide as SVS or tiled TIFF, or its regions as PNG."),
    (("104.1",), "file that holds a PDF document", "Export the images themselves from the archive."),
    (("104",), "file that holds a document or a 3-D model", _ITS_IMAGES),
    (("88.59",), "key object selection", _ITS_IMAGES),
    (("88", "78", "79", "80", "90"), "structured report", _ITS_IMAGES),
    (("11", "131"), "presentation state", _ITS_IMAGES),
    (("481.1", "481.23", "481.24"), "", ""),
    (("481.2",), "radiotherapy dose", _ITS_IMAGES),
    (("481.3",), "radiotherapy structure set", _ITS_IMAGES),
    (("481",), "radiotherapy plan or record", _ITS_IMAGES),
    (("9", "129"), "waveform", _ITS_IMAGES),
    (("4.2",), "MR spectrum", _ITS_IMAGES),
    (("66.1", "66.2", "66.3"), "spatial registration", _ITS_IMAGES),
    (("66.5", "66.6", "68"), "surface or set of tracts", _ITS_IMAGES),
    (("66",), "raw data object", _ITS_IMAGES),
    (("8", "91"), "overlay or set of annotations", _ITS_IMAGES),
    (("10", "67"), "table of values", _ITS_IMAGES),
    (("200", "201"), "protocol or inventory", _ITS_IMAGES),
)
"""The first row that fits counts, and a number takes in those below it. Rows with no name are images."""
_DIRECTORY = "1.2.840.10008.1.3.10"


def _kind_and_advice(sop_class_uid: str) -> tuple[str, str]:
    if sop_class_uid == _DIRECTORY:
        return "directory (DICOMDIR)", "Give the folder that holds it."
    for endings, kind, advice in _KINDS:
        if any(f"{sop_class_uid}.".startswith(f"{_STORAGE}.{ending}.") for ending in endings):
            return kind, advice
    return "", ""


def other_object(sop_class_uid: str) -> str:
    """What the object is, such as "a DICOM segmentation". Empty for an image, or a class that is not known."""
    kind = _kind_and_advice(sop_class_uid)[0]
    return f"a DICOM {kind}" if kind else ""


def way_out(sop_class_uid: str) -> str:
    """A sentence on what to give in its place."""
    return _kind_and_advice(sop_class_uid)[1]
