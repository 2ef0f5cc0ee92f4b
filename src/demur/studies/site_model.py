"""The steps that `plan` and both kinds of `adapt` share: the site's gate, its certificate, and the new model folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.data.cohort import Cohort
from demur.data.policy import Evidence, Gate, PolicySettings
from demur.errors import InputError, option
from demur.model.card import Adaptation, Certificate, ModelCard, Named, Scope, Source, now
from demur.model.decide import Decisions
from demur.model.folder import GATE_FILE, write_folder
from demur.model.predictor import Predictor
from demur.progress import Notices
from demur.stats.familiarity import site_cutoff
from demur.stats.policy import SiteFit
from demur.studies.scored import ScoredCohort

_MOST_UNFAMILIAR = 0.5
_MOST_WITHOUT_AN_ID = 0.1


def inherited_settings(certificate: Certificate) -> PolicySettings:
    """The model's targets, to be certified whatever its own kind of policy."""
    return certificate.settings.model_copy(update={"kind": "certified"})


def require_boxes(cohort: Cohort, predictor: Predictor) -> None:
    if predictor.needs_box and not cohort.boxed:
        raise InputError(
            f"No case has a box, so none could get a tier. Give boxes, or {option('cropped', True)} if these are crops."
        )


def known_to_be_new(site: ScoredCohort) -> bool:
    return site.cases.patients.fairly_drawn and not site.cases.cohort.in_another_split.any()


def site_evidence(source: Source, is_new: bool, independent: bool, notices: Notices) -> Evidence:
    """A bound is exact only on new cases of patients who are known to differ, by their ids or on the user's word."""
    if independent or source.without_patient <= _MOST_WITHOUT_AN_ID * source.cases:
        return "exact" if is_new else "unverified"
    notices.add(
        f"{source.without_patient} of {source.cases} cases have no patient id, so the evidence is unverified. Add a "
        f"patient column, or {option('independent', True)} if each case is another patient's."
    )
    return "unverified"


def site_scope(site: ScoredCohort) -> Scope:
    return site.certificate.scope.model_copy(update={"arithmetic": site.predictor.arithmetic})


def site_gate(site: ScoredCohort, settings: PolicySettings, notices: Notices) -> Gate:
    measured, gate = site.measured, site.certificate.gate
    if not measured.scored.any():
        raise InputError("Every case is blank or unreadable, so there is nothing to adapt to.")
    distances = measured.unfamiliarity[site.cases.patients.drawn & (measured.withheld == "")]
    cutoff = site_cutoff(distances, settings.familiar_share, gate.development_cutoff)
    gate = gate.model_copy(update={"cutoff": cutoff, "enabled": settings.familiarity_gate})
    if (unfamiliar := np.mean(measured.stopped_by(gate.limit) == "unfamiliar")) > _MOST_UNFAMILIAR:
        notices.add(
            f"{unfamiliar:.0%} of these cases are stopped even by the widest gate allowed. Train a model on "
            "images like them."
        )
    return gate


def before_any_site_map(site: ScoredCohort, gate: Gate) -> Decisions:
    """The scores that a new certificate is set on. A new site map replaces an old one; they never stack."""
    return replace(site.decider, site_map=None, cutoff=gate.limit, in_force=True).decide(site.measured)


def renewed(
    start: Certificate, scope: Scope, fit: SiteFit, settings: PolicySettings, gate: Gate, adaptation: Adaptation
) -> Certificate:
    """It keeps the members' calibration, and for now the reference and the performance, of `start`."""
    thresholds = {"site_map": fit.site_map, "gate": gate, "policy": fit.mapped_policy, "settings": settings}
    return start.model_copy(
        update={"scope": scope, "in_force": True, "created": now(), "adaptation": adaptation, **thresholds}
    )


def write_site_model(folder: Path, parent: Predictor, certificates: Sequence[Certificate], about: Named) -> ModelCard:
    """The parent's networks, with these certificates in force and no other."""
    before = parent.card.about
    about = Named(name=about.name or before.name, description=about.description or before.description)
    card = parent.card.recertified(certificates).model_copy(update={"about": about})
    weights = {name: parent.path / name for name in card.checksums if name != GATE_FILE}
    write_folder(folder, card, weights, parent.familiarity)
    return card
