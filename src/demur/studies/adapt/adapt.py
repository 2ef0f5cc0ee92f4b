"""`demur adapt`: recalibrate and re-certify a model for one site, as a new model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from demur.arguments import command, names
from demur.data.checked import drawn_by_a_plan, refuse, refuse_chosen
from demur.data.policy import Evidence, PolicySettings
from demur.errors import InputError, option
from demur.io.reading import CohortSource
from demur.model.card import Adaptation, Certificate, ModelCard, Named
from demur.model.decide import Decider, Decisions
from demur.model.folder import GATE_FILE, write_folder
from demur.model.predictor import Predictor
from demur.model.table import table_in_input_order
from demur.options import AdaptOptions
from demur.progress import Notices, say
from demur.report.findings.breakdown import Questions
from demur.report.findings.performance import Triaged, frozen_test, performance
from demur.report.findings.study import label_sources, sources_of
from demur.report.findings.targets import SiteStudy, on_mapped_scale, site_thresholds
from demur.stats import drift
from demur.stats.known_positives import fit_known_positives
from demur.stats.policy import SiteFit, size_notice
from demur.stats.rounds import is_on_the_ladder
from demur.studies.adapt.known_positives import (
    check_known_positives,
    findings_of,
    known_positives_report,
    patients_scores,
)
from demur.studies.adapt.report import AdaptedSite, adaptation_report
from demur.studies.label_plan.findings import planned_report
from demur.studies.label_plan.next_step import Commands, adapt_command, next_commands, steps_after_a_fair_sample
from demur.studies.label_plan.stored import Plan, places_in_plan, plan_file, read_plan
from demur.studies.label_plan.study import PlannedStudy, planned_settings
from demur.studies.output import Result, Run, kept_columns, with_cohort_columns
from demur.studies.scored import (
    ScoredCohort,
    cohort_outcome,
    model_and_cohort,
    renewed,
    require_boxes,
    require_labels,
    score_cases,
    score_cohort,
    site_evidence,
)
from demur.studies.study import changed_policy, model_name, other_columns, questions, study_of


@dataclass(frozen=True)
class _Request:
    """What `adapt` was asked, and where its results go."""

    options: AdaptOptions
    parent: Predictor
    about: Named
    asked: Questions
    kept: list[str]
    commands: Commands
    run: Run

    def write_model(self, certificates: Sequence[Certificate]) -> ModelCard:
        """Write the parent's networks, with these certificates in force and no other."""
        parent, before = self.parent, self.parent.card.about
        about = Named(name=self.about.name or before.name, description=self.about.description or before.description)
        card = parent.card.recertified(certificates).model_copy(update={"about": about})
        weights = {name: parent.path / name for name in card.checksums if name != GATE_FILE}
        write_folder(self.run.output.staging / "model", card, weights, parent.familiarity)
        return card


class _Renewal(NamedTuple):
    """A new certificate, the study that set it, and each case as the other folds would decide it."""

    certificate: Certificate
    study: SiteStudy
    cross_fitted: Triaged


def _renew(site: ScoredCohort, settings: PolicySettings, evidence: Evidence, notices: Notices) -> _Renewal:
    cases, gate = site.cases, site.site_gate(settings, notices)
    notices.add(*size_notice(site.measured.size_mm, settings.rule_in.min_size_mm))
    sources = label_sources(site.labelled.cohort.extra)
    study = SiteStudy.of(site.triaged(site.before_any_site_map(gate)), settings, evidence, site.card.seed, sources)
    cross_fitted = study.cross_fitted()
    own = performance(cross_fitted)
    adaptation = Adaptation(
        parent=site.predictor.id, site=sources_of(cases.cohort)[0], patients=own.patients, images=cases.fingerprints
    )
    certificate = renewed(site.certificate, site.scope, study.fit, settings, gate, adaptation)
    drawn, scored = cases.patients.drawn, site.measured.scored
    watched = site.measured[drawn & scored if (drawn & scored).any() else scored]
    batch = Decider.of(site.card, certificate).decide(watched).batch
    images = [len(site.scores[case].parts) for case in np.flatnonzero(drawn).tolist()]
    reference = drift.summarise(batch, own.triage.by_patient.prevalence.value or 0, images=images)
    return _Renewal(certificate.model_copy(update={"reference": reference, "performance": own}), study, cross_fitted)


def _in_other_scopes(site: ScoredCohort, request: _Request) -> Iterator[ScoredCohort]:
    """The same cases in every other scope that they cover: the model's other arithmetic, and with their boxes found."""
    parent, cohort, done = request.parent, site.cases.cohort, {site.scope}
    can_be_searched = parent.finds and site.certificate.scope.unit != "slide"
    cohorts = {site.predictor.finds: cohort} | ({True: cohort.without_boxes()} if can_be_searched else {})
    has_int8 = any(own.scope.arithmetic == "int8" for own in parent.card.certificates)
    others = [own for own in (*["int8"] * has_int8, "fp32") if own != parent.arithmetic]
    for predictor in (parent, *map(parent.in_precision, others)):
        for searched, cases in cohorts.items():
            boxes = "found" if searched else site.certificate.scope.boxes
            scope = site.scope.model_copy(update={"boxes": boxes, "arithmetic": predictor.arithmetic})
            if scope not in done:
                done.add(scope)
                say(f"Scoring the cases again, for the certificate for {scope}.")
                own = predictor if searched else predictor.without_search()
                yield ScoredCohort(own, site.cases, score_cases(own, cases, request.options.cache, Notices(quiet=True)))


def _cross_fitted_table(site: ScoredCohort, card: ModelCard, renewal: _Renewal, frozen: Triaged) -> pd.DataFrame:
    decider, (_, study, adapted) = Decider.of(card, card.certificate), renewal
    by_fold = [replace(decider, site_map=fit.site_map).decide(site.measured[test]) for test, fit in study.folds]
    order = np.argsort(np.concatenate([np.flatnonzero(test) for test, _ in study.folds]))
    decisions = replace(Decisions.joined(by_fold)[order], tier=adapted.tier, reason=adapted.reason)
    table, before = table_in_input_order(site.cases, decisions, card, study.fold), frozen[site.cases.input_order]
    return table.assign(
        frozen_probability=np.where(before.nothing_found, np.nan, before.probability), frozen_tier=before.tier
    )


def _evidence(site: ScoredCohort, request: _Request) -> Evidence:
    cohort, notices = site.cases.cohort, request.run.notices
    if lacks_its_plan := drawn_by_a_plan(cohort.cases.id, cohort.extra):
        notices.add(
            "demur plan drew these cases. Without its plan, its targets are not used and nothing shows that no row "
            f"was deleted, so the evidence is unverified. Add {option('plan', 'plan.json')}."
        )
    is_new = site.known_to_be_new and not lacks_its_plan
    return site_evidence(sources_of(cohort)[0], is_new, request.options.independent, notices)


def _from_a_fair_sample(site: ScoredCohort, request: _Request) -> Result:
    notices, parent = request.run.notices, request.parent.card
    settings = changed_policy(request.commands.inherited, request.options.overrides)
    if settings.kind == "paper" and len(parent.members) * max(parent.members[0].head.passes, 1) < 2:
        raise InputError("The paper's policy gates on disagreement, and this model has only one member.")
    site = site.new_to_the_model(parent.provenance.images, "trained", notices)
    labelled, evidence = site.labelled, _evidence(site, request)
    renewal = _renew(site, settings, evidence, notices)
    certificate, study, adapted = renewal
    for name, tier in certificate.policy.tiers.items():
        if tier.is_open and (shut := sum(not fit.policy.tiers[name].is_open for _, fit in study.folds)):
            notices.add(f"{name} was closed in {shut} folds, so the new model decides more than the figures show.")
    others = [_renew(own, settings, evidence, Notices(quiet=True)) for own in _in_other_scopes(site, request)]
    card = request.write_model([certificate, *(other.certificate for other in others)])

    frozen = site.triaged(site.decisions)
    found = AdaptedSite(
        **certificate.performance.fields(),
        **on_mapped_scale(site_thresholds(study, parent.seed), study.fit).fields(),
        **study_of(labelled, adapted.labelled, request.asked, None).fields(),
        parent=request.parent.id,
        gate=certificate.gate,
        frozen=frozen_test(frozen, site.certificate),
        next_steps=steps_after_a_fair_sample(study, certificate.performance, request.commands),
    )
    report = adaptation_report(found, frozen.labelled, adapted.labelled, other_columns(labelled.cohort), card)
    table = with_cohort_columns(_cross_fitted_table(site, card, renewal, frozen), site.cases, request.kept)
    return request.run.publish(found, report, table, card)


def _from_a_plan(site: ScoredCohort, plan: Plan, request: _Request) -> Result:
    """The labels were chosen by one scope's scores, so they certify that scope alone."""
    options, notices, places = request.options, request.run.notices, places_in_plan(site.cases, plan)
    settings = planned_settings(plan, options.overrides, notices)
    as_planned = plan.known_to_be_new and is_on_the_ladder(settings, plan.settings)
    evidence = site_evidence(plan.source, as_planned, plan.independent or options.independent, notices)
    study = PlannedStudy.of(plan, site, places, settings, evidence)
    scope = plan.scope or site.scope
    before = site.card.certificate_for(scope.unit, scope.boxes, scope.arithmetic)
    certificate = study.certificate(before, scope, request.parent.id, site.cases.fingerprints)
    card = request.write_model([certificate])
    found = study.findings(request.parent.id, before, certificate, request.commands)
    table = table_in_input_order(site.cases, Decider.of(card, certificate).decide(site.measured), card)
    table = table.assign(weight=study.weights[places][site.cases.input_order], plan=plan.name)
    table = with_cohort_columns(table, site.cases, [name for name in request.kept if name != "plan"])
    return request.run.publish(found, planned_report(found, card), table, card)


def _known_positives(source: CohortSource, request: _Request) -> ScoredCohort:
    options, parent, run = request.options, request.parent, request.run
    cohort = parent.read([source], replace(options, split=None), run.notices, positive=names(options.positive))
    run.output.spare(cohort.files)
    refuse_chosen(cohort.cases.id, cohort.extra)
    cohort = parent.to_search(cohort) if options.find else cohort
    require_boxes(cohort, parent)
    scored = score_cohort(parent, cohort, cohort_outcome(cohort, parent.card, options), options.cache, run.notices)
    if not options.skip_bad:
        refuse(scored.cases.left_out)
    return scored.new_to_the_model(parent.card.provenance.images, "trained", run.notices)


def _from_known_positives(pool: ScoredCohort, source: CohortSource, request: _Request) -> Result:
    """There is no site map, as nothing could check one. The performance that the model states stays its parent's."""
    options, notices, parent = request.options, request.run.notices, request.parent
    settings = changed_policy(request.commands.inherited, options.overrides)
    if (settings.kind, settings.rule_out.metric) != ("certified", "sensitivity"):
        raise InputError("Known positives can only certify a sensitivity: keep policy.kind and rule_out.metric so.")
    pool, known = (
        pool.new_to_the_model(parent.card.provenance.images, "trained", notices),
        _known_positives(source, request),
    )
    check_known_positives(known, pool, options.max_prevalence or 1)
    gate, site = pool.site_gate(settings, notices), sources_of(known.cases.cohort)[0]
    evidence: Evidence = "exact" if _evidence(known, request) == _evidence(pool, request) == "exact" else "unverified"
    scores = patients_scores(known, gate), patients_scores(pool, gate)
    policy = fit_known_positives(*scores, settings, options.max_prevalence or 1, evidence)
    policy = policy.model_copy(update={"label_sources": label_sources(known.cases.cohort.extra)})
    adaptation = Adaptation(parent=parent.id, site=site, patients=policy.units, images=known.cases.fingerprints)
    certificate = renewed(pool.certificate, pool.scope, SiteFit(None, policy), settings, gate, adaptation)
    decisions = Decider.of(pool.card, certificate).decide(pool.measured)
    batch = decisions.batch[pool.cases.patients.drawn & pool.measured.scored]
    reference = drift.summarise(batch, float(batch.probability.mean()))
    card = request.write_model([certificate.model_copy(update={"reference": reference})])
    found = findings_of(*scores, card, parent.id, pool.cases.cohort.name)
    table = with_cohort_columns(table_in_input_order(pool.cases, decisions, card), pool.cases, request.kept)
    return request.run.publish(found, known_positives_report(found, card), table, card)


def _check_known_positives_options(options: AdaptOptions) -> None:
    known, most = option("known_positives"), options.max_prevalence
    if options.known_positives is None:
        if most is not None:
            raise InputError(f"{option('max_prevalence')} goes with {known}.")
    elif most is None or most > 1:
        raise InputError(
            f"{known} needs the highest share of the pool that may be positive, from 0 to 1, such as "
            f"{option('max_prevalence', 0.15)}. The bound on the risk of those ruled out rests on it, so err high."
        )
    elif options.plan is not None or options.by or options.compare:
        raise InputError(f"{known} takes none of {option('plan')}, {option('by')} and {option('compare')}.")


def _refuse_another_unit(plan_path: Path, options: AdaptOptions) -> None:
    """Before the cohort is read, since a list of images may name no exam, and that error would mislead."""
    if (per := read_plan(plan_path).per) != options.per:
        raise InputError(
            f"{plan_path} drew each {per} as one case, so it can't certify with "
            f"{option('per', options.per)}. Run: {adapt_command(options, plan_path, per)}"
        )


@command(AdaptOptions)
def adapt(options: AdaptOptions) -> Result:
    """Write `out/model`. The parent is untouched. The policy is certified unless `overrides` says otherwise."""
    asked, about = questions(options), model_name(options)
    plan_path, known = plan_file(options.plan), options.known_positives
    _check_known_positives_options(options)
    if plan_path and (asked.by or asked.compare):
        raise InputError(
            f"{option('by')} and {option('compare')} need a fair sample, which a plan is not. Use demur evaluate."
        )
    if plan_path:
        _refuse_another_unit(plan_path, options)
    opening = model_and_cohort(
        "adapt", options, options.cohort, "model", "summary.html", plan=plan_path, more_inputs=[known]
    )
    with opening as (run, parent, read):
        plan, notices = plan_path and read_plan(plan_path, parent.id), run.notices
        read = parent.to_search(read) if options.find else read
        if known is None:
            require_labels(read, bool(plan) or options.skip_bad, notices)
        require_boxes(read, parent)
        notices.add(*asked.check(other_columns(read)))
        kept, outcome = kept_columns(read.extra, names(options.keep)), cohort_outcome(read, parent.card, options)
        site = score_cohort(parent, read, outcome, options.cache, notices).with_settled_labels(options.skip_bad)
        commands = next_commands(parent.path, site.card, options, plan_path)
        site.write_images(run)
        request = _Request(options, parent, about, asked, kept, commands, run)
        if known is not None:
            return _from_known_positives(site, known, request)
        return _from_a_plan(site, plan, request) if plan else _from_a_fair_sample(site, request)
