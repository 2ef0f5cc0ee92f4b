"""Checks on a cohort that need no model, and how to tell the user what they found."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import pandas as pd

from demur.data.case import CaseCheck
from demur.data.cohort import Cohort, Problem
from demur.errors import InputError, option

MIDDLE_FRAME = "Some files have several frames, and the middle one was used. A frame column picks another."
_SAME_BOX = 0.5
_SHOWN = 8

PLANNED_ID = re.compile(r"((?:chosen|random)-[0-9a-f]{8})-(\d+)")
_PLANNED = re.compile(r"(chosen|random)-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)
_CHOSEN = re.compile(r"chosen-[0-9a-f]{8}(-\d+)?(#\d+)?", re.IGNORECASE)


def _elsewhere() -> str:
    return f"If the images are elsewhere, name their folder with {option('image_dir', 'DIR')}."


def refuse(problems: Sequence[Problem], instead: str = "go on without them") -> None:
    """Stop with the first few problems, if there are any."""
    if not problems:
        return
    count = len({problem.id for problem in problems})
    lines = [f"  {problem.detail}" for problem in problems[:_SHOWN]] + ["  ..."] * (len(problems) > _SHOWN)
    opening = f"{count} {'case' if count == 1 else 'cases'} can't be used:"
    if 2 * sum(problem.problem == "missing_file" for problem in problems) > max(len(problems), _SHOWN):
        lines.append(_elsewhere())
    raise InputError("\n".join([opening, *lines, f"Fix them, or add {option('skip_bad', True)} to {instead}."]))


def nothing_usable(name: str, problems: Sequence[Problem]) -> InputError:
    lines = [f"  {problem.detail}" for problem in problems[:_SHOWN]]
    if any(problem.problem == "missing_file" for problem in problems):
        lines.append(_elsewhere())
    return InputError("\n".join([f"No case could be read from {name}:", *lines]))


def summarise(problems: Iterable[Problem]) -> list[str]:
    """One sentence for each kind of problem."""
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[problem.problem].append(problem)
    return [
        f"{kind.replace('_', ' ').capitalize()}, in {len(found)} {'case:' if len(found) == 1 else 'cases, such as:'} "
        f"{found[0].detail}"
        for kind, found in by_kind.items()
    ]


def missing_labels(cohort: Cohort) -> list[Problem]:
    unlabelled = cohort.cases[cohort.cases.label == ""]
    faulty = {row for row in unlabelled.index if any(view.fault for view in cohort.views[row])}
    return [
        Problem(case.id, "missing_label", f"{case.image or case.id} has no label.")
        for case in unlabelled.itertuples()
        if case.Index not in faulty
    ]


def file_problems(ids: Iterable[str], checks: Iterable[CaseCheck]) -> list[Problem]:
    return [Problem(name, *problem) for name, check in zip(ids, checks, strict=True) for problem in check.problems]


def label_conflicts(cohort: Cohort, checks: Sequence[CaseCheck]) -> list[Problem]:
    """Cases with different labels on overlapping boxes of one picture. Other boxes may be other lesions."""
    ids, labels, by_image = cohort.cases.id.tolist(), cohort.cases.label.tolist(), defaultdict(list)
    for case, check in enumerate(checks):
        for view in check.views:
            if view.usable and view.digest and view.box and labels[case]:
                by_image[view.digest].append((case, view.box))
    found: dict[int, Problem] = {}
    for copies in (copies for copies in by_image.values() if len({labels[case] for case, _ in copies}) > 1):
        for (one, box), (other, other_box) in combinations(copies, 2):
            if labels[one] != labels[other] and box.overlap(other_box) >= _SAME_BOX:
                detail = f"{ids[one]} ({labels[one]}) and {ids[other]} ({labels[other]}) are one box on one picture."
                found |= {case: Problem(ids[case], "conflicting_labels", detail) for case in (one, other)}
    return list(found.values())


def planned_id(plan: str, place: int) -> str:
    """The mark is in the id, as that is the one column that every table of predictions keeps."""
    return f"{plan}-{place + 1:04}"


def _marks(ids: Iterable[str], extra: pd.DataFrame) -> list[str]:
    return [*ids, *(cell for name in extra if name.casefold().endswith("plan") for cell in extra[name])]


def plan_of(case: str, extra: Mapping[str, str]) -> str:
    """The name of the plan that drew a case, if one did."""
    marks = [case, *(cell for name, cell in extra.items() if name.casefold().endswith("plan"))]
    return next((mark[:15].casefold() for mark in marks if _PLANNED.fullmatch(mark)), "")


def drawn_by_a_plan(ids: Iterable[str], extra: pd.DataFrame) -> bool:
    """Also by one that drew a plain random sample."""
    return any(map(_PLANNED.fullmatch, _marks(ids, extra)))


def refuse_chosen(ids: Iterable[str], extra: pd.DataFrame) -> None:
    if first := next(filter(_CHOSEN.fullmatch, _marks(ids, extra)), None):
        raise InputError(
            f"Cases such as {first} were chosen by demur plan for their scores, so they are no fair sample, and "
            f"every figure and bound from them would be biased. Use them in adapt, with {option('plan', 'plan.json')}."
        )
