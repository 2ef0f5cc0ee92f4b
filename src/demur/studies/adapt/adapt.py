"""`demur adapt`: recalibrate and re-certify a model for one site, as a new model."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.arguments import command, names
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.performance import Performance
from demur.data.problems import drawn_by_a_plan, refuse_chosen
from demur.errors import InputError
from demur.io.reading import paths_among
from demur.io.rows import ReadOptions
from demur.model.card import ModelCard, Named
from demur.model.decide import Decider
from demur.model.decisions import Decisions, Measured
from demur.model.loaded import predictor_of
from demur.model.predictor import Predictor
from demur.model.table import table_in_input_order
from demur.options import AdaptOptions
from demur.progress import Notices
from demur.report.findings.breakdown import Questions
from demur.report.findings.cases import Triaged
from demur.report.findings.performance import frozen_test, performance
from demur.report.findings.site import SiteStudy, on_mapped_scale, site_thresholds
from demur.report.findings.study import sources_of
from demur.stats import drift
from demur.studies.adapt.report import Adaptation, adaptation_report
from demur.studies.folders import Output, output_folder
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
from demur.studies.output import Result, kept_columns, publish, with_cohort_columns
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
from demur.studies.study import changed_policy, model_name, named_inputs, other_columns, questions, study_of


@dataclass(frozen=True)
class _Request:
    """What `adapt` was asked, and where its results go."""

    predictor: Predictor
    options: AdaptOptions
    about: Named
    asked: Questions
    kept: list[str]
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
    settings = changed_policy(request.commands.inherited, request.options.overrides)
    if settings.kind == "paper" and len(parent.members) * max(parent.members[0].head.passes, 1) < 2:
        raise InputError("The paper's policy gates on disagreement, and this model has only one member.")
    refuse_chosen(read.cases.id, read.extra)
    if lacks_its_plan := drawn_by_a_plan(read.cases.id, read.extra):
        notices.add(
            "demur plan drew these cases. Without --plan, its targets are not used and nothing shows that no row was "
            "deleted, so the evidence is unverified. Add --plan plan.json."
        )
    read, left_out = keep_labelled(read, request.options.skip_bad, notices)
    notices.add(*request.asked.check(other_columns(read)))
    outcome = models_own_outcome(read, parent, names(request.options.positive))
    require_boxes(read, predictor)
    checked, measured = score_cohort(predictor, read, outcome, left_out, request.options.cache, notices)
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
    return publish(request.output, "adapt", found, report, notices, table, request.options.images, predictor.boxes)


def _from_a_plan(read: Cohort, plan: Plan, request: _Request) -> Result:
    predictor, notices = request.predictor, request.notices
    if request.asked.by or request.asked.compare:
        raise InputError("--by and --compare need a fair sample, so they can't go with --plan. Use demur evaluate.")
    settings, evidence = planned_settings(plan, request.options.overrides, notices)
    require_labels(read)
    refuse_doubtful_labels(read, predictor.card)
    outcome = models_own_outcome(read, predictor.card, names(request.options.positive))
    checked, measured = score_cohort(predictor, read, outcome, [], request.options.cache, notices)
    places = places_in_plan(checked, plan)
    study = PlannedStudy.of(plan, checked, places, settings, evidence)
    card = study.card(predictor, request.about, checked.fingerprints)
    write_site_model(request.output.staging / "model", card, predictor)

    found = study.findings(predictor, card, request.commands)
    table = table_in_input_order(checked, Decider.of(card).decide(measured), card.classes)
    table = table.assign(weight=study.weights[places][checked.input_order], plan=plan.name)
    table = with_cohort_columns(table, checked, [name for name in request.kept if name != "plan"])
    return publish(
        request.output,
        "adapt",
        found,
        planned_report(found, card),
        notices,
        table,
        request.options.images,
        predictor.boxes,
    )


@command(AdaptOptions)
def adapt(options: AdaptOptions) -> Result:
    """Write `out/model`. The parent is untouched. The policy is certified unless `overrides` says otherwise."""
    sources, naming = named_inputs(options.cohort, options)
    asked, about = questions(options), model_name(options)
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    plan_path = None if options.plan is None else plan_file(Path(options.plan))
    planned = plan_path and read_plan(plan_path, predictor.id)
    flags = reading_flags(
        options, names(options.positive), cropped=options.cropped, find=options.find, skip_bad=options.skip_bad
    )
    inputs = paths_among([*sources, predictor.path, plan_path])
    with output_folder(options.out, inputs, options.force, ["model", "summary.html"]) as output:
        read = predictor.read(
            sources,
            ReadOptions.of(options),
            notices,
            skip_bad=options.skip_bad,
            positive=names(options.positive),
            naming=naming,
            find=options.find,
        )
        output.spare(read.files)
        predictor, read = predictor.for_cohort(read, notices)
        commands = next_commands(predictor.path, predictor.card, options.cohort, Path(options.out), flags, plan_path)
        kept = kept_columns(read.extra, names(options.keep))
        request = _Request(predictor, options, about, asked, kept, commands, output, notices)
        return _from_a_plan(read, planned, request) if planned else _from_a_fair_sample(read, request)
