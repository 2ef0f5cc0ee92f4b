"""Score slides as bags of tiles: one vector for each tile, and members that each give the whole bag its logits.

The constants here are part of what a slide's certificate covers, so they must never change.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import scipy

from demur.data.bags import Bag, Encoder, Layout
from demur.data.boxes import Box
from demur.data.case import CaseCheck, View, ViewCheck, image_cases
from demur.data.checked import nothing_usable
from demur.data.cohort import Cohort, Problem
from demur.data.crop import Tiling
from demur.errors import InputError, option
from demur.files import file_digest
from demur.io import slides
from demur.io.bags import read_bag
from demur.io.formats import is_bag
from demur.io.images.crops import cut
from demur.io.images.pixels import Pixels
from demur.io.loading import load_view
from demur.model.cache import Cache, cache_key, read_sealed, write_sealed
from demur.model.card import Unit
from demur.model.networks import Extractor
from demur.model.pooling import BagHead, highest
from demur.model.scoring import Instance, ScoredCase, TileMap, batched
from demur.stats.arrays import Floats
from demur.stats.familiarity import Familiarity
from demur.workers import parallel_map

_GATED_QUANTILE = 0.98
"""A slide is as unfamiliar as its tile at this rank, so that a few folds or bubbles do not stop it."""
_MOST_SET_ASIDE = 0.5
_FILES_POLLED = 25


class ReadBag(NamedTuple):
    """`bag` is None if the view can't be used, and its check then says why."""

    view: View
    check: ViewCheck
    bag: Bag | None


def _check_of(bag: Bag, name: str) -> ViewCheck:
    set_aside = bag.layout.set_aside if bag.layout else {}
    scored, (blurred, marked) = len(bag.vectors), (len(set_aside.get(own, ())) for own in slides.TILE_FAULTS)
    check, every = ViewCheck(tiles=(scored, blurred, marked)), scored + blurred + marked
    detail = f"Of the {every} tissue tiles of {name}, {blurred} are blurred and {marked} are marked with pen."
    if not every:
        check.problems["blank"] = f"The slide {name} has no tissue."
    elif blurred + marked > _MOST_SET_ASIDE * every:
        check.problems["unreadable"] = f"{detail} That leaves too few. Scan it again."
    elif blurred + marked:
        check.problems["tiles_set_aside"] = detail
    return check


def check_bag_file(view: View) -> ReadBag:
    """A file of features. Its digest is of its vectors, whatever their order, their precision and the file's format."""
    if view.on_disk and not view.path.is_file():
        return ReadBag(view, ViewCheck({"missing_file": f"There is no file {view.path}."}), None)
    try:
        bag = read_bag(view)
    except InputError as error:
        return ReadBag(view, ViewCheck({"unreadable": str(error)}), None)
    with np.errstate(over="ignore"):
        sums = bag.vectors.astype(np.float16).view(np.uint16).sum(axis=0, dtype=np.uint64)
    digest = hashlib.sha256(sums.data).hexdigest()[:20]
    return ReadBag(view, replace(_check_of(bag, view.path.name), digest=digest), bag)


def commonest_encoder(cohort: Cohort) -> Encoder | None:
    """Of a cohort's files of features. None unless most of its files are such."""
    views = [view for own in cohort.views for view in own]
    if 2 * len(files := [view for view in views if is_bag(view.path)]) <= len(views):
        return None
    ordered = sorted(files, key=lambda view: view.path)
    polled = [check_bag_file(view) for view in ordered[:: max(len(files) // _FILES_POLLED, 1)]]
    stated = Counter(own.bag.encoder.model_dump_json() for own in polled if own.bag)
    if not stated:
        faults = [Problem("", *fault) for own in polled for fault in own.check.problems.items()]
        raise nothing_usable(cohort.name, faults)
    encoders = [Encoder.model_validate_json(text) for text, _ in stated.most_common()]
    alike = [own for own in encoders if own.takes(encoders[0])]
    return max(alike, key=lambda own: (bool(own.name), bool(own.tile_microns)))


@dataclass(frozen=True)
class BagReader:
    """It takes files of features if there is no `extractor`, and else slides, or pictures that are a tile each."""

    encoder: Encoder
    extractor: Extractor | None
    tiling: Tiling
    cache: Cache | None = None

    def _vectors(self, crops: Sequence[Pixels]) -> Floats:
        """The mean of each crop's tokens."""
        assert self.extractor is not None
        tokens = self.extractor(crops) if crops else []
        means = [own.mean(axis=(0, 1, 2), dtype=np.float32) for own in tokens]
        return np.array(means, np.float32).reshape(-1, self.encoder.width)

    def _encode_tiles(self, views: Sequence[View]) -> tuple[list[str], Floats]:
        """Each tile's fault, and the vectors of those that have none."""
        assert self.extractor is not None
        pictures = [slides.read_tile(view.path, view.tile) for view in views if view.tile]
        faults = list(map(slides.tile_fault, pictures))
        sound = (own for own, fault in zip(pictures, faults, strict=True) if not fault)
        return faults, self._vectors([cut(own, Box(0, 0, *own.size), self.extractor.trunk.spec.crop) for own in sound])

    def _encode_slide(self, view: View, on_workers: bool) -> dict[str, Floats]:
        assert self.extractor is not None
        views = list(slides.tile_views(view, self.tiling))
        batches = list(batched(views, self.extractor.runtime.batch))
        encoded = parallel_map(self._encode_tiles, batches) if on_workers else map(self._encode_tiles, batches)
        parts = list(encoded)
        fault = np.array([own for faults, _ in parts for own in faults], dtype=object)
        corners = np.array([own.tile[:2] for own in views if own.tile], np.float32).reshape(-1, 2)
        vectors = np.concatenate([self._vectors([]), *(own for _, own in parts)])
        return {"vectors": vectors, **{name or "corners": corners[fault == name] for name in ("", *slides.TILE_FAULTS)}}

    def _slide(self, view: View, on_workers: bool) -> ReadBag:
        """The cache keeps one entry for a slide."""
        assert self.extractor is not None
        digest, side = file_digest(view.path)[:20], slides.tile_side(view, self.tiling)
        how = self.extractor.identity, self.extractor.trunk.spec.crop.model_dump(), self.tiling.model_dump()
        file = self.cache and self.cache.feature_file(cache_key(digest, side, view.box, *how))
        if file and (stored := read_sealed(file)):
            arrays = safetensors.numpy.load(bytes(stored))
            file.touch()
        else:
            arrays = self._encode_slide(view, on_workers)
            if file:
                write_sealed(file, safetensors.numpy.save(arrays))
        layout = Layout(arrays["corners"], side, True, {name: arrays[name] for name in slides.TILE_FAULTS})
        bag = Bag(arrays["vectors"], self.encoder, layout)
        check = replace(_check_of(bag, view.path.name), file_digest=digest, digest=cache_key(digest, view.box))
        return ReadBag(view, check, bag if check.usable else None)

    def _picture(self, view: View) -> ReadBag:
        assert self.extractor is not None
        check, crops = load_view(view, [self.extractor.trunk.spec.crop], digest=True)
        if not crops:
            return ReadBag(view, check, None)
        bag = Bag(self._vectors(list(crops.values())), self.encoder, None)
        return ReadBag(view, replace(check, tiles=(1, 0, 0)), bag)

    def _read(self, view: View, on_workers: bool) -> ReadBag:
        name = view.path.name
        if self.extractor is None:
            if not is_bag(view.path) and (view.path.exists() or not view.on_disk):
                raise InputError(f"{name} is no file of features. This model takes those, with {self.encoder}.")
            read = check_bag_file(view)
            if read.bag and not self.encoder.takes(read.bag.encoder):
                raise InputError(f"{name} has {read.bag.encoder}, and this model takes {self.encoder}.")
            return read
        if not (view.on_disk and slides.is_slide(view.path)):
            return self._picture(view)
        if not self.encoder.tile_microns:
            raise slides.SlideSetupError(
                f"This model learned from tiles of unknown scale, so it can't tile {name} as they were. Train it with "
                f"{option('overrides', {'slides.mpp': 'MICRONS', 'slides.tile': 'PIXELS'})}."
            )
        return self._slide(view, on_workers)

    def __call__(self, view: View, on_workers: bool = True) -> ReadBag:
        if view.fault:
            return ReadBag(view, ViewCheck({"bad_annotation": view.fault}), None)
        try:
            return self._read(view, on_workers)
        except InputError as error:
            return ReadBag(view, ViewCheck({"unreadable": str(error)}), None)


class _Summary(NamedTuple):
    """All that the members and the gate need of one bag, so that a patient's bags need not be in memory together."""

    tiles: int
    mean: Floats
    highest: Floats
    """`(top tiles, members, classes)`"""
    strangest: Floats
    tile_map: TileMap | None


class _Seen(NamedTuple):
    view: View
    check: ViewCheck
    summary: _Summary | None


def strangest_tile(vectors: Floats, familiarity: Familiarity) -> Floats:
    """The vector by which the gate judges a bag."""
    return np.array(vectors[familiarity.order(vectors)[int(_GATED_QUANTILE * len(vectors))]])


@dataclass(frozen=True)
class BagScorer:
    """`positive` are class numbers."""

    heads: Sequence[BagHead]
    familiarity: Familiarity
    positive: Sequence[int]

    @classmethod
    def load(cls, files: Sequence[Path], familiarity: Familiarity, positive: Sequence[int]) -> "BagScorer":
        return cls(list(map(BagHead.load, files)), familiarity, positive)

    def _log_odds(self, logits: Floats) -> Floats:
        """Of the positive classes, from `(..., classes)` logits."""
        is_positive, total = (
            np.isin(np.arange(logits.shape[-1]), self.positive),
            partial(scipy.special.logsumexp, axis=-1),
        )
        return np.asarray(total(logits[..., is_positive]) - total(logits[..., ~is_positive]))

    def _look(self, read: ReadBag) -> _Seen:
        if read.bag is None:
            return _Seen(read.view, read.check, None)
        (vectors, _, layout), tile_map = read.bag, None
        mean = vectors.mean(axis=0, dtype=float)
        if layout:
            each = np.mean([head.tile_logits(vectors, mean) for head in self.heads], axis=0)
            tile_map = TileMap(replace(read.view, content=None), layout, self._log_odds(each).astype(np.float32))
        tops = np.stack([highest(vectors @ head.of_tiles) for head in self.heads], axis=1)
        summary = _Summary(len(vectors), mean, tops, strangest_tile(vectors, self.familiarity), tile_map)
        return _Seen(read.view, read.check, summary)

    def _pooled(self, seen: Sequence[_Seen], unit: Unit) -> ScoredCase:
        """One bag of all their tiles. It stands for nothing if any can't be read."""
        check = CaseCheck(tuple(own.check for own in seen))
        summaries = [own.summary for own in seen if own.summary]
        case = partial(ScoredCase, check, joined_as=unit, values=seen[0].view.values)
        if check.status:
            width, classes = self.heads[0].of_tiles.shape
            return case([Instance(None, np.full((len(self.heads), classes), np.nan))], np.full((1, width), np.nan))
        mean = np.average([own.mean for own in summaries], axis=0, weights=[own.tiles for own in summaries])
        tops = highest(np.concatenate([own.highest for own in summaries])).mean(axis=0)
        logits = np.stack([head.logits(mean, top) for head, top in zip(self.heads, tops, strict=True)])
        strangest = np.stack([own.strangest for own in summaries])
        return case(
            [Instance(seen[0].view, logits, check=seen[0].check)],
            strangest[[self.familiarity.distance(strangest).argmax()]],
            tile_maps=[own.tile_map for own in summaries if own.tile_map],
        )

    def _file_case(self, seen: Sequence[_Seen]) -> ScoredCase:
        """A lone picture is an image, and no slide."""
        return self._pooled(seen, "image" if len(seen) == 1 and any(seen[0].check.size) else "slide")

    def score(self, bags: Iterable[ReadBag]) -> ScoredCase:
        """One case, from the bags of all its views. An exam or a patient can do without a blank slide."""
        seen = list(map(self._look, bags))
        if not (first := seen[0].view.part):
            return self._file_case(seen)
        of_part = {
            part: [own for own in seen if own.view.part == part] for part in image_cases(own.view for own in seen)
        }
        parts = list(map(self._file_case, of_part.values()))
        whole = self._pooled([own for own in seen if "blank" not in own.check.problems] or seen, first.of)
        if not whole.check.status:
            risks = np.nan_to_num([self._log_odds(own.instances[0].logits.mean(axis=0)) for own in parts], nan=-np.inf)
            deciding = parts[int(risks.argmax())].instances[0]
            whole = replace(whole, instances=[deciding._replace(logits=whole.instances[0].logits)])
        return replace(whole, parts=[replace(own, tile_maps=()) for own in parts])
