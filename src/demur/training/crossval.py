"""From members' logits to each fold's calibration, gate and policy, and to the final model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.data.checked import CheckedCohort
from demur.data.patients import assign_parts
from demur.data.policy import Evidence, Scaling
from demur.data.recipe import Recipe
from demur.model.decide import Decider
from demur.model.decisions import Decisions, Measured
from demur.stats.arrays import Floats, Ints
from demur.stats.calibration import calibrate, fit_members, positive_share
from demur.stats.familiarity import Familiarity, cutoff
from demur.stats.policy import Scored, fit_policy
from demur.stats.uncertainty import Ensemble
from demur.training.jobs import MemberJob
from demur.training.members import Trainer
from demur.training.partitions import Partition

_GATE_HELD_OUT = 0.3


@dataclass(frozen=True)
class FittedGate:
    """`held_out` are the cases that set the cut-off. The distance was fitted on none of them."""

    familiarity: Familiarity
    cutoff: float
    held_out: Ints
    distances: Floats
    """For every case; NaN for those that the distance was fitted on."""


@dataclass(frozen=True)
class Fitted:
    """A partition's members and statistics. `basis` are the cases that set its thresholds."""

    part: Partition
    jobs: list[MemberJob]
    gate: FittedGate
    decider: Decider
    basis: Scored
    measured: Measured
    """For every case, with NaN for the logits of those that the members trained on."""

    def test_decisions(self) -> Decisions:
        return self.decider.decide(self.measured[self.part.test])


def fit_gate(cases: CheckedCohort, recipe: Recipe, part: Partition, embeddings: Floats) -> FittedGate:
    """Cases held out of training set the cut-off. Where all train, the trunk is frozen and any will do."""
    fit, held_out = part.train, np.concatenate([part.stop, part.calibrate])
    if not len(held_out):
        side = assign_parts(np.zeros_like(fit), cases.group[fit], (1 - _GATE_HELD_OUT, _GATE_HELD_OUT), recipe.seed)
        fit, held_out = fit[side == 0], fit[side == 1]
    familiarity, distances = Familiarity.fit(embeddings[fit]), np.full(len(cases), np.nan)
    unseen = np.append(held_out, part.test)
    distances[unseen] = familiarity.distance(embeddings[unseen])
    return FittedGate(familiarity, cutoff(distances[held_out], recipe.policy.familiar_share), held_out, distances)


def relative_to_cutoff(measured: Measured, gate: FittedGate) -> Measured:
    """With the unfamiliarity as a multiple of the cut-off, so that several folds' cases can be pooled."""
    return replace(measured, unfamiliarity=measured.unfamiliarity / max(gate.cutoff, 1e-12))


def fit_decider(
    cases: CheckedCohort, recipe: Recipe, calibration: Ints, thresholds: Ints, relative: Measured, gate: FittedGate
) -> tuple[Decider, Scored]:
    """Calibrate on some cases and set thresholds on some. `relative` is as `relative_to_cutoff` gives it."""
    scalings = fit_members(
        relative.logits[calibration], cases.class_index[calibration], recipe.calibration, recipe.passes
    )
    return fit_thresholds(cases, recipe, scalings, thresholds, relative, gate)


def fit_thresholds(
    cases: CheckedCohort,
    recipe: Recipe,
    scalings: Sequence[Scaling],
    thresholds: Ints,
    relative: Measured,
    gate: FittedGate,
) -> tuple[Decider, Scored]:
    logits, gated = relative.logits, recipe.policy.familiarity_gate
    ensemble = Ensemble.of(positive_share(calibrate(logits[thresholds], scalings), cases.positive_indices))
    basis = Scored(
        label=cases.label[thresholds],
        probability=ensemble.probability,
        mutual_information=ensemble.mutual_information,
        stopped=relative[thresholds].stopped_by(1 if gated else None) != "",
        independent=cases.patients.independent[thresholds],
    )
    evidence: Evidence = "cross-validated" if recipe.protocol == "cross-fit" else "held-out"
    policy = fit_policy(basis, recipe.policy, evidence)
    return Decider(cases.classes, cases.positive, scalings, gate.cutoff if gated else None, policy), basis


def pooled_over_folds(parts: Sequence[Partition], measured: Sequence[Measured]) -> Measured:
    """Each case as the fold that tests it measured it. One that no fold tests is as the first has it."""
    cases = len(measured[0])
    whose = np.zeros(cases, dtype=int)
    for number, part in enumerate(parts):
        whose[part.test] = number
    return Measured.joined(measured)[whose * cases + np.arange(cases)]


def fit_studies(trainer: Trainer, studies: Sequence[Sequence[Partition]]) -> list[list[Fitted]]:
    """Train the members of all the studies' partitions as one batch of jobs, then fit each study's statistics."""
    jobs = [[trainer.jobs(part) for part in parts] for parts in studies]
    trainer.run([job for study in jobs for own in study for job in own])
    return [_fit_statistics(trainer, parts, own) for parts, own in zip(studies, jobs, strict=True)]


def fit_partitions(trainer: Trainer, parts: Sequence[Partition]) -> list[Fitted]:
    return fit_studies(trainer, [parts])[0]


def _fit_statistics(trainer: Trainer, parts: Sequence[Partition], jobs: Sequence[list[MemberJob]]) -> list[Fitted]:
    """Calibrate each partition's trained members, and set its gate and thresholds.

    Under `holdout` each has its own calibration and threshold cases. Under `cross-fit` each takes
    both from the out-of-fold logits of all the other folds, so the final model takes them from all.
    """
    cases, recipe = trainer.cases, trainer.recipe
    logits = [trainer.logits(part, own) for part, own in zip(parts, jobs, strict=True)]
    gates = [fit_gate(cases, recipe, part, trainer.embeddings(own)) for part, own in zip(parts, jobs, strict=True)]
    readable = np.full(len(cases), "", dtype=object)
    measured = [
        Measured(own, gate.distances, readable, trainer.no_box) for own, gate in zip(logits, gates, strict=True)
    ]
    relative = [relative_to_cutoff(own, gate) for own, gate in zip(measured, gates, strict=True)]
    fitted = []
    for index, (part, gate) in enumerate(zip(parts, gates, strict=True)):
        if recipe.protocol == "holdout":
            calibration = part.calibrate if len(part.calibrate) else part.stop
            decider, basis = fit_decider(cases, recipe, calibration, part.stop, relative[index], gate)
        else:
            others = part.development
            decider, basis = fit_decider(cases, recipe, others, others, pooled_over_folds(parts, relative), gate)
        fitted.append(Fitted(part, jobs[index], gate, decider, basis, measured[index]))
    return fitted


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
        logits = np.concatenate([fold.measured.logits[fold.part.test] for fold in folds])
        decisions = Decisions.joined([fold.test_decisions() for fold in folds])
        return cls(cases.take(tested[order]), number[order], logits[order], decisions[order])
