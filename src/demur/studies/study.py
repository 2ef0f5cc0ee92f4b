"""What the studies share: turning their options into inputs and settings, and describing the labelled cases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from demur.arguments import Cohorts, command, names
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.exams import Per
from demur.data.policy import Policy, PolicySettings
from demur.data.recipe import Recipe
from demur.data.settings import Overrides, as_tables, merged, validated
from demur.errors import ArgumentError, InputError, option
from demur.files import PathLike
from demur.io import reading
from demur.io.layouts.manifest import BLIND
from demur.io.reading import CohortSource
from demur.io.rows import ReadOptions
from demur.io.sites import DESCRIPTION_LENGTH, NAME_LENGTH, Naming, checked_text
from demur.io.tables.table import key
from demur.model.card import Named
from demur.options import (
    AuditOptions,
    CohortNameOptions,
    ComparingOptions,
    NameOptions,
    ReadCohortOptions,
    ScreenOptions,
    TrainOptions,
)
from demur.progress import Notices
from demur.report.findings.breakdown import Questions, breakdown
from demur.report.findings.performance import Triaged
from demur.report.findings.sites import Sites, one_policy_at_each
from demur.report.findings.study import Study, characteristics, describe
from demur.stats.arrays import Bools, Words
from demur.studies.output import Run


def named_inputs(
    cohorts: Cohorts, options: CohortNameOptions, site: str | None = None
) -> tuple[list[CohortSource], Naming]:
    """The cohorts as a list, and their names. A mapping's keys are names too."""
    given = names(options.cohort_name)
    if isinstance(cohorts, Mapping):
        if given:
            raise ArgumentError("Name the cohorts by the dict's keys or by cohort_name, not by both.")
        given, cohorts = list(map(str, cohorts)), list(cohorts.values())
    sources = list(cohorts) if isinstance(cohorts, Sequence) and not isinstance(cohorts, str) else [cohorts]
    naming = Naming(site, given, names(options.cohort_description))
    naming.of_inputs(sources)
    return sources, naming


@command(ReadCohortOptions)
def read_cohort(options: ReadCohortOptions) -> Cohort:
    """Read a cohort once, to look at it and to give it to any function in place of its path."""
    sources, naming = named_inputs(options.source, options, options.site)
    by_component = options.mask_cases == "components"
    purpose = reading.Purpose(mask_components=by_component, rests_on_labels=False, naming=naming)
    return reading.read_cohort(sources, ReadOptions.of(options), Notices(), purpose)


def model_name(options: NameOptions) -> Named:
    return Named(
        name=checked_text(options.name or "", option("name"), NAME_LENGTH),
        description=checked_text(options.description or "", option("description"), DESCRIPTION_LENGTH),
    )


def questions(options: ComparingOptions) -> Questions:
    grades = [str(options.compare_from)] if isinstance(options.compare_from, float) else names(options.compare_from)
    return Questions(names(options.by), names(options.compare), grades)


def other_columns(cohort: Cohort) -> pd.DataFrame:
    """The columns that the options `by` and `compare` may name."""
    own: dict[str, Any] = {"split": cohort.cases.split, "class": cohort.cases.label}
    if cohort.sites and "site" not in map(key, cohort.extra):
        own["site"] = cohort.cases.site
    return cohort.extra.assign(**own)


def unblinded(extra: pd.DataFrame) -> Bools:
    """Which labels came from a reader who could see the model's answer, by a cohort's other columns."""
    cells = extra[[header for header in extra if key(header) == key(BLIND)]].map(str.strip).map(str.casefold)
    return np.asarray(cells.isin(("no", "n", "false", "0")).any(axis=1), dtype=bool)


def at_each_site(cases: Triaged, site: Words, policy: Policy, settings: PolicySettings) -> Sites | None:
    """The policy's results at the sites that have labels."""
    has_labels = np.isin(site, list(set(site[~cases.unknown])))  # NumPy compares text with each value in turn.
    return one_policy_at_each(cases[has_labels], site[has_labels], policy, settings.rule_out.ceiling)


def study_of(
    checked: CheckedCohort, cases: Triaged, asked: Questions, sites: Sites | None, compared: Triaged | None = None
) -> Study:
    """`compared` are the same cases, if other scores than those of `cases` are to answer what is `asked`."""
    cohort, site = checked.cohort, checked.cohort.cases.site.to_numpy()
    sides = [
        max((max(view.box.width, view.box.height) for view in views if view.box), default=np.nan)
        for views in cohort.views
    ]
    return Study(
        **describe(checked).fields(),
        **breakdown(cases if compared is None else compared, other_columns(cohort), site, asked).fields(),
        sites=sites,
        characteristics=characteristics(cases, site, cohort.extra, np.array(sides)),
    )


def recipe_files(recipe: PathLike, plan: Recipe) -> list[Path]:
    """What a recipe reads, which no output may replace."""
    return [Path(recipe), Path(plan.weights).expanduser()] if plan.weights else [Path(recipe)]


def read_for_recipe(
    run: Run,
    sources: Sequence[CohortSource],
    options: AuditOptions | ScreenOptions | TrainOptions,
    recipe: Recipe,
    naming: Naming | None = None,
) -> Cohort:
    """The cohort as the recipe would train on it. The run's results may replace none of its files."""
    per, by_component = options.per if isinstance(options, TrainOptions) else "image", recipe.mask_cases == "components"
    purpose = reading.Purpose(names(options.positive), (), by_component, naming=naming, per=cast(Per, per))
    cohort = reading.read_cohort(sources, ReadOptions.of(options), run.notices, purpose)
    run.output.spare(cohort.files)
    return cohort


def changed_policy(settings: PolicySettings, overrides: Overrides) -> PolicySettings:
    """`settings` with `overrides` applied. These commands train nothing, so only the policy's keys can be set."""
    tables = as_tables(overrides)
    changed = validated(Recipe, merged({"policy": settings.model_dump()}, tables), option("overrides")).policy
    if others := sorted(tables.keys() - {"policy"}):
        raise InputError(
            f"{option('overrides')} {others[0]}: nothing is trained here, so only keys under policy can be set."
        )
    return changed
