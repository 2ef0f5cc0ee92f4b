"""Train each partition's finder, and give found boxes a calibration, a gate and thresholds of their own."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.data.case import CaseCheck, ViewCheck
from demur.data.checked import CheckedCohort
from demur.errors import InputError
from demur.model.decisions import Decisions, Measured
from demur.model.doubt import fit_fallback, with_doubt
from demur.model.extraction import Extractor
from demur.model.finder import FoundScore, LesionFinder, score_frames
from demur.model.found import Risk, lesion_distances, measure_found
from demur.model.networks import Proposer
from demur.model.runtime import Runtime
from demur.model.specs import FinderSpec
from demur.progress import say, track
from demur.stats.arrays import Floats, Ints
from demur.stats.calibration import fit_members
from demur.stats.familiarity import cutoff
from demur.training.crop_table import CropTable, Records
from demur.training.crossval import Fitted, FittedGate, fit_thresholds
from demur.training.jobs import Job, LabelledRows
from demur.training.members import Trainer
from demur.training.nets.finder import Frames, fit_finder
from demur.training.nets.fitting import Trained
from demur.training.partitions import Partition
from demur.training.tokens import TokenTable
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

    @property
    def input_file(self) -> Path:
        return self.tokens.path

    @property
    def images_shown(self) -> int:
        settings = self.recipe.finder
        return max((len(self.boxes) + len(self.empty)) * settings.epochs, settings.min_steps * settings.batch)

    def _train(self, runtime: Runtime) -> Trained:
        sources = [(self.tokens, self.train.rows), *([(self.empty_tokens, self.empty)] if self.empty_tokens else [])]
        tables = [(records.read()["tokens"], rows) for records, rows in sources]
        tokens = [stored[row, 0] for stored, rows in tables for row in rows]
        boxes = np.concatenate([self.boxes, np.full((len(self.empty), *self.boxes.shape[1:]), np.nan)])
        with one_thread():
            return fit_finder(self.head, Frames(tokens, boxes), self.recipe.finder, self.seed, runtime)


@dataclass(frozen=True)
class FoundStudy:
    """Each partition's finder, and its members as they are fitted to found boxes. The final model's come last."""

    jobs: list[FinderJob]
    fitted: list[Fitted]
    risks: list[Risk]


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
        identity = self.frames.tokens.extractor.identity
        return FinderJob(
            name=f"{part.name.capitalize()}, finder",
            folder=self.trainer.cache.entry("members", "finder", identity, recipe.seed, seen, settings),
            recipe=recipe,
            trunk=trunk,
            seed=recipe.seed,
            train=LabelledRows(rows, np.zeros_like(rows)),
            head=FinderSpec(channels=trunk.spec.channels, grid=trunk.spec.grid, width=recipe.finder.width),
            tokens=self.frames.tokens.records,
            boxes=boxes,
            empty_tokens=self.empty.tokens.records if self.empty else None,
            empty=empty,
        )

    def _score(self, job: FinderJob, given: Fitted, frames: FrameSet, cases: Ints) -> list[FoundScore]:
        """By the path that `predict` takes, from the file onward."""
        settings, extractor = self.trainer.recipe.finder, self.frames.tokens.extractor
        head = Proposer(job.head, job.head_file)
        finder = LesionFinder(extractor, head, settings.min_confidence, settings.also_from)
        views = frames.cases.cohort.take(cases).without_boxes().views
        found = score_frames(finder, self.trainer.scorer(given.jobs), views)
        return list(track(found, f"Finding lesions, {given.part.name}", len(views)))

    def _gate(self, given: Fitted, scores: Sequence[FoundScore]) -> tuple[FittedGate, list[Floats]]:
        """The same distance, with a cut-off from the found boxes of the cases that were held out of it."""
        distances = lesion_distances(scores, given.gate.familiarity)
        farthest = np.array([own.max() if len(own) else np.nan for own in distances])
        held_out = np.flatnonzero(self.frames.cases.cohort.has_box)[given.gate.held_out]
        boxed = [case for case in held_out if scores[case].confident]
        limit = cutoff(farthest[boxed], self.trainer.recipe.policy.familiar_share) if boxed else given.gate.cutoff
        return FittedGate(given.gate.familiarity, limit, held_out[np.isfinite(farthest[held_out])], farthest), distances

    def _risk(self, best: Measured, development: Ints) -> Risk:
        """Fitted to the most confident lesion of each frame that has one."""
        cases, recipe = self.frames.cases, self.trainer.recipe
        boxed = development[~best.no_box[development]]
        if len(np.unique(cases.label[boxed])) < 2:
            raise InputError(
                "The finder is sure of too few boxes to set thresholds on. Give it more boxed cases, or lower "
                "--set finder.min_confidence."
            )
        logits, classes = best.logits[boxed], cases.class_index[boxed]
        confidence = np.array([placement.confidence for placement in best.placement[boxed]])
        fallback = fit_fallback(logits, confidence, classes)
        weighed = with_doubt(logits, confidence[:, None, None], fallback)
        return Risk(fit_members(weighed, classes, recipe.calibration, recipe.passes), cases.positive_indices, fallback)

    def _fit(self, parts: Sequence[Partition], given: Sequence[Fitted], jobs: Sequence[FinderJob]) -> FoundStudy:
        """As for given boxes, each partition takes its statistics from the other folds' out-of-fold cases."""
        cases, recipe = self.frames.cases, self.trainer.recipe
        untested = FoundScore(*self.trainer.scorer(given[0].jobs).unscored(), CaseCheck(()), {})
        scores, tested_by = [untested] * len(cases), np.zeros(len(cases), dtype=int)
        for number, (part, own, job) in enumerate(zip(parts, given, jobs, strict=True)):
            tested_by[part.test] = number
            for case, score in zip(part.test, self._score(job, own, self.frames, part.test), strict=True):
                scores[case] = score
        gates, distances = zip(*(self._gate(own, scores) for own in given), strict=True)
        relative = [distances[fold][case] / gates[fold].cutoff for case, fold in enumerate(tested_by)]
        best, fitted = measure_found(scores, relative, None), []
        risks = [self._risk(best, part.development) for part in parts]
        for part, own, gate, own_distances, risk in zip(parts, given, gates, distances, risks, strict=True):
            riskiest = measure_found(scores, relative, risk)
            decider, basis = fit_thresholds(cases, recipe, list(risk.scalings), part.development, riskiest, gate)
            fitted.append(Fitted(part, own.jobs, gate, decider, basis, measure_found(scores, own_distances, risk)))
        return FoundStudy(list(jobs), fitted, risks)

    def fit_studies(
        self, studies: Sequence[Sequence[Partition]], given: Sequence[Sequence[Fitted]]
    ) -> list[FoundStudy]:
        """Only the first study holds frames without a lesion out, as they belong to no site."""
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
        return [self._fit(parts, members, own) for parts, members, own in zip(studies, given, jobs, strict=True)]

    def decide_empty_frames(self, study: FoundStudy) -> Decisions | None:
        """Out of fold, and in their key order."""
        if self.empty is None:
            return None
        parts, order = [], np.argsort(np.argsort(self.empty_fold, kind="stable"))
        for fold in np.unique(self.empty_fold):
            own = study.fitted[fold]
            scores = self._score(study.jobs[fold], own, self.empty, np.flatnonzero(self.empty_fold == fold))
            distances = lesion_distances(scores, own.gate.familiarity)
            parts.append(own.decider.decide(measure_found(scores, distances, study.risks[fold])))
        return Decisions.joined(parts)[order]
