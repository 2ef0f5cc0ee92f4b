"""Decode a cohort once: its crops go to the cache, and what was found in its files comes back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from demur.cohorts.cohort import Cohort
from demur.files import file_digest, write_atomic
from demur.images.loading import ViewCheck, load_view
from demur.images.views import View
from demur.inference.scoring import Piece, pieces
from demur.nets.runtime import parallel_map
from demur.progress import track
from demur.schema.crop import Crop, Tiling
from demur.stats.arrays import Floats, Ints
from demur.training.cache import Cache, Records, claimed

_FACTS = TypeAdapter(list[ViewCheck])


@dataclass(frozen=True)
class Prepared:
    """A cohort with its crops. `rows` and `facts` have a list for each case, with an entry per view."""

    cohort: Cohort
    rows: list[list[int]]
    facts: list[list[ViewCheck]]
    crops: Records
    aspect: Floats

    def take(self, cases: Any) -> "Prepared":
        kept = np.arange(len(self.cohort))[cases]
        rows, facts = [self.rows[case] for case in kept], [self.facts[case] for case in kept]
        return replace(self, cohort=self.cohort.take(kept), rows=rows, facts=facts)

    @property
    def digests(self) -> list[list[str]]:
        return [[view.digest for view in views if view.digest] for views in self.facts]

    def view_rows(self, cases: Ints) -> tuple[Ints, Ints]:
        """The cache rows of these cases' views, and the case that each belongs to."""
        rows = np.array([row for case in cases for row in self.rows[case]], dtype=int)
        return rows, np.repeat(cases, [len(self.rows[case]) for case in cases]).astype(int)

    def pool(self, values: Floats, cases: Ints) -> Floats:
        """The mean over each case's views of `values`, which follow `view_rows(cases)`."""
        sizes = np.array([len(self.rows[case]) for case in cases], dtype=int)
        if len(values) == len(cases):
            return values
        sums = np.add.reduceat(values, sizes.cumsum() - sizes)
        return np.asarray(sums / sizes.reshape(-1, *[1] * (values.ndim - 1)), dtype=values.dtype)


def _content(path: Path) -> str:
    try:
        return file_digest(path)
    except (OSError, ValueError) as error:
        return f"{path}: {type(error).__name__}"


def _identity(piece: View | tuple[str, str], contents: dict[Path, str]) -> object:
    if not isinstance(piece, View):
        return piece
    return (contents[piece.path], piece.path.name, piece.frame, piece.box, piece.stated_size, piece.tile, piece.fault)


def prepare(cohort: Cohort, crops: Sequence[Crop], tiling: Tiling, cache: Cache) -> Prepared:
    """The entry is keyed on each file's content and each box, and on no label."""
    views = list(pieces(cohort.views, tiling))
    paths = list(dict.fromkeys(view.path for _, view in views if isinstance(view, View)))
    contents = dict(zip(paths, track(map(_content, paths), "Checking files", len(paths)), strict=True))
    entry = cache.entry(
        "crops", [_identity(view, contents) for _, view in views], [crop.model_dump() for crop in crops]
    )
    record = np.dtype([(f"crop{index}", np.uint8, crop.shape) for index, crop in enumerate(crops)])
    store, facts_file = Records(entry / "crops.bin", record, len(views)), entry / "facts.json"

    def load(piece: Piece) -> tuple[ViewCheck, NDArray[Any]]:
        facts, cut = (
            load_view(piece[1], crops, True) if isinstance(piece[1], View) else (ViewCheck(dict([piece[1]])), {})
        )
        return facts, np.array([tuple(cut[crop] for crop in crops)], record) if cut else np.zeros(1, record)

    def produce(found: list[ViewCheck]) -> Iterator[bytes]:
        for facts, row in track(parallel_map(load, views), "Reading images", len(views)):
            found.append(facts)
            yield row.tobytes()

    with claimed(entry):
        if not facts_file.exists() or store.done < len(views):
            found: list[ViewCheck] = []
            with store.path.open("wb") as file:
                file.writelines(produce(found))
            write_atomic(facts_file, _FACTS.dump_json(found))
    flat = _FACTS.validate_json(facts_file.read_bytes())
    rows: list[list[int]] = [[] for _ in cohort.views]
    for row, (case, _) in enumerate(views):
        rows[case].append(row)
    aspect = np.array([facts.aspect for facts in flat], dtype=np.float32)
    return Prepared(cohort, rows, [[flat[row] for row in own] for own in rows], store, aspect)
