"""`demur plan` chooses which cases to label, and `adapt` certifies from them once they match that plan."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from demur.arguments import command, names
from demur.data.base import Strict
from demur.data.case import CaseCheck, View
from demur.data.checked import PLANNED_ID, CheckedCohort, planned_id
from demur.data.labels import listed
from demur.data.policy import Evidence, Gate, PolicySettings, Strata, TierName
from demur.data.settings import Overrides
from demur.errors import InputError, flag, option
from demur.files import content_key
from demur.io.tables.table import key, read_table
from demur.model.card import Adaptation, Certificate, Scope, Source
from demur.model.decide import Decisions
from demur.options import PlanOptions
from demur.progress import Notices
from demur.report.findings.study import label_sources, sources_of
from demur.stats import drift
from demur.stats.arrays import Bools, Floats, Ints, Words
from demur.stats.calibration import apply_site_map, effective_cases
from demur.stats.chosen import Answers, fit_planned, stratum_of
from demur.stats.label_plan import Planner
from demur.stats.policy import SiteFit, assign
from demur.studies.label_plan.findings import (
    PlannedAdaptation,
    estimated_rates,
    planned_thousands,
    stratum_counts,
    why_closed_by_plan,
)
from demur.studies.label_plan.forecast import Forecast, Planning, other_budgets, other_targets, planning_report
from demur.studies.label_plan.next_step import (
    Commands,
    NextStep,
    best_first,
    closed_tiers,
    command_line,
    flags_for,
    from_chosen_labels,
    per_flags,
    sibling,
)
from demur.studies.output import Result, kept_columns, view_cells
from demur.studies.scored import (
    inherited_settings,
    model_and_cohort,
    renewed,
    require_boxes,
    score_cohort,
    site_evidence,
)
from demur.studies.study import changed_policy, unblinded

PLAN_FILE, TO_LABEL = "plan.json", "to-label.csv"
SHOWS_A_SCORE = re.compile(
    r"(\w+_)?(probability|tier|score|logit|prediction)(_.*)?|member_\d+|predicted_class|reason|mutual_information"
    r"|variance|entropy|unfamiliarity",
    re.IGNORECASE,
)

FORMAT = 2

_POOL_KEPT = 5000
_OF_ONE_IMAGE = ("exam", "examid", "side", "laterality", "boxsource")
"""Columns, by their keys, that would change what the rows of an exam are read as."""
_FINDS_A_CASE = re.compile(r"accession(no|number)?|(study|exam)?date|side|laterality")
_SPACINGS = ("spacing", "spacingx", "spacingy")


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

    @property
    def per(self) -> str:
        return self.scope.unit if self.scope and self.scope.unit in ("exam", "patient") else "image"

    def as_stored(self) -> "Plan":
        """With every default written out, so that a later release's defaults can't change it."""
        return Plan.model_validate(self.model_dump(mode="json"))


def refuse_to_lose_labels(path: Path) -> None:
    """Labels that were typed into an earlier list are someone's work, which nothing may replace."""
    if path.is_file() and any(read_table(path, ["label"], {}, "utf-8").text("label")):
        raise InputError(
            f"{path} has labels in it, so not even {option('force', True)} replaces it. Choose another {option('out')}."
        )


def _refuse_a_least_size(*settings: PolicySettings) -> None:
    if any(own.rule_in.min_size_mm for own in settings):
        raise InputError(
            "A plan keeps no sizes, so neither it nor its model can have policy.rule_in.min_size_mm. To use that, "
            "label a random sample and run demur adapt with no plan."
        )


def _pool_sample(checked: CheckedCohort, decisions: Decisions) -> PoolSample:
    """The key order is a seeded shuffle, so its first patients are a random part."""
    kept = decisions[np.flatnonzero(checked.patients.drawn & np.isfinite(decisions.probability))[:_POOL_KEPT]]
    return PoolSample(
        score=kept.probability.tolist(),
        unfamiliarity=kept.unfamiliarity.tolist(),
        stopped=(kept.stopped_by != "").tolist(),
    )


@command(PlanOptions)
def plan(options: PlanOptions) -> Result:
    """Write `out/to-label.csv`, to be filled in, and `out/plan.json`, with which `adapt` certifies from it."""
    with model_and_cohort("plan", options, options.pool, PLAN_FILE, TO_LABEL) as (run, predictor, read):
        output, notices = run.output, run.notices
        refuse_to_lose_labels(output.folder / TO_LABEL)
        read = predictor.to_search(read) if options.find else read
        require_boxes(read, predictor)
        kept = kept_columns(read.extra, names(options.keep))
        if labelled := int((read.cases.label != "").sum()):
            notices.add(f"{labelled} cases of the pool have a label. The plan does not look at those, or copy them.")
        pool = score_cohort(predictor, read, {}, options.cache, notices)
        pool = pool.new_to_the_model(predictor.card.provenance.images, "trained", notices)
        pool = pool.new_to_the_model(predictor.card.adaptation_images, "adapted", notices)
        card, checked = pool.card, pool.cases
        settings = changed_policy(inherited_settings(pool.certificate), options.overrides)
        _refuse_a_least_size(settings, pool.certificate.settings)
        if settings.kind != "certified":
            raise InputError(
                f"A plan is for a certified policy. For policy.kind={settings.kind}, label a random sample."
            )
        gate, source = pool.site_gate(settings, notices), sources_of(checked.cohort)[0]
        site_evidence(source, pool.known_to_be_new, options.independent, notices)
        decisions = pool.before_any_site_map(gate)
        eligible = np.flatnonzero(checked.patients.independent & (decisions.stopped_by == ""))
        if options.labels > len(eligible):
            raise InputError(
                f"{option('labels', options.labels)}: only {len(eligible)} of the pool's patients pass the gates."
            )

        planner = Planner.of(decisions.probability[eligible], card.seed, card.certificate.site_map)
        patients = int(checked.patients.independent.sum())
        design, passing = planner.choose(options.labels, settings).design, len(eligible) / patients
        places, strata = planner.draw(design, options.labels)
        drawn, scores = checked.take(eligible[places]), planner.score[places]
        picked = zip(drawn.checks, scores, strict=True)
        made = Plan(
            model=predictor.id,
            source=source,
            patients=len(eligible),
            known_to_be_new=pool.known_to_be_new,
            settings=settings,
            gate=gate,
            strata=strata,
            cases=[PlannedCase(content=content_of(check), score=score) for check, score in picked],
            pool=_pool_sample(checked, decisions),
            scope=pool.scope,
            independent=options.independent,
        ).as_stored()
        stored = json.dumps({"name": made.name, **made.model_dump(mode="json")})
        (output.staging / PLAN_FILE).write_text(stored, "utf-8")
        kept += kept_columns(drawn.cohort.extra, card.clinical_inputs)
        run.write(to_label(drawn, made, output.folder, kept), TO_LABEL, for_excel=True)

        forecast = Forecast.of(planner.forecast(design, options.labels, settings), options.labels, settings, passing)
        files = output.folder / TO_LABEL, flag("plan"), output.folder / PLAN_FILE
        flags = ([flag("cropped")] if options.cropped else []) + per_flags(options.per)
        counts = np.bincount(stratum_of(scores, strata.cuts), minlength=3).tolist() if strata else [options.labels]
        found = Planning(
            model=predictor.id,
            cohort=read.name,
            cases=len(read),
            patients=patients,
            passing=len(eligible),
            plan=made.name,
            strata=strata,
            labels_by_stratum=counts,
            forecast=forecast,
            budgets=other_budgets(planner, forecast, settings, passing),
            targets=other_targets(planner, options.labels, settings, passing),
            left_out=checked.left_out,
            adapt_command=command_line(sibling(output.folder, "adapted"), "adapt", predictor.path, *files, *flags),
        )
        return run.publish(found, planning_report(found, card), card=card)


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

    An exam or a patient takes the plan's id as its name, and has the pool's other columns with its first image only.
    """
    cohort, per, rows = cases.cohort, plan.per, []
    extra, has_patients = cohort.extra[_carried(cohort.extra, per, kept)], cohort.cases.patient.any()
    for place, (case, views) in enumerate(zip(cohort.cases.itertuples(), cohort.views, strict=True)):
        name = planned_id(plan.name, place)
        whose = {"patient": case.patient}
        if per != "image":
            whose = {"patient": case.patient or (name if has_patients else ""), per: name}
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


def read_plan(path: Path, model_id: str | None = None) -> Plan:
    """A stored plan, which must be unedited, and for this model if one is given."""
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
    if model_id and plan.model != model_id:
        raise InputError(
            f"{path} was drawn for the model with id {plan.model}, and this one has {model_id}. The cases were picked "
            "by that model's scores, so they can certify no other. Give that model."
        )
    return plan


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
    }
    for fault, faulty in faults.items():
        if faulty.any():
            raise InputError(
                f"{faulty.sum()} cases {fault}: {listed(sorted(ids[faulty]))}. Only the plan's own rows, with their "
                "labels filled in, can certify."
            )
    return places


def planned_settings(plan: Plan, overrides: Overrides, notices: Notices) -> PolicySettings:
    planned = plan.settings
    settings = changed_policy(planned, overrides)
    _refuse_a_least_size(settings)
    if settings.model_copy(update={"rule_out": planned.rule_out, "rule_in": planned.rule_in}) != planned:
        raise InputError(
            f"With a plan, {option('overrides')} can change only the targets. The plan fixed all the rest."
        )
    if settings != planned:
        notices.add(
            f"The plan was drawn for other targets than those of{flags_for(settings, planned)}. A bound holds only for "
            "a target that was fixed before any label was seen, so the evidence is unverified."
        )
    return settings


def _tiers(certificate: Certificate, score: Floats, stopped: Bools | None = None) -> Words:
    """For scores from before any site map. The paper's gate on disagreement is not applied."""
    gate = np.where(False if stopped is None else stopped, "a gate", np.full(len(score), "", dtype=object))
    return assign(certificate.policy, apply_site_map(certificate.site_map, score), np.zeros(len(score)), gate).tier


@dataclass(frozen=True)
class PlannedStudy:
    plan: Plan
    answers: Answers
    settings: PolicySettings
    fit: SiteFit

    @classmethod
    def of(
        cls, plan: Plan, cases: CheckedCohort, places: Ints, settings: PolicySettings, evidence: Evidence
    ) -> "PlannedStudy":
        """`places` has each case's place in the plan. A row that is gone has no label."""
        positive, negative = np.zeros((2, len(plan.cases)), dtype=bool)
        known = ~cases.unlabelled & ~unblinded(cases.cohort.extra)
        positive[places], negative[places] = cases.label & known, ~cases.label & known
        answers = Answers(np.array([case.score for case in plan.cases]), positive, negative)
        if not answers.known.any():
            raise InputError("No label was given blind, so none can count toward a bound.")
        fit = fit_planned(answers, plan.strata, settings, evidence)
        policy = fit.policy.model_copy(update={"label_sources": label_sources(cases.cohort.extra[known])})
        return cls(plan, answers, settings, replace(fit, policy=policy))

    @property
    def weights(self) -> Floats:
        return self.answers.weights(self.plan.strata)

    @property
    def _pool(self) -> tuple[Floats, Bools]:
        return np.array(self.plan.pool.score), np.array(self.plan.pool.stopped)

    def certificate(self, before: Certificate, scope: Scope, parent: str, images: list[str]) -> Certificate:
        """`monitor`'s reference is the pool, as the labelled cases are not like a batch."""
        plan, patients = self.plan, int(self.answers.known.sum())
        adaptation = Adaptation(parent=parent, site=plan.source, patients=patients, plan=plan.name, images=images)
        certificate = renewed(before, scope, self.fit, self.settings, plan.gate, adaptation)
        score, stopped = self._pool
        probability, unfamiliarity = apply_site_map(certificate.site_map, score), np.array(self.plan.pool.unfamiliarity)
        batch = drift.Batch(unfamiliarity, probability, _tiers(certificate, score, stopped), stopped)
        prevalence = float(np.average(self.answers.positive, weights=self.weights))
        return certificate.model_copy(update={"reference": drift.summarise(batch, prevalence)})

    def _held_up_by_missing_labels(self) -> list[TierName]:
        """The closed tiers that the labels at hand would open, were they all that was planned."""
        alone = fit_planned(self.answers[self.answers.known], self.plan.strata, self.settings, "unverified").policy
        return [name for name, tier in self.fit.policy.tiers.items() if alone.tiers[name].is_open and not tier.is_open]

    def _next_steps(self, closed: list[TierName], commands: Commands) -> list[NextStep]:
        if self._held_up_by_missing_labels():
            text = (
                f"get the {np.sum(~self.answers.known)} missing labels. If they are like the others, the tier will "
                "open. Running this again as they come in costs the bound nothing."
            )
            command = commands.adapt + flags_for(self.settings, self.plan.settings)
            return [NextStep(text=text, command=command, decided=None)]
        from_a_pool = partial(from_chosen_labels, *self._pool, self.fit.site_map, self.settings, closed, commands)
        return best_first([from_a_pool(self.plan.patients) or from_a_pool()], closed, commands)

    def findings(
        self, parent: str, frozen: Certificate, certificate: Certificate, commands: Commands
    ) -> PlannedAdaptation:
        plan, answers, weights, (score, stopped) = self.plan, self.answers, self.weights, self._pool
        stopped_before = stopped | (np.array(plan.pool.unfamiliarity) > (frozen.gate.limit or np.inf))
        stratum = stratum_of(answers.score, plan.strata.cuts) if plan.strata else np.zeros(len(answers), dtype=int)
        closed, held_up = closed_tiers(certificate.policy), self._held_up_by_missing_labels()
        missing, tier = int(np.sum(~answers.known)), _tiers(certificate, answers.score)
        before = _tiers(frozen, answers.score), _tiers(frozen, score, stopped_before)
        return PlannedAdaptation(
            parent=parent,
            plan=plan.name,
            cohort=plan.source.name,
            cases=len(answers) - missing,
            missing=missing,
            effective_cases=effective_cases(weights),
            strata=plan.strata,
            counts=stratum_counts(answers, stratum, plan.strata.pool if plan.strata else [plan.patients]),
            policy=certificate.policy,
            site_map=certificate.site_map,
            gate=certificate.gate,
            estimated=estimated_rates(answers, weights, tier, _tiers(certificate, score, stopped)),
            frozen=estimated_rates(answers, weights, *before),
            thousands=planned_thousands(answers, weights, tier, certificate.policy),
            closed={name: why_closed_by_plan(name, certificate.policy, missing, name in held_up) for name in closed},
            next_steps=self._next_steps(closed, commands) if closed else [],
        )
