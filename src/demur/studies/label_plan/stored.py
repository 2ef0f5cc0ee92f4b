"""`plan.json`, and matching a list of labelled cases to it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.base import Strict
from demur.data.case import CaseCheck
from demur.data.checked import PLANNED_ID, CheckedCohort
from demur.data.cohort import Cohort
from demur.data.labels import listed
from demur.data.policy import Gate, PolicySettings, Round, Strata
from demur.errors import InputError, option
from demur.files import PathLike, content_key
from demur.model.card import Scope, Source
from demur.stats.arrays import Bools, Ints

PLAN_FILE, TO_LABEL = "plan.json", "to-label.csv"
FORMAT = 2


def content_of(check: CaseCheck) -> str:
    """The pixels, and the boxes as a manifest keeps them."""
    views = ((view.digest, [round(float(f"{edge:.10g}"), 1) for edge in view.box or ()]) for view in check.views)
    return content_key(sorted(views))


class PlannedCase(Strict):
    """`content` is a hash of its pixels and boxes. `score` is the probability before any site map."""

    content: str
    score: float
    names: tuple[str, str] | None = None
    """Hashes of its `patient` and `source_id` in the list, by which a person looks it up."""


class PoolSample(Strict):
    """A random part of the pool, one case for each patient, tied to no one. It becomes `monitor`'s reference."""

    score: list[float]
    unfamiliarity: list[float]
    stopped: list[bool]


class Plan(Strict):
    """`strata` is None for a plain random sample. `cases` are in the order of `to-label.csv`."""

    format: int = FORMAT
    model: str
    source: Source
    patients: int
    """In the pool, that pass the gates."""
    known_to_be_new: bool
    settings: PolicySettings
    gate: Gate
    strata: Strata | None
    cases: list[PlannedCase]
    pool: PoolSample
    scope: Scope | None = None
    """What the scores are of. Format 1 did not say."""
    independent: bool = False
    earlier: list[Round] = []  # noqa: RUF012
    """The rounds before the last. Their cases come first."""
    pool_key: str = ""
    """A hash of the cases that could be drawn, which a further round must have too."""

    @property
    def rounds(self) -> list[Round]:
        return [*self.earlier, Round(labels=len(self.cases), strata=self.strata)]

    @property
    def name(self) -> str:
        """Each case's id begins with it. It is a hash of the keys that were stored, so it changes with any edit."""
        stored = self.model_dump(mode="json", exclude_unset=True)
        return f"{'chosen' if self.strata else 'random'}-{content_key(stored)[:8]}"

    @property
    def per(self) -> str:
        return self.scope.unit if self.scope and self.scope.unit in ("exam", "patient") else "image"

    def as_stored(self) -> "Plan":
        """With every default written out, so that a later release's defaults can't change it."""
        return Plan.model_validate(self.model_dump(mode="json"))


def plan_file(given: PathLike | None) -> Path | None:
    """A plan may be named by its folder."""
    return None if given is None else Path(given) / PLAN_FILE if Path(given).is_dir() else Path(given)


def read_plan(path: Path, model_id: str | None = None) -> Plan:
    """A stored plan, which must be unedited, and for this model if one is given."""
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise InputError(f"{path} has plan format {values['format']}; this demur reads up to {FORMAT}. Upgrade it.")
        name, plan = values.pop("name"), Plan.model_validate(values)
    except FileNotFoundError:
        raise InputError(f"There is no plan {path}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a {PLAN_FILE} as demur plan writes it.") from None
    if name != plan.name:
        raise InputError(f"{path} has been edited. Its bounds hold only for the plan as it was drawn.")
    if model_id and plan.model != model_id:
        raise InputError(
            f"{path} was drawn for the model with id {plan.model}, and this one has {model_id}. The cases were picked "
            "by that model's scores, so they can certify no other. Give that model."
        )
    return plan


def names_of(patient: str, source_id: str) -> tuple[str, str]:
    return content_key(patient)[:12], content_key(source_id)[:12]


def _has_anothers_name(cohort: Cohort, places: Ints, plan: Plan) -> Bools:
    """A name that a spreadsheet has only respelt is no other case's."""
    given = map(names_of, cohort.cases.patient, cohort.extra.get("source_id", [""] * len(cohort)))
    taken = {pair for case in plan.cases for pair in enumerate(case.names or ())} - set(enumerate(names_of("", "")))
    planned = (set(enumerate(plan.cases[place].names or ())) for place in places)
    return np.array([bool(set(enumerate(own)) & (taken - right)) for own, right in zip(given, planned, strict=True)])


def places_in_plan(cases: CheckedCohort, plan: Plan) -> Ints:
    """Each case's place in the plan, by what it shows. Any doubt is an error, as a swap could make a bound false."""
    ids = cases.cohort.cases.id
    known = {case.content: place for place, case in enumerate(plan.cases)}
    places = np.array([known.get(content_of(check), -1) for check in cases.checks])
    # An exam may have been drawn with a blank image among its others.
    excused = (places >= 0) & (plan.per != "image")
    named = zip(ids, cases.checks, excused, strict=True)
    if unusable := [f"{name}: {check.problems[0][1]}" for name, check, drawn in named if check.status and not drawn]:
        raise InputError(
            f"{len(unusable)} cases can't be read, such as {min(unusable)} If {TO_LABEL} was moved, put it back or "
            f"give {option('image_dir')}. A case whose rows you delete counts as a missing label."
        )
    marks = {name: mark for name in ids if (mark := PLANNED_ID.match(name.casefold()))}
    if others := sorted({mark[1] for mark in marks.values()} - {plan.name}):
        raise InputError(f"These cases are from the plan {others[0]}, and the one given is {plan.name}.")
    changed = "their image or box has changed" if plan.per == "image" else "have lost or changed an image or a box"
    faults = {
        f"are not in the plan, or {changed}": places < 0,
        "are listed more than once": pd.Series(places).duplicated(keep=False).to_numpy(),
        "have another row's image, as after sorting only some columns": np.array(
            [name in marks and int(marks[name][2]) != place + 1 for name, place in zip(ids, places, strict=True)]
        ),
        "have another row's patient or source_id, as after sorting only some columns": _has_anothers_name(
            cases.cohort, places, plan
        ),
    }
    for fault, faulty in faults.items():
        if faulty.any():
            raise InputError(
                f"{faulty.sum()} cases {fault}: {listed(sorted(ids[faulty]))}. Only the plan's own rows, with their "
                "labels filled in, can certify."
            )
    return places
