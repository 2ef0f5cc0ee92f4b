"""How the labels so far stand against the model's targets, by the sequential verdict, where the sample allows one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from demur.apps.workbench.cases import Case, State, StoredResult
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount, class_names, listed, outcomes
from demur.data.patients import CaseKey, Patients, patient_groups
from demur.model.card import Boxes, Certificate, ModelCard
from demur.report.findings.sequential import Arrivals, sequential_test, sequential_verdicts
from demur.report.text import Verdict, worst_first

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
    if absent := sum(trial.result.absent for trial in trials):
        return Standing(
            notes=[
                f"There is no verdict, as this model lacks the images of {amount(absent, 'case')}. Drop them again.",
                *notes,
            ]
        )
    used = {*card.provenance.images, *card.adaptation_images}
    if seen := sum(not used.isdisjoint(trial.result.fingerprints) for trial in trials):
        return Standing(
            notes=[f"There is no verdict, as the model was trained or adapted on {seen:,} of these cases.", *notes]
        )
    if not any(case.state.label and case.state.blind for case in cases):
        return Standing(notes=["There is no verdict yet. It takes labels that were given blind.", *notes])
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
