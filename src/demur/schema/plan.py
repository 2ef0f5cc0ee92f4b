"""`plan.json`: which cases were drawn for labelling, and how. Every later release must read every format."""

from demur.files import content_key
from demur.schema.base import Strict
from demur.schema.model import Gate, Source, StoredPolicySettings

FORMAT = 1


class Strata(Strict):
    """Low, middle and high scores: the cuts between them, each one's chance of being drawn, and its cases."""

    cuts: tuple[float, float]
    chances: tuple[float, float, float]
    pool: tuple[int, int, int]


class PlannedCase(Strict):
    """`content` is a hash of its pixels and boxes. `score` is the probability before any site map."""

    content: str
    score: float


class PoolSample(Strict):
    """A random part of the pool, one case for each patient, tied to no one. It becomes `monitor`'s reference."""

    score: list[float]
    unfamiliarity: list[float]
    stopped: list[bool]


class Plan(Strict):
    """`strata` is None for a plain random sample. `cases` are in the order of `to-label.csv`."""

    format: int = FORMAT
    model: str
    source: Source
    patients: int
    """In the pool, that pass the gates."""
    known_to_be_new: bool
    settings: StoredPolicySettings
    gate: Gate
    strata: Strata | None
    cases: list[PlannedCase]
    pool: PoolSample

    @property
    def name(self) -> str:
        """Each case's id begins with it. It changes with any edit."""
        return f"{'chosen' if self.strata else 'random'}-{content_key(self.model_dump(mode='json'))[:8]}"
