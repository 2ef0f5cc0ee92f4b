"""From members' logits to each fold's calibration, gate and policy, and to the final model's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.cohorts.splits import assign_parts
from demur.inference.decide import Decider, prediction_table
from demur.schema.model import Scaling
from demur.schema.policy import Evidence
from demur.schema.recipe import Recipe
from demur.stats.arrays import Floats, Ints
from demur.stats.calibration import calibrate, fit_members, positive_share
from demur.stats.familiarity import Familiarity, cutoff
from demur.stats.policy import Scored, fit_policy
from demur.stats.uncertainty import Ensemble
from demur.training.jobs import Job
from demur.training.material import Material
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


@dataclass(frozen=True)
class Fitted:
    """A partition's members and statistics. `basis` are the cases that set its thresholds."""

    part: Partition
    jobs: list[Job]
    gate: FittedGate
    decider: Decider
    basis: Scored
    logits: Floats
    unfamiliarity: Floats
    """Like `logits`, for the partition's test cases."""

    def answers(self) -> pd.DataFrame:
        return self.decider.answers(self.logits, self.unfamiliarity)


def fit_gate(trainer: Trainer, part: Partition, jobs: Sequence[Job]) -> FittedGate:
    """Cases held out of training set the cut-off. Where all train, the trunk is frozen and any will do."""
    fit, held_out = part.train, np.concatenate([part.stop, part.calibrate])
    if not len(held_out):
        side = assign_parts(
            np.zeros_like(fit), trainer.material.group[fit], (1 - _GATE_HELD_OUT, _GATE_HELD_OUT), trainer.recipe.seed
        )
        fit, held_out = fit[side == 0], fit[side == 1]
    familiarity = Familiarity.fit(trainer.embeddings(jobs, fit))
    distances = familiarity.distance(trainer.embeddings(jobs, held_out))
    return FittedGate(familiarity, cutoff(distances, trainer.recipe.policy.familiar_share), held_out, distances)


def settle(
    material: Material,
    recipe: Recipe,
    calibration: Ints,
    thresholds: Ints,
    logits: Floats,
    strangeness: Floats,
    gate: FittedGate,
) -> tuple[Decider, Scored]:
    """Calibrate on some cases and set thresholds on some. `strangeness` is distance over cut-off."""
    scalings: list[Scaling] = fit_members(
        logits[calibration], material.kind[calibration], recipe.calibration, recipe.passes
    )
    ensemble = Ensemble.of(positive_share(calibrate(logits[thresholds], scalings), material.positive_kinds))
    gated = recipe.policy.familiarity_gate
    basis = Scored(
        material.label[thresholds],
        ensemble.probability,
        ensemble.mutual_information,
        (strangeness[thresholds] > 1) & gated,
        material.group[thresholds],
    )
    evidence: Evidence = "cross-validated" if recipe.protocol == "cross-fit" else "held-out"
    policy = fit_policy(basis, recipe.policy, evidence, recipe.seed)
    return Decider(material.classes, material.positive, scalings, gate.cutoff if gated else None, policy), basis


def fit_partitions(trainer: Trainer, parts: Sequence[Partition], cluster: str | None = None) -> list[Fitted]:
    """Train and settle every partition.

    Under `holdout` each has its own calibration and threshold cases. Under `cross-fit` each takes
    both from the out-of-fold logits of all the other folds, so the final model takes them from all.
    """
    jobs = [trainer.jobs(part) for part in parts]
    trainer.run([job for own in jobs for job in own], cluster)
    gates = [fit_gate(trainer, part, own) for part, own in zip(parts, jobs, strict=True)]
    logits = [trainer.logits(part, own) for part, own in zip(parts, jobs, strict=True)]
    distances = np.full((len(parts), len(trainer.material)), np.nan)
    out_of_fold, strangeness = np.full_like(logits[0], np.nan), distances[0].copy()
    for index, (part, gate) in enumerate(zip(parts, gates, strict=True)):
        distances[index, part.held_out] = gate.familiarity.distance(trainer.embeddings(jobs[index], part.held_out))
        out_of_fold[part.test] = logits[index][part.test]
        strangeness[part.test] = distances[index, part.test] / max(gate.cutoff, 1e-12)
    fitted = []
    for index, (part, gate) in enumerate(zip(parts, gates, strict=True)):
        if trainer.recipe.protocol == "holdout":
            own = distances[index] / max(gate.cutoff, 1e-12)
            decider, basis = settle(
                trainer.material,
                trainer.recipe,
                part.calibrate if len(part.calibrate) else part.stop,
                part.stop,
                logits[index],
                own,
                gate,
            )
        else:
            others = np.setdiff1d(np.arange(len(trainer.material)), part.test)
            decider, basis = settle(trainer.material, trainer.recipe, others, others, out_of_fold, strangeness, gate)
        fitted.append(
            Fitted(part, jobs[index], gate, decider, basis, logits[index][part.test], distances[index, part.test])
        )
    return fitted


def out_of_fold_table(trainer: Trainer, folds: Sequence[Fitted]) -> pd.DataFrame:
    """The folds' test predictions, indexed by case number and in the cohort's order."""
    material, tables = trainer.material, []
    for number, fold in enumerate(folds, 1):
        cases = material.cohort.cases.iloc[fold.part.test].assign(fold=number)
        table = prediction_table(cases, material.outcome, fold.answers(), len(material.classes) > 2)
        tables.append(table.set_index(fold.part.test))
    return pd.concat(tables).sort_index()
