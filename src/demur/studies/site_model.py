"""The steps that `plan` and both kinds of `adapt` share: new cases, the site's gate, and the new model folder."""

from pathlib import Path

import numpy as np

from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.policy import Gate, PolicySettings
from demur.errors import InputError
from demur.model.card import ModelCard, Named, StoredPolicySettings
from demur.model.decisions import Measured
from demur.model.folder import GATE_FILE, write_folder
from demur.model.predictor import Predictor
from demur.progress import Notices
from demur.stats.familiarity import site_cutoff
from demur.stats.policy import SiteFit
from demur.studies.scored import cohort_outcome, contradiction
from demur.training.freeze import today

_MOST_UNFAMILIAR = 0.5


def inherited_settings(card: ModelCard) -> PolicySettings:
    """The model's targets, to be certified whatever its own kind of policy."""
    return PolicySettings.taken_from(card.policy_settings).model_copy(update={"kind": "certified"})


def models_own_outcome(cohort: Cohort, card: ModelCard, positive: list[str]) -> dict[str, bool]:
    outcome = cohort_outcome(cohort, card, positive)
    if flipped := contradiction(outcome, card):
        raise InputError(
            f"{flipped} Thresholds can only be certified for the model's own outcome. If this cohort codes its "
            "classes differently, rename them with --label-map OLD=NEW."
        )
    return outcome


def require_boxes(cohort: Cohort, predictor: Predictor) -> None:
    if predictor.card.inputs.trained_on_boxes and not (predictor.cropped or predictor.finds or cohort.boxed):
        raise InputError("No case has a box, so none could get a tier. Give boxes, or --cropped if these are crops.")


def new_cases(
    checked: CheckedCohort, measured: Measured, images: list[str], used_for: str, notices: Notices
) -> tuple[CheckedCohort, Measured]:
    """An exact bound needs cases that are not among `images`. Their patients' other cases go too."""
    seen = checked.same_patient_as(checked.seen_in(images))
    if seen.all():
        raise InputError(f"Every case has an image that the model was {used_for} on. Adaptation needs new cases.")
    if seen.any():
        notices.add(f"{seen.sum()} cases are left out, as the model was {used_for} on an image of their patient.")
    if (measured.status[~seen] != "").all():
        raise InputError("Every case is blank or unreadable, so there is nothing to adapt to.")
    return checked.without(seen, "in_training", f"The model was {used_for} on an image of this patient."), measured[
        ~seen
    ]


def known_to_be_new(checked: CheckedCohort) -> bool:
    return checked.patients.fairly_drawn and not checked.cohort.in_another_split.any()


def site_gate(
    checked: CheckedCohort, measured: Measured, card: ModelCard, settings: PolicySettings, notices: Notices
) -> Gate:
    distances = measured.unfamiliarity[checked.patients.drawn & (measured.status == "") & ~measured.no_box]
    cutoff = site_cutoff(distances, settings.familiar_share, card.gate.development_cutoff)
    gate = card.gate.model_copy(update={"cutoff": cutoff, "enabled": settings.familiarity_gate})
    if (unfamiliar := np.mean(measured.stopped_by(gate.limit) == "unfamiliar")) > _MOST_UNFAMILIAR:
        notices.add(
            f"{unfamiliar:.0%} of these cases are stopped even by the widest gate allowed. Train a model on "
            "images like them."
        )
    return gate


def site_card(
    predictor: Predictor,
    fit: SiteFit,
    settings: PolicySettings,
    gate: Gate,
    about: Named,
    images: list[str],
    history: dict[str, object],
) -> ModelCard:
    """It still has its parent's reference for `monitor`. `history` is what its provenance gains."""
    parent = predictor.card
    return parent.model_copy(
        update={
            "about": Named(
                name=about.name or parent.about.name, description=about.description or parent.about.description
            ),
            "site_map": fit.site_map,
            "gate": gate,
            "policy": fit.mapped_policy,
            "policy_settings": StoredPolicySettings.taken_from(settings),
            "provenance": parent.provenance.model_copy(update={"created": today(), "parent": predictor.id, **history}),
            "adaptation_images": images,
            "precision": predictor.scorer.runtime.precision if predictor.scorer.runtime.on_cpu else "",
        }
    )


def write_site_model(folder: Path, card: ModelCard, parent: Predictor) -> None:
    weights = {name: parent.path / name for name in parent.card.checksums if name != GATE_FILE}
    write_folder(folder, (parent.whole_card or parent.card).updated_by(card, parent.boxes), weights, parent.familiarity)
