"""How the labels so far stand against the model's targets: which cases count, which don't, and the verdicts."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from demur.apps.workbench.answers import tested_certificate
from demur.apps.workbench.desk import Desk
from demur.apps.workbench.ledger import Status
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.model.card import Boxes, Unit
from demur.model.predictor import Predictor
from demur.report.findings.sequential import Arrivals, sequential_test, sequential_verdicts
from demur.report.text import Terms, Verdict, worst_first

_NAMED_IN_A_GROUP = 20
_PROVISIONAL = (
    "This model has no certificate for exams. These are its thresholds for single images, tried on each exam's score. "
    "It promises nothing of them, and no tier is sent. Export the labels for demur adapt --per exam, which earns one."
)
_COUNTED = {"counted": "with a blind label"}
_AWAITED = {
    "unlabelled": "with no label yet",
    "image_labels": "with labels on the images only, which are not the exam's",
    "conflict": "whose labels conflict",
    "sighted": "labelled by someone who had seen the model's answer",
    "no_class": "whose label is none of the model's classes",
    "removed": "removed from the list, which must not be a way to earn a verdict",
}
_LEFT_OUT = {
    "trained": "that the model was trained or adapted on",
    "absent": "whose image is missing",
    "copy": "with an image that another case has too",
    "later": "of a patient who counts by an earlier one",
    "no_patient": "with no patient id, which may be another's",
    "chosen": "that a plan chose by score, and so no fair sample. Export them for demur adapt --plan",
    "waiting": "still being received or triaged",
    "behind": "that came after one that is still being received or triaged",
    "images_only": "with labels on the images only, which are not the exam's. Label each exam",
    "after": "that came after the last label",
}
_GROUPS = {"Counted": _COUNTED, "Counted as able to turn out either way": _AWAITED, "Not counted": _LEFT_OUT}


class VerdictGroup(BaseModel):
    heading: str
    verdicts: list[Verdict]


class Link(NamedTuple):
    number: int
    name: str


class CaseGroup(BaseModel):
    """Cases that count, or do not, for one reason. `links` are the first few."""

    heading: str
    reason: str
    count: int
    text: str
    links: list[Link]


class Standing(BaseModel):
    sections: list[VerdictGroup]
    groups: list[CaseGroup]
    notes: list[str]
    hidden: bool
    """There are verdicts, which would unblind this reader."""


_Sorted = dict[str, dict[Status, list[int]]]
"""Entries by the reason that they count or do not."""


def _last(numbers: Mapping[Status, list[int]], is_exam: bool) -> tuple[int, int]:
    """The last entry with a label, and the last before one that waits. Evidence is valid wherever one stops."""
    own = {status: found for status, found in numbers.items() if status.is_exam == is_exam}
    fair = (found[-1] for status, found in own.items() if status.has_label and status.left_out in ("", "waiting"))
    labelled = max(fair, default=0)
    return labelled, min([labelled, *(found[0] - 1 for status, found in own.items() if status.left_out == "waiting")])


def _sort(numbers: Mapping[Status, list[int]]) -> _Sorted:
    found: _Sorted = defaultdict(dict)
    with_patients = {status.is_exam for status in numbers if status.names_patient}
    for status, own in numbers.items():
        if status.left_out or (status.is_exam in with_patients and not status.names_patient):
            found[status.left_out or "no_patient"][status] = own
            continue
        labelled, ready = (bisect_right(own, last) for last in _last(numbers, status.is_exam))
        reason = "counted" if status.outcome in ("positive", "negative") else status.outcome
        after = "images_only" if reason == "image_labels" else "after"
        for name, part in ((reason, own[:ready]), ("behind", own[ready:labelled]), (after, own[labelled:])):
            if part:
                found[name][status] = part
    return found


def _group(workspace: Workspace, heading: str, reason: str, numbers: Mapping[Status, list[int]]) -> CaseGroup:
    counts = Counter[str]()
    for status, own in numbers.items():
        counts["exam" if status.is_exam else "case"] += len(own)
    first = sorted(number for own in numbers.values() for number in own[:_NAMED_IN_A_GROUP])[:_NAMED_IN_A_GROUP]
    query = f"SELECT number, patient, id FROM cases WHERE number IN ({', '.join('?' * len(first))}) ORDER BY number"
    rows = workspace.database.rows(query, *first)
    return CaseGroup(
        heading=heading,
        reason=reason,
        count=counts.total(),
        text=f"{' and '.join(amount(count, noun) for noun, count in counts.items())} {_GROUPS[heading][reason]}.",
        links=[Link(number, " · ".join(dict.fromkeys(filter(None, names)))) for number, *names in rows],
    )


def _section(predictor: Predictor, kind: tuple[Unit, Boxes], counts: Mapping[Status, int]) -> VerdictGroup:
    own, tested, times = predictor.certificate_for(*kind), tested_certificate(predictor, *kind), list(counts.values())
    cases = Arrivals(
        np.repeat([status.outcome == "positive" for status in counts], times),
        np.repeat([status.outcome == "negative" for status in counts], times),
        np.repeat([status.tier for status in counts], times),
    )
    found = sequential_test(cases, tested.policy, tested.settings.rule_out.ceiling)
    verdicts = worst_first(sequential_verdicts(found, Terms.of(predictor.card))[: len(found.targets)])
    basis = f"This rests on {amount(found.patients, 'patient')}, by the first {kind[0]} of each."
    if found.awaited:
        basis += f" Of those, {found.awaited:,} may turn out either way, and a verdict must stand however they do."
    verdicts.append(Verdict("info", f"{basis} It stays valid however often you look."))
    if own.in_force or not tested.in_force:
        return VerdictGroup(heading=own.scope.cases.capitalize(), verdicts=verdicts)
    marked = [line if line.status == "info" else line._replace(text=f"Provisional. {line.text}") for line in verdicts]
    heading = f"Provisional thresholds for {own.scope.cases}"
    return VerdictGroup(heading=heading, verdicts=[Verdict("closed", _PROVISIONAL), *marked])


def standing(desk: Desk, agreed: bool | None = None) -> Standing:
    """A blind reader gets the verdicts only once they have `agreed`. False asks them, and None hides the verdicts."""
    workspace, found = desk.workspace, _sort(desk.workspace.ledger.by_status())
    kinds: dict[tuple[Unit, Boxes], dict[Status, int]] = defaultdict(dict)
    last, notes = 0, []
    for status, own in (pair for reason in (*_COUNTED, *_AWAITED) for pair in found.get(reason, {}).items()):
        if status.kind and "counted" in found:
            kinds[status.kind][status], last = len(own), max(last, own[-1])
    if not kinds:
        notes.append("There is no verdict yet. It takes labels that were given blind, on cases that count.")
    elif not all(status.names_patient for status in found["counted"]):
        notes.append("These cases name no patient. If some share one, a verdict comes too soon.")
    if agreed is not None:
        desk.disclose("The verdicts count the model's answers, so they can give a case's away.", last, agreed)
    hidden = not (agreed or desk.may_see_up_to(last))
    return Standing(
        sections=[] if hidden else [_section(workspace.predictor, kind, kinds[kind]) for kind in sorted(kinds)],
        groups=[
            _group(workspace, heading, reason, found[reason])
            for heading, reasons in _GROUPS.items()
            for reason in reasons
            if reason in found
        ],
        notes=notes,
        hidden=hidden,
    )
