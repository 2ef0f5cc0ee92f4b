"""`demur adapt`: recalibrate and re-certify a model for one site, as a new model."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from demur.cohorts.cohort import Problem
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Finding, Triaged, plain
from demur.findings.local import Local, localise, on_mapped_scale, options
from demur.findings.monitoring import reference_of
from demur.findings.performance import performance
from demur.findings.triage import frozen_findings, triage_outcomes
from demur.inference.folder import GATE_FILE, write_folder
from demur.inference.model import Model, Predictor
from demur.progress import Notices
from demur.report.external import adaptation_report
from demur.schema.model import Gate, ModelCard, Reference
from demur.schema.policy import PolicySettings
from demur.schema.settings import Overrides
from demur.stats.arrays import one_per_patient
from demur.stats.familiarity import site_cutoff
from demur.stats.policy import triage
from demur.stats.site import apply_site_map
from demur.training.freeze import today
from demur.workflows.labelled import Labelled, keep_labelled, predict_labelled
from demur.workflows.options import Names, Reading, changed_policy, names, read_options
from demur.workflows.output import Result, document, output_folder

_MIN_FAMILIAR = 0.5


def _without_training_images(labelled: Labelled, card: ModelCard, notices: Notices) -> Labelled:
    """An exact bound needs cases that the model has never seen. Their patients' other cases go too."""
    seen = np.isin(labelled.group, labelled.group[labelled.seen_in(card.training_images)])
    if seen.all():
        raise InputError("Every case has an image that the model was trained on. Adaptation needs new cases.")
    dropped = [
        Problem(case, "in_training", "An image of this patient was in the training set.")
        for case in labelled.table.id[seen]
    ]
    if dropped:
        notices.add(f"{len(dropped)} cases are left out, as an image of their patient was in the training set.")
    return replace(labelled.take(~seen), left_out=labelled.left_out + dropped)


def _local_gate(labelled: Labelled, card: ModelCard, settings: PolicySettings) -> Gate:
    distances = labelled.table.unfamiliarity[one_per_patient(labelled.group, card.seed)].dropna().to_numpy()
    cutoff = site_cutoff(distances, settings.familiar_share, card.gate.development_cutoff)
    return card.gate.model_copy(update={"cutoff": cutoff, "enabled": settings.familiarity_gate})


def _before_any_site(labelled: Labelled, gate: Gate) -> Triaged:
    """The ensemble's own mean, under the local gate. A new site map replaces an old one; they never stack."""
    table = labelled.table
    unfamiliar = (table.unfamiliarity > gate.cutoff) & gate.enabled
    reason = table.reason.where(table.probability.isna(), "").mask(unfamiliar, "unfamiliar")
    probability = table.filter(regex=r"^member_\d+$").to_numpy().mean(axis=1)
    return Triaged.of(table.assign(probability=probability, reason=reason), labelled.group)


def _site_reference(labelled: Labelled, cases: Triaged, local: Local, seed: int) -> Reference:
    tier, reason = triage(local.policy, cases.for_policy())
    rows = labelled.table.assign(
        probability=apply_site_map(local.site_map, cases.probability), tier=tier, reason=reason
    )
    chosen = one_per_patient(labelled.group, seed)
    return reference_of(rows[chosen & rows.probability.notna()], float(cases.label[chosen].mean()))


def _cross_fitted_table(labelled: Labelled, local: Local, card: ModelCard) -> pd.DataFrame:
    table, adapted = labelled.table.copy(), local.cross_fitted
    table.insert(4, "fold", local.fold)
    table = table.assign(frozen_probability=table.probability, frozen_tier=table.tier)
    table = table.assign(probability=adapted.probability, tier=adapted.tier, reason=adapted.reason)
    is_positive = np.isin(card.classes, card.positive)
    by_class = np.where(is_positive, adapted.probability[:, None], 1 - adapted.probability[:, None])
    if len(card.classes) > 2:
        columns = [f"probability_{name}" for name in card.classes]
        frozen = table.frozen_probability.to_numpy()[:, None]
        by_class *= table[columns].to_numpy() / np.maximum(np.where(is_positive, frozen, 1 - frozen), 1e-300)
        table[columns] = by_class
    predicted = np.array(card.classes, dtype=object)[by_class.argmax(axis=1)]
    return table.assign(predicted_class=np.where(np.isfinite(adapted.probability), predicted, ""))


def adapt(
    model: Model | PathLike,
    cohort: PathLike,
    out: PathLike,
    *,
    overrides: Overrides = None,
    positive: Names = None,
    skip_bad: bool = False,
    images: bool = True,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Write `out/model`. The parent is untouched. The policy is certified unless `overrides` says otherwise."""
    predictor, notices = Predictor(model, device, precision), Notices()
    parent, seed = predictor.card, predictor.card.seed
    settings = changed_policy(parent.policy_settings.model_copy(update={"kind": "certified"}), overrides)
    with output_folder(out, [cohort, predictor.model.path], force, ["model"]) as output:
        read = predictor.read([cohort], read_options(reading), notices, skip_bad=skip_bad)
        output.spare(read.files)
        labelled = predict_labelled(predictor, *keep_labelled(read, skip_bad, notices), names(positive), notices)
        labelled = _without_training_images(labelled, parent, notices)
        if labelled.table.probability.isna().all():
            raise InputError("Every case is blank or unreadable, so there is nothing to adapt to.")
        gate = _local_gate(labelled, parent, settings)
        cases = _before_any_site(labelled, gate)
        if (stopped := cases.for_policy().unfamiliar.mean()) > _MIN_FAMILIAR:
            notices.add(
                f"{stopped:.0%} of these cases are stopped even by the widest gate allowed. Train a model "
                "on images like them."
            )
        local = localise(cases, settings, "exact", seed)
        policy = on_mapped_scale(local.policy, local.site_map)
        frozen = frozen_findings(labelled.judged, parent.policy, seed)
        own = performance(local.cross_fitted, seed) | {"triage": triage_outcomes(local.cross_fitted, seed)}
        # The deployed map keeps every rank. Pooling five folds' maps would shuffle a few, and misreport that.
        own["metrics"] |= {name: frozen["metrics"][name] for name in ("auroc", "average_precision")}
        history = {
            "created": today(),
            "parent": predictor.model.id,
            "site_patients": own["patients"],
            "findings": plain(own),
        }
        card = parent.model_copy(
            update={
                "site_map": local.site_map,
                "gate": gate,
                "policy": policy,
                "policy_settings": settings,
                "reference": _site_reference(labelled, cases, local, seed),
                "provenance": parent.provenance.model_copy(update=history),
                "adaptation_images": sorted({digest for digests in labelled.digests for digest in digests}),
            }
        )
        weights = {name: predictor.model.path / name for name in parent.checksums if name != GATE_FILE}
        write_folder(output.staging / "model", card, weights, predictor.familiarity)
        findings: Finding = own | labelled.description | options(local, settings, seed)
        for row in findings["targets"]:
            if row["threshold"] is not None:
                row["threshold"] = apply_site_map(local.site_map, np.array([row["threshold"]]))[0]
        findings |= {
            "parent": predictor.model.id,
            "policy": policy,
            "site_map": local.site_map,
            "gate": gate,
            "frozen": frozen,
        }
        found = document("adapt", findings, notices)
        report = adaptation_report(found, labelled.judged, local.cross_fitted, card)
        return output.publish(found, report, _cross_fitted_table(labelled, local, card), images)
