"""A cohort as a saved model scores it: the first step of `evaluate`, `adapt`, `plan` and `monitor`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from demur.arguments import names
from demur.data.case import UNUSABLE
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.labels import class_names, listed, may_mean_missing, outcomes, positive_classes
from demur.data.problems import file_problems, missing_labels, refuse
from demur.errors import InputError, option
from demur.files import PathLike
from demur.io.layouts.manifest import BLIND
from demur.model.card import Certificate, ModelCard
from demur.model.decide import Decider, Decisions, Measured
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase, commonest_kind
from demur.options import PositiveOptions
from demur.progress import Notices
from demur.report.findings.performance import Triaged
from demur.stats.arrays import Bools
from demur.studies.cache import optional_cache


def cohort_outcome(cohort: Cohort, card: ModelCard, options: PositiveOptions) -> dict[str, bool]:
    """Whether each of the cohort's classes is positive. The options may name classes, but not contradict the model."""
    classes, rename = class_names(cohort.cases.label), option("label_map", {"OLD": "NEW"})
    known = outcomes(classes, card.classes, card.positive)
    if not names(options.positive):
        if unknown := [name for name in classes if name not in known]:
            raise InputError(
                f"The model has no class {listed(unknown)}; its classes are {listed(card.classes)}. Rename them with "
                f"{rename} (NA is a label that is missing), or name this cohort's positive classes with "
                f"{option('positive')}."
            )
        return known
    positive = positive_classes(classes, names(options.positive))
    if flipped := [name for name in known if known[name] != (name in positive)]:
        raise InputError(
            f"{option('positive')} counts {listed(flipped)} the other way round from the model, whose positive class "
            f"is {listed(card.positive)}. Its thresholds are for that outcome alone. If this cohort codes its classes "
            f"differently, rename them with {rename}."
        )
    return {name: name in positive for name in classes}


def require_labels(cohort: Cohort, card: ModelCard, may_lack_some: bool, notices: Notices) -> None:
    """Refuse a cohort without labels, and one with gaps unless it `may_lack_some`."""
    if not cohort.cases.label.any():
        raise InputError(
            f"{cohort.name} has no labels. Name their column with {option('columns', {'label': 'NAME'})}, or use "
            "demur monitor, which needs none."
        )
    if not may_lack_some:
        return refuse(missing_labels(cohort), "count each as the worst outcome")
    doubtful = may_mean_missing(cohort.cases.label)
    if unknown := [name for name in doubtful if name not in outcomes(doubtful, card.classes, card.positive)]:
        raise InputError(
            f"The label {listed(unknown)} may mean that there is none yet. If so, add "
            f"{option('label_map', {unknown[0]: 'NA'})}. If it is a class, map it to one of {listed(card.classes)}."
        )
    if missing := int((cohort.cases.label == "").sum()):
        notices.add(
            f"{missing} cases have no label. Each counts against its tier as the worst outcome, and toward no other "
            "figure. The report lists them."
        )


def unblinded(cohort: Cohort) -> Bools:
    """Which labels came from a reader who could see the model's answer."""
    blind = cohort.extra.get(BLIND, [""] * len(cohort))
    return np.array([cell.strip().casefold() in ("no", "n", "false", "0") for cell in blind], dtype=bool)


@dataclass(frozen=True)
class ScoredCohort:
    """Cases in key order, under the certificate for the commonest kind of them."""

    predictor: Predictor
    cases: CheckedCohort
    scores: Sequence[ScoredCase]

    @cached_property
    def certificate(self) -> Certificate:
        return self.predictor.certificate_for(*commonest_kind(self.scores))

    @property
    def card(self) -> ModelCard:
        return self.predictor.card.led_by(self.certificate)

    @cached_property
    def measured(self) -> Measured:
        return self.predictor.measure(self.scores, self.certificate)

    @property
    def decider(self) -> Decider:
        return Decider.of(self.card, self.certificate)

    def triaged(self, decisions: Decisions) -> Triaged:
        return replace(Triaged.of(self.cases, decisions), unblinded=unblinded(self.cases.cohort))

    @property
    def labelled(self) -> CheckedCohort:
        return self.cases.without(self.cases.unlabelled, "missing_label", "It has no label.")

    def new_to_the_model(self, images: Collection[str], used_for: str, notices: Notices) -> "ScoredCohort":
        """Without the cases that are among `images`, which are no test of it. Their patients' other cases go too."""
        seen = self.cases.same_patient_as(self.cases.seen_in(images))
        if seen.all():
            raise InputError(f"Every case has an image that the model was {used_for} on. This needs new cases.")
        if seen.any():
            notices.add(f"{seen.sum()} cases are left out, as the model was {used_for} on an image of their patient.")
        cases = self.cases.without(seen, "in_training", f"The model was {used_for} on an image of this patient.")
        return ScoredCohort(self.predictor, cases, [self.scores[case] for case in np.flatnonzero(~seen).tolist()])


def score_cases(
    predictor: Predictor, cohort: Cohort, cache: PathLike | None, notices: Notices, fingerprint: bool = False
) -> list[ScoredCase]:
    with optional_cache(cache, notices) as store:
        chunks = (predictor.with_cache(store) if store else predictor).stream(cohort, notices, fingerprint)
        return [case for chunk in chunks for case in chunk]


def score_cohort(
    predictor: Predictor, cohort: Cohort, outcome: Mapping[str, bool], cache: PathLike | None, notices: Notices
) -> ScoredCohort:
    """Unusable cases stay, to go to review, and are listed as left out."""
    predictor, cohort = predictor.for_cohort(cohort, notices)
    scores = score_cases(predictor, cohort, cache, notices, fingerprint=True)
    checks = [case.check for case in scores]
    checked = CheckedCohort.of(cohort, checks, outcome, predictor.card.seed)
    notices.add(*checked.patients.caveats(checked.cohort.keys))
    if shared := cohort.in_another_split.sum():
        notices.add(
            f"{shared} cases are of patients who are also in another split. A model keeps no patient ids, so if it was "
            "trained on that split, these results are too good and no bound here is exact."
        )
    if twice := checked.at_two_sites:
        notices.add(
            f"{twice} cases share an image or a patient with another site. Each such patient counts once in a bound."
        )
    unscored = [problem for problem in file_problems(cohort.cases.id, checks) if problem.problem in UNUSABLE]
    return ScoredCohort(predictor, replace(checked, left_out=unscored), [scores[row] for row in checked.row])
