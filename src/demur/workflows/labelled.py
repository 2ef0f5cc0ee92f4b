"""A model's predictions on a labelled cohort: the first step of `evaluate` and of `adapt`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from demur.cohorts.cohort import Cohort, Problem
from demur.cohorts.labels import class_names, listed, outcomes, positive_classes
from demur.cohorts.problems import missing_labels, refuse
from demur.cohorts.splits import patient_groups
from demur.errors import InputError
from demur.findings.cases import Finding, Triaged
from demur.findings.performance import class_table
from demur.images.loading import UNUSABLE
from demur.inference.model import Predictor
from demur.progress import Notices
from demur.schema.model import ModelCard
from demur.stats.arrays import Bools, Ints


@dataclass(frozen=True)
class Labelled:
    cohort: Cohort
    table: pd.DataFrame
    group: Ints
    digests: list[list[str]]
    positive: list[str]
    left_out: list[Problem]

    def take(self, rows: Any) -> "Labelled":
        kept = np.arange(len(self.table))[rows]
        table, digests = self.table.iloc[kept].reset_index(drop=True), [self.digests[row] for row in kept]
        return replace(self, cohort=self.cohort.take(kept), table=table, group=self.group[kept], digests=digests)

    def seen_in(self, known: list[str]) -> Bools:
        """Which cases have an image whose hash is among `known`."""
        hashes = set(known)
        return np.array([not hashes.isdisjoint(own) for own in self.digests], dtype=bool)

    @property
    def judged(self) -> Triaged:
        return Triaged.of(self.table, self.group)

    @property
    def description(self) -> Finding:
        classes = class_table(self.cohort.cases.label.tolist(), self.group)
        return {"cohort": self.cohort.name, "classes": classes, "positive": self.positive, "left_out": self.left_out}


def _outcome(cohort: Cohort, card: ModelCard, positive: list[str], notices: Notices) -> dict[str, bool]:
    classes = class_names(cohort.cases.label)
    known = outcomes(classes, card.classes, card.positive)
    if positive:
        named = {name: name in positive_classes(classes, positive) for name in classes}
        if flipped := [name for name in known if known[name] != named[name]]:
            notices.add(
                f"--positive counts {listed(flipped)} the other way round from the model, whose positive class is "
                f"{listed(card.positive)}."
            )
        return named
    if unknown := [name for name in classes if name not in known]:
        raise InputError(
            f"The model has no class {listed(unknown)}; its classes are {listed(card.classes)}. Rename them with "
            "--label-map OLD=NEW, or name this cohort's positive classes with --positive."
        )
    return known


def keep_labelled(cohort: Cohort, skip_bad: bool, notices: Notices) -> tuple[Cohort, list[Problem]]:
    unlabelled = (cohort.cases.label == "").to_numpy()
    if unlabelled.all():
        raise InputError(
            f"{cohort.name} has no labels. Name their column with --column label=NAME, or use demur "
            "monitor, which needs none."
        )
    if not skip_bad:
        refuse(missing_labels(cohort))
    left_out = [
        Problem(case.id, "missing_label", f"{case.image} has no usable label.")
        for case in cohort.cases[unlabelled].itertuples()
    ]
    if left_out:
        notices.add(f"{len(left_out)} cases have no label and are left out. The report lists them.")
    return cohort.take(~unlabelled), left_out


def predict_labelled(
    predictor: Predictor, cohort: Cohort, left_out: list[Problem], positive: list[str], notices: Notices
) -> Labelled:
    outcome = _outcome(cohort, predictor.card, positive, notices)
    predicted = predictor.run(cohort, outcome, notices, digests=True)
    if unnamed := int((cohort.cases.patient == "").sum()):
        notices.add(
            f"{unnamed} cases name no patient, so each counts as its own. If some share one, the intervals "
            "are too narrow."
        )
    group = patient_groups(cohort.cases.patient.tolist(), predicted.digests)
    unscored = [problem for problem in predicted.problems if problem.problem in UNUSABLE]
    return Labelled(
        cohort,
        predicted.table,
        group,
        predicted.digests,
        [name for name in outcome if outcome[name]],
        left_out + unscored,
    )
