"""What `train` finds, with the thyroid paper's fold-wise Tables 6 and 7, and its report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

from demur.data.performance import Headline, Number, Performance, PolicyRates, Record
from demur.data.policy import PolicySettings
from demur.data.recipe import Recipe
from demur.errors import option
from demur.model.card import ModelCard, Unit
from demur.report import figures
from demur.report.comparison_verdicts import comparison_verdicts
from demur.report.comparisons import comparison_section, sites_section, subgroup_section
from demur.report.findings.performance import FrozenTest, Triaged, confusion_at, rates
from demur.report.findings.study import Study
from demur.report.findings.targets import Thresholds, Trial
from demur.report.model_card import card_rows, closing_sections, descriptions
from demur.report.page import Block, Bullets, Chart, Pictures, Report, Section, Table
from demur.report.sections import (
    metrics_table,
    outcome_blocks,
    outcome_section,
    performance_section,
    selective_section,
    targets_section,
)
from demur.report.summary import Summary, Tested, faults_in_words, summary_of, tested_at_sites, worst_tested_first
from demur.report.text import NONE, WHOLE, Terms, Verdict, number, percent, share, worst_first
from demur.report.verdicts import (
    calibration_verdict,
    decided_sentence,
    discrimination_verdict,
    failures,
    frozen_verdicts,
    independence_verdicts,
    policy_verdicts,
    site_verdicts,
)
from demur.stats.arrays import Floats
from demur.stats.metrics import Ranking, brier, ece, youden_threshold
from demur.stats.policy import Scored
from demur.studies.develop.found_boxes import FoundBoxes, found_sections
from demur.studies.develop.inputs import InputsAdded, inputs_section, inputs_verdicts

Panel = Sequence[tuple[str, Sequence[Image.Image]]]


class OverFolds(Record):
    mean: Number
    sd: Number
    folds: list[Number]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "OverFolds":
        """The mean and the population's SD, over the folds in which the value is defined."""
        defined = [value for value in values if value is not None and np.isfinite(value)]
        mean, sd = (float(np.mean(defined)), float(np.std(defined))) if defined else (None, None)
        return OverFolds(mean=mean, sd=sd, folds=list(values))


class ClassificationByFold(Record):
    auroc: OverFolds
    average_precision: OverFolds
    youden_threshold: OverFolds
    accuracy: OverFolds
    sensitivity: OverFolds
    specificity: OverFolds
    mcc: OverFolds
    ece: OverFolds
    brier: OverFolds


class TriageByFold(PolicyRates[OverFolds]):
    capture_met: bool


class PaperTriageByFold(TriageByFold):
    retention: float


class BothPolicies(Record):
    paper: list[PaperTriageByFold]
    certified: TriageByFold


def classification_by_fold(trials: Sequence[Trial]) -> ClassificationByFold:
    """The Youden threshold comes from each trial's basis, never from its test cases."""
    tests = [trial.test[np.isfinite(trial.test.probability)] for trial in trials]
    bases = [trial.basis[np.isfinite(trial.basis.probability)] for trial in trials]
    cuts = [youden_threshold(basis.label, basis.probability) for basis in bases]
    areas = [Ranking.of(test.label, test.probability).areas(np.arange(len(test))) for test in tests]
    tables = [confusion_at(test.label, test.probability, cut) for test, cut in zip(tests, cuts, strict=True)]
    return ClassificationByFold(
        auroc=OverFolds.of([auroc for auroc, _ in areas]),
        average_precision=OverFolds.of([precision for _, precision in areas]),
        youden_threshold=OverFolds.of(cuts),
        accuracy=OverFolds.of([table.accuracy for table in tables]),
        sensitivity=OverFolds.of([table.sensitivity for table in tables]),
        specificity=OverFolds.of([table.specificity for table in tables]),
        mcc=OverFolds.of([table.mcc for table in tables]),
        ece=OverFolds.of([ece(test.label, test.probability) for test in tests]),
        brier=OverFolds.of([brier(test.label, test.probability) for test in tests]),
    )


def _triage_by_fold(trials: Sequence[Trial], settings: PolicySettings) -> TriageByFold:
    by_fold = [rates(trial.test.label, trial.tiers(settings)).fields() for trial in trials]
    spread = PolicyRates[OverFolds](**{name: OverFolds.of([own[name].value for own in by_fold]) for name in by_fold[0]})
    return TriageByFold(**spread.fields(), capture_met=(spread.sensitivity.mean or 0) >= settings.paper.capture)


def both_policies(trials: Sequence[Trial], settings: PolicySettings, members: int) -> BothPolicies:
    """The paper's rule at each retention, without our gates, and the certified policy beside it."""

    def ungated(cases: Scored) -> Scored:
        return replace(cases, stopped=np.zeros(len(cases), dtype=bool))

    open_trials, paper = [Trial(ungated(trial.basis), ungated(trial.test)) for trial in trials], []
    for retention in sorted({*settings.paper.grid, settings.paper.retention}) if members > 1 else ():
        rule = settings.paper.model_copy(update={"retention": retention})
        found = _triage_by_fold(open_trials, settings.model_copy(update={"kind": "paper", "paper": rule}))
        paper.append(PaperTriageByFold(**found.fields(), retention=retention))
    return BothPolicies(
        paper=paper, certified=_triage_by_fold(trials, settings.model_copy(update={"kind": "certified"}))
    )


def _folds_section(found: ClassificationByFold) -> Section:
    def row(
        title: str, spread: OverFolds, show: Callable[[float | None], str] = lambda value: number(value, 4)
    ) -> list[str]:
        return [title, *map(show, spread.folds), f"{show(spread.mean)} ± {show(spread.sd)}"]

    rows = [
        row("AUROC", found.auroc),
        row("Average precision", found.average_precision),
        row("Youden threshold", found.youden_threshold),
        row("Accuracy", found.accuracy, share),
        row("Sensitivity", found.sensitivity, share),
        row("Specificity", found.specificity, share),
        row("MCC", found.mcc),
        row("ECE", found.ece),
        row("Brier score", found.brier),
    ]
    header = ["Metric", *(f"Fold {n}" for n in range(1, len(found.auroc.folds) + 1)), "Mean ± SD"]
    caption = (
        "Each fold's held-out cases. The Youden threshold comes from cases outside the fold. The SD is the "
        "population's."
    )
    return Section("Fold by fold", [Table(caption, header, rows)])


def _policy_row(title: str, found: TriageByFold) -> list[str]:
    spreads = found.rule_out, found.rule_in, found.review, found.sensitivity, found.npv, found.ppv
    cells = (NONE if own.sd is None else f"{share(own.mean)} ± {100 * own.sd:.1f}" for own in spreads)
    return [title, *cells, "met" if found.capture_met else "not met"]


def _policies_section(both: BothPolicies, settings: PolicySettings, terms: Terms) -> Section:
    paper = settings.paper
    rows = [_policy_row(f"Paper's rule, {percent(row.retention)} retention", row) for row in both.paper]
    used = [at for at, row in enumerate(both.paper) if settings.kind == "paper" and row.retention == paper.retention]
    if settings.kind == "certified":
        used = [len(rows)]
    rows.append(_policy_row("Certified", both.certified))
    tiers = map(terms.tier, ("rule_out", "rule_in", "review"))
    header = ["Policy", *tiers, "Capture (sensitivity)", "NPV", "PPV", f"{percent(paper.capture)} capture"]
    caption = (
        "Mean ± SD over folds; the marked row is the model's. The paper's rule keeps the share of cases with the least "
        f"mutual information, then takes the widest thresholds that show {percent(paper.npv)} NPV and "
        f"{percent(paper.ppv)} PPV, with no bound."
    )
    return Section("Both policies", [Table(caption, header, rows, marked=used)])


def _test_section(test: FrozenTest | None, terms: Terms) -> Section:
    if test is None:
        return Section("Your test split", [])
    opening = f"The final model on the {test.cases} cases of your test split, which nothing above has seen."
    tables = [*outcome_blocks(test, terms, {}), metrics_table({"Test split": test})]
    return Section("Your test split", [opening, *frozen_verdicts(test), *tables])


class Development(Study, Thresholds, Performance):
    """From `train`. The performance is out of fold. Comparisons are of left-out sites, if every site was."""

    compared_left_out: bool
    found_boxes: FoundBoxes | None
    inputs: InputsAdded | None
    policies: BothPolicies
    folds: ClassificationByFold
    uncalibrated: Headline
    test: FrozenTest | None
    histories: list[list[dict[str, float]]]
    capacity: list[str]


def training_section(histories: list[list[dict[str, float]]], recipe: Recipe, panel: Panel) -> Section:
    caption = "One line for each member of each fold. Lines that part widely mean that training was unstable."
    curves = partial(figures.learning_curves, histories, recipe.finetune.monitor)
    blocks: list[Block] = [Chart("learning_curves", caption, curves)]
    if panel:
        whose = "the ensemble's mean" if recipe.explain == "ensemble" else "the first member's"
        caption = (
            f"Held-out images, with {whose} Grad-CAM for the predicted class below. The maps are qualitative, and "
            "validate no sign."
        )
        blocks.append(Chart("gradcam", caption, partial(figures.picture_panel, panel)))
    return Section("Training", blocks)


def _test_split_verdicts(test: FrozenTest | None) -> list[Verdict]:
    if test is None:
        return []
    if failed := failures(test):
        return [Verdict("fails", f"The model fails on your test split. {failed}")]
    opening = f"Nothing is shown to fail on the {test.cases} cases of your test split."
    return [Verdict("info", f"{opening} {discrimination_verdict(test).text}")]


def _headline(found: Performance, caveat: str = "") -> Verdict:
    auroc = discrimination_verdict(found)
    return Verdict(auroc.status, f"Out of fold, {decided_sentence(found)} {auroc.text} {caveat}".strip())


def _found_box_verdicts(found: FoundBoxes | None, unit: Unit) -> list[Verdict]:
    """The headline comes first."""
    if found is None:
        return []
    placed, empty = found.localisation, found.empty_frames
    finding = (
        f"out of fold, {share(placed.boxed.value)} of lesions get a box. {share(placed.overlapping.value)} of those "
        f"overlap the given one by half or more, and {share(placed.misplaced.value)} are in the wrong place."
    )
    on_empty = Verdict(
        "too_few",
        "no frame without a lesion was learned from, so these figures hold only where each frame shows one. "
        "Unless told so, the model rules no single frame in.",
    )
    if empty:
        boxed = f"of {empty.boxed.of} frames without a lesion, {empty.boxed.count} get a box out of fold"
        covered = f", and {empty.ruled_in.count} are ruled in. The certificate covers only frames that show a lesion."
        if unit in WHOLE:
            covered = ". The certificate counts such stray boxes, and the lesions that are missed, in these cases."
        on_empty = Verdict("info", boxed + covered)
    calibration, caveat = calibration_verdict(found), ""
    if not empty and unit not in WHOLE and found.policy.rule_in.is_open:
        caveat = f"The model rules a frame in only with {option('each_has_lesion', True)}."
    own = [
        _headline(found, caveat),
        *site_verdicts(found.sites)[:-1],
        Verdict("info", finding),
        *policy_verdicts(found, found.triage, "out of fold"),
        *([calibration] if calibration.status == "fails" else []),
        on_empty,
    ]
    return [Verdict(status, f"With found boxes: {text[0].upper()}{text[1:]}") for status, text in own]


def development_verdicts(found: Development, terms: Terms, unit: Unit = "image") -> list[Verdict]:
    advice = "Before use at another site, run an external test there with demur evaluate."
    inside = "This is internal validation."
    if found.sites:
        inside = "Out-of-fold figures mix the sites, which can flatter the model."
    compared, sites = comparison_verdicts(found, terms), site_verdicts(found.sites)
    searched = _found_box_verdicts(found.found_boxes, unit)
    return worst_first(
        [
            *_test_split_verdicts(found.test),
            *(verdict for verdict in compared if verdict.status == "fails"),
            *sites[:-1],
            *(verdict for verdict in compared if verdict.status != "fails"),
            _headline(found, inside),
            *searched[:1],
            *independence_verdicts(found),
            *policy_verdicts(found, found.triage, "out of fold"),
            calibration_verdict(found, "the out-of-fold calibration"),
            *sites[-1:],
            *inputs_verdicts(found.inputs),
            *searched[1:],
            Verdict("info", advice),
        ]
    )


def development_summary(found: Development, card: ModelCard) -> Summary:
    external, terms = worst_tested_first(tested_at_sites(found.sites)), Terms.of(card)
    if found.test:
        split = Tested("on its own test cases, set aside beforehand", found.test)
        external = [split, *external] if faults_in_words(found.test, terms) else worst_tested_first([split, *external])
    tested_on = "No other hospital's cases yet. Results are usually worse there."
    if found.sites and found.sites.results:
        tested_on = "Each of those sites in turn, with a model that had learned from the others only."
    inside = Tested("on held-back cases like those that it learned from", found)
    if not (finding := found.found_boxes):
        return summary_of(found, card, [*external, inside], tested_on)
    unaided = [Tested(f"{own.where}, finding the lesion itself", own.found) for own in tested_at_sites(finding.sites)]
    alone = Tested("on held-back cases, finding the lesion itself", finding)
    if not (found.test and faults_in_words(found.test, terms)):
        external = worst_tested_first([*external, *unaided])
    return summary_of(found, card, [*external, alone, inside], tested_on)


def training_report(
    found: Development,
    cases: Triaged,
    uncalibrated: Floats,
    compared: tuple[Triaged, pd.DataFrame],
    card: ModelCard,
    recipe: Recipe,
    pictures: Section,
    misses: Pictures,
) -> Report:
    """`compared` are the cases that were set beside other columns, with those columns."""
    terms, unit = Terms.of(card), card.certificate.scope.unit
    opening = "Each case was scored, calibrated and triaged by members and thresholds from outside its fold."
    columns = {"Calibrated": found, "Before calibration": found.uncalibrated}
    curves = {"Before calibration": uncalibrated, "After calibration": cases.probability}
    scored = "with their site left out" if found.compared_left_out else "out of fold"
    sections = [
        sites_section(found.sites),
        outcome_section("Triage, out of fold", opening, cases, found, terms, {}),
        targets_section(found, "out of fold"),
        *found_sections(found.found_boxes, found, terms, misses, unit),
        comparison_section(found, *compared, terms, f"Cases are as they were scored {scored}."),
        inputs_section(found.inputs),
        _policies_section(found.policies, recipe.policy, terms),
        performance_section(cases, columns, curves, card.certificate.policy),
        _folds_section(found.folds),
        selective_section(cases, found, {}),
        subgroup_section(found),
        _test_section(found.test, terms),
        pictures,
        *closing_sections(found, found, terms, card_rows(card), [Bullets(found.capacity)]),
    ]
    subject, verdicts = f"{card.name}, from {found.cohort}", development_verdicts(found, terms, unit)
    summary = development_summary(found, card)
    return Report("Development report", subject, verdicts, sections, descriptions(card, found), summary)
