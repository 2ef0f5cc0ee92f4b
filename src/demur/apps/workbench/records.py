"""What is stored of a case. Each change keeps the whole `State` that it led to, so a new key needs a default."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from demur.data.boxes import Box, Size
from demur.data.problems import plan_of
from demur.files import content_key
from demur.model.answers import Answer

Kind = Literal["added", "label", "box", "image", "removed", "file"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Picture(Stored):
    """A view. `digest` is its file's SHA-256, or a stand-in with a colon in it while the file is awaited."""

    digest: str
    name: str
    """As the user gave it. It is shown, and never opened."""
    frame: int | None = None
    box: Box | None = None
    stated_size: Size | None = None
    mpp: float | None = None
    fault: str = ""
    by_reader: bool = False
    """A reader set this box, so no file replaces it."""

    @property
    def awaited(self) -> bool:
        return ":" in self.digest


class Opinion(Stored):
    label: str
    author: str
    at: str
    blind: bool | None = None
    """None for a label from a file that does not say."""
    by_file: bool = False
    settles: bool = False


class Details(Stored):
    id: str
    patient: str = ""
    lesion: str = ""
    split: str = ""
    study: str = ""
    extra: dict[str, str] = {}

    @property
    def plan(self) -> str:
        return plan_of(self.id, self.extra)


class Listed(Stored):
    """A case as a file gives it."""

    details: Details
    pictures: tuple[Picture, ...]
    label: str = ""


class State(Stored):
    details: Details
    pictures: tuple[Picture, ...]
    opinions: tuple[Opinion, ...] = ()
    removed: bool = False
    listed: dict[str, Listed] = {}
    """What each manifest or cohort last said. Only what it then changes is taken, so it undoes no reader's work."""

    @property
    def conflict(self) -> bool:
        return len({opinion.label for opinion in self.opinions}) > 1

    @property
    def label(self) -> str:
        return self.opinions[0].label if self.opinions and not self.conflict else ""

    @property
    def deciding(self) -> list[Opinion]:
        """Whoever settles a conflict has the last word."""
        return [opinion for opinion in self.opinions if opinion.settles] or list(self.opinions)

    @property
    def blind(self) -> bool:
        """Whether someone who had not seen the model's answer gave the label."""
        return any(opinion.blind is not False for opinion in self.deciding)

    @property
    def inputs(self) -> str:
        """All that a model's answer depends on."""
        return content_key([picture.model_dump(exclude={"name", "by_reader"}) for picture in self.pictures])


class Case(NamedTuple):
    number: int
    revision: int
    state: State


class Change(NamedTuple):
    revision: int
    kind: Kind
    author: str
    at: str
    undoes: int | None
    state: State


class Result(Stored):
    """`error` says why there is no usable answer. `absent` is for an image that may yet come."""

    answer: Answer | None = None
    error: str = ""
    absent: bool = False
    fingerprints: tuple[str, ...] = ()


class Reader(NamedTuple):
    name: str
    blind: bool
