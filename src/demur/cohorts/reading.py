"""The one way in for a cohort, whatever its layout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from demur.cohorts import tables
from demur.cohorts.cohort import Cohort, assemble
from demur.cohorts.labels import class_key, listed, unify
from demur.cohorts.layouts import coco, folders, manifest, tn3k, voc, yolo
from demur.cohorts.rows import ReadOptions, Row
from demur.errors import InputError
from demur.images.boxes import Box
from demur.images.decoding import image_size, is_dicom
from demur.images.masks import mask_boxes
from demur.progress import Notices, track


def _read_folder(root: Path, options: ReadOptions, notices: Notices) -> list[Row]:
    if nested := voc.voc_root(root):
        return voc.read_voc(nested, options)
    if tn3k.tn3k_splits(root):
        return tn3k.read_tn3k(root, options)
    files = folders.files_under(root)
    if yolo.is_yolo(root, files):
        return yolo.read_yolo(root, files, options)
    if annotations := voc.xml_files(files):
        pictures = [path for path in files if folders.is_image(path) and path.suffix.lower() != ".svs"]
        if {path.with_suffix("") for path in annotations} & {path.with_suffix("") for path in pictures}:
            return voc.read_annotations(root, voc.by_stem(root, annotations), voc.by_stem(root, pictures))
    return folders.read_folders(root, files, notices)


def _read_rows(source: Path, options: ReadOptions, notices: Notices) -> list[Row]:
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.suffix.lower() in (*tables.SUFFIXES, ".xls") and source.is_file():
        return manifest.read_manifest(source, options, notices)
    if options.columns:
        raise InputError(f"--column is for manifests, and {source.name} is not one.")
    if source.is_dir():
        return _read_folder(source, options, notices)
    return coco.read_coco(source, options) if source.suffix.lower() == ".json" else [Row(str(source), source)]


def _keep_split(rows: list[Row], split: str) -> list[Row]:
    kept = [row for row in rows if row.split.casefold() == split.casefold()]
    if not kept:
        names = sorted({row.split for row in rows} - {""})
        raise InputError(f"There is no split {split!r}. " + (f"Found: {listed(names)}." if names else "None is named."))
    return kept


def _group_by_dicom_patient(rows: list[Row], notices: Notices) -> None:
    """Where no patient is given, use DICOM's, under a serial number so that the real id goes no further."""
    from_header = [row for row in rows if not row.patient and is_dicom(row.path)]
    if not from_header:
        return
    from demur.images.dicom import patient_id

    names: dict[str, str] = {}
    for row in from_header:
        with suppress(InputError):  # Decoding the pixels reports a damaged file.
            if found := patient_id(row.path):
                row.patient = names.setdefault(found, f"dicom-patient-{len(names) + 1}")
    if names:
        notices.add(f"Cases with no patient are grouped by DICOM's patient id: {len(names)} patients, renamed here.")


def _boxes_from_mask(row: Row, components: bool) -> list[Row]:
    if row.mask is None or row.box or row.fault:
        return [row]
    try:
        size = image_size(row.path)
    except InputError:
        return [row]  # Decoding the image reports this.
    try:
        return [replace(row, box=box) for box in mask_boxes(row.mask, size, components)]
    except InputError as error:
        return [replace(row, fault=str(error))]


def read_cohort(
    sources: Sequence[Path],
    options: ReadOptions,
    notices: Notices,
    mask_components: bool = False,
    box: Box | None = None,
) -> Cohort:
    """Read manifests, folders or single images as one cohort. `box` is for a single image."""
    rows = []
    for source in sources:
        if not (found := _read_rows(source, options, notices)):
            raise InputError(f"{source} holds no images.")
        rows.extend(found)
    if box:
        if len(rows) > 1 or rows[0].box or rows[0].mask:
            raise InputError("--box is for one image file. For several, list their boxes in a manifest.")
        rows[0].box = box
    if options.split is not None:
        rows = _keep_split(rows, options.split)
    written = [row.label for row in rows]
    if unused := [old for old in options.label_map if class_key(old) not in map(class_key, set(written))]:
        notices.add(f"--label-map names {listed(unused)}, which no case has.")
    for row, label in zip(rows, unify(written, options.label_map), strict=True):
        row.label, row.mpp = label, row.mpp or options.mpp
    _group_by_dicom_patient(rows, notices)
    if any(row.mask for row in rows):
        masked = track(rows, "Reading masks", len(rows))
        rows = [part for row in masked for part in _boxes_from_mask(row, mask_components)]
    return assemble(sources, rows, notices)
