"""What every layout's reader produces, before rows are joined into cases."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from PIL import Image

from demur.images.boxes import Box, Size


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
    hidden_patient: str = ""
    """Who a DICOM header says this is. It groups cases, and is never shown."""
    annotations: tuple[Path, ...] = ()
    """The files that gave this row its label, box or split."""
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


@dataclass(frozen=True)
class ReadOptions:
    """The options that every command that takes a cohort shares."""

    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str = "utf-8"
    label_map: Mapping[str, str] = field(default_factory=dict)
    mpp: float | None = None

    @classmethod
    def of(cls, reading: Reading) -> "ReadOptions":
        def as_text(pairs: Mapping[Any, Any] | None) -> dict[str, str]:
            return {str(name): str(value) for name, value in (pairs or {}).items()}

        return cls(
            split=reading.get("split"),
            columns=as_text(reading.get("columns")),
            encoding=reading.get("encoding") or "utf-8",
            label_map=as_text(reading.get("label_map")),
            mpp=reading.get("mpp"),
        )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class PathFinder:
    """Finds files named on another system: with backslashes, other letter case or other accents' encoding."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def __call__(self, written: str) -> Path:
        path = self._root / written.replace("\\", "/")
        try:
            return self._nearest(path)
        except (OSError, ValueError):
            return path

    def _nearest(self, path: Path) -> Path:
        if path.exists() or path.parent == path:
            return path
        folder = self._nearest(path.parent)
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in folder.iterdir():
                self._listings[folder].setdefault(_folded(entry.name), []).append(entry)
        matches = self._listings[folder].get(_folded(path.name), [])
        return matches[0] if len(matches) == 1 else path
