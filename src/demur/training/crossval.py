"""From held-out scores to each fold's calibration, gate and policy, and to the final model's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import log_softmax

from demur.data.case import image_cases
from demur.data.checked import CheckedCohort
from demur.data.covariates import Covariates, Variable
from demur.data.patients import assign_parts
from demur.data.policy import Evidence, Policy, Reference, Scaling
from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.model.aggregators import FOR_EXAMS
from demur.model.card import JOINED, Scope, arithmetic_of
from demur.model.decide import Calibration, Decider, Decisions, Measured, lesion_distances, with_doubt
from demur.model.exams import joined_case
from demur.model.runtime import Runtime
from demur.model.scoring import ScoredCase, commonest_kind
from demur.progress import say, working
from demur.stats import drift
from demur.stats.arrays import Floats, Ints
from demur.stats.calibration import fit_members, fit_offsets
from demur.stats.familiarity import Familiarity, cutoff
from demur.stats.policy import Scored, counted_patients, fit_policy
from demur.stats.uncertainty import Ensemble
from demur.training.jobs import MemberJob
from demur.training.members import Trainer
from demur.training.partitions import Partition

_GATE_HELD_OUT = 0.3

Scores = Mapping[int, ScoredCase]
"""By case number."""


class FittedDistance(NamedTuple):
    """`held_out` are the cases that set the gate's cut-off. The distance was fitted on none of them."""

    familiarity: Familiarity
    held_out: Ints


@dataclass(frozen=True)
class Fitted:
    """A partition's statistics for one scope. `basis` are the cases that set its thresholds."""

    part: Partition
    jobs: Sequence[MemberJob]
    distance: FittedDistance
    cutoff: float
    decider: Decider
    basis: Scored
    scores: Scores
    """Each case as members that did not train on it scored it: this partition's, or else its fold's."""

    def measure(self, scored: Sequence[ScoredCase]) -> Measured:
        return self.decider.calibration.measure(scored, lesion_distances(scored, self.distance.familiarity))

    def without_inputs(self) -> "Fitted":
        """The same statistics, with every case taken for an average patient."""
        calibration = replace(self.decider.calibration, covariates=None)
        return replace(self, decider=replace(self.decider, calibration=calibration))

    def within(self, final: "Fitted") -> "Fitted":
        """So that out-of-fold figures count no tier that the saved model never gives."""
        return replace(self, decider=replace(self.decider, policy=self.decider.policy.within(final.decider.policy)))

    def decide(self, cases: Ints) -> Decisions:
        return self.decider.decide(self.measure([self.scores[case] for case in cases]))


@dataclass(frozen=True)
class OutOfFold:
    """The cases that some fold tested, each with that fold's number and answers."""

    cases: CheckedCohort
    fold: Ints
    logits: Floats
    decisions: Decisions

    @classmethod
    def of(cls, cases: CheckedCohort, folds: Sequence[Fitted]) -> "OutOfFold":
        tested = np.concatenate([fold.part.test for fold in folds])
        order = np.argsort(tested)
        number = np.repeat(np.arange(1, len(folds) + 1), [len(fold.part.test) for fold in folds])
        measured = [fold.measure([fold.scores[case] for case in fold.part.test]) for fold in folds]
        decisions = Decisions.joined([fold.decider.decide(own) for fold, own in zip(folds, measured, strict=True)])
        return cls(cases.take(tested[order]), number[order], Measured.joined(measured).logits[order], decisions[order])


@dataclass(frozen=True)
class CrossValidation:
    """The folds and the final model, for one scope."""

    cases: CheckedCohort
    folds: Sequence[Fitted]
    final: Fitted

    @property
    def scope(self) -> Scope:
        return self.final.decider.calibration.scope

    def reference(self, protocol: str) -> Reference:
        """For `monitor`. Its distances are the deployed gate's, of cases that were held out of that gate."""
        final, drawn = self.final, self.cases.patients.drawn
        watched = final.decide(final.distance.held_out[drawn[final.distance.held_out]])
        # Probabilities do not depend on the gate, so every out-of-fold case can sharpen theirs.
        more = (
            final.basis.probability[drawn & np.isfinite(final.basis.probability)] if protocol == "cross-fit" else None
        )
        images = [len(scored.parts) for case, scored in final.scores.items() if drawn[case]]
        batch = watched.batch[np.isfinite(watched.probability)]
        return drift.summarise(batch, float(self.cases.label.mean()), more, images)


def gate_split(cases: CheckedCohort, recipe: Recipe, part: Partition) -> tuple[Ints, Ints]:
    """The cases that the distance is fitted on, and those that set its cut-off.

    The latter are held out of training. Where all train, the trunk is frozen and any will do.
    """
    if len(held_out := np.concatenate([part.stop, part.calibrate])):
        return part.train, held_out
    shares = 1 - _GATE_HELD_OUT, _GATE_HELD_OUT
    side = assign_parts(np.zeros_like(part.train), cases.group[part.train], shares, recipe.seed)
    return part.train[side == 0], part.train[side == 1]


def fit_distance(cases: CheckedCohort, recipe: Recipe, part: Partition, embeddings: Floats) -> FittedDistance:
    fit, held_out = gate_split(cases, recipe, part)
    return FittedDistance(Familiarity.fit(embeddings[fit]), held_out)


def _fit_cutoff(distance: FittedDistance, scores: Scores, scope: Scope, share: float) -> float:
    scored = [scores[case] for case in distance.held_out if np.isfinite(scores[case].embeddings).all()]
    in_scope = [
        case for case in scored if case.kind == (scope.unit, scope.boxes) and not (case.no_lesion or case.objection)
    ]
    farthest = [own.max() for own in lesion_distances(in_scope or scored, distance.familiarity)]
    return max(cutoff(np.array(farthest), share), 1e-12)


def fit_fallback(scored: Sequence[ScoredCase], classes: Ints) -> list[float]:
    """The logits that best stand in for a doubtful box, by cross-entropy on each case's most confident one.

    A unit normal prior pulls them toward the classes' prevalence, which is all there is to go by if no box is in doubt.
    """
    mean = np.stack([case.instances[0].logits.mean(axis=0) for case in scored])
    belief, onehot = np.array([[case.instances[0].confidence] for case in scored]), np.eye(mean.shape[1])[classes]
    log_counts = np.log(onehot.sum(axis=0) + 1)
    prior = log_counts - log_counts.mean()

    def loss(fallback: Floats) -> tuple[float, Floats]:
        log_probability, pull = log_softmax(with_doubt(mean, belief, fallback), axis=1), fallback - prior
        gradient = ((np.exp(log_probability) - onehot) * (1 - belief)).sum(axis=0)
        return -(log_probability * onehot).sum() + pull @ pull / 2, gradient + pull

    return [float(own) for own in scipy.optimize.minimize(loss, prior, jac=True, method="L-BFGS-B").x]


def scope_of(scored: Sequence[ScoredCase], recipe: Recipe, runtime: Runtime) -> Scope:
    unit, boxes = commonest_kind(scored)
    aggregator = FOR_EXAMS if unit in JOINED else recipe.aggregator
    return Scope(unit=unit, aggregator=aggregator, boxes=boxes, arithmetic=arithmetic_of(runtime))


def uncalibrated(cases: CheckedCohort, scope: Scope) -> Calibration:
    classes = len(cases.classes)
    return Calibration(scope, cases.positive_indices, [Scaling(scale=[1.0] * classes, bias=[0.0] * classes)], None)


def _has_an_estimate(case: ScoredCase) -> bool:
    is_scored = bool(np.isfinite(case.instances[0].logits).all())
    return is_scored and not case.check.status and case.no_lesion != "no_lesion_found"


def _images_of_lesions(
    exams: CheckedCohort, scores: Scores, rows: Ints, taught: Mapping[str, int]
) -> tuple[list[ScoredCase], Ints]:
    """Those images of these exams that came with a box and got one, and their classes."""
    images = (own for row in rows for own in zip(image_cases(exams.cohort.views[row]), scores[row].parts, strict=True))
    kept = [(image, taught[part.id]) for part, image in images if part.id in taught and _has_an_estimate(image)]
    return [image for image, _ in kept], np.array([own for _, own in kept], dtype=int)


def _fit_calibration(
    cases: CheckedCohort, recipe: Recipe, scope: Scope, scores: Scores, rows: Ints, taught: Mapping[str, int] | None
) -> Calibration:
    rows = rows[[_has_an_estimate(scores[row]) for row in rows]]
    scored, classes, calibration = [scores[row] for row in rows], cases.class_index[rows], uncalibrated(cases, scope)
    if scope.boxes == "found":
        lesions = _images_of_lesions(cases, scores, rows, taught) if taught else (scored, classes)
        if len(np.unique(cases.label[rows])) < 2 or not lesions[0]:
            raise InputError(
                "Too few boxes are found with confidence to set thresholds on. Give more boxed cases, or lower "
                f"the recipe's min_confidence with {option('overrides')}."
            )
        calibration = replace(calibration, fallback=fit_fallback(*lesions))
    if recipe.inputs:
        columns = zip(*(case.values or () for case in scored), strict=True)
        covariates = Covariates(variables=list(map(Variable.of, recipe.inputs, columns)), weights=[])
        design = np.stack([covariates.design(case.values) for case in scored])
        weights = fit_offsets(calibration.logits(scored).mean(axis=1), design, classes)
        calibration = replace(calibration, covariates=covariates.model_copy(update={"weights": weights.tolist()}))
    logits = calibration.logits(scored)
    return replace(calibration, scalings=fit_members(logits, classes, recipe.calibration, recipe.passes))


def _fit_policy(
    cases: CheckedCohort, recipe: Recipe, calibration: Calibration, measured: Measured, rows: Ints
) -> tuple[Policy, Scored]:
    """`measured` has each unfamiliarity as a multiple of its own fold's cut-off."""
    ensemble = Ensemble.of(calibration.members(measured.logits))
    stopped_by, patients = measured.stopped_by(1 if recipe.policy.familiarity_gate else None), cases.patients
    basis = Scored(
        label=cases.label[rows],
        probability=ensemble.probability,
        mutual_information=ensemble.mutual_information,
        stopped=stopped_by != "",
        independent=patients.independent[rows],
        patient=counted_patients(patients.group[rows], ~patients.unattributed[rows], stopped_by),
        size_mm=measured.size_mm,
    )
    evidence: Evidence = "cross-validated" if recipe.protocol == "cross-fit" else "held-out"
    return fit_policy(basis, recipe.policy, evidence), basis


class HeldOut(NamedTuple):
    """A partition's trained members, and their scores of the cases that it holds out."""

    part: Partition
    jobs: Sequence[MemberJob]
    distance: FittedDistance
    scores: Scores


def _seen_by(own: HeldOut, out_of_fold: Scores) -> Scores:
    """How an exam is joined depends on the distance, so those that set this gate are joined again by its own."""
    borrowed = {case: out_of_fold[case] for case in own.distance.held_out.tolist() if case not in own.scores}
    exams = {
        case: joined_case(scored.parts, scored.unit, own.distance.familiarity)
        for case, scored in borrowed.items()
        if scored.parts
    }
    return {**out_of_fold, **exams, **own.scores}


def _with_values(scores: Scores, cases: CheckedCohort) -> Scores:
    return {case: replace(own, values=cases.cohort.views[case][0].values) for case, own in scores.items()}


@working("Calibrating, and setting thresholds")
def cross_validate(
    cases: CheckedCohort,
    recipe: Recipe,
    runtime: Runtime,
    parts: Sequence[HeldOut],
    taught: Mapping[str, int] | None = None,
) -> CrossValidation:
    """Calibrate each partition, and set its gate and thresholds. The last of `parts` is the final model's.

    Under `holdout` each has its own calibration and threshold cases. Under `cross-fit` each takes
    both from the out-of-fold scores of all the other folds, so the final model takes them from all.
    Where the cases are exams, `taught` has the class of each image that the networks learn from, by its id.
    """
    parts = [own._replace(scores=_with_values(own.scores, cases)) for own in parts]
    scope = scope_of([case for own in parts for case in own.scores.values()], recipe, runtime)
    out_of_fold = {case: own.scores[case] for own in parts for case in own.part.test.tolist()}
    seen = [_seen_by(own, out_of_fold) for own in parts]
    cutoffs = [
        _fit_cutoff(own.distance, scores, scope, recipe.policy.familiar_share)
        for own, scores in zip(parts, seen, strict=True)
    ]

    def relative_distances(number: int, rows: Ints) -> dict[int, Floats]:
        scored = [parts[number].scores[row] for row in rows]
        distances = lesion_distances(scored, parts[number].distance.familiarity) if scored else []
        return {row: own / cutoffs[number] for row, own in zip(rows.tolist(), distances, strict=True)}

    by_fold = {row: own for at, held in enumerate(parts) for row, own in relative_distances(at, held.part.test).items()}
    fitted = []
    for number, (part, jobs, distance, own_scores) in enumerate(parts):
        scores, distances, calibrating, certifying = out_of_fold, by_fold, part.development, part.development
        if recipe.protocol == "holdout":
            scores, distances = dict(own_scores), relative_distances(number, part.stop)
            calibrating, certifying = part.calibrate if len(part.calibrate) else part.stop, part.stop
        calibration = _fit_calibration(cases, recipe, scope, scores, calibrating, taught)
        measured = calibration.measure([scores[row] for row in certifying], [distances[row] for row in certifying])
        policy, basis = _fit_policy(cases, recipe, calibration, measured, certifying)
        limit = cutoffs[number] if recipe.policy.familiarity_gate else None
        decider = Decider(cases.classes, calibration, limit, policy)
        fitted.append(Fitted(part, jobs, distance, cutoffs[number], decider, basis, seen[number]))
    *folds, final = fitted
    return CrossValidation(cases, [fold.within(final) for fold in folds], final)


def train_members(trainer: Trainer, studies: Sequence[Sequence[Partition]]) -> list[list[HeldOut]]:
    """Train the members of all the studies' partitions as one batch of jobs, and score what each holds out."""
    jobs = [[trainer.jobs(part) for part in parts] for parts in studies]
    trainer.run(list({job.folder: job for study in jobs for own in study for job in own}.values()))
    trained = []
    for parts, study in zip(studies, jobs, strict=True):
        scores = [_held_out_scores(trainer, part, own, trainer.runtime) for part, own in zip(parts, study, strict=True)]
        distances = [
            fit_distance(trainer.cases, trainer.recipe, part, trainer.embeddings(own))
            for part, own in zip(parts, study, strict=True)
        ]
        trained.append(list(map(HeldOut, parts, study, distances, scores)))
    return trained


def _held_out_scores(trainer: Trainer, part: Partition, jobs: Sequence[MemberJob], runtime: Runtime) -> Scores:
    return dict(zip(part.held_out.tolist(), trainer.score(jobs, part.held_out, runtime), strict=True))


def with_given_boxes(trainer: Trainer, parts: Sequence[HeldOut], runtime: Runtime) -> CrossValidation:
    """The study of the cases as they came, scored in `runtime`."""
    if runtime != trainer.runtime:
        say(f"Setting thresholds in {runtime.precision} too, for machines that can't run {trainer.runtime.precision}.")
        parts = [own._replace(scores=_held_out_scores(trainer, own.part, own.jobs, runtime)) for own in parts]
    return cross_validate(trainer.cases, trainer.recipe, runtime, parts)
