"""The model beside a reader who acts from some grade on: who would have the procedure, and who would be missed."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd

from demur.data.performance import Interval, Number, Proportion, Record
from demur.errors import InputError
from demur.io.tables.table import key
from demur.report.findings.cases import Triaged, proportion
from demur.report.findings.columns import as_grade, as_numbers, other_score
from demur.stats.arrays import Bools, Floats
from demur.stats.paired import paired_difference

StrategyName = Literal["reader", "model", "model_at_half", "both", "either"]


class Difference(Interval):
    p_value: Number


class Strategy(Record):
    """`spared` are negative patients with no procedure, and `missed` positive ones. The gains are over the reader."""

    procedures: int
    spared: int
    missed: int
    sensitivity: Proportion
    specificity: Proportion
    sensitivity_gain: Difference
    specificity_gain: Difference


class ReaderStudy(Record):
    """One case for each patient that has a grade. For the model, a case that is not ruled out has the procedure."""

    acts_from: str
    positives: int
    negatives: int
    strategies: dict[StrategyName, Strategy]
    rules_out_any: bool


def _lowest_acted_on(extra: pd.DataFrame, name: str, acts_from: str) -> float:
    """On the scale of `other_score`. A plain 4 takes in 4a, 4b and 4c."""
    (score, order), grade, numbers = other_score(extra, name), as_grade(acts_from), as_numbers([acts_from])
    if not order and numbers is not None and np.isfinite(numbers[0]):
        return float(numbers[0])
    if grade is None:
        raise InputError(f"--compare-from {acts_from} is not a value that {name} could have.")
    number, letter = grade
    undivided = (number, "") in order if order else bool(np.any(score == number))
    if undivided and letter > "a":
        raise InputError(
            f"--compare-from {acts_from}: some cases have a plain {number} in {name}, on neither side of it."
        )
    first = (number, "" if letter == "a" else letter)
    return float(sum(own < first for own in order)) if order else float(number)


def reader_calls(extra: pd.DataFrame, name: str, acts_from: str) -> Bools:
    """Which cases the reader would act on."""
    calls = other_score(extra, name)[0] >= _lowest_acted_on(extra, name, acts_from)
    if not calls.any():
        raise InputError(f"--compare-from {acts_from}: no case has so high a value of {name}.")
    return calls


def _fits(extra: pd.DataFrame, name: str, acts_from: str) -> bool:
    try:
        return not reader_calls(extra, name, acts_from)[np.isfinite(other_score(extra, name)[0])].all()
    except InputError:
        return False


def cut_offs(extra: pd.DataFrame, compare: Sequence[str], given: Sequence[str]) -> dict[str, str]:
    """The grade that each reader acts from. One that names no column goes to the only one that it divides."""
    if given and not compare:
        raise InputError("--compare-from needs the reader's column too, as in --compare birads --compare-from 4a.")
    found: dict[str, str] = {}
    for text in given:
        named, _, grade = (part.strip() for part in text.removeprefix(">=").rpartition("="))
        columns = [name for name in compare if not named or key(name) == key(named)]
        if len(columns) > 1:
            columns = [name for name in columns if _fits(extra, name, grade)]
        if len(columns) != 1 or columns[0] in found:
            raise InputError(
                f"--compare-from {text}: say which column of --compare it is for, once each, as in "
                f"--compare-from {compare[0]}={grade}."
            )
        reader_calls(extra, columns[0], grade)
        found[columns[0]] = grade
    return found


def _strategy(label: Bools, acts: Bools, reader: Bools) -> Strategy:
    def gain(first: Bools, second: Bools) -> Difference:
        return Difference(**paired_difference(first, second)._asdict())

    return Strategy(
        procedures=int(acts.sum()),
        spared=int(np.sum(~acts & ~label)),
        missed=int(np.sum(~acts & label)),
        sensitivity=proportion(acts[label].sum(), label.sum()),
        specificity=proportion((~acts[~label]).sum(), (~label).sum()),
        sensitivity_gain=gain(acts[label], reader[label]),
        specificity_gain=gain(~acts[~label], ~reader[~label]),
    )


def reader_study(cases: Triaged, score: Floats, calls: Bools, acts_from: str) -> ReaderStudy:
    """The cases are in key order, so a patient's first graded case is a fair draw."""
    graded = np.flatnonzero(np.isfinite(score) & cases.attributed)
    drawn = np.sort(graded[np.unique(cases.patient[graded], return_index=True)[1]])
    units, reader = cases[drawn], calls[drawn]
    model = units.tier != "rule_out"
    acts: dict[StrategyName, Bools] = {
        "reader": reader,
        "model": model,
        "model_at_half": ~(units.probability < 0.5),
        "both": reader & model,
        "either": reader | (units.tier == "rule_in"),
    }
    return ReaderStudy(
        acts_from=acts_from,
        positives=int(units.label.sum()),
        negatives=int(np.sum(~units.label)),
        strategies={name: _strategy(units.label, own, reader) for name, own in acts.items()},
        rules_out_any=not model.all(),
    )
