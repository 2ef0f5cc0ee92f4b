"""Kinds of file, by name and by content: those that demur reads, and what to do about those that it does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Literal

from demur.errors import InputError

Container = Literal["picture", "dicom", "video", "other"]

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp")
DICOM_SUFFIXES = (".dcm", ".dicom")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi")
SLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".mrxs", ".bif", ".btf", ".tf8")
BAG_SUFFIXES = (".h5", ".hdf5", ".npy", ".pt")
"""A slide's features. Other arrays have these suffixes too, so they are cases only where there are no images."""
VOLUME_SUFFIXES = (".seg.nrrd", ".nrrd", ".nii.gz", ".nii")
"""These are read as masks only."""
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *DICOM_SUFFIXES, *VIDEO_SUFFIXES, *SLIDE_SUFFIXES)

_HEAD_BYTES = 512
_PICTURE_MARKS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"BM")
_MOVIE_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_STILL_BRANDS = {
    **dict.fromkeys((b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"), ".heic"),
    **dict.fromkeys((b"avif", b"avis"), ".avif"),
}
_AS_PICTURES = "Save its pictures as PNG or TIFF, with ImageJ or QuPath for one."
_UNREAD = {
    (".nii.gz", ".nii", ".seg.nrrd", ".nrrd"): (
        "a NIfTI or NRRD image",
        "Only masks may be. Export it as DICOM or PNG.",
    ),
    (".mha", ".mhd", ".nhdr"): ("an ITK image", "Save a mask as .nrrd or .nii.gz, and an image as DICOM or PNG."),
    (".heic", ".heif", ".avif", ".jxl", ".jp2", ".gif", ".psd"): ("a picture in another format", "Save it as PNG."),
    (".czi", ".lif", ".nd2", ".vsi", ".isyntax", ".kfb"): ("a microscope's own format", _AS_PICTURES),
    (".wmv", ".mkv", ".webm", ".mpg", ".mpeg"): ("a video in another format", "Convert it: ffmpeg -i FILE out.mp4"),
    (".npz", ".mat"): ("a file of arrays", "Save each picture as PNG, or a slide's features as .npy."),
    (".pdf",): ("a PDF document", "Export the images themselves from the archive."),
    (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"): ("an archive", "Unpack it first."),
    (".xls", ".ods", ".numbers", ".sav", ".dta", ".sas7bdat", ".parquet"): (
        "a table in another format",
        "Save it as CSV or XLSX.",
    ),
}


def known_suffix(path: PurePath) -> str:
    """The end of a name that gives its format, as written. A UID's last part is no suffix."""
    name = path.name.lower()
    ending = next((own for own in (*IMAGE_SUFFIXES, *BAG_SUFFIXES, *VOLUME_SUFFIXES) if name.endswith(own)), "")
    return path.name[len(name) - len(ending) :]


def stem_of(path: PurePath) -> str:
    return path.name.removesuffix(known_suffix(path))


def is_volume(path: PurePath) -> bool:
    return known_suffix(path).lower() in VOLUME_SUFFIXES


def is_bag(path: PurePath) -> bool:
    return path.suffix.lower() in BAG_SUFFIXES


def why_unread(path: Path) -> str:
    """What a file of a known kind that demur does not read is, and how to convert it. Empty for any other."""
    for suffixes, (kind, advice) in _UNREAD.items():
        if suffix := next((own for own in suffixes if path.name.lower().endswith(own)), ""):
            return f"{kind} ({suffix}), which demur does not read. {advice}"
    return ""


def may_be_a_scan(path: Path) -> bool:
    """Whether a file that is no readable image is named as a scan is: like DICOM, or as a picture or a video."""
    if path.name.upper() in ("DICOMDIR", "VERSION", "LOCKFILE", "README", "LICENSE", "LICENCE"):
        return False
    is_dicom_name = not path.suffix or path.suffix[1:].isdigit()
    return is_dicom_name or why_unread(path).startswith(("a picture", "a video"))


@contextmanager
def opened_file(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{name} could not be read: {error.strerror}.") from None


def read_span(file: IO[bytes], start: int, length: int) -> bytes:
    file.seek(start)
    return file.read(length)


def head_of(file: IO[bytes]) -> bytes:
    head = read_span(file, 0, _HEAD_BYTES)
    file.seek(0)
    return head


def container_of(file: IO[bytes]) -> Container:
    head = head_of(file)
    if head[128:132] == b"DICM":
        return "dicom"
    if head.startswith(_PICTURE_MARKS) or head[8:12] == b"WEBP":
        return "picture"
    is_movie = head[4:8] in _MOVIE_BOXES and head[8:12] not in _STILL_BRANDS
    return "video" if is_movie or head[8:12] == b"AVI " else "other"


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return container_of(file) == "dicom"


def readable_container(file: IO[bytes], name: str) -> Container:
    """As `container_of`, but a known format that demur does not read is refused, even HEIC or AVIF by another name."""
    container = container_of(file)
    if container == "other" and is_bag(Path(name)):
        raise InputError(
            f"{name} holds arrays, and no picture. A slide's features need a model of the recipe slides that was "
            "trained on such files. Save a picture as PNG."
        )
    if container == "other" and (reason := why_unread(Path(name + _STILL_BRANDS.get(head_of(file)[8:12], "")))):
        raise InputError(f"{name} is {reason}")
    return container
