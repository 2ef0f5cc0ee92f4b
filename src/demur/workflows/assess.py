"""`demur assess`: the statistics and the report for anyone's scores. It never imports torch."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from demur.cohorts.labels import class_names, positive_classes
from demur.cohorts.problems import refuse
from demur.cohorts.scores import Scores, read_scores
from demur.cohorts.splits import patient_groups
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Triaged
from demur.findings.local import localise, options
from demur.findings.performance import class_table, headline, performance
from demur.findings.subgroups import comparison, levels, other_score, subgroups
from demur.findings.triage import triage_outcomes
from demur.progress import Notices
from demur.report.blocks import Terms
from demur.report.external import assessment_report
from demur.schema.policy import Evidence, PolicySettings
from demur.schema.recipe import Recipe, Wording
from demur.schema.settings import Overrides
from demur.stats.uncertainty import Ensemble, binary_entropy
from demur.workflows.options import Names, Reading, changed_policy, names, read_options
from demur.workflows.output import Result, document, output_folder

_GATE_REASONS = ("unfamiliar", "blank", "unreadable")


def _evidence(scores: Scores, independent: bool, notices: Notices) -> Evidence:
    if not scores.has_folds:
        return "exact" if independent else "unverified"
    if independent:
        notices.add("--independent is not granted: the table has a fold column, so its scores are cross-validated.")
    return "cross-validated"


def _as_given(scores: Scores, positive: list[str]) -> pd.DataFrame:
    """Cases that a gate stopped, by our own `reason` column, stay stopped."""
    cases, unknown = scores.cases, np.full(len(scores.cases), np.nan)
    spread = None if scores.members is None else Ensemble.of(scores.members)
    table = cases[["id"]].assign(label=cases.label.isin(positive).astype(int), patient=cases.patient)
    if scores.has_folds:
        table["fold"] = cases.fold
    return table.assign(
        probability=scores.probability,
        mutual_information=spread.mutual_information if spread else unknown,
        variance=spread.variance if spread else unknown,
        entropy=binary_entropy(scores.probability),
        tier="review",
        reason=cases.reason.where(cases.reason.isin(_GATE_REASONS), ""),
    )


def assess(
    scores: PathLike,
    out: PathLike,
    *,
    logits: bool = False,
    independent: bool = False,
    overrides: Overrides = None,
    positive: Names = None,
    by: Names = None,
    compare: Names = None,
    skip_bad: bool = False,
    images: bool = True,
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Measure the scores as given, then show what recalibration and a certified policy would give.

    `independent` declares that these cases played no part in training or selecting the model.
    """
    settings, notices, seed = changed_policy(PolicySettings(), overrides), Notices(), Recipe().seed
    with output_folder(out, [scores], force) as output:
        read = read_scores(Path(scores), read_options(reading), logits, [*names(by), *names(compare)])
        if not skip_bad or read.cases.empty:
            refuse(read.problems)
        elif read.problems:
            notices.add(
                f"{len(read.problems)} empty labels or scores: those rows are left out, and listed in the report."
            )
        classes = class_names(read.cases.label)
        positives = positive_classes(classes, names(positive))
        table = _as_given(read, positives)
        if settings.kind == "paper" and not table.variance.any():
            raise InputError(
                "The paper's policy gates on disagreement, so it needs the columns member_1, member_2 and so on."
            )
        given = Triaged.of(table, patient_groups(read.cases.patient.tolist()))
        if not read.cases.patient.any():
            notices.add(
                "No patient column, so each row counts as one patient. If some share one, the bounds are too narrow."
            )
        local = localise(given, settings, _evidence(read, independent, notices), seed)
        given = replace(given, tier=local.cross_fitted.tier, reason=local.cross_fitted.reason)
        findings = performance(given, seed) | options(local, settings, seed)
        findings |= {
            "cohort": Path(scores).name,
            "classes": class_table(read.cases.label.tolist(), given.patient),
            "positive": positives,
            "policy": local.policy,
            "triage": triage_outcomes(given, seed),
            "site_map": local.site_map,
            "recalibrated": headline(local.cross_fitted),
            "subgroups": {name: subgroups(given, levels(read.extra, name), seed) for name in names(by)},
            "comparisons": {name: comparison(given, *other_score(read.extra, name)) for name in names(compare)},
            "left_out": read.problems,
        }
        found = document("assess", findings, notices)
        report = assessment_report(
            found, given, local.cross_fitted, local.policy, local.site_map, Terms(Wording(), classes, positives)
        )
        table = table.assign(
            tier=given.tier, reason=given.reason, recalibrated_probability=local.cross_fitted.probability
        )
        return output.publish(found, report, table, images)
