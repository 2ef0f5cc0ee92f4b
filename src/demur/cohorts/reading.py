"""The one way in for a cohort, whatever its layout."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from demur.cohorts import tables
from demur.cohorts.cohort import Cohort, assemble
from demur.cohorts.labels import class_key, listed, unify
from demur.cohorts.layouts import coco, folders, manifest, tn3k, voc, yolo
from demur.cohorts.rows import ReadOptions, Row
from demur.cohorts.walking import files_under, is_image
from demur.errors import ArgumentError, InputError
from demur.files import PathLike
from demur.images.arrays import picture_of
from demur.images.boxes import Box
from demur.images.decoding import image_size, is_dicom
from demur.images.masks import mask_boxes
from demur.progress import Notices, track

CohortSource: TypeAlias = PathLike | pd.DataFrame
Source: TypeAlias = CohortSource | NDArray[Any] | Image.Image


def _read_folder(root: Path, options: ReadOptions, notices: Notices) -> list[Row]:
    if nested := voc.voc_root(root):
        return voc.read_voc(nested, options)
    if tn3k.tn3k_splits(root):
        return tn3k.read_tn3k(root, options)
    files = files_under(root)
    if yolo.is_yolo(root, files):
        return yolo.read_yolo(root, files, options)
    if annotations := voc.xml_files(files):
        pictures = [path for path in files if is_image(path) and path.suffix.lower() != ".svs"]
        if {path.with_suffix("") for path in annotations} & {path.with_suffix("") for path in pictures}:
            return voc.read_annotations(root, voc.by_stem(root, annotations), voc.by_stem(root, pictures))
    return folders.read_folders(root, files, notices)


def _read_path(source: Path, options: ReadOptions, notices: Notices) -> list[Row]:
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.suffix.lower() in (*tables.SUFFIXES, ".xls") and source.is_file():
        return manifest.read_manifest(source, options, notices)
    if options.columns:
        raise InputError(f"--column is for manifests, and {source.name} is not one.")
    if source.is_dir():
        return _read_folder(source, options, notices)
    return coco.read_coco(source, options) if source.suffix.lower() == ".json" else [Row(str(source), source)]


def _read_rows(source: Source, number: int, options: ReadOptions, notices: Notices) -> list[Row]:
    if isinstance(source, pd.DataFrame):
        return manifest.read_manifest(source, options, notices)
    if isinstance(source, np.ndarray | Image.Image):
        name = f"image-{number}"
        return [Row(name, Path(name), picture=picture_of(source, f"Image {number}"))]
    return _read_path(Path(source), options, notices)


def source_name(source: Source) -> str:
    """Files get their folder too, since so many manifests are called cohort.csv."""
    if not isinstance(source, str | os.PathLike):
        return "a DataFrame" if isinstance(source, pd.DataFrame) else "an image in memory"
    path = Path(source).resolve()
    return "/".join(path.parts[-2:]) if path.is_file() else path.name


def _source_keys(sources: Sequence[Source]) -> list[str]:
    """What tells the sources apart. One alone needs nothing, so renaming its file changes no result."""
    if len(sources) == 1:
        return [""]
    names = [source_name(source) for source in sources]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} {number}" for number, name in enumerate(names)]


def _keep_split(rows: list[Row], split: str) -> list[Row]:
    kept = [row for row in rows if row.split.casefold() == split.casefold()]
    if not kept:
        names = sorted({row.split for row in rows} - {""})
        raise InputError(f"There is no split {split!r}. " + (f"Found: {listed(names)}." if names else "None is named."))
    others = {(row.source, row.patient_key) for row in rows if row.split.casefold() != split.casefold()}
    return [
        replace(row, in_another_split=bool(row.patient_key) and (row.source, row.patient_key) in others) for row in kept
    ]


def dicom_patient(path: Path) -> str:
    """Who a file's DICOM header says it shows, if it has one."""
    if not is_dicom(path):
        return ""
    from demur.images.dicom import patient_of

    try:
        return patient_of(path)
    except InputError:
        return ""  # Decoding the pixels reports a damaged file.


def _group_by_dicom_patient(rows: list[Row], notices: Notices) -> None:
    """Where no patient is given, use DICOM's, under a serial number so that the real id goes no further."""
    names: dict[str, str] = {}
    for row in rows:
        if not row.patient and row.picture is None and (found := dicom_patient(row.path)):
            row.hidden_patient = found
            row.patient = names.setdefault(found.casefold(), f"dicom-patient-{len(names) + 1}")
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


def as_sources(inputs: Sequence[object]) -> list[Source]:
    """Inputs as a program may give them: one by one, in lists, or as a stack of images with four axes."""
    sources: list[Source] = []
    for given in inputs:
        if isinstance(given, pd.Series) and "image" in given.index:
            given = given.to_frame().T
        is_stack = isinstance(given, np.ndarray) and (given.ndim == 4 or given.dtype.kind in "OU")
        if is_stack or isinstance(given, list | tuple | Iterator | pd.Series):
            sources += as_sources(list(cast(Iterable[object], given)))
        elif isinstance(given, str | os.PathLike | pd.DataFrame | np.ndarray | Image.Image):
            sources.append(given)
        else:
            raise ArgumentError(
                f"An input is a path, a DataFrame, a NumPy array or a PIL image, not of type {type(given).__name__}."
            )
    return sources


def paths_among(sources: Sequence[object]) -> list[Path]:
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def read_cohort(
    sources: Sequence[Source],
    options: ReadOptions,
    notices: Notices,
    mask_components: bool = False,
    box: Box | None = None,
) -> Cohort:
    """Read manifests, folders or single images as one cohort. `box` is for a single image."""
    rows = []
    for number, (source, key) in enumerate(zip(sources, _source_keys(sources), strict=True), 1):
        if not (found := _read_rows(source, number, options, notices)):
            raise InputError(f"There is nothing to read: {source_name(source)} holds no images.")
        for row in found:
            row.source = key
        rows.extend(found)
    if box:
        if len(rows) > 1 or rows[0].box or rows[0].mask:
            raise InputError("--box is for one image file. For several, list their boxes in a manifest.")
        rows[0].box = box
    _group_by_dicom_patient(rows, notices)
    if options.split is not None:
        rows = _keep_split(rows, options.split)
    written = [row.label for row in rows]
    if unused := [old for old in options.label_map if class_key(old) not in map(class_key, set(written))]:
        notices.add(f"--label-map names {listed(unused)}, which no case has.")
    for row, label in zip(rows, unify(written, options.label_map), strict=True):
        row.label, row.mpp = label, row.mpp or options.mpp
    if any(row.mask for row in rows):
        masked = track(rows, "Reading masks", len(rows))
        rows = [part for row in masked for part in _boxes_from_mask(row, mask_components)]
    names = [source_name(source) for source in sources[:3]] + (["..."] if len(sources) > 3 else [])
    return assemble(", ".join(names), rows, notices, paths_among(sources))
