"""A light head that finds lesions in a whole frame's tokens, its training, and its test with the boxes hidden.

Each token proposes a box, and one softmax shares a belief of 1 among the tokens and "no lesion".
Boxes here are xmin, ymin, xmax, ymax, as shares of the frame's width and height.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from demur.data.boxes import Box
from demur.data.case import ViewCheck
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.crop import VariedFrame
from demur.data.recipe import Finding
from demur.io.images.varying import window_of
from demur.io.loading import in_square_pixels
from demur.model.card import Finder
from demur.model.decide import Decisions
from demur.model.exams import joined_case
from demur.model.finder import LesionFinder, proposer
from demur.model.folder import FINDER_FILES
from demur.model.networks import Extractor
from demur.model.runtime import PLAIN, Runtime
from demur.model.scoring import ScoredCase
from demur.model.specs import FINDER_DILATIONS, FINDER_LOG_SIZE, TOKEN_STEPS, FinderSpec
from demur.progress import say, track
from demur.stats.arrays import Floats, Ints
from demur.training.crop_table import CropTable, Look, Records, TokenTable
from demur.training.crossval import CrossValidation, FittedDistance, HeldOut, cross_validate
from demur.training.freeze import FrozenFinder
from demur.training.jobs import Job, LabelledRows, MemberJob
from demur.training.members import Trainer
from demur.training.nets.devices import autocast, float_type
from demur.training.nets.heads import Trained, example_map, fit_one_cycle, initialise, step_count
from demur.training.nets.weights import Exportable
from demur.training.partitions import Partition
from demur.training.trunks import StoredTrunk
from demur.workers import one_thread

_SPREAD, _LEAST_SPREAD = 1 / 6, 0.4
"""A target's Gaussian has this share of its box's side as its SD, and at least this share of a token's."""
_IOU_WEIGHT, _L1_WEIGHT = 2.0, 1.5
_LEAST_SIDE = 1 / 32
_ENOUGH_TO_SHARE = 2500
"""Boxed cases, from which a finder can spare a second fold and box nearly as well."""
Tokens = Sequence[NDArray[np.int8]]


class FinderHead(Exportable):
    spec: FinderSpec
    centres: Tensor
    """`(tokens, 2)`: x and y, row by row."""

    def __init__(self, spec: FinderSpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self.generator = spec, torch.Generator().manual_seed(seed)
        self.reduce = nn.Linear(spec.channels, spec.width, device="meta")
        self.mix = nn.ModuleList(
            nn.Conv2d(spec.width, spec.width, 3, padding=step, dilation=step, device="meta")
            for step in FINDER_DILATIONS
        )
        self.propose = nn.Linear(spec.width, 5, device="meta")
        self.nothing = nn.Linear(spec.width, 1, device="meta")
        initialise(self, self.generator)
        # Left to learn, it would tell frames without a lesion by their scanner. Only earlier releases' finders did.
        self.nothing.weight.requires_grad_(False).zero_()
        steps = (torch.arange(spec.grid) + 0.5) / spec.grid
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1), persistent=False)

    def local(self, tokens: Tensor, step: Tensor | float = 1.0) -> Tensor:
        """What it makes of each token alone. The tokens are `tokens * step`, which may differ by channel."""
        return functional.gelu(functional.linear(tokens, self.reduce.weight * step, self.reduce.bias))

    def conclude(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """`(batch, tokens + 1)` logits, of which the last is for no lesion, and `(batch, tokens, 4)` boxes."""
        planes = local.permute(0, 3, 1, 2)
        for layer in self.mix:
            planes = planes + functional.gelu(layer(planes))
        mixed = planes.permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(mixed.device.type, enabled=False):
            mixed = mixed.float()
            score, offset, log_size = self.propose(mixed).split([1, 2, 2], dim=2)
            nothing = self.nothing(mixed.mean(dim=1))
        centre, half = self.centres + offset / 8, (log_size + FINDER_LOG_SIZE).clamp(max=0.5).exp() / 2
        return torch.cat([score[..., 0], nothing], dim=1), torch.cat([centre - half, centre + half], dim=2)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's belief, and its box inside the frame."""
        logits, boxes = self.conclude(self.local(tokens))
        return logits.softmax(dim=1)[:, :-1], boxes.clamp(0, 1)

    def example(self) -> tuple[Tensor, ...]:
        return (example_map(self.spec.grid, self.spec.channels),)


def _overlap(one: Tensor, other: Tensor) -> Tensor:
    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(dim=-1)

    shared = area(torch.maximum(one[..., :2], other[..., :2]), torch.minimum(one[..., 2:], other[..., 2:]))
    return shared / (area(one[..., :2], one[..., 2:]) + area(other[..., :2], other[..., 2:]) - shared + 1e-9)


def _targets(boxes: Tensor, centres: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """The belief that each token should hold, with no lesion last, and the box that each should propose."""
    present, boxes = boxes[..., 0].isfinite(), boxes.nan_to_num(0.5)
    middle, spread = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]) * _SPREAD
    distance = (centres - middle[:, :, None]) / spread.clamp(min=_LEAST_SPREAD / grid)[:, :, None]
    heat = (-distance.square().sum(dim=3) / 2).softmax(dim=2) * present[..., None]
    lesions = present.sum(dim=1, keepdim=True)
    belief = torch.cat([heat.sum(dim=1) / lesions.clamp(min=1), (lesions == 0).float()], dim=1)
    return belief, boxes.gather(1, heat.argmax(dim=1)[..., None].expand(-1, -1, 4))


def _box_loss(logits: Tensor, proposed: Tensor, belief: Tensor, wanted: Tensor) -> Tensor:
    """An edge's error counts as a share of its box's side, as small lesions are the ones that are boxed badly."""
    sides = (wanted[..., 2:] - wanted[..., :2]).clamp(min=_LEAST_SIDE).repeat(1, 1, 2)
    edge_error = ((proposed - wanted).abs() / sides).sum(dim=2)
    misfit = _IOU_WEIGHT * (1 - _overlap(proposed, wanted)) + _L1_WEIGHT * edge_error
    return functional.cross_entropy(logits, belief) + (belief[:, :-1] * misfit).sum(dim=1).mean()


def _background_loss(logits: Tensor, boxes: Tensor, centres: Tensor, grid: int) -> Tensor:
    """With its lesions' tokens left out, every frame is one that shows no lesion."""
    low, high = boxes[:, :, None, :2] - 0.5 / grid, boxes[:, :, None, 2:] + 0.5 / grid
    on_a_lesion = functional.pad(((centres > low) & (centres < high)).all(dim=3).any(dim=1), (0, 1))
    return -logits.masked_fill(on_a_lesion, -torch.inf).log_softmax(dim=1)[:, -1].mean()


def _in_each_look(boxes: Floats, check: ViewCheck, draws: int) -> Floats:
    """`(1 + draws, lesions, 4)`: the boxes in the frame and then in its varied copies, less those mostly cut off."""
    size, own = check.square_size or check.size, in_square_pixels(check.box or Box(0, 0, *check.size), check)
    windows = np.array([(0, 0, *size), *(window_of(own, size, draw) for draw in range(draws))]) / (size * 2)
    corner, sides = np.tile(windows[:, None, :2], 2), np.tile(windows[:, None, 2:] - windows[:, None, :2], 2)
    moved = (boxes - corner) / sides
    middle = (moved[..., :2] + moved[..., 2:]) / 2
    return np.where(((middle > 0) & (middle < 1)).all(axis=2, keepdims=True), moved.clip(0, 1), np.nan)


def _mirrored(local: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The map of tokens is mirrored, and not the picture, which would take the trunk a second pass."""
    return local.flip(2), torch.stack([1 - boxes[..., 2], boxes[..., 1], 1 - boxes[..., 0], boxes[..., 3]], dim=-1)


def fit_finder(
    spec: FinderSpec, frames: Tokens, lesions: Floats, settings: Finding, seed: int, runtime: Runtime, steps: int
) -> Trained:
    """`lesions` is `(frames, looks, boxes, 4)`, padded with NaN. Each epoch shows a frame in the next of its looks."""
    rng, head = np.random.default_rng(seed), FinderHead(spec, seed).to(runtime.device)
    head.mix.to(memory_format=torch.channels_last)
    all_boxes = torch.tensor(lesions, dtype=torch.float32, device=runtime.device)
    stored = np.empty((settings.batch, *frames[0].shape[1:]), np.int8)
    restored = torch.empty(stored.shape, dtype=float_type(runtime), device=runtime.device)

    def loss_of(batch: Ints, epoch: int) -> Tensor:
        looks = (batch + epoch) % lesions.shape[1]
        np.stack([frames[frame][look] for frame, look in zip(batch, looks, strict=True)], out=stored[: len(batch)])
        channels = torch.rand(spec.channels, generator=head.generator) >= settings.channel_dropout
        tokens, boxes = restored[: len(batch)].copy_(torch.from_numpy(stored[: len(batch)])), all_boxes[batch, looks]
        with autocast(runtime):
            local = head.local(tokens, channels.to(tokens.device) / (TOKEN_STEPS * (1 - settings.channel_dropout)))
            if rng.random() < 0.5:
                local, boxes = _mirrored(local, boxes)
            kept = torch.rand(*local.shape[:3], 1, generator=head.generator) >= settings.token_dropout
            logits, proposed = head.conclude(local * (kept / (1 - settings.token_dropout)).to(local))
        on_boxes = _box_loss(logits, proposed, *_targets(boxes, head.centres, spec.grid))
        return (on_boxes + _background_loss(logits, boxes, head.centres, spec.grid))[None]

    return fit_one_cycle([head], loss_of, len(lesions), steps, settings, rng)[0]


@dataclass(frozen=True)
class FinderJob(Job):
    """`train` has the rows of `tokens`, and `boxes` their lesions. `empty` are rows of `empty_tokens`."""

    head: FinderSpec
    tokens: Records
    boxes: Floats
    empty_tokens: Records | None
    empty: Ints
    steps: int

    @property
    def input_file(self) -> Path:
        return self.tokens.path

    def _train(self, team: Sequence[Self], runtime: Runtime) -> list[Trained]:
        sources = [(self.tokens, self.train.rows), *([(self.empty_tokens, self.empty)] if self.empty_tokens else [])]
        tables = [(records.read()["tokens"], rows) for records, rows in sources]
        tokens = [stored[row] for stored, rows in tables for row in rows]
        boxes = np.concatenate([self.boxes, np.full((len(self.empty), *self.boxes.shape[1:]), np.nan)])
        with one_thread():
            return [fit_finder(self.head, tokens, boxes, self.recipe.finder, self.seed, runtime, self.steps)]


@dataclass(frozen=True)
class FrameSet:
    """Checked cases, with the tokens of their whole frames."""

    cases: CheckedCohort
    table: CropTable
    tokens: TokenTable

    @classmethod
    def of(cls, cases: CheckedCohort, table: CropTable, extractor: Extractor) -> "FrameSet":
        copies = [Look(extractor, crop) for crop in table.crops if isinstance(crop, VariedFrame)]
        return cls(cases, table, TokenTable.of(extractor, table, cases.row, copies))

    def rows(self, cases: Ints) -> Ints:
        return self.table.rows_of(self.cases.row[cases])[0]

    def boxes(self, cases: Ints) -> tuple[Ints, Floats]:
        """The rows of these boxed cases, and `(rows, looks, lesions, 4)`: every box that any has on that picture."""
        rows = self.rows(cases)
        checks: Sequence[ViewCheck] = [self.table.checks[row] for row in rows]
        on_picture = defaultdict(set)
        for check in checks:
            on_picture[check.digest].add(tuple(np.divide(check.box or (), check.size * 2)))
        boxes = np.full((len(rows), max(map(len, on_picture.values()), default=1), 4), np.nan)
        for place, check in enumerate(checks):
            boxes[place, : len(on_picture[check.digest])] = sorted(on_picture[check.digest])
        draws = len(self.tokens.looks) - 1
        return rows, np.stack([_in_each_look(own, check, draws) for own, check in zip(boxes, checks, strict=True)])


def _sharing_folds(parts: Sequence[Partition], finders: int) -> list[list[int]]:
    """For each partition, those that share its finder, when the folds have so many. The final model's is its own."""
    *folds, final = range(len(parts))
    return [*(folds[number % finders :: finders] for number in folds), [final]]


def _in_all(parts: Sequence[Partition], numbers: Sequence[int]) -> Ints:
    """The cases that all of these partitions train on, and so that none of them tests."""
    return reduce(np.intersect1d, (parts[number].train for number in numbers))


class TrainedFinder(NamedTuple):
    """Opening one takes time, which a study whose boxes are in the cache need not spend."""

    identity: object
    open: Callable[[Runtime], LesionFinder]


@dataclass(frozen=True)
class FinderTrainer:
    """`frames` has every case, and `trainer` only those with a box. `empty` are frames without a lesion."""

    trainer: Trainer
    trunk: StoredTrunk
    frames: FrameSet
    empty: FrameSet | None

    @property
    def empty_fold(self) -> Ints:
        """From 0. A patient's frames share one."""
        if self.empty is None:
            return np.zeros(0, dtype=int)
        return np.unique(self.empty.cases.group, return_inverse=True)[1] % self.trainer.recipe.folds

    def _job(self, name: str, cases: Ints, empty_cases: Ints, steps: int) -> FinderJob:
        recipe, trunk = self.trainer.recipe, self.trunk
        rows, boxes = self.frames.boxes(cases)
        empty = self.empty.rows(empty_cases) if self.empty else empty_cases
        seen = [self.frames.table.content_of(rows, [trunk.spec.crop]), hashlib.sha256(boxes.tobytes()).hexdigest()]
        seen.append(self.empty.table.content_of(empty, [trunk.spec.crop]) if self.empty and len(empty) else "")
        settings = recipe.finder.model_dump(exclude={"min_confidence", "also_from"})
        identity = self.frames.tokens.extractor.identity
        return FinderJob(
            name=f"{name.capitalize()}, finder",
            folder=self.trainer.cache.entry("members", "finder", identity, recipe.seed, seen, settings, steps),
            recipe=recipe,
            trunk=trunk,
            seed=recipe.seed,
            train=LabelledRows(rows, np.zeros_like(rows)),
            head=FinderSpec(channels=trunk.spec.channels, grid=trunk.spec.grid, width=recipe.finder.width),
            tokens=self.frames.tokens.records,
            boxes=boxes,
            empty_tokens=self.empty.tokens.records if self.empty else None,
            empty=empty,
            steps=steps,
        )

    def _jobs(self, parts: Sequence[Partition], without_a_site: bool) -> list[FinderJob]:
        """All of a study's finders take the same steps, as the folds' boxes certify the final finder's.

        In a large cohort each pair of folds shares one. Without a site, the folds only set the thresholds that the
        site is tested with, and share two. Frames without a lesion may be that site's, so are not learned from there.
        """
        has_box, empty_fold = self.frames.cases.cohort.has_box, self.empty_fold[: 0 if without_a_site else None]
        parts = [replace(part, train=part.train[has_box[part.train]]) for part in parts]
        frames = len(self.frames.rows(parts[-1].train)) + len(empty_fold)
        steps = step_count(self.trainer.recipe.finder, parts[-1].step_share * frames)
        folds = len(parts) - 1
        finders = math.ceil(folds / 2) if folds > 3 and len(parts[-1].train) >= _ENOUGH_TO_SHARE else folds
        return [
            self._job(part.name, _in_all(parts, sharing), np.flatnonzero(~np.isin(empty_fold, sharing)), steps)
            for part, sharing in zip(parts, _sharing_folds(parts, 2 if without_a_site else finders), strict=True)
        ]

    def train(self, studies: Sequence[Sequence[Partition]]) -> list[list[FinderJob]]:
        """A finder for each partition. The first study is of every site, and each other leaves one out."""
        jobs = [self._jobs(parts, without_a_site=number > 0) for number, parts in enumerate(studies)]
        every_job = list({job.folder: job for own in jobs for job in own}.values())
        if left := [job for job in every_job if not job.is_done()]:
            say(f"The study needs {len(every_job)} finders, and the cache has {len(every_job) - len(left)} of them.")
            self.trainer.run_with(left, [own.tokens for own in (self.frames, self.empty) if own], "Training finders")
        return jobs

    def finder(self, job: FinderJob, runtime: Runtime) -> LesionFinder:
        settings, frames = self.trainer.recipe.finder, self.trainer.extractor(self.trunk, runtime)
        return LesionFinder(frames, proposer(job.head, job.head_file), settings.min_confidence, settings.also_from)

    def trained(self, job: FinderJob) -> TrainedFinder:
        identity = self.trunk.identity, job.checksums(), self.trainer.recipe.finder.model_dump()
        return TrainedFinder(identity, partial(self.finder, job))

    def _score(
        self, job: FinderJob, members: Sequence[MemberJob], cohort: Cohort, runtime: Runtime
    ) -> list[ScoredCase]:
        """By the path that `predict` takes, from the file onward."""
        trainer, finder, frames = self.trainer, self.trained(job), cohort.without_boxes().views

        def search(cases: Sequence[int]) -> Iterator[ScoredCase]:
            found = finder.open(runtime).score(trainer.scorer(members, runtime), (frames[case] for case in cases))
            return track(found, f"{job.name}, searching in {runtime.precision}", len(cases))

        found = trainer.results.of([finder.identity, trainer.identity(members, runtime)], frames, search)
        return [case.screened(trainer.recipe.expects) for case in found]

    def with_found_boxes(
        self, parts: Sequence[Partition], jobs: Sequence[FinderJob], members: Sequence[HeldOut], runtime: Runtime
    ) -> CrossValidation:
        """The study of every case with its box hidden. The gate keeps its distance, and gets a cut-off of its own."""
        cases, held_out = self.frames.cases, []
        boxed = np.flatnonzero(cases.cohort.has_box)
        for part, job, own in zip(parts, jobs, members, strict=True):
            scored = self._score(job, own.jobs, cases.cohort.take(part.test), runtime) if len(part.test) else []
            distance = FittedDistance(own.distance.familiarity, boxed[own.distance.held_out])
            held_out.append(HeldOut(part, own.jobs, distance, dict(zip(part.test.tolist(), scored, strict=True))))
        return cross_validate(cases, self.trainer.recipe, runtime, held_out)

    def decide_empty_frames(self, study: CrossValidation, jobs: Sequence[FinderJob]) -> Decisions | None:
        """Out of fold, a fold at a time. In a study of exams, each frame is taken for a whole exam."""
        if self.empty is None:
            return None
        parts = []
        for number in np.unique(self.empty_fold):
            fold, frames = study.folds[number], self.empty.cases.cohort.take(self.empty_fold == number)
            scored = self._score(jobs[number], fold.jobs, frames, self.trainer.runtime)
            if study.scope.unit != "image":
                scored = [joined_case([own], study.scope.unit, fold.distance.familiarity) for own in scored]
            fold = fold.without_inputs()
            parts.append(fold.decider.decide(fold.measure(scored)))
        return Decisions.joined(parts)

    def frozen(self, job: FinderJob) -> FrozenFinder:
        """What a model keeps of the final model's finder."""
        settings, trunk = self.trainer.recipe.finder, job.trunk
        card = Finder(
            trunk=trunk.spec,
            head=job.head,
            min_confidence=settings.min_confidence,
            also_from=settings.also_from,
            empty_frames=len(job.empty),
            probe=self.finder(job, PLAIN).probe_box().tolist(),
        )
        images = [*self.frames.cases.fingerprints, *(self.empty.cases.fingerprints if self.empty else ())]
        return FrozenFinder(card, dict(zip(FINDER_FILES, (trunk.file, job.head_file), strict=True)), images)
