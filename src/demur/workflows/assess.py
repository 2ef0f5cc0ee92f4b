"""`demur assess`: the statistics and the report for anyone's scores. It never imports torch."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from demur.arguments import checks_arguments
from demur.cohorts.account import introduction, set_aside_in_words
from demur.cohorts.labels import class_names, positive_classes
from demur.cohorts.problems import refuse
from demur.cohorts.reading import CohortSource, paths_among
from demur.cohorts.rows import Reading, ReadOptions
from demur.cohorts.scores import ScoreTable, read_scores
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.findings.cases import Triaged
from demur.findings.commands import Assessment
from demur.findings.description import class_table
from demur.findings.given import as_given, evidence_of
from demur.findings.performance import headline, performance
from demur.findings.site import SiteStudy, site_thresholds
from demur.findings.subgroups import breakdown, check_columns
from demur.progress import Notices
from demur.report.blocks import Terms
from demur.report.external import assessment_report
from demur.schema.model import TierWords
from demur.schema.policy import PolicySettings
from demur.schema.recipe import Recipe, Wording
from demur.schema.settings import Overrides
from demur.stats.uncertainty import binary_entropy
from demur.workflows.folders import output_folder
from demur.workflows.options import Names, changed_policy, names
from demur.workflows.output import Result, publish


def _notes(scores: ScoreTable, independent: bool) -> list[str]:
    notes = scores.patients.caveats(scores.keys)
    if scores.problems:
        notes.append(
            f"{len(scores.problems)} empty labels or scores: those rows are left out, and listed in the report."
        )
    if repeats := int(np.sum(~scores.patients.drawn & (scores.cases.patient == ""))):
        notes.append(f"{repeats} rows repeat another's id or image and name no patient, so they count as one with it.")
    if independent and scores.has_folds:
        notes.append("--independent is not granted: the table has a fold column, so its scores are cross-validated.")
    elif independent and not scores.patients.fairly_drawn:
        notes.append("--independent is not granted, as too many rows name no patient.")
    if scores.log_odds is not None and (rounded := int(np.sum(scores.probability == 1))):
        notes.append(
            f"{rounded} logits are so large that their probability rounds to 1. The metrics tell them apart, but "
            "thresholds are probabilities and can't. Divide all the logits by one number to let them."
        )
    return notes


def _table(scores: ScoreTable, given: Triaged, recalibrated: Triaged) -> pd.DataFrame:
    table = scores.cases[["id"]].assign(label=given.label.astype(int), patient=scores.cases.patient)
    if scores.has_folds:
        table["fold"] = scores.cases.fold
    table = table.assign(
        probability=given.probability,
        mutual_information=given.mutual_information,
        variance=given.variance,
        entropy=binary_entropy(given.probability),
        tier=given.tier,
        reason=given.reason,
        recalibrated_probability=recalibrated.probability,
    )
    return table.iloc[np.argsort(scores.row)]


@checks_arguments
@documented(
    scores="A table or a DataFrame with `label`, and `probability` or `member_1`, `member_2` and so on.",
    logits="The scores are log odds.",
    independent="These cases played no part in training or selecting the model.",
    overrides='Settings under `policy` to change, as in `{"policy.rule_out.target": 0.95}`.',
)
def assess(
    scores: CohortSource,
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
    """Measure the scores as given, then show what recalibration and a certified policy would give."""
    settings, notices, seed = changed_policy(PolicySettings(), overrides), Notices(), Recipe().seed
    source = scores if isinstance(scores, pd.DataFrame) else Path(scores)
    with output_folder(out, paths_among([scores]), force) as output:
        read = read_scores(source, ReadOptions.of(reading), logits, [*names(by), *names(compare)], seed)
        name = source.name if isinstance(source, Path) else "a DataFrame"
        patients = [key.patient for key in read.keys]
        notices.tell(
            introduction(name, "a table of scores", read.cases.label.tolist(), patients, None, names(positive))
        )
        notices.add(*read.notes, *set_aside_in_words(read.set_aside))
        if not skip_bad or read.cases.empty:
            refuse(read.problems)
        check_columns(read.extra, names(by), names(compare))
        classes = class_names(read.cases.label)
        positives = positive_classes(classes, names(positive))
        given = as_given(read, positives)
        if settings.kind == "paper" and not np.nan_to_num(given.variance).any():
            raise InputError(
                "The paper's policy gates on disagreement, so it needs the columns member_1, member_2 and so on."
            )
        notices.add(*_notes(read, independent))
        study = SiteStudy.of(given, settings, evidence_of(read, independent), seed)
        recalibrated = study.cross_fitted()
        given = replace(given, tier=recalibrated.tier, reason=recalibrated.reason)
        found = Assessment(
            **performance(given).fields(),
            **site_thresholds(study, seed).fields(),
            **breakdown(given, read.extra, names(by), names(compare)).fields(),
            cohort=name,
            classes=class_table(read.cases.label.tolist(), read.patients),
            positive=positives,
            left_out=read.problems,
            recalibrated=headline(recalibrated),
        )
        report = assessment_report(
            found, given, recalibrated, Terms(TierWords.taken_from(Wording()), classes, positives)
        )
        return publish(output, "assess", found, report, notices, _table(read, given, recalibrated), images)
