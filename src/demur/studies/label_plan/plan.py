"""`demur plan` chooses which cases to label, at first or in a further round."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from demur.arguments import command, names
from demur.data.case import View
from demur.data.checked import CheckedCohort, planned_id
from demur.data.policy import Gate
from demur.errors import InputError, flag, option
from demur.files import content_key
from demur.io.reading import CohortSource
from demur.io.tables.table import key, read_table
from demur.model.decide import Decisions
from demur.options import PlanOptions, PositiveOptions
from demur.report.findings.study import sources_of
from demur.stats.arrays import Ints
from demur.stats.chosen import stratum_of
from demur.stats.label_plan import Planner
from demur.stats.rounds import ROUND_SHARES
from demur.studies.label_plan.forecast import (
    Forecast,
    FurtherRound,
    Planning,
    other_budgets,
    other_targets,
    planning_report,
    round_report,
)
from demur.studies.label_plan.next_step import command_line, per_flags, sibling
from demur.studies.label_plan.stored import (
    PLAN_FILE,
    TO_LABEL,
    Plan,
    PlannedCase,
    PoolSample,
    content_of,
    names_of,
    places_in_plan,
    plan_file,
    read_plan,
)
from demur.studies.label_plan.study import PlannedStudy, refuse_a_least_size
from demur.studies.label_plan.ways import Way, other_ways
from demur.studies.output import Result, Run, kept_columns, view_cells
from demur.studies.scored import (
    ScoredCohort,
    cohort_outcome,
    inherited_settings,
    model_and_cohort,
    require_boxes,
    score_cohort,
    site_evidence,
)
from demur.studies.study import changed_policy

SHOWS_A_SCORE = re.compile(
    r"(\w+_)?(probability|tier|score|logit|prediction)(_.*)?|member_\d+|predicted_class|reason|mutual_information"
    r"|variance|entropy|unfamiliarity",
    re.IGNORECASE,
)

_POOL_KEPT = 5000
_OF_ONE_IMAGE = ("exam", "examid", "side", "laterality", "boxsource")
"""Columns, by their keys, that would change what the rows of an exam are read as."""
_FINDS_A_CASE = re.compile(r"accession(no|number)?|(study|exam)?date|side|laterality")
_SPACINGS = ("spacing", "spacingx", "spacingy")


def refuse_to_lose_labels(path: Path) -> None:
    """Labels that were typed into an earlier list are someone's work, which nothing may replace."""
    if path.is_file() and any(read_table(path, ["label"], {}, "utf-8").text("label")):
        raise InputError(
            f"{path} has labels in it, so not even {option('force', True)} replaces it. Choose another {option('out')}."
        )


def _pool_sample(checked: CheckedCohort, decisions: Decisions) -> PoolSample:
    """The key order is a seeded shuffle, so its first patients are a random part."""
    kept = decisions[np.flatnonzero(checked.patients.drawn & np.isfinite(decisions.probability))[:_POOL_KEPT]]
    return PoolSample(
        score=kept.probability.tolist(),
        unfamiliarity=kept.unfamiliarity.tolist(),
        stopped=(kept.stopped_by != "").tolist(),
    )


def _carried(extra: pd.DataFrame, per: str, kept: Sequence[str]) -> list[str]:
    """Of the pool's other columns, those that find the case and those `kept`. The spacing is written anew."""
    dropped = _SPACINGS if per == "image" else _SPACINGS + _OF_ONE_IMAGE
    wanted = (name for name in extra if name in kept or _FINDS_A_CASE.fullmatch(key(name)))
    return [name for name in wanted if not SHOWS_A_SCORE.fullmatch(name) and key(name) not in dropped]


def _view_cells(view: View, folder: Path) -> dict[str, str]:
    width, height = map(repr, view.spacing) if view.spacing else ("", "")
    return view_cells(view, folder) | {"spacing_x": width, "spacing_y": height}


def _image_cases(name: str, views: Sequence[View]) -> Iterator[tuple[str, list[View]]]:
    """The id and the views of a case, or of each of an exam's image cases."""
    for number, (part, own) in enumerate(groupby(views, lambda view: view.part), 1):
        yield f"{name}#{number}" if part else name, list(own)


def to_label(cases: CheckedCohort, plan: Plan, folder: Path, kept: Sequence[str]) -> pd.DataFrame:
    """A manifest of the plan's `cases`, with an empty label column and none that shows a score.

    An exam takes the plan's id as its name. Only a case's first image has the pool's other columns.
    """
    cohort, per, rows = cases.cohort, plan.per, []
    extra, has_patients = cohort.extra[_carried(cohort.extra, per, kept)], cohort.cases.patient.any()
    for place, (case, views) in enumerate(zip(cohort.cases.itertuples(), cohort.views, strict=True)):
        name = planned_id(plan.name, place)
        whose = {"patient": case.patient}
        if per != "image":
            whose = {per: name, "patient": case.patient or (name if has_patients or per == "patient" else "")}
        for number, (image_id, own_views) in enumerate(_image_cases(name, views)):
            others = list(extra.iloc[place].items()) if number == 0 else []
            for view in own_views:
                row = {"id": image_id, "label": "", **whose, "source_id": case.id}
                row |= {
                    "lesion": image_id if len(own_views) > 1 else "",
                    **_view_cells(view, folder),
                    "plan": plan.name,
                }
                rows.append(row | {f"pool_{own}" if own.casefold() in row else own: cell for own, cell in others})
    table = pd.DataFrame(rows, dtype=object).fillna("")
    return table.loc[:, (table != "").any() | (table.columns == "label")]


class _Pool(NamedTuple):
    """`eligible` are the places, among the `scored` cases, of one for each patient that passes the gates."""

    scored: ScoredCohort
    decisions: Decisions
    eligible: Ints
    contents: list[str]
    planner: Planner

    @classmethod
    def of(cls, scored: ScoredCohort, gate: Gate) -> "_Pool":
        decisions, card = scored.before_any_site_map(gate), scored.card
        eligible = np.flatnonzero(scored.cases.patients.independent & (decisions.stopped_by == ""))
        planner = Planner.of(decisions.probability[eligible], card.seed, card.certificate.site_map)
        contents = [content_of(scored.cases.checks[case]) for case in eligible]
        return cls(scored, decisions, eligible, contents, planner)

    @property
    def patients(self) -> int:
        return int(self.scored.cases.patients.independent.sum())

    def planned_cases(self, places: Ints) -> list[PlannedCase]:
        contents, rows = self.contents, self.scored.cases.cohort.cases.iloc[self.eligible[places]]
        named = zip(places, map(names_of, rows.patient, rows.id), strict=True)
        return [PlannedCase(content=contents[at], score=self.planner.score[at], names=own) for at, own in named]

    def to_label(self, places: Ints, made: Plan, options: PlanOptions, run: Run) -> pd.DataFrame:
        drawn = self.scored.cases.take(self.eligible[places])
        kept = kept_columns(drawn.cohort.extra, names(options.keep))
        kept += kept_columns(drawn.cohort.extra, self.scored.card.clinical_inputs)
        return to_label(drawn, made, run.output.folder, kept)


def _write(made: Plan, table: pd.DataFrame, pool: _Pool, options: PlanOptions, run: Run) -> str:
    """Stages the plan and its list, and returns the command that certifies from them."""
    folder = run.output.folder
    (run.output.staging / PLAN_FILE).write_text(
        json.dumps({"name": made.name, **made.model_dump(mode="json")}), "utf-8"
    )
    run.write(table, TO_LABEL, for_excel=True)
    files = folder / TO_LABEL, flag("plan"), folder / PLAN_FILE
    flags = ([flag("cropped")] if options.cropped else []) + per_flags(options.per)
    return command_line(sibling(folder, "adapted"), "adapt", pool.scored.predictor.path, *files, *flags)


def _first_round(scored: ScoredCohort, cases_read: int, options: PlanOptions, run: Run) -> Result:
    card, checked, labels = scored.card, scored.cases, options.labels
    settings = changed_policy(inherited_settings(scored.certificate), options.overrides)
    refuse_a_least_size(settings, scored.certificate.settings)
    if settings.kind != "certified":
        raise InputError(f"A plan is for a certified policy. For policy.kind={settings.kind}, label a random sample.")
    gate, source = scored.site_gate(settings, run.notices), sources_of(checked.cohort)[0]
    site_evidence(source, scored.known_to_be_new, options.independent, run.notices)
    pool = _Pool.of(scored, gate)
    planner, eligible = pool.planner, len(pool.eligible)
    if labels > eligible:
        raise InputError(f"{option('labels', labels)}: only {eligible} of the pool's patients pass the gates.")

    design, passing = planner.choose(labels, settings).design, eligible / pool.patients
    places, strata = planner.draw(design, labels)
    made = Plan(
        model=scored.predictor.id,
        source=source,
        patients=eligible,
        known_to_be_new=scored.known_to_be_new,
        settings=settings,
        gate=gate,
        strata=strata,
        cases=pool.planned_cases(places),
        pool=_pool_sample(checked, pool.decisions),
        pool_key=content_key(pool.contents),
        scope=scored.scope,
        independent=options.independent,
    ).as_stored()
    forecast = Forecast.of(planner.forecast(design, labels, settings), labels, settings, passing)
    counts = np.bincount(stratum_of(planner.score[places], strata.cuts), minlength=3).tolist() if strata else [labels]
    itself = Way(name="this plan", certified=True, decided=forecast.decided, how="")
    found = Planning(
        model=scored.predictor.id,
        cohort=checked.cohort.name,
        cases=cases_read,
        patients=pool.patients,
        passing=eligible,
        plan=made.name,
        strata=strata,
        labels_by_stratum=counts,
        forecast=forecast,
        budgets=other_budgets(planner, forecast, settings, passing),
        targets=other_targets(planner, labels, settings, passing),
        ways=[itself, *other_ways(planner, labels, settings, passing)],
        left_out=checked.left_out,
        adapt_command=_write(made, pool.to_label(places, made, options, run), pool, options, run),
    )
    return run.publish(found, planning_report(found, card), card=card)


def _labelled_so_far(scored: ScoredCohort, source: CohortSource, options: PlanOptions, run: Run) -> ScoredCohort:
    """A plan wrote this list, so the options for the pool's own columns and folders do not apply."""
    as_written = replace(options, split=None, columns=None, image_dir=None, mask_dir=None, class_level=None)
    cohort = scored.predictor.read([source], as_written, run.notices, positive=[])
    run.output.spare(cohort.files)
    outcome = cohort_outcome(cohort, scored.card, PositiveOptions())
    return score_cohort(scored.predictor, cohort, outcome, options.cache, run.notices)


def _with_labels(table: pd.DataFrame, made: Plan, labelled: CheckedCohort, places: Ints) -> pd.DataFrame:
    """The new list, with the labels so far and all else that was typed beside them."""
    given = labelled.cohort.extra.assign(label=labelled.cohort.cases.label).set_axis(
        [planned_id(made.name, own) for own in places]
    )
    case = table.id.str.partition("#")[0]
    typed = [name for name in given if name == "label" or key(name) not in map(key, table)]
    return table.assign(**{name: case.map(given[name]).fillna("") for name in typed})


def _check_can_continue(before: Plan, pool: _Pool, options: PlanOptions) -> None:
    if before.settings.looks == "one" or len(before.rounds) == len(ROUND_SHARES):
        why = "was drawn for one look" if before.settings.looks == "one" else f"has had its {len(ROUND_SHARES)} rounds"
        raise InputError(f"This plan {why}, so none of its error level is left. Plan anew, on other patients.")
    if options.overrides:
        raise InputError(f"A further round keeps the plan's targets, so it takes no {option('overrides')}.")
    if content_key(pool.contents) != before.pool_key:
        raise InputError(
            f"This is not the pool that the plan was drawn from, which had {before.patients:,} patients that pass the "
            f"gates; this has {len(pool.eligible):,}. Give the very same cases, with the same options."
        )
    if options.labels > (left := pool.planner.left_to_draw(before.rounds)):
        raise InputError(f"{option('labels', options.labels)}: only {left} more patients can be drawn.")


def _further_round(scored: ScoredCohort, before: Plan, source: CohortSource, options: PlanOptions, run: Run) -> Result:
    pool = _Pool.of(scored, before.gate)
    _check_can_continue(before, pool, options)
    labelled = _labelled_so_far(scored, source, options, run)
    places = places_in_plan(labelled.cases, before)
    so_far = PlannedStudy.of(before, labelled, places, before.settings, "exact")
    place_of = {content: place for place, content in enumerate(pool.contents)}
    drawn = np.array([place_of[case.content] for case in before.cases])
    new, last = pool.planner.draw_more(before.rounds, drawn, options.labels, before.settings)
    grown = {"earlier": before.rounds, "strata": last.strata, "cases": [*before.cases, *pool.planned_cases(new)]}
    made = before.model_copy(update=grown).as_stored()
    table = _with_labels(pool.to_label(np.concatenate([drawn, new]), made, options, run), made, labelled.cases, places)
    found = FurtherRound(
        model=scored.predictor.id,
        cohort=before.source.name,
        plan=made.name,
        round=len(made.rounds),
        labels=options.labels,
        missing=int(np.sum(~so_far.answers.known)),
        strata=last.strata,
        now=so_far.outlook(before),
        forecast=so_far.outlook(made),
        adapt_command=_write(made, table, pool, options, run),
    )
    return run.publish(found, round_report(found, scored.card), card=scored.card)


@command(PlanOptions)
def plan(options: PlanOptions) -> Result:
    """Write `out/to-label.csv`, to be filled in, and `out/plan.json`, with which `adapt` certifies from it."""
    if (options.after is None) != (options.labelled is None):
        raise InputError(f"A further round needs both {option('after', PLAN_FILE)} and {option('labelled', TO_LABEL)}.")
    after = plan_file(options.after)
    opening = model_and_cohort(
        "plan", options, options.pool, PLAN_FILE, TO_LABEL, more_inputs=[after, options.labelled]
    )
    with opening as (run, predictor, read):
        notices, before = run.notices, after and read_plan(after, predictor.id)
        refuse_to_lose_labels(run.output.folder / TO_LABEL)
        read = predictor.to_search(read) if options.find else read
        require_boxes(read, predictor)
        kept_columns(read.extra, names(options.keep))
        if labelled := int((read.cases.label != "").sum()):
            notices.add(f"{labelled} cases of the pool have a label. The plan does not look at those, or copy them.")
        pool = score_cohort(predictor, read, {}, options.cache, notices)
        pool = pool.new_to_the_model(predictor.card.provenance.images, "trained", notices)
        pool = pool.new_to_the_model(predictor.card.adaptation_images, "adapted", notices)
        if before and options.labelled is not None:
            return _further_round(pool, before, options.labelled, options, run)
        return _first_round(pool, len(read), options, run)
