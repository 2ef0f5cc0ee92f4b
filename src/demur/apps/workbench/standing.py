"""What the model promises, and how the labels so far stand against that, where the sample allows a verdict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from demur.apps.workbench.cases import Case, State, StoredResult
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount, class_names, listed, outcomes
from demur.data.patients import CaseKey, Patients, patient_groups
from demur.data.policy import GATE_REASONS, TierName
from demur.model.card import Boxes, Certificate, ModelCard
from demur.model.predictor import Predictor
from demur.report.findings.sequential import Arrivals, sequential_test, sequential_verdicts
from demur.report.findings.targets import stored_reason
from demur.report.model_card import card_rows
from demur.report.text import (
    METRIC_NAMES,
    REASONS,
    Terms,
    Verdict,
    claim,
    evidence_in_words,
    label_scope,
    percent,
    ppv_caveat,
    share,
    supported,
    worst_first,
)

_MOST_TO_WAIT_FOR = 100
_CHOSEN = (
    "A plan chose these cases for their scores, so they are no fair sample and give no verdict here. Export them for "
    "demur adapt --plan."
)
_HEADINGS = {
    "none": "Against the model's targets",
    "given": "Cases that came with a box",
    "found": "Cases where the model finds the lesion",
}

_IN_SENTENCES = ("Name", "Certificate", "Trained on")
"""Rows of the model card that the sentences replace."""
_MEANT_FOR = {
    "thyroid": "thyroid ultrasound",
    "breast": "breast ultrasound",
    "histology": "stained tissue sections",
    "lung": "stained sections of lung",
}


class VerdictGroup(BaseModel):
    heading: str
    verdicts: list[Verdict]


class Standing(BaseModel):
    sections: list[VerdictGroup] = []
    notes: list[str] = []


class _Trial(NamedTuple):
    case: Case
    tested: State
    result: StoredResult


def _as_tested(workspace: Workspace, case: Case) -> State:
    """With the boxes that it came with, or its first if the model needs one. A later box may have chased an answer."""
    needs_box = workspace.predictor.needs_box
    files = [picture.digest for picture in case.state.pictures]
    history = workspace.cases.history(case.number)
    states = [change.state for change in history if [own.digest for own in change.state.pictures] == files]
    usable = (state for state in states if all(not own.fault and (own.box or not needs_box) for own in state.pictures))
    return next(usable, case.state)


def _first_of_each_patient(trials: Sequence[_Trial]) -> list[_Trial]:
    keys = [CaseKey("", trial.case.state.details.patient.casefold(), "") for trial in trials]
    unnamed = np.array([not key.patient for key in keys])
    group = patient_groups(keys, (trial.result.fingerprints for trial in trials))
    patients = Patients.of(group, None if unnamed.all() else unnamed)
    return [trials[place] for place in np.flatnonzero(patients.independent).tolist()]


def _verdicts(trials: Sequence[_Trial], card: ModelCard, certificate: Certificate) -> list[Verdict]:
    """A label that is not blind, or whose case was removed, counts as awaited: it may turn out either way."""
    states = [trial.case.state for trial in trials]
    outcome = outcomes(class_names(state.label for state in states), card.classes, card.positive)
    known = [outcome.get(state.label) if state.blind and not state.removed else None for state in states]
    tiers = [trial.result.answer["tier"] if trial.result.answer else "review" for trial in trials]
    cases = Arrivals(
        np.array([own is True for own in known]),
        np.array([own is False for own in known]),
        np.array(tiers, dtype=object),
    )
    found = sequential_test(cases, certificate.policy, certificate.settings.rule_out.ceiling)
    verdicts = worst_first(sequential_verdicts(found)[: len(found.targets)])
    basis = f"This rests on the first {amount(found.patients, 'patient')} in order of arrival."
    if found.awaited:
        basis += f" Of those, {found.awaited:,} await a blind label."
        basis += " A verdict is given only if it stands however they turn out."
    return [*verdicts, Verdict("info", f"{basis} It stays valid however often you look.")]


def _caveats(cases: Sequence[Case], card: ModelCard) -> list[str]:
    states, notes = [case.state for case in cases], []
    if sighted := sum(bool(state.label) and not state.blind for state in states):
        notes.append(f"{amount(sighted, 'label')} did not count, as the reader could see the model's answer.")
    names = class_names(state.label for state in states)
    if unknown := [name for name in names if name not in outcomes(names, card.classes, card.positive)]:
        notes.append(f"The model has no class {listed(unknown)}, so those labels did not count.")
    if (unnamed := sum(not state.details.patient for state in states)) == len(states):
        notes.append("No case names its patient. If some share one, a verdict comes too soon.")
    elif unnamed:
        notes.append(f"{amount(unnamed, 'case')} with no patient did not count, as they may be another case's.")
    return notes


def _why_no_verdict(trials: Sequence[_Trial], card: ModelCard) -> str:
    if absent := sum(trial.result.absent for trial in trials):
        return f"There is no verdict, as this model lacks the images of {amount(absent, 'case')}. Drop them again."
    used = {*card.provenance.images, *card.adaptation_images}
    if seen := sum(not used.isdisjoint(trial.result.fingerprints) for trial in trials):
        return f"There is no verdict, as the model was trained or adapted on {seen:,} of these cases."
    if not any(trial.case.state.label and trial.case.state.blind for trial in trials):
        return "There is no verdict yet. It takes labels that were given blind."
    return ""


def standing(workspace: Workspace) -> Standing:
    """Cases count up to the last one with a label. Evidence that is valid at every look is valid there too."""
    predictor, card = workspace.predictor, workspace.predictor.card
    notes = [_CHOSEN] if workspace.cases.where("plan LIKE 'chosen-%'") else []
    fair = "plan NOT LIKE 'chosen-%'"
    cases = workspace.cases.where(f"{fair} AND number <= (SELECT max(number) FROM cases WHERE label != '' AND {fair})")
    if not cases:
        return Standing(notes=notes or ["No case has a label yet."])
    tested = [(case.number, _as_tested(workspace, case)) for case in cases]
    if sum(workspace.triage.stored(case.number, case.state) is None for case in cases) > _MOST_TO_WAIT_FOR:
        return Standing(notes=["Cases are still being triaged. Look again when that is done."])
    trials = [
        _Trial(case, own[1], result)
        for case, own, result in zip(cases, tested, workspace.triage.results(tested), strict=True)
    ]
    notes += _caveats(cases, card)
    if why := _why_no_verdict(trials, card):
        return Standing(notes=[why, *notes])
    kinds: dict[Boxes, list[_Trial]] = {}
    for trial in _first_of_each_patient(trials):
        is_searched = predictor.finds and not all(picture.box for picture in trial.tested.pictures)
        as_given: Boxes = "given" if card.inputs.trained_on_boxes else "none"
        kinds.setdefault("found" if is_searched else as_given, []).append(trial)
    sections = [
        VerdictGroup(
            heading=_HEADINGS[boxes if predictor.finds else "none"],
            verdicts=_verdicts(own, card, predictor.certificate_for("image", boxes)),
        )
        for boxes, own in kinds.items()
    ]
    return Standing(sections=sections, notes=notes)


def _promise(name: TierName, certificate: Certificate, terms: Terms) -> Verdict:
    tier = certificate.policy.tiers[name]
    if tier.threshold is None:
        reason = stored_reason(name, certificate.policy, certificate.settings.rule_out.ceiling)
        return Verdict("closed", f"{reason} The model never gives this answer, and such cases go to a person.")
    side = "below" if name == "rule_out" else "from"
    opening = f"It answers “{terms.tier(name)}” {side} a probability of {share(tier.threshold)}."
    if name == "rule_in" and (least := certificate.policy.min_size_mm):
        opening += f" Lesions under {least:g} mm go to a person instead."
    meaning = f"{claim(tier, certificate.policy, terms)} ({METRIC_NAMES[tier.metric]})"
    if tier.confidence:
        return Verdict(
            "info",
            f"{opening} With {percent(tier.confidence)} confidence, {meaning}.{ppv_caveat(tier, certificate.policy)}",
        )
    if tier.lower_bound:
        return Verdict("info", f"{opening} On average only, {meaning}. Its cases support {supported(tier)}.")
    return Verdict("info", f"{opening} It aims that {meaning}, and no confidence bound backs that.")


def _promises(certificate: Certificate, terms: Terms) -> VerdictGroup:
    policy, adapted = certificate.policy, certificate.adaptation
    heading = f"What it promises for {certificate.scope.cases}"
    if not certificate.in_force:
        nothing = "Nothing: it has no certificate for them. Each goes to a person, with a probability."
        return VerdictGroup(heading=heading, verdicts=[Verdict("closed", nothing)])
    verdicts = [_promise(name, certificate, terms) for name in policy.tiers]
    where = f" of {adapted.site.name if adapted.site else 'the site that it was adapted to'}" if adapted else ""
    basis = f"This rests on {policy.units:,} cases{where}, {policy.positives:,} of them positive."
    if any(tier.is_open for tier in policy.tiers.values()):
        limits = f"It speaks only for cases like those. {label_scope(policy)}"
        verdicts.append(Verdict("info", f"{basis} {limits} {evidence_in_words(policy.evidence)}"))
    else:
        nothing = "This model decides nothing and promises nothing. Every case goes to a person, with a probability."
        verdicts = [Verdict("closed", nothing), *verdicts, Verdict("info", basis)]
    return VerdictGroup(heading=heading, verdicts=verdicts)


def _learned(card: ModelCard, rows: dict[str, str]) -> list[str]:
    made = card.provenance
    sentences = [card.about.description, f"It learned from {rows['Trained on']}"]
    if not any(source.description for source in made.trained_on):
        recipe = made.recipe_outline.name
        meant = f", which is meant for {images}" if (images := _MEANT_FOR.get(recipe.partition("-")[0])) else ""
        sentences.append(f"Whoever trained it did not describe those images. Its recipe is “{recipe}”{meant}.")
    if card.finds_lesions:
        sentences.append(
            f"It finds the lesion in a frame with no box, and saw {card.empty_frames:,} frames without one."
        )
    return list(filter(None, sentences))


def about(predictor: Predictor) -> dict[str, object]:
    """The model in sentences. A case that goes to review for one of `gate_reasons` is shown with no probability."""
    card = predictor.card
    terms, rows = Terms.of(card), card_rows(card)
    return {
        "class_names": {name: terms.shown(name) for name in card.classes},
        "learned": _learned(card, dict(rows)),
        "promises": [_promises(own, terms) for own in card.certificates_in(predictor.arithmetic)],
        "facts": [row for row in rows if row[0] not in _IN_SENTENCES],
        "reasons": REASONS,
        "gate_reasons": GATE_REASONS,
    }
