"""Results by a cohort's other columns: subgroups, comparisons with a reader or a score, and what the image adds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from demur.data.labels import is_missing, listed, unify
from demur.data.patients import assign_parts
from demur.data.performance import Counts, Headline, Interval, Proportion, Rates, Record
from demur.errors import InputError, option
from demur.io.tables.table import key
from demur.report.findings.performance import Triaged, counts, headline, proportion, rates
from demur.stats.arrays import Bools, Floats, Words
from demur.stats.metrics import Difference, added_value, auroc_difference, paired_difference

_MAX_LEVELS = 30
_MAX_NUMERIC_LEVELS = 8
_CODES_FOR_MISSING = (-999, -99, -9, 88, 99, 999)
_HIGHEST_GRADE = 20
_MISSING = "(missing)"
_GRADE = re.compile(r"[a-z\s:-]*?(\d+)[\s-]*([a-z]?)")

StrategyName = Literal["reader", "model", "model_at_half", "both", "either"]

_FOLDS = 5
_REPEATS = 4
_CASES_FOR_ONE_REPEAT = 5000
_FEWEST_OF_A_CLASS = 10


def column(extra: pd.DataFrame, name: str, keyword: str) -> list[str]:
    """The cells of the column that the option `keyword` names, with missing ones empty."""
    found = [header for header in extra if key(header) == key(name)]
    if not found:
        others = listed(list(extra)) or "none"
        raise InputError(f"{option(keyword, name)}: no such column. The cohort's other columns are: {others}.")
    return ["" if is_missing(cell) else cell for cell in extra[found[0]]]


def as_numbers(cells: list[str]) -> Floats | None:
    """NaN for empty cells; None if any other is not a number."""
    try:
        values = np.array([cell.replace(",", ".") or "nan" for cell in cells], dtype=float)
    except ValueError:
        return None
    return np.where(np.isfinite(values), values, np.nan)


def levels(extra: pd.DataFrame, name: str) -> pd.Categorical:
    """A column's subgroups, in order. A number with many values, such as age, is cut at its quartiles."""
    cells = unify(column(extra, name, "by"))
    numbers = as_numbers(cells)
    if numbers is not None and len(set(cells)) > _MAX_NUMERIC_LEVELS:
        quarter = pd.qcut(numbers, 4, labels=False, duplicates="drop")
        names = {
            q: f"{numbers[quarter == q].min():g} to {numbers[quarter == q].max():g}"
            for q in np.unique(quarter[np.isfinite(quarter)])
        }
        if names:
            return pd.Categorical([names.get(q, _MISSING) for q in quarter], [*names.values(), _MISSING])
    if len(set(cells)) > _MAX_LEVELS:
        words = sorted(cell for cell in set(cells) if as_numbers([cell]) is None)
        mostly_numbers = f" To cut it at its quartiles, correct or empty the cells with {listed(words)}."
        raise InputError(
            f"{option('by', name)}: it has {len(set(cells))} values, and the limit is {_MAX_LEVELS}."
            + mostly_numbers * (0 < len(words) < len(set(cells)) / 2)
        )
    return pd.Categorical([cell or _MISSING for cell in cells], [*sorted(set(cells) - {"", _MISSING}), _MISSING])


def as_grade(cell: str) -> tuple[int, str] | None:
    """`BI-RADS 4a` as 4 and a."""
    match = _GRADE.fullmatch(cell.strip().casefold().removesuffix(".0"))
    return (int(match[1]), match[2]) if match else None


def _is_incomplete(name: str, cell: str) -> bool:
    return "birads" in key(name) and as_grade(cell) == (0, "")


def _refuse_codes(name: str, numbers: Floats) -> None:
    known = numbers[np.isfinite(numbers)]
    is_code = np.isin(known, _CODES_FOR_MISSING)
    if is_code.any() and np.all(np.abs(known[~is_code]) <= _HIGHEST_GRADE) and not np.any(known % 1):
        code = known[is_code][0]
        raise InputError(f"{option('compare', name)}: {code:g} looks like a code for no grade. Empty those cells.")


def other_score(extra: pd.DataFrame, name: str) -> tuple[Floats, list[tuple[int, str]]]:
    """Numbers, or the ranks of grades such as 3, 4a and TR5, with those grades in order. Higher is more positive."""
    cells = ["" if _is_incomplete(name, cell) else cell for cell in column(extra, name, "compare")]
    if not any(cells):
        raise InputError(f"{option('compare', name)}: the column is empty.")
    if (numbers := as_numbers(cells)) is not None:
        _refuse_codes(name, numbers)
        return numbers, []
    grades = {}
    for cell in sorted(set(cells) - {""}):
        if not (grade := as_grade(cell)):
            raise InputError(
                f"{option('compare', name)}: {cell!r} is neither a number nor a grade such as 4a, so has no order."
            )
        grades[cell] = grade
    order = sorted(set(grades.values()))
    return np.array([order.index(grades[cell]) if cell else np.nan for cell in cells]), order


def grade_notes(extra: pd.DataFrame, name: str) -> list[str]:
    """What the user must know of how a column's grades were ordered."""
    order, notes = other_score(extra, name)[1], []
    if incomplete := sum(_is_incomplete(name, cell) for cell in column(extra, name, "compare")):
        notes.append(f"0 in {name} means incomplete, so those {incomplete} cases are left out of that comparison.")
    for number in sorted({number for number, letter in order if letter and (number, "") in order}):
        notes.append(
            f"{name} has a plain {number} beside its subgrades. For AUROC it ranks just under them, which may "
            "understate the reader."
        )
    return notes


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
        raise InputError(f"{option('compare_from', acts_from)} is not a value that {name} could have.")
    number, letter = grade
    undivided = (number, "") in order if order else bool(np.any(score == number))
    if undivided and letter > "a":
        raise InputError(f"{option('compare_from', acts_from)}: a plain {number} in {name} is on neither side of it.")
    first = (number, "" if letter == "a" else letter)
    return float(sum(own < first for own in order)) if order else float(number)


def reader_calls(extra: pd.DataFrame, name: str, acts_from: str) -> Bools:
    """Which cases the reader would act on."""
    calls = other_score(extra, name)[0] >= _lowest_acted_on(extra, name, acts_from)
    if not calls.any():
        raise InputError(f"{option('compare_from', acts_from)}: no case has so high a value of {name}.")
    return calls


def _fits(extra: pd.DataFrame, name: str, acts_from: str) -> bool:
    try:
        return not reader_calls(extra, name, acts_from)[np.isfinite(other_score(extra, name)[0])].all()
    except InputError:
        return False


def cut_offs(extra: pd.DataFrame, compare: Sequence[str], given: Sequence[str]) -> dict[str, str]:
    """The grade that each reader acts from. One that names no column goes to the only one that it divides."""
    if given and not compare:
        raise InputError(
            f"{option('compare_from')} needs the reader's column too, as in {option('compare', 'birads')}."
        )
    found: dict[str, str] = {}
    for text in given:
        named, _, grade = (part.strip() for part in text.removeprefix(">=").rpartition("="))
        columns = [name for name in compare if not named or key(name) == key(named)]
        if len(columns) > 1:
            columns = [name for name in columns if _fits(extra, name, grade)]
        if len(columns) != 1 or columns[0] in found:
            raise InputError(
                f"{option('compare_from', text)}: say which column of {option('compare')} it is for, once each, as in "
                f"{option('compare_from', f'{compare[0]}={grade}')}."
            )
        reader_calls(extra, columns[0], grade)
        found[columns[0]] = grade
    return found


def _strategy(label: Bools, acts: Bools, reader: Bools) -> Strategy:
    return Strategy(
        procedures=int(acts.sum()),
        spared=int(np.sum(~acts & ~label)),
        missed=int(np.sum(~acts & label)),
        sensitivity=proportion(acts[label].sum(), label.sum()),
        specificity=proportion((~acts[~label]).sum(), (~label).sum()),
        sensitivity_gain=paired_difference(acts[label], reader[label]),
        specificity_gain=paired_difference(~acts[~label], ~reader[~label]),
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


class AddedValue(Record):
    """Cross-validated AUROCs of a logistic model of `columns`, without the image's score and with it."""

    columns: list[str]
    cases: int
    without_image: Interval
    with_image: Interval
    gain: Interval


class Comparison(Record):
    """`order` has the other score's grades, if it is graded."""

    cases: int
    left_out: int
    order: list[str]
    model: Interval
    other: Interval
    difference: Interval
    by_site: dict[str, Interval]
    """The difference at each site, where there are several."""
    reader: ReaderStudy | None


class Subgroup(Headline, Counts):
    level: str
    triage: Rates


def subgroups(cases: Triaged, groups: pd.Categorical) -> list[Subgroup]:
    """The same case stands for each patient as in the whole cohort, so that the subgroups' counts add up to it."""
    rows = []
    for level in groups.remove_unused_categories().categories:
        part = cases[np.asarray(groups == level)]
        triage = rates(part.units.label, part.units.tier, interval=True)
        rows.append(Subgroup(**counts(part).fields(), **headline(part).fields(), level=level, triage=triage))
    return rows


class Breakdown(Record):
    subgroups: dict[str, list[Subgroup]]
    comparisons: dict[str, Comparison]
    added_value: list[AddedValue]


@dataclass(frozen=True)
class Questions:
    """The columns to split the results by, those to compare with, and the grades that readers act from."""

    by: Sequence[str] = ()
    compare: Sequence[str] = ()
    compare_from: Sequence[str] = ()

    def check(self, extra: pd.DataFrame) -> list[str]:
        """Refuse a column that can't serve, before any slow work. Gives notes on those that can."""
        for name in self.by:
            levels(extra, name)
        notes = [note for name in self.compare for note in grade_notes(extra, name)]
        cut_offs(extra, self.compare, self.compare_from)
        return notes


def comparison(cases: Triaged, extra: pd.DataFrame, site: Words, name: str, acts_from: str | None) -> Comparison:
    """AUROCs on the cases that have both scores, with a paired interval for their difference."""
    score, order = other_score(extra, name)
    both = np.isfinite(score) & cases.has_score
    places = sorted(set(site[both]))

    def areas(among: Bools) -> dict[str, Interval]:
        found = auroc_difference(cases.label[among], cases.ranking[among], score[among], cases.patient[among])
        return {area: Interval.of_estimate(estimate) for area, estimate in found.items()}

    return Comparison(
        by_site={own: areas(both & (site == own))["difference"] for own in places if len(places) > 1},
        cases=int(both.sum()),
        left_out=int(np.sum(~both)),
        order=[f"{number}{letter}" for number, letter in order],
        reader=reader_study(cases, score, reader_calls(extra, name, acts_from), acts_from) if acts_from else None,
        **areas(both),
    )


def image_added_to(cases: Triaged, columns: dict[str, Floats]) -> AddedValue:
    """On the cases that have every column. With under ten patients of a class, nothing is defined."""
    whole = cases.has_score & np.isfinite(list(columns.values())).all(axis=0)
    part, areas = cases[whole], [Interval(value=None, low=None, high=None)] * 3
    if min(len(np.unique(part.patient[side])) for side in (part.label, ~part.label)) >= _FEWEST_OF_A_CLASS:
        seeds = range(_REPEATS if len(part) < _CASES_FOR_ONE_REPEAT else 1)
        folds = [assign_parts(part.label.astype(int), part.patient, [1 / _FOLDS] * _FOLDS, seed) for seed in seeds]
        tests = [fold == number for fold in folds for number in range(_FOLDS)]
        found = added_value(part.label, [own[whole] for own in columns.values()], part.ranking, part.patient, tests)
        areas = list(map(Interval.of_estimate, found))
    return AddedValue(
        columns=list(columns), cases=len(part), without_image=areas[0], with_image=areas[1], gain=areas[2]
    )


def breakdown(cases: Triaged, extra: pd.DataFrame, site: Words, asked: Questions) -> Breakdown:
    readers = cut_offs(extra, asked.compare, asked.compare_from)
    scores = {name: other_score(extra, name)[0] for name in asked.compare}
    sets = [{name: score} for name, score in scores.items()] + ([scores] if len(scores) > 1 else [])
    return Breakdown(
        subgroups={name: subgroups(cases, levels(extra, name)) for name in asked.by},
        comparisons={name: comparison(cases, extra, site, name, readers.get(name)) for name in scores},
        added_value=[image_added_to(cases, columns) for columns in sets],
    )
