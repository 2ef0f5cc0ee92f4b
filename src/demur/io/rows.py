"""What every layout's reader produces, before rows are joined into cases."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from PIL import Image

from demur.data.boxes import Box, Size
from demur.errors import InputError
from demur.files import PathLike


@dataclass(slots=True)
class Row:
    """One box, mask or whole image. `image` is the path as the user wrote it or would."""

    image: str
    path: Path
    id: str = ""
    label: str = ""
    patient: str = ""
    lesion: str = ""
    split: str = ""
    frame: int | None = None
    box: Box | None = None
    mask: Path | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    extra: dict[str, str] = field(default_factory=dict)
    fault: str = ""
    """Why this row's annotation can't be used."""
    source: str = ""
    site: str = ""
    only_grouped: bool = False
    """`patient` is from a `group` column, so it may be less than a whole patient."""
    hidden_patient: str = ""
    """Who a DICOM header says this is. It groups cases, and is never shown."""
    picture: Image.Image | None = None
    in_another_split: bool = False

    @property
    def patient_key(self) -> str:
        return (self.hidden_patient or self.patient).casefold()


class Reading(TypedDict, total=False):
    """The keywords that say how to read a cohort."""

    split: str | None
    columns: Mapping[str, str] | None
    encoding: str
    label_map: Mapping[str, str] | None
    mpp: float | None
    image_dir: PathLike | None
    mask_dir: PathLike | None
    class_level: int | None


@dataclass(frozen=True)
class ReadOptions:
    """The options that every command that takes a cohort shares."""

    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    label_map: Mapping[str, str] = field(default_factory=dict)
    mpp: float | None = None
    image_dir: Path | None = None
    mask_dir: Path | None = None
    class_level: int | None = None

    @classmethod
    def of(cls, reading: Reading) -> "ReadOptions":
        def as_text(pairs: Mapping[Any, Any] | None) -> dict[str, str]:
            return {str(name): str(value) for name, value in (pairs or {}).items()}

        def as_folder(given: PathLike | None, flag: str) -> Path | None:
            if given is not None and not Path(given).is_dir():
                raise InputError(f"{flag} {given}: there is no such folder.")
            return None if given is None else Path(given)

        return cls(
            split=reading.get("split"),
            columns=as_text(reading.get("columns")),
            encoding=reading.get("encoding") or "utf-8",
            label_map=as_text(reading.get("label_map")),
            mpp=reading.get("mpp"),
            image_dir=as_folder(reading.get("image_dir"), "--image-dir"),
            mask_dir=as_folder(reading.get("mask_dir"), "--mask-dir"),
            class_level=reading.get("class_level"),
        )
