"""The steps that `train`, `evaluate`, `adapt` and `assess` share once they have labelled predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from demur.cohorts.checked import CheckedCohort
from demur.cohorts.cohort import Cohort
from demur.cohorts.reading import CohortSource
from demur.cohorts.sites import DESCRIPTION_LENGTH, NAME_LENGTH, Naming, checked_text
from demur.cohorts.tables import key
from demur.errors import ArgumentError
from demur.findings.breakdown import Questions, breakdown
from demur.findings.cases import Triaged
from demur.findings.characteristics import Characteristics, characteristics
from demur.findings.columns import column
from demur.findings.commands import Study
from demur.findings.description import describe
from demur.findings.sites import Sites
from demur.schema.model import Named
from demur.workflows.options import Names, names

Cohorts = CohortSource | Sequence[CohortSource] | Mapping[str, CohortSource]
Grades = Names | float


def named_inputs(
    cohorts: Cohorts, site: str | None, cohort_name: Names, cohort_description: Names
) -> tuple[list[CohortSource], Naming]:
    """A mapping gives each cohort's name."""
    given = names(cohort_name)
    if isinstance(cohorts, Mapping):
        if given:
            raise ArgumentError("Name the cohorts by the dict's keys or by cohort_name, not by both.")
        given, cohorts = list(map(str, cohorts)), list(cohorts.values())
    sources = list(cohorts) if isinstance(cohorts, Sequence) and not isinstance(cohorts, str) else [cohorts]
    naming = Naming(site, given, names(cohort_description))
    naming.of_inputs(sources)
    return sources, naming


def model_name(name: str | None, description: str | None) -> Named:
    return Named(
        name=checked_text(name or "", "--name", NAME_LENGTH),
        description=checked_text(description or "", "--description", DESCRIPTION_LENGTH),
    )


def questions(by: Names, compare: Names, compare_from: Grades) -> Questions:
    grades = [str(compare_from)] if isinstance(compare_from, float) else names(compare_from)
    return Questions(names(by), names(compare), grades)


def other_columns(cohort: Cohort) -> pd.DataFrame:
    """Those that `--by` and `--compare` may name."""
    own: dict[str, Any] = {"split": cohort.cases.split, "class": cohort.cases.label}
    if cohort.sites and "site" not in map(key, cohort.extra):
        own["site"] = cohort.cases.site
    return cohort.extra.assign(**own)


def kept_columns(extra: pd.DataFrame, keep: Sequence[str]) -> list[str]:
    """The headers that `keep` names, or all of them for `all`."""
    if "all" in keep and "all" not in extra:
        return list(extra)
    for name in keep:
        column(extra, name, "--keep")
    return [header for header in extra if key(header) in map(key, keep)]


def with_columns(table: pd.DataFrame, extra: pd.DataFrame) -> pd.DataFrame:
    """The cohort's columns go last. One that has the name of one of ours gets `cohort_` in front."""
    taken = {*map(key, table), "fold"}
    named = extra.rename(
        columns=lambda name: (
            f"cohort_{name}" if key(name) in taken or key(name).startswith(("member", "probability")) else name
        )
    )
    return pd.concat([table, named.set_axis(table.index)], axis=1)


def with_cohort_columns(table: pd.DataFrame, checked: CheckedCohort, kept: Sequence[str]) -> pd.DataFrame:
    """`table` is in the order of the input. It gains the site, where there are sites."""
    cohort = checked.cohort.take(checked.input_order)
    if not cohort.sites:
        return with_columns(table, cohort.extra[list(kept)])
    other = [name for name in kept if not (key(name) == "site" and cohort.extra[name].equals(cohort.cases.site))]
    return with_columns(table.assign(site=cohort.cases.site.to_numpy()), cohort.extra[other])


def _characteristics(checked: CheckedCohort, cases: Triaged) -> Characteristics:
    cohort = checked.cohort
    sides = [
        max((max(view.box.width, view.box.height) for view in views if view.box), default=np.nan)
        for views in cohort.views
    ]
    return characteristics(cases, cohort.cases.site.to_numpy(), cohort.extra, np.array(sides))


def study_of(
    checked: CheckedCohort, cases: Triaged, asked: Questions, sites: Sites | None, compared: Triaged | None = None
) -> Study:
    """`compared` are the same cases, if other scores than those of `cases` are to answer what is `asked`."""
    site = checked.cohort.cases.site.to_numpy()
    return Study(
        **describe(checked).fields(),
        **breakdown(cases if compared is None else compared, other_columns(checked.cohort), site, asked).fields(),
        sites=sites,
        characteristics=_characteristics(checked, cases),
    )
