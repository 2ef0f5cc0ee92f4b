"""`demur adapt`: recalibrate and re-certify a model for one site, as a new model."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from demur.arguments import checks_arguments
from demur.cohorts.checked import CheckedCohort
from demur.cohorts.reading import CohortSource, paths_among
from demur.cohorts.rows import Reading, ReadOptions
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Triaged
from demur.findings.commands import Adaptation
from demur.findings.description import sources_of
from demur.findings.performance import performance
from demur.findings.site import SiteStudy, on_mapped_scale, site_thresholds
from demur.findings.triage import frozen_test
from demur.inference.decide import Decider
from demur.inference.folder import GATE_FILE, write_folder
from demur.inference.model import Model, predictor_of
from demur.inference.predictor import Predictor
from demur.inference.table import table_in_input_order
from demur.progress import Notices
from demur.report.external import adaptation_report
from demur.schema.findings import Performance
from demur.schema.model import Gate, ModelCard, Named, StoredPolicySettings
from demur.schema.policy import PolicySettings
from demur.schema.settings import Overrides
from demur.stats import drift
from demur.stats.decisions import Decisions, Measured
from demur.stats.familiarity import site_cutoff
from demur.training.freeze import today
from demur.workflows.folders import output_folder
from demur.workflows.options import Names, changed_policy, names
from demur.workflows.output import Result, publish
from demur.workflows.scored import cohort_outcome, contradiction, keep_labelled, score_cohort
from demur.workflows.study import (
    Grades,
    kept_columns,
    model_name,
    named_inputs,
    other_columns,
    questions,
    study_of,
    with_cohort_columns,
)

_MOST_UNFAMILIAR = 0.5


def _new_cases(
    checked: CheckedCohort, measured: Measured, card: ModelCard, notices: Notices
) -> tuple[CheckedCohort, Measured]:
    """An exact bound needs cases that the model has never seen. Their patients' other cases go too."""
    seen = checked.same_patient_as(checked.seen_in(card.training_images))
    if seen.all():
        raise InputError("Every case has an image that the model was trained on. Adaptation needs new cases.")
    if seen.any():
        notices.add(f"{seen.sum()} cases are left out, as an image of their patient was in the training set.")
    if (measured.status[~seen] != "").all():
        raise InputError("Every case is blank or unreadable, so there is nothing to adapt to.")
    return checked.without(seen, "in_training", "An image of this patient was in the training set."), measured[~seen]


def _site_gate(checked: CheckedCohort, measured: Measured, card: ModelCard, settings: PolicySettings) -> Gate:
    distances = measured.unfamiliarity[checked.patients.drawn & (measured.status == "") & ~measured.no_box]
    cutoff = site_cutoff(distances, settings.familiar_share, card.gate.development_cutoff)
    return card.gate.model_copy(update={"cutoff": cutoff, "enabled": settings.familiarity_gate})


def _adapted_card(
    predictor: Predictor,
    checked: CheckedCohort,
    measured: Measured,
    study: SiteStudy,
    gate: Gate,
    own: Performance,
    about: Named,
) -> ModelCard:
    parent = predictor.card
    history = {
        "created": today(),
        "parent": predictor.id,
        "site_patients": own.patients,
        "findings": own.model_dump(),
        "adapted_to": sources_of(checked.cohort)[0],
    }
    card = parent.model_copy(
        update={
            "about": Named(
                name=about.name or parent.about.name, description=about.description or parent.about.description
            ),
            "site_map": study.fit.site_map,
            "gate": gate,
            "policy": study.fit.mapped_policy,
            "policy_settings": StoredPolicySettings.taken_from(study.settings),
            "provenance": parent.provenance.model_copy(update=history),
            "adaptation_images": checked.fingerprints,
        }
    )
    drawn = checked.patients.drawn
    scored = measured.status == ""
    watched = drawn & scored if (drawn & scored).any() else scored
    batch = drift.Batch.of(Decider.of(card).decide(measured[watched]))
    return card.model_copy(update={"reference": drift.summarise(batch, float(checked.label[drawn].mean()))})


def _cross_fitted_table(
    checked: CheckedCohort, measured: Measured, card: ModelCard, study: SiteStudy, adapted: Triaged, frozen: Triaged
) -> pd.DataFrame:
    by_fold = [replace(Decider.of(card), site_map=fit.site_map).decide(measured[test]) for test, fit in study.folds]
    order = np.argsort(np.concatenate([np.flatnonzero(test) for test, _ in study.folds]))
    decisions = replace(Decisions.joined(by_fold)[order], tier=adapted.tier, reason=adapted.reason)
    table, before = table_in_input_order(checked, decisions, card.classes, study.fold), frozen[checked.input_order]
    return table.assign(frozen_probability=before.probability, frozen_tier=before.tier)


@checks_arguments
@documented(overrides='Settings under `policy` to change, as in `{"policy.rule_out.target": 0.95}`.')
def adapt(
    model: Model | PathLike,
    cohort: CohortSource,
    out: PathLike,
    *,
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
    parent = predictor.card
    inherited = PolicySettings.taken_from(parent.policy_settings).model_copy(update={"kind": "certified"})
    settings = changed_policy(inherited, overrides)
    if settings.kind == "paper" and len(parent.members) * max(parent.members[0].head.passes, 1) < 2:
        raise InputError("The paper's policy gates on disagreement, and this model has only one member.")
    with output_folder(out, paths_among([*sources, predictor.path]), force, ["model", "summary.html"]) as output:
        read = predictor.read(
            sources, ReadOptions.of(reading), notices, skip_bad=skip_bad, positive=names(positive), naming=naming
        )
        output.spare(read.files)
        read, left_out = keep_labelled(read, skip_bad, notices)
        notices.add(*asked.check(other_columns(read)))
        kept = kept_columns(read.extra, names(keep))
        outcome = cohort_outcome(read, parent, names(positive))
        if flipped := contradiction(outcome, parent):
            raise InputError(
                f"{flipped} Thresholds can only be certified for the model's own outcome. If this cohort codes its "
                "classes differently, rename them with --label-map OLD=NEW."
            )
        if parent.inputs.trained_on_boxes and not (cropped or read.boxed):
            raise InputError(
                "No case has a box, so none could get a tier. Give boxes, or --cropped if these are crops."
            )
        checked, measured = _new_cases(
            *score_cohort(predictor, read, outcome, left_out, cache, notices), parent, notices
        )
        gate = _site_gate(checked, measured, parent, settings)

        # A new site map replaces an old one; they never stack.
        unmapped = Triaged.of(checked, replace(predictor.decider, site_map=None, cutoff=gate.limit).decide(measured))
        if (unfamiliar := np.mean(unmapped.stopped_by == "unfamiliar")) > _MOST_UNFAMILIAR:
            notices.add(
                f"{unfamiliar:.0%} of these cases are stopped even by the widest gate allowed. Train a model on "
                "images like them."
            )
        known_to_be_new = checked.patients.fairly_drawn and not checked.cohort.in_another_split.any()
        study = SiteStudy.of(unmapped, settings, "exact" if known_to_be_new else "unverified", parent.seed)
        frozen_cases, adapted = Triaged.of(checked, predictor.decider.decide(measured)), study.cross_fitted()
        own = performance(adapted)
        card = _adapted_card(predictor, checked, measured, study, gate, own, about)
        weights = {name: predictor.path / name for name in parent.checksums if name != GATE_FILE}
        write_folder(output.staging / "model", card, weights, predictor.familiarity)
        found = Adaptation(
            **own.fields(),
            **on_mapped_scale(site_thresholds(study, parent.seed), study.fit).fields(),
            **study_of(checked, adapted, asked, None).fields(),
            parent=predictor.id,
            gate=gate,
            frozen=frozen_test(frozen_cases, parent),
        )
        report = adaptation_report(found, frozen_cases, adapted, other_columns(checked.cohort), card)
        table = _cross_fitted_table(checked, measured, card, study, adapted, frozen_cases)
        return publish(output, "adapt", found, report, notices, with_cohort_columns(table, checked, kept), images)
