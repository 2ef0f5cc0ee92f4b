"""Training for exams: the networks learn from images, and the certificates are set on whole exams."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from demur.data.case import CaseCheck, View, image_cases
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.patients import Patients
from demur.model.card import ModelCard
from demur.model.explain import Explainer
from demur.model.finder import LesionFinder
from demur.model.predictor import Predictor
from demur.model.runtime import Runtime
from demur.model.scoring import ScoredCase, Scorer
from demur.progress import track
from demur.stats.arrays import Bools, Ints
from demur.training.crossval import CrossValidation, Fitted, FittedDistance, HeldOut, OutOfFold, cross_validate
from demur.training.finder import TrainedFinder
from demur.training.freeze import inputs_of, network_of
from demur.training.members import Trainer
from demur.training.partitions import Partition


def _predictor(trainer: Trainer, members: HeldOut, finder: LesionFinder | None, runtime: Runtime) -> Predictor:
    """A partition's networks as a model that can score, and has no certificate to decide by."""
    network, card = network_of(members.jobs), ModelCard.model_construct(inputs=inputs_of(trainer))  # type: ignore[call-arg]
    if trainer.recipe.method == "heads":
        scorer = trainer.scorer(members.jobs, runtime)
    else:
        scorer = Scorer.of(network, [""] * len(network.trunks), runtime)
    explainer, familiarity = Explainer(network, runtime, []), members.distance.familiarity
    return Predictor(Path(), "", card, explainer, familiarity, scorer, finder, (), trainer.cropped)


def _scored(
    trainer: Trainer, members: HeldOut, finder: TrainedFinder | None, runtime: Runtime, exams: Sequence[Sequence[View]]
) -> list[ScoredCase]:
    """How an exam's images are joined depends on the gate's distance, as well as on the networks."""

    def score(missing: Sequence[int]) -> Iterator[ScoredCase]:
        predictor = _predictor(trainer, members, finder.open(runtime) if finder else None, runtime)
        doing = f"{members.part.name.capitalize()}, {'searching' if finder else 'scoring'} in {runtime.precision}"
        return track(predictor.score(exams[exam] for exam in missing), doing, len(missing))

    gate = members.distance.familiarity
    networks = trainer.identity(members.jobs, runtime), finder and finder.identity
    distance = hashlib.sha256(gate.mean.tobytes() + gate.whitening.tobytes()).hexdigest()
    return trainer.results.of([networks, distance, inputs_of(trainer).model_dump(), trainer.cropped], exams, score)


@dataclass(frozen=True)
class TrainingExams:
    """Exams or patients in key order, and their image cases in the order in which they are scored."""

    cases: CheckedCohort
    images: CheckedCohort
    exam_of: Ints
    """Each image's place in `cases`."""
    teaches: Bools
    """Which images the networks learn from."""

    @classmethod
    def of(cls, cases: CheckedCohort, read: Cohort, checks: Sequence[CaseCheck], teaches: Bools) -> "TrainingExams":
        """`checks` and `teaches` are of the images as they were `read`. One with no label takes its exam's."""
        row_of = {name: row for row, name in enumerate(read.cases.id)}
        pairs = [(row_of[own.id], exam) for exam, views in enumerate(cases.cohort.views) for own in image_cases(views)]
        rows, exam_of = np.array(pairs).T
        cohort, inherited = read.take(rows), cases.cohort.cases.iloc[exam_of].reset_index(drop=True)
        label = cohort.cases.label.where(cohort.cases.label != "", inherited.label)
        cohort = replace(cohort, cases=cohort.cases.assign(label=label, site=inherited.site))
        patients = Patients.of(cases.group[exam_of], cases.patients.unattributed[exam_of])
        images = CheckedCohort(cohort, rows, [checks[row] for row in rows], patients, cases.outcome)
        return cls(cases, images, exam_of, teaches[rows])

    def take(self, kept: Bools) -> "TrainingExams":
        images, number = kept[self.exam_of], np.cumsum(kept) - 1
        return TrainingExams(
            self.cases.take(kept), self.images.take(images), number[self.exam_of[images]], self.teaches[images]
        )

    def _of_images(self, part: Partition) -> Partition:
        subsets = part.train, part.stop, part.calibrate, part.test
        train, stop, calibrate, test = (np.flatnonzero(np.isin(self.exam_of, exams)) for exams in subsets)
        return replace(part, train=train, stop=stop, calibrate=calibrate, test=test)

    def for_networks(self, part: Partition) -> Partition:
        """A partition of exams as one of the images that teach."""
        return self._of_images(part).among(self.teaches)

    def cross_validate(
        self,
        trainer: Trainer,
        parts: Sequence[Partition],
        members: Sequence[HeldOut],
        runtime: Runtime,
        finders: Sequence[TrainedFinder] = (),
    ) -> CrossValidation:
        """The study of these exams as `predict` would score them. With `finders`, every box is hidden."""
        cohort, held_out = self.cases.cohort.without_boxes() if finders else self.cases.cohort, []
        for part, own, finder in zip_longest(parts, members, finders):
            exams = part.held_out.tolist()
            scored = _scored(trainer, own, finder, runtime, [cohort.views[exam] for exam in exams])
            scores = dict(zip(exams, scored, strict=True))
            gate = np.unique(self.exam_of[self.teaches][own.distance.held_out])
            held_out.append(HeldOut(part, own.jobs, FittedDistance(own.distance.familiarity, gate), scores))
        taught = dict(zip(trainer.cases.cohort.cases.id, trainer.cases.class_index.tolist(), strict=True))
        return cross_validate(self.cases, trainer.recipe, runtime, held_out, taught)

    def by_image(self, fold: Fitted, only_teaching: bool) -> Fitted:
        """The same fold, testing its exams' images. They get probabilities and boxes, but no tiers."""
        part = self._of_images(fold.part)
        scored = (image for exam in np.sort(fold.part.test) for image in fold.scores[exam].parts)
        scores = dict(zip(part.test.tolist(), scored, strict=True))
        test = part.test[self.teaches[part.test]] if only_teaching else part.test
        return replace(fold, part=replace(part, test=test), scores=scores)

    def images_tested(self, folds: Sequence[Fitted], only_teaching: bool = False) -> OutOfFold:
        by_image = [self.by_image(fold, only_teaching) for fold in folds]
        return OutOfFold.of(self.images, [fold for fold in by_image if len(fold.part.test)])
