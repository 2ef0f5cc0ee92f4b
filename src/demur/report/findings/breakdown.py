"""What the cohort's other columns say of the model: subgroups, rival scores and readers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.data.performance import Counts, Headline, Interval, Rates, Record
from demur.data.splits import assign_parts
from demur.report.findings.cases import Triaged
from demur.report.findings.columns import grade_notes, levels, other_score
from demur.report.findings.performance import counts, headline, rates
from demur.report.findings.reader import ReaderStudy, cut_offs, reader_calls, reader_study
from demur.stats.added_value import added_value
from demur.stats.arrays import Floats, Words
from demur.stats.metrics import auroc_difference

_FOLDS = 5
_REPEATS = 4
_CASES_FOR_ONE_REPEAT = 5000
_FEWEST_OF_A_CLASS = 10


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
    """What `--by`, `--compare` and `--compare-from` ask."""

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
    part = cases[both]
    found = auroc_difference(part.label, part.ranking, score[both], part.patient)
    places = {own: both & (site == own) for own in sorted(set(site[both]))}
    by_site = {
        own: auroc_difference(cases.label[there], cases.ranking[there], score[there], cases.patient[there])
        for own, there in places.items()
        if len(places) > 1
    }
    return Comparison(
        by_site={own: Interval.of_estimate(areas["difference"]) for own, areas in by_site.items()},
        cases=len(part),
        left_out=int(np.sum(~both)),
        order=[f"{number}{letter}" for number, letter in order],
        reader=reader_study(cases, score, reader_calls(extra, name, acts_from), acts_from) if acts_from else None,
        **{area: Interval.of_estimate(estimate) for area, estimate in found.items()},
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
