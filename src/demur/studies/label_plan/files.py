"""`plan.json` and `to-label.csv`: writing them, and matching a labelled file to its plan."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.base import Strict
from demur.data.case import CaseCheck
from demur.data.checked import CheckedCohort
from demur.data.labels import listed
from demur.data.policy import Gate, PolicySettings, Strata
from demur.data.problems import PLANNED_ID, planned_id
from demur.errors import InputError, option
from demur.files import content_key
from demur.io.tables.table import read_table
from demur.model.card import Scope, Source
from demur.stats.arrays import Ints
from demur.studies.output import view_cells

PLAN_FILE, TO_LABEL = "plan.json", "to-label.csv"
SHOWS_A_SCORE = re.compile(
    r"(\w+_)?(probability|tier|score|logit|prediction)(_.*)?|member_\d+|predicted_class|reason|mutual_information"
    r"|variance|entropy|unfamiliarity",
    re.IGNORECASE,
)

FORMAT = 2


def content_of(check: CaseCheck) -> str:
    """The pixels, and the boxes as a manifest keeps them."""
    views = ((view.digest, [round(float(f"{edge:.10g}"), 1) for edge in view.box or ()]) for view in check.views)
    return content_key(sorted(views))


class PlannedCase(Strict):
    """`content` is a hash of its pixels and boxes. `score` is the probability before any site map."""

    content: str
    score: float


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

    @property
    def name(self) -> str:
        """Each case's id begins with it. It is a hash of the keys that were stored, so it changes with any edit."""
        stored = self.model_dump(mode="json", exclude_unset=True)
        return f"{'chosen' if self.strata else 'random'}-{content_key(stored)[:8]}"

    def as_stored(self) -> "Plan":
        """With every default written out, so that a later release's defaults can't change it."""
        return Plan.model_validate(self.model_dump(mode="json"))


def to_label(cases: CheckedCohort, plan: Plan, folder: Path) -> pd.DataFrame:
    """A manifest of the plan's `cases`, with an empty label column and none that shows a score."""
    cohort, rows = cases.cohort, []
    extra = cohort.extra[[name for name in cohort.extra if not SHOWS_A_SCORE.fullmatch(name)]]
    for place, (case, views) in enumerate(zip(cohort.cases.itertuples(), cohort.views, strict=True)):
        name = planned_id(plan.name, place)
        for view in views:
            row = {"id": name, "label": "", "patient": case.patient, "source_id": case.id}
            row |= {"lesion": name if len(views) > 1 else "", **view_cells(view, folder), "plan": plan.name}
            others = extra.iloc[place].items()
            rows.append(row | {f"pool_{own}" if own.casefold() in row else own: cell for own, cell in others})
    table = pd.DataFrame(rows, dtype=object)
    return table.loc[:, (table != "").any() | (table.columns == "label")]


def refuse_to_lose_labels(path: Path) -> None:
    """Labels that were typed into an earlier list are someone's work, which nothing may replace."""
    if path.is_file() and any(read_table(path, ["label"], {}, "utf-8").text("label")):
        raise InputError(
            f"{path} has labels in it, so not even {option('force', True)} replaces it. Choose another {option('out')}."
        )


def write_plan(plan: Plan, path: Path) -> None:
    path.write_text(json.dumps({"name": plan.name, **plan.model_dump(mode="json")}), "utf-8")


def plan_file(given: Path) -> Path:
    return given / PLAN_FILE if given.is_dir() else given


def read_plan(path: Path, model_id: str) -> Plan:
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise InputError(f"{path} has plan format {values['format']}; this demur reads up to {FORMAT}. Upgrade it.")
        name, plan = values.pop("name"), Plan.model_validate(values)
    except FileNotFoundError:
        raise InputError(f"{option('plan')} {path}: there is no such file.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a {PLAN_FILE} as demur plan writes it.") from None
    if name != plan.name:
        raise InputError(f"{path} has been edited. Its bounds hold only for the plan as it was drawn.")
    if plan.model != model_id:
        raise InputError(
            f"{path} was drawn for the model with id {plan.model}, and this one has {model_id}. The cases were picked "
            "by that model's scores, so they can certify no other. Give that model."
        )
    return plan


def places_in_plan(cases: CheckedCohort, plan: Plan) -> Ints:
    """Each case's place in the plan, by what it shows. Any doubt is an error, as a swap could make a bound false."""
    ids = cases.cohort.cases.id
    if unusable := [
        f"{name}: {check.problems[0][1]}" for name, check in zip(ids, cases.checks, strict=True) if check.status
    ]:
        raise InputError(
            f"{len(unusable)} cases can't be read, such as {min(unusable)} If {TO_LABEL} was moved, put it back or "
            f"give {option('image_dir')}. A row that you delete counts as a missing label."
        )
    marks = {name: mark for name in ids if (mark := PLANNED_ID.match(name.casefold()))}
    if others := sorted({mark[1] for mark in marks.values()} - {plan.name}):
        raise InputError(f"These cases are from the plan {others[0]}, and the one given is {plan.name}.")
    known = {case.content: place for place, case in enumerate(plan.cases)}
    places = np.array([known.get(content_of(check), -1) for check in cases.checks])
    faults = {
        "are not in the plan, or their image or box has changed": places < 0,
        "are listed more than once": pd.Series(places).duplicated(keep=False).to_numpy(),
        "have another row's image, as after sorting only some columns": np.array(
            [name in marks and int(marks[name][2]) != place + 1 for name, place in zip(ids, places, strict=True)]
        ),
    }
    for fault, faulty in faults.items():
        if faulty.any():
            raise InputError(
                f"{faulty.sum()} cases {fault}: {listed(sorted(ids[faulty]))}. Only the plan's own rows, with their "
                "labels filled in, can certify."
            )
    return places
