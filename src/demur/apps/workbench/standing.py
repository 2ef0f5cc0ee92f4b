"""What the model promises, and how the labels so far stand against that, where the sample allows a verdict."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from demur.apps.workbench.cases import Case, StoredResult
from demur.apps.workbench.exams import as_tested, exams_of, score_exam, stored_result, tested_certificate
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount, class_names, listed, outcomes
from demur.data.patients import CaseKey, Patients, patient_groups
from demur.data.policy import GATE_REASONS, TierName
from demur.model.card import Boxes, Certificate, ModelCard, Unit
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
_PROVISIONAL = (
    "This model has no certificate for exams. These are its thresholds for single images, tried on each exam's score. "
    "It promises nothing of them, and no tier is sent. Export the labels for demur adapt --per exam, which earns one."
)
_EXAM_LABELS = (
    "Each patient's first exam counts. It is positive if any image's label is, and negative once every image has a "
    "negative label."
)
_FIRST_GATHERING = """
    SELECT min(number) FROM instances
    WHERE study IN (SELECT study FROM instances WHERE stage IN ('to_score', 'to_send'))
"""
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
    """One upload, or the images of an exam."""

    cases: Sequence[Case]
    unit: Unit
    is_boxed: bool
    result: StoredResult


def _uploads(workspace: Workspace, cases: Sequence[Case]) -> list[_Trial] | None:
    """None if too many are still being triaged."""
    if sum(workspace.triage.stored(case.number, case.state) is None for case in cases) > _MOST_TO_WAIT_FOR:
        return None
    tested = [(case.number, as_tested(workspace, case)) for case in cases]
    return [
        _Trial([case], "image", all(picture.box for picture in state.pictures), result)
        for case, (_, state), result in zip(cases, tested, workspace.triage.results(tested), strict=True)
    ]


def _exams(workspace: Workspace, studies: Iterable[str]) -> list[_Trial] | None:
    """None if too many are still to be scored. Each call scores some."""
    trials, scored = [], 0
    for exam in (exam for study in studies for exam in exams_of(workspace, study)):
        if (result := stored_result(workspace, exam)) is None:
            if scored > _MOST_TO_WAIT_FOR:
                return None
            (result, _), scored = score_exam(workspace, exam), scored + len(exam.images)
        is_boxed = any(image.tested.pictures[0].box for image in exam.images)
        trials.append(_Trial([image.case for image in exam.images], "exam", is_boxed, result))
    return trials


def _is_positive(workspace: Workspace, trial: _Trial) -> bool | None:
    """True if any image is. Only a label on every image makes it False, as the cancer may be on the next one."""
    card, cases = workspace.predictor.card, trial.cases
    outcome = outcomes(class_names(case.state.label for case in cases), card.classes, card.positive)
    known = {
        outcome.get(case.state.label) if case.state.blind and not case.state.removed else None
        for case in cases
        if case.state.opinions or not (case.state.removed or workspace.triage.is_unreadable(case))
    }
    return True if True in known else False if known == {False} else None


def _first_of_each_patient(trials: Sequence[_Trial]) -> list[_Trial]:
    keys = [CaseKey("", trial.cases[0].state.details.patient.casefold(), "") for trial in trials]
    unnamed = np.array([not key.patient for key in keys])
    group = patient_groups(keys, (trial.result.fingerprints for trial in trials))
    patients = Patients.of(group, None if unnamed.all() else unnamed)
    return [trials[place] for place in np.flatnonzero(patients.independent).tolist()]


def _verdicts(workspace: Workspace, trials: Sequence[_Trial], certificate: Certificate) -> list[Verdict]:
    """A label that is not blind, or whose case was removed, counts as awaited: it may turn out either way."""
    known = [_is_positive(workspace, trial) for trial in trials]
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
    if not any(case.state.label and case.state.blind for trial in trials for case in trial.cases):
        return "There is no verdict yet. It takes labels that were given blind."
    return ""


def _section(workspace: Workspace, unit: Unit, boxes: Boxes, trials: Sequence[_Trial]) -> VerdictGroup:
    predictor = workspace.predictor
    certificate = predictor.certificate_for(unit, boxes)
    if unit == "image":
        heading = _HEADINGS[boxes if predictor.finds else "none"]
        return VerdictGroup(heading=heading, verdicts=_verdicts(workspace, trials, certificate))
    tested = tested_certificate(predictor, boxes)
    verdicts = [*_verdicts(workspace, trials, tested), Verdict("info", _EXAM_LABELS)]
    if certificate.in_force or not tested.in_force:
        return VerdictGroup(heading=certificate.scope.cases.capitalize(), verdicts=verdicts)
    marked = [own if own.status == "info" else own._replace(text=f"Provisional. {own.text}") for own in verdicts]
    heading = f"Provisional thresholds for {certificate.scope.cases}"
    return VerdictGroup(heading=heading, verdicts=[Verdict("closed", _PROVISIONAL), *marked])


def standing(workspace: Workspace) -> Standing:
    """Cases count up to the last one with a label. Evidence that is valid at every look is valid there too."""
    predictor, card = workspace.predictor, workspace.predictor.card
    notes = [_CHOSEN] if workspace.cases.where("plan LIKE 'chosen-%'") else []
    fair = "plan NOT LIKE 'chosen-%'"
    cases = workspace.cases.where(f"{fair} AND number <= (SELECT max(number) FROM cases WHERE label != '' AND {fair})")
    if not cases:
        return Standing(notes=notes or ["No case has a label yet."])
    if (gathering := workspace.database.value(_FIRST_GATHERING)) and gathering <= cases[-1].number:
        cases = [case for case in cases if case.number < gathering]
        notes.append("The node has yet to answer a study, which may get more images. It and later cases wait for that.")
    if not cases:
        return Standing(notes=notes)
    study_of = dict(workspace.database.rows("SELECT number, study FROM instances WHERE number IS NOT NULL"))
    uploads = _uploads(workspace, [case for case in cases if case.number not in study_of])
    exams = _exams(workspace, {study_of[case.number] for case in cases if case.number in study_of})
    if uploads is None or exams is None:
        return Standing(notes=["Cases are still being triaged. Look again when that is done."])
    in_time = (trial for trial in (*uploads, *exams) if trial.cases[0].number <= cases[-1].number)
    trials = sorted(in_time, key=lambda trial: trial.cases[0].number)
    notes += _caveats(cases, card)
    if why := _why_no_verdict(trials, card):
        return Standing(notes=[why, *notes])
    kinds: dict[tuple[Unit, Boxes], list[_Trial]] = {}
    as_given: Boxes = "given" if card.inputs.trained_on_boxes else "none"
    for trial in _first_of_each_patient(trials):
        kinds.setdefault((trial.unit, "found" if predictor.finds and not trial.is_boxed else as_given), []).append(
            trial
        )
    return Standing(sections=[_section(workspace, *kind, own) for kind, own in kinds.items()], notes=notes)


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
