"""Backbones side by side on one set of cases."""

from collections.abc import Mapping

from demur.cohorts.cohort import Problem
from demur.findings.performance import confusion_at
from demur.schema.findings import Interval, Number, Record
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.discrimination import auroc
from demur.stats.metrics import auroc_difference, discrimination
from demur.stats.reliability import brier, ece


class BackboneRow(Record):
    backbone: str
    auroc: Interval
    average_precision: Interval
    accuracy: Number
    sensitivity: Number
    specificity: Number
    mcc: Number
    ece: Number
    brier: Number
    behind_best: Interval


class Screening(Record):
    cases: int
    cohort: str
    recipe: str
    trained_on: int
    positive: list[str]
    backbones: list[BackboneRow]
    skipped: dict[str, str]
    left_out: list[Problem]


def ranked_backbones(label: Bools, patient: Ints, scores: Mapping[str, Floats]) -> list[BackboneRow]:
    """The best first."""
    order, rows = sorted(scores, key=lambda name: -auroc(label, scores[name])), []
    for name in order:
        probability = scores[name]
        areas, table = discrimination(label, probability, patient), confusion_at(label, probability)
        rows.append(
            BackboneRow(
                backbone=name,
                auroc=Interval.of_estimate(areas["auroc"]),
                average_precision=Interval.of_estimate(areas["average_precision"]),
                accuracy=table.accuracy,
                sensitivity=table.sensitivity,
                specificity=table.specificity,
                mcc=table.mcc,
                ece=ece(label, probability),
                brier=brier(label, probability),
                behind_best=Interval.of_estimate(
                    auroc_difference(label, scores[order[0]], probability, patient)["difference"]
                ),
            )
        )
    return rows
