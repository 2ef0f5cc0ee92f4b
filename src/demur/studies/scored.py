"""A model's measurements of a whole cohort: the first step of `evaluate`, `adapt` and `monitor`."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from demur.data.case import UNUSABLE
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort, Problem
from demur.data.labels import class_names, listed, may_mean_missing, outcomes, positive_classes
from demur.data.problems import file_problems, missing_labels, refuse
from demur.errors import InputError
from demur.files import PathLike
from demur.model.card import ModelCard
from demur.model.decisions import Measured
from demur.model.predictor import Predictor
from demur.progress import Notices
from demur.studies.cache import optional_cache


def cohort_outcome(cohort: Cohort, card: ModelCard, positive: list[str]) -> dict[str, bool]:
    """Whether each of the cohort's classes is positive: as `positive` says, or else as the model has it."""
    classes = class_names(cohort.cases.label)
    if positive:
        named = positive_classes(classes, positive)
        return {name: name in named for name in classes}
    known = outcomes(classes, card.classes, card.positive)
    if unknown := [name for name in classes if name not in known]:
        raise InputError(
            f"The model has no class {listed(unknown)}; its classes are {listed(card.classes)}. Rename them with "
            "--label-map OLD=NEW (or OLD=NA, for a label that is missing), or name this cohort's positive classes "
            "with --positive."
        )
    return known


def contradiction(outcome: Mapping[str, bool], card: ModelCard) -> str:
    """Says so if `--positive` counts one of the model's own classes the other way round."""
    known = outcomes(list(outcome), card.classes, card.positive)
    if flipped := [name for name in known if known[name] != outcome[name]]:
        return (
            f"--positive counts {listed(flipped)} the other way round from the model, whose positive class is "
            f"{listed(card.positive)}."
        )
    return ""


def require_labels(cohort: Cohort) -> None:
    if not cohort.cases.label.any():
        raise InputError(
            f"{cohort.name} has no labels. Name their column with --column label=NAME, or use demur "
            "monitor, which needs none."
        )


def refuse_doubtful_labels(cohort: Cohort, card: ModelCard) -> None:
    """Where labels may be awaited, one such as "pending" must not pass for a negative class."""
    doubtful = may_mean_missing(cohort.cases.label)
    if unknown := [name for name in doubtful if name not in outcomes(doubtful, card.classes, card.positive)]:
        raise InputError(
            f"The label {listed(unknown)} may mean that there is none yet. If so, add "
            f"--label-map={shlex.quote(f'{unknown[0]}=NA')}. If it is a class, map it to one of {listed(card.classes)}."
        )


def keep_labelled(cohort: Cohort, skip_bad: bool, notices: Notices) -> tuple[Cohort, list[Problem]]:
    require_labels(cohort)
    unlabelled = (cohort.cases.label == "").to_numpy()
    if not skip_bad:
        refuse(missing_labels(cohort))
    left_out = [
        Problem(case.id, "missing_label", f"{case.image} has no usable label.")
        for case in cohort.cases[unlabelled].itertuples()
    ]
    if left_out:
        notices.add(
            f"{len(left_out)} cases have no label and are left out. The report lists them. If a label is missing more "
            "often for one outcome, no bound here holds."
        )
    return cohort.take(~unlabelled), left_out


def keep_boxed(cohort: Cohort, notices: Notices) -> tuple[Cohort, list[Problem]]:
    """For a model with a finder, where most cases have a box. In use it decides the others too."""
    kept = cohort.has_box | [any(view.fault for view in views) for views in cohort.views]
    if 2 * cohort.boxed <= len(cohort) or kept.all():
        return cohort, []
    names = cohort.cases.id[~kept].tolist()
    notices.add(
        f"{len(names)} cases have no box and are left out, as the model would decide them by its certificate for "
        f"found boxes: {listed(names)}. --find tests that certificate, on every case."
    )
    return cohort.take(kept), [Problem(name, "no_box", "It falls under the other certificate.") for name in names]


def score_cohort(
    predictor: Predictor,
    cohort: Cohort,
    outcome: Mapping[str, bool],
    left_out: list[Problem],
    cache: PathLike | None,
    notices: Notices,
) -> tuple[CheckedCohort, Measured]:
    """Both in key order. Unusable cases stay, to go to review, and are listed with those `left_out`."""
    with optional_cache(cache, notices) as store:
        checks, measured = (predictor.with_cache(store) if store else predictor).run(cohort, notices, fingerprint=True)
    checked = CheckedCohort.of(cohort, checks, outcome, predictor.card.seed)
    notices.add(*checked.patients.caveats(checked.cohort.keys))
    if shared := cohort.in_another_split.sum():
        notices.add(
            f"{shared} cases are of patients who are also in another split. A model keeps no patient ids, so if it was "
            "trained on that split, these results are too good and no bound here is exact."
        )
    if twice := checked.at_two_sites:
        notices.add(
            f"{twice} cases share an image or a patient with another site. Each such patient counts once in a bound."
        )
    unscored = [problem for problem in file_problems(cohort.cases.id, checks) if problem.problem in UNUSABLE]
    return replace(checked, left_out=left_out + unscored), measured[checked.row]
