"""`demur assess`: statistics and thresholds for anyone's scores. It never imports torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.arguments import command, names, values_of
from demur.data.checked import drawn_by_a_plan, refuse, refuse_chosen
from demur.data.cohort import counts_in_words
from demur.data.labels import class_names, is_missing, positive_classes
from demur.data.policy import GATE_REASONS, Evidence, PolicySettings
from demur.data.recipe import Recipe, Wording
from demur.errors import InputError, option
from demur.io.layouts.manifest import BLIND
from demur.io.reading import CohortSource, set_aside_in_words
from demur.io.rows import ReadOptions
from demur.io.sites import Naming, in_a_row, sites_in_words
from demur.io.tables.scores import ScoreTable, join_sites, read_scores
from demur.io.tables.table import key
from demur.options import AssessOptions, Reading, TableReading
from demur.report.findings.breakdown import breakdown
from demur.report.findings.performance import Triaged, headline, performance
from demur.report.findings.study import characteristics, class_table, label_sources, sources
from demur.report.findings.targets import SiteStudy, site_thresholds
from demur.report.text import Terms
from demur.stats.arrays import Floats, logit
from demur.stats.policy import size_notice
from demur.stats.uncertainty import Ensemble, binary_entropy
from demur.studies.assess.report import Assessment, assessment_report
from demur.studies.output import Result, started
from demur.studies.study import at_each_site, changed_policy, model_name, named_inputs, questions, unblinded


def as_given(scores: ScoreTable, positive: list[str]) -> Triaged:
    """The table's cases, all in review. Those whose `reason` names a gate stay stopped by it."""
    cases, unknown = scores.cases, np.full(len(scores.cases), np.nan)
    spread = None if scores.members is None else Ensemble.of(scores.members)
    stopped_by = cases.reason.where(cases.reason.isin(GATE_REASONS), "").to_numpy(dtype=object)
    return Triaged(
        label=cases.label.isin(positive).to_numpy(),
        patient=scores.patients.group,
        attributed=~scores.patients.unattributed,
        independent=scores.patients.independent,
        probability=scores.probability,
        log_odds=logit(scores.probability) if scores.log_odds is None else scores.log_odds,
        ranking=scores.probability if scores.log_odds is None else scores.log_odds,
        mutual_information=spread.mutual_information if spread else unknown,
        variance=spread.variance if spread else unknown,
        stopped_by=stopped_by,
        tier=np.full(len(cases), "review", dtype=object),
        reason=stopped_by,
        unblinded=unblinded(scores.extra),
        unknown=(cases.label == "").to_numpy(),
        nothing_found=cases.ranked_lowest.to_numpy(),
    )


def _sizes(extra: pd.DataFrame) -> Floats:
    """The column size_mm, with NaN for an empty cell."""
    header = next((own for own in extra if key(own) == key("size_mm")), None)
    if header is None:
        raise InputError("policy.rule_in.min_size_mm needs each lesion's size, in a column named size_mm.")
    cells = extra[header]
    sizes = np.asarray(pd.to_numeric(cells, errors="coerce"), dtype=float)
    if wrong := [cell for cell in cells[~(sizes > 0)] if not is_missing(cell)]:
        raise InputError(
            f"size_mm is {wrong[0]!r} in some row. Give millimetres above 0, with a decimal point, or leave it empty."
        )
    return sizes


def evidence_of(scores: ScoreTable, independent: bool) -> Evidence:
    """How far a certificate from these scores can be trusted. `independent` is the user's word on that."""
    if scores.has_folds:
        return "cross-validated"
    is_fair = scores.patients.fairly_drawn and not drawn_by_a_plan(scores.cases.id, scores.extra)
    return "exact" if independent and is_fair else "unverified"


def _notes(scores: ScoreTable, independent: bool) -> list[str]:
    notes = scores.patients.caveats(scores.keys)
    if unscored := sum(problem.problem == "missing_score" for problem in scores.problems):
        notes.append(f"{unscored} empty scores: those rows are left out, and listed in the report.")
    if unknown := int(np.sum((scores.cases.label == "") | unblinded(scores.extra))):
        notes.append(f"{unknown} labels are empty or were not given blind. Each counts against its tier in a bound.")
    if repeats := int(np.sum(~scores.patients.drawn & (scores.cases.patient == ""))):
        notes.append(f"{repeats} rows repeat another's id or image and name no patient, so they count as one with it.")
    refused = f"{option('independent', True)} is not granted"
    if independent and scores.has_folds:
        notes.append(f"{refused}: the table has a fold column, so its scores are cross-validated.")
    elif independent and drawn_by_a_plan(scores.cases.id, scores.extra):
        notes.append(f"{refused}: demur plan drew these cases, to recalibrate a model on.")
    elif independent and not scores.patients.fairly_drawn:
        notes.append(f"{refused}, as too many rows name no patient.")
    if scores.log_odds is not None and (rounded := int(np.sum(scores.probability == 1))):
        notes.append(
            f"{rounded} logits are so large that their probability rounds to 1. The metrics tell them apart, but "
            "thresholds are probabilities and can't. Divide all the logits by one number to let them."
        )
    return notes


def _table(scores: ScoreTable, given: Triaged, recalibrated: Triaged) -> pd.DataFrame:
    label = pd.Series(given.label, dtype="Int64").mask(given.unknown)
    table = scores.cases[["id"]].assign(label=label, patient=scores.cases.patient)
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
    if given.nothing_found.any():
        table.loc[given.nothing_found, "probability":"entropy"] = np.nan
        table.loc[given.nothing_found, "recalibrated_probability"] = np.nan
        table["ranked_lowest"] = given.nothing_found.astype(int)
    if np.isfinite(given.size_mm).any():
        table["size_mm"] = given.size_mm
    if scores.cases.site.any():
        table["site"] = scores.cases.site
    return table.iloc[np.argsort(scores.row)]


def _read(
    tables: Sequence[CohortSource],
    naming: Naming,
    options: ReadOptions,
    logits: bool,
    keep: Sequence[str],
    seed: int,
    positive: Sequence[str],
) -> tuple[ScoreTable, str, dict[str, str]]:
    """The tables as one, its name, and what the user said of each."""
    given = [Path(own) if isinstance(own, str | os.PathLike) else own for own in tables]
    read = [read_scores(own, options, logits, keep, seed, naming.column, positive) for own in given]
    named = naming.of_inputs(given)
    if len(read) > 1:
        return join_sites(dict(zip(named, read, strict=True))), in_a_row(list(named)), named
    name = next(iter(named)) if naming.names else given[0].name if isinstance(given[0], Path) else "a DataFrame"
    return read[0], name, {name: "".join(named.values())}


@command(AssessOptions)
def assess(options: AssessOptions) -> Result:
    """Measure the scores as given, then show what recalibration and a certified policy would give."""
    settings, seed = changed_policy(PolicySettings(), options.overrides), Recipe().seed
    tables, naming = named_inputs(options.scores, options, options.site)
    asked, about = questions(options), model_name(options)
    reading = ReadOptions.of(Reading(**values_of(options, TableReading)))
    with started("assess", options, tables) as run:
        keep, notices = [*asked.by, *asked.compare, BLIND, "label_source"], run.notices
        if least := settings.rule_in.min_size_mm:
            keep.append("size_mm")
        read, cohort, said = _read(tables, naming, reading, options.logits, keep, seed, names(options.positive))
        place = read.cases.site.to_numpy()
        counts = counts_in_words(read.cases.label.tolist(), read.keys, read.identified, None, names(options.positive))
        notices.tell(f"Read {cohort} as a table of scores: {counts}.")
        if place.any():
            notices.tell(sites_in_words(place.tolist()))
        notices.add(*read.notes, *set_aside_in_words(read.set_aside))
        if not options.skip_bad or not read.cases.label.any():
            refuse(read.problems, "go on without empty scores, and count each empty label as the worst outcome")
        refuse_chosen(read.cases.id, read.extra)
        notices.add(*asked.check(read.extra))
        classes = class_names(read.cases.label)
        positives = positive_classes(classes, names(options.positive))
        given = as_given(read, positives)
        if least:
            given = replace(given, size_mm=_sizes(read.extra))
            notices.add(*size_notice(given.size_mm, least))
        if settings.kind == "paper" and not np.nan_to_num(given.variance).any():
            raise InputError(
                "The paper's policy gates on disagreement, so it needs the columns member_1, member_2 and so on."
            )
        notices.add(*_notes(read, options.independent))
        known, evidence = ~given.unknown, evidence_of(read, options.independent)
        extra = read.extra[known].reset_index(drop=True)
        study = SiteStudy.of(given, settings, evidence, seed, label_sources(extra))
        recalibrated = study.cross_fitted()
        given = replace(given, tier=recalibrated.tier, reason=recalibrated.reason)
        cases, described = given.labelled, extra.drop(columns=["group", "image"], errors="ignore")
        found = Assessment(
            **performance(cases).fields(),
            **site_thresholds(study, seed).fields(),
            **breakdown(cases, extra, place[known], asked).fields(),
            sites=at_each_site(given, place, study.fit.policy, settings),
            characteristics=characteristics(cases, place[known], described, None),
            sources=sources(cohort, read.cases.site[known], read.identified[known], said),
            descriptions=said,
            cohort=cohort,
            classes=class_table(read.cases.label[known].tolist(), read.patients[known]),
            positive=positives,
            left_out=read.problems,
            recalibrated=headline(recalibrated.labelled),
        )
        terms = Terms(Wording(), classes, positives)
        report = assessment_report(found, cases, recalibrated.labelled, extra, terms, about)
        return run.publish(found, report, _table(read, given, recalibrated))
