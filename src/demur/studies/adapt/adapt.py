"""`demur adapt`: recalibrate and re-certify a model for one site, as a new model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from demur.arguments import checks_arguments
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.performance import Performance
from demur.data.problems import drawn_by_a_plan, refuse_chosen
from demur.data.settings import Overrides
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.io.reading import CohortSource, paths_among
from demur.io.rows import Reading, ReadOptions
from demur.model.card import ModelCard, Named
from demur.model.decide import Decider
from demur.model.decisions import Decisions, Measured
from demur.model.loaded import Model, predictor_of
from demur.model.predictor import Predictor
from demur.model.table import table_in_input_order
from demur.progress import Notices
from demur.report.findings.breakdown import Questions
from demur.report.findings.cases import Triaged
from demur.report.findings.performance import frozen_test, performance
from demur.report.findings.site import SiteStudy, on_mapped_scale, site_thresholds
from demur.report.findings.study import sources_of
from demur.stats import drift
from demur.studies.adapt.report import Adaptation, adaptation_report
from demur.studies.folders import Output, output_folder
from demur.studies.kept_columns import kept_columns, with_cohort_columns
from demur.studies.label_plan.certify import PlannedStudy, planned_settings
from demur.studies.label_plan.files import Plan, places_in_plan, plan_file, read_plan
from demur.studies.label_plan.next_step import (
    Commands,
    NextStep,
    best_first,
    from_chosen_labels,
    from_the_same_labels,
    next_commands,
    reading_flags,
)
from demur.studies.label_plan.report import planned_report
from demur.studies.options import Names, changed_policy, names
from demur.studies.output import Result, publish
from demur.studies.scored import keep_labelled, refuse_doubtful_labels, require_labels, score_cohort
from demur.studies.site_model import (
    known_to_be_new,
    models_own_outcome,
    new_cases,
    require_boxes,
    site_card,
    site_gate,
    write_site_model,
)
from demur.studies.study import Grades, model_name, named_inputs, other_columns, questions, study_of


@dataclass(frozen=True)
class _Request:
    """What `adapt` was asked, and where its results go."""

    predictor: Predictor
    overrides: Overrides
    positive: list[str]
    about: Named
    asked: Questions
    kept: list[str]
    skip_bad: bool
    images: bool
    cache: PathLike | None
    commands: Commands
    output: Output
    notices: Notices


def _with_site_reference(card: ModelCard, checked: CheckedCohort, measured: Measured) -> ModelCard:
    drawn = checked.patients.drawn
    scored = measured.status == ""
    watched = drawn & scored if (drawn & scored).any() else scored
    batch = drift.Batch.of(Decider.of(card).decide(measured[watched]))
    return card.model_copy(update={"reference": drift.summarise(batch, float(checked.label[drawn].mean()))})


def _next_steps(study: SiteStudy, own: Performance, commands: Commands) -> list[NextStep]:
    closed = [name for name, tier in study.fit.policy.tiers.items() if not tier.is_open]
    if not closed:
        return []
    units, settings = study.cases.units, study.settings
    steps = [
        from_the_same_labels(study.final, study.trials, settings, own.triage.by_case.decided.value or 0, commands),
        from_chosen_labels(units.probability, units.stopped_by != "", study.fit.site_map, settings, closed, commands),
    ]
    return best_first(steps, closed, commands)


def _cross_fitted_table(
    checked: CheckedCohort, measured: Measured, card: ModelCard, study: SiteStudy, adapted: Triaged, frozen: Triaged
) -> pd.DataFrame:
    by_fold = [replace(Decider.of(card), site_map=fit.site_map).decide(measured[test]) for test, fit in study.folds]
    order = np.argsort(np.concatenate([np.flatnonzero(test) for test, _ in study.folds]))
    decisions = replace(Decisions.joined(by_fold)[order], tier=adapted.tier, reason=adapted.reason)
    table, before = table_in_input_order(checked, decisions, card.classes, study.fold), frozen[checked.input_order]
    return table.assign(frozen_probability=before.probability, frozen_tier=before.tier)


def _from_a_fair_sample(read: Cohort, request: _Request) -> Result:
    predictor, notices, parent = request.predictor, request.notices, request.predictor.card
    settings = changed_policy(request.commands.inherited, request.overrides)
    if settings.kind == "paper" and len(parent.members) * max(parent.members[0].head.passes, 1) < 2:
        raise InputError("The paper's policy gates on disagreement, and this model has only one member.")
    refuse_chosen(read.cases.id, read.extra)
    if lacks_its_plan := drawn_by_a_plan(read.cases.id, read.extra):
        notices.add(
            "demur plan drew these cases. Without --plan, its targets are not used and nothing shows that no row was "
            "deleted, so the evidence is unverified. Add --plan plan.json."
        )
    read, left_out = keep_labelled(read, request.skip_bad, notices)
    notices.add(*request.asked.check(other_columns(read)))
    outcome = models_own_outcome(read, parent, request.positive)
    require_boxes(read, predictor)
    checked, measured = score_cohort(predictor, read, outcome, left_out, request.cache, notices)
    checked, measured = new_cases(checked, measured, parent.training_images, "trained", notices)
    gate = site_gate(checked, measured, parent, settings, notices)
    # A new site map replaces an old one; they never stack.
    unmapped = Triaged.of(checked, replace(predictor.decider, site_map=None, cutoff=gate.limit).decide(measured))
    is_exact = known_to_be_new(checked) and not lacks_its_plan
    study = SiteStudy.of(unmapped, settings, "exact" if is_exact else "unverified", parent.seed)
    frozen_cases, adapted = Triaged.of(checked, predictor.decider.decide(measured)), study.cross_fitted()
    own = performance(adapted)
    history = {
        "site_patients": own.patients,
        "findings": own.model_dump(),
        "adapted_to": sources_of(checked.cohort)[0],
        "plan": None,
    }
    card = site_card(predictor, study.fit, settings, gate, request.about, checked.fingerprints, history)
    card = _with_site_reference(card, checked, measured)
    write_site_model(request.output.staging / "model", card, predictor)

    found = Adaptation(
        **own.fields(),
        **on_mapped_scale(site_thresholds(study, parent.seed), study.fit).fields(),
        **study_of(checked, adapted, request.asked, None).fields(),
        parent=predictor.id,
        gate=gate,
        frozen=frozen_test(frozen_cases, parent),
        next_steps=_next_steps(study, own, request.commands),
    )
    report = adaptation_report(found, frozen_cases, adapted, other_columns(checked.cohort), card)
    table = _cross_fitted_table(checked, measured, card, study, adapted, frozen_cases)
    table = with_cohort_columns(table, checked, request.kept)
    return publish(request.output, "adapt", found, report, notices, table, request.images, predictor.boxes)


def _from_a_plan(read: Cohort, plan: Plan, request: _Request) -> Result:
    predictor, notices = request.predictor, request.notices
    if request.asked.by or request.asked.compare:
        raise InputError("--by and --compare need a fair sample, so they can't go with --plan. Use demur evaluate.")
    settings, evidence = planned_settings(plan, request.overrides, notices)
    require_labels(read)
    refuse_doubtful_labels(read, predictor.card)
    outcome = models_own_outcome(read, predictor.card, request.positive)
    checked, measured = score_cohort(predictor, read, outcome, [], request.cache, notices)
    places = places_in_plan(checked, plan)
    study = PlannedStudy.of(plan, checked, places, settings, evidence)
    card = study.card(predictor, request.about, checked.fingerprints)
    write_site_model(request.output.staging / "model", card, predictor)

    found = study.findings(predictor, card, request.commands)
    table = table_in_input_order(checked, Decider.of(card).decide(measured), card.classes)
    table = table.assign(weight=study.weights[places][checked.input_order], plan=plan.name)
    table = with_cohort_columns(table, checked, [name for name in request.kept if name != "plan"])
    return publish(
        request.output, "adapt", found, planned_report(found, card), notices, table, request.images, predictor.boxes
    )


@checks_arguments
@documented(
    plan="The `plan.json` that `cohort` was drawn by.",
    overrides='Settings under `policy` to change, as in `{"policy.rule_out.target": 0.95}`.',
)
def adapt(
    model: Model | PathLike,
    cohort: CohortSource,
    out: PathLike,
    *,
    plan: PathLike | None = None,
    overrides: Overrides = None,
    positive: Names = None,
    by: Names = None,
    compare: Names = None,
    compare_from: Grades = None,
    keep: Names = None,
    name: str | None = None,
    description: str | None = None,
    cohort_name: str | None = None,
    cohort_description: str | None = None,
    cropped: bool = False,
    find: bool = False,
    skip_bad: bool = False,
    images: bool = True,
    cache: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Write `out/model`. The parent is untouched. The policy is certified unless `overrides` says otherwise."""
    sources, naming = named_inputs(cohort, None, cohort_name, cohort_description)
    asked, about = questions(by, compare, compare_from), model_name(name, description)
    predictor, notices = predictor_of(model, device, precision, cropped), Notices()
    plan_path = None if plan is None else plan_file(Path(plan))
    planned = plan_path and read_plan(plan_path, predictor.id)
    flags = reading_flags(reading, names(positive), cropped=cropped, find=find, skip_bad=skip_bad)
    inputs = paths_among([*sources, predictor.path, plan_path])
    with output_folder(out, inputs, force, ["model", "summary.html"]) as output:
        read = predictor.read(
            sources,
            ReadOptions.of(reading),
            notices,
            skip_bad=skip_bad,
            positive=names(positive),
            naming=naming,
            find=find,
        )
        output.spare(read.files)
        predictor, read = predictor.for_cohort(read, notices)
        commands = next_commands(predictor.path, predictor.card, cohort, Path(out), flags, plan_path)
        kept = kept_columns(read.extra, names(keep))
        request = _Request(
            predictor,
            overrides,
            names(positive),
            about,
            asked,
            kept,
            skip_bad,
            images,
            cache,
            commands,
            output,
            notices,
        )
        return _from_a_plan(read, planned, request) if planned else _from_a_fair_sample(read, request)
