"""Train each partition's finder, and score its held-out cases with their boxes hidden."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.data.case import ViewCheck
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.model.card import Finder
from demur.model.decide import Decisions
from demur.model.finder import LesionFinder, proposer
from demur.model.folder import FINDER_FILES
from demur.model.networks import Extractor
from demur.model.runtime import PLAIN, Runtime
from demur.model.scoring import ScoredCase
from demur.model.specs import FinderSpec
from demur.progress import say, track
from demur.stats.arrays import Floats, Ints
from demur.training.crop_table import CropTable, Records, TokenTable
from demur.training.crossval import CrossValidation, FittedDistance, HeldOut, cross_validate
from demur.training.freeze import FrozenFinder
from demur.training.jobs import Job, LabelledRows, MemberJob
from demur.training.members import Trainer
from demur.training.nets.finder import fit_finder
from demur.training.nets.fitting import Trained
from demur.training.partitions import Partition
from demur.training.trunks import StoredTrunk
from demur.workers import one_thread


@dataclass(frozen=True)
class FinderJob(Job):
    """`train` has the rows of `tokens`, and `boxes` their lesions. `empty` are rows of `empty_tokens`."""

    head: FinderSpec
    tokens: Records
    boxes: Floats
    empty_tokens: Records | None
    empty: Ints
    steps_like: int
    """It takes as many optimiser steps as so many frames would."""

    @property
    def input_file(self) -> Path:
        return self.tokens.path

    def _train(self, runtime: Runtime) -> Trained:
        sources = [(self.tokens, self.train.rows), *([(self.empty_tokens, self.empty)] if self.empty_tokens else [])]
        tables = [(records.read()["tokens"], rows) for records, rows in sources]
        tokens = [stored[row, 0] for stored, rows in tables for row in rows]
        boxes = np.concatenate([self.boxes, np.full((len(self.empty), *self.boxes.shape[1:]), np.nan)])
        with one_thread():
            return fit_finder(self.head, tokens, boxes, self.recipe.finder, self.seed, runtime, self.steps_like)


@dataclass(frozen=True)
class FrameSet:
    """Checked cases, with the tokens of their whole frames."""

    cases: CheckedCohort
    table: CropTable
    tokens: TokenTable

    @classmethod
    def of(cls, cases: CheckedCohort, table: CropTable, extractor: Extractor) -> "FrameSet":
        return cls(cases, table, TokenTable.of(extractor, table, cases.row))

    def rows(self, cases: Ints) -> Ints:
        return self.table.rows_of(self.cases.row[cases])[0]

    def boxes(self, cases: Ints) -> tuple[Ints, Floats]:
        """The rows of these boxed cases, and `(rows, lesions, 4)`: every box that any of them has on that picture."""
        rows = self.rows(cases)
        checks: Sequence[ViewCheck] = [self.table.checks[row] for row in rows]
        on_picture = defaultdict(set)
        for check in checks:
            on_picture[check.digest].add(tuple(np.divide(check.box or (), check.size * 2)))
        boxes = np.full((len(rows), max(map(len, on_picture.values()), default=1), 4), np.nan)
        for place, check in enumerate(checks):
            boxes[place, : len(on_picture[check.digest])] = sorted(on_picture[check.digest])
        return rows, boxes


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

    def _job(self, part: Partition, empty_cases: Ints) -> FinderJob:
        recipe, trunk = self.trainer.recipe, self.trunk
        rows, boxes = self.frames.boxes(part.train[self.frames.cases.cohort.has_box[part.train]])
        empty = self.empty.rows(empty_cases) if self.empty else empty_cases
        seen = [self.frames.table.content_of(rows, [trunk.spec.crop]), hashlib.sha256(boxes.tobytes()).hexdigest()]
        seen.append(self.empty.table.content_of(empty, [trunk.spec.crop]) if self.empty else "")
        settings = recipe.finder.model_dump(exclude={"min_confidence", "also_from"})
        identity, steps_like = self.frames.tokens.extractor.identity, round(part.step_share * (len(rows) + len(empty)))
        return FinderJob(
            name=f"{part.name.capitalize()}, finder",
            folder=self.trainer.cache.entry("members", "finder", identity, recipe.seed, seen, settings, steps_like),
            recipe=recipe,
            trunk=trunk,
            seed=recipe.seed,
            train=LabelledRows(rows, np.zeros_like(rows)),
            head=FinderSpec(channels=trunk.spec.channels, grid=trunk.spec.grid, width=recipe.finder.width),
            tokens=self.frames.tokens.records,
            boxes=boxes,
            empty_tokens=self.empty.tokens.records if self.empty else None,
            empty=empty,
            steps_like=steps_like,
        )

    def train(self, studies: Sequence[Sequence[Partition]]) -> list[list[FinderJob]]:
        """A finder for each partition. Only the first study holds frames without a lesion out: they have no site."""
        jobs = [
            [
                self._job(part, np.flatnonzero((self.empty_fold != fold) | (study > 0)))
                for fold, part in enumerate(parts)
            ]
            for study, parts in enumerate(studies)
        ]
        every_job = [job for own in jobs for job in own]
        if left := [job for job in every_job if not job.is_done()]:
            say(f"Training {len(left)} of {len(every_job)} finders. They take longer than the members did.")
            self.trainer.run_with(left, [own.tokens for own in (self.frames, self.empty) if own], "Training finders")
        return jobs

    def _finder(self, job: FinderJob, runtime: Runtime) -> LesionFinder:
        settings, extractor = self.trainer.recipe.finder, self.frames.tokens.extractor
        if runtime != extractor.runtime:
            extractor = Extractor(self.trunk.frozen(runtime), self.trunk.digest, 1, runtime, self.trainer.cache)
        head = proposer(job.head, job.head_file)
        return LesionFinder(extractor, head, settings.min_confidence, settings.also_from)

    def _score(
        self, job: FinderJob, members: Sequence[MemberJob], cohort: Cohort, runtime: Runtime
    ) -> list[ScoredCase]:
        """By the path that `predict` takes, from the file onward."""
        found = self._finder(job, runtime).score(self.trainer.scorer(members, runtime), cohort.without_boxes().views)
        return list(track(found, f"{job.name}, searching in {runtime.precision}", len(cohort)))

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
        """Out of fold, a fold at a time."""
        if self.empty is None:
            return None
        parts = []
        for number in np.unique(self.empty_fold):
            fold, frames = study.folds[number], self.empty.cases.cohort.take(self.empty_fold == number)
            scored = self._score(jobs[number], fold.jobs, frames, self.trainer.runtime)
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
            probe=self._finder(job, PLAIN).probe_box().tolist(),
        )
        images = [*self.frames.cases.fingerprints, *(self.empty.cases.fingerprints if self.empty else ())]
        return FrozenFinder(card, dict(zip(FINDER_FILES, (trunk.file, job.head_file), strict=True)), images)
