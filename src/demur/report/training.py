"""The report of `train`."""

from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd
from PIL import Image

from demur.findings.cases import Triaged
from demur.findings.commands import Development
from demur.findings.folds import BothPolicies, ClassificationByFold, OverFolds, TriageByFold
from demur.findings.summary import development_summary
from demur.findings.terms import Terms
from demur.findings.text import NONE, number, percent, share
from demur.findings.triage import FrozenTest
from demur.findings.verdicts import development_verdicts, frozen_verdicts
from demur.report import figures
from demur.report.blocks import Block, Bullets, Chart, Report, Section, Table
from demur.report.comparisons import comparison_section, subgroup_section
from demur.report.found import Pictures, found_sections
from demur.report.metric_sections import metrics_table, performance_section, selective_section
from demur.report.model_card import card_rows, characteristics_section, closing_sections, cohort_section, descriptions
from demur.report.sites import sites_section
from demur.report.triage_sections import outcome_blocks, outcome_section, targets_section
from demur.schema.model import ModelCard
from demur.schema.policy import PolicySettings
from demur.schema.recipe import Recipe
from demur.stats.arrays import Floats

Panel = Sequence[tuple[str, Sequence[Image.Image]]]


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
    blocks: list[Block] = []
    if test:
        opening = f"The final model on the {test.cases} cases of your test split, which nothing above has seen."
        blocks = [
            opening,
            *frozen_verdicts(test),
            *outcome_blocks(test, terms, {}),
            metrics_table({"Test split": test}),
        ]
    return Section("Your test split", blocks)


def _training_section(found: Development, recipe: Recipe, panel: Panel) -> Section:
    caption = "One line for each member of each fold. Lines that part widely mean that training was unstable."
    curves = partial(figures.learning_curves, found.histories, recipe.finetune.monitor)
    blocks: list[Block] = [Chart("learning_curves", caption, curves)]
    if panel:
        whose = "the ensemble's mean" if recipe.explain == "ensemble" else "the first member's"
        caption = (
            f"Held-out cases, with {whose} Grad-CAM for the predicted class below. The maps are qualitative, and "
            "validate no sign."
        )
        blocks.append(Chart("gradcam", caption, partial(figures.picture_panel, panel), patient_pixels=True))
    return Section("Training", blocks)


def training_report(
    found: Development,
    cases: Triaged,
    uncalibrated: Floats,
    compared: tuple[Triaged, pd.DataFrame],
    card: ModelCard,
    recipe: Recipe,
    panel: Panel,
    misses: Pictures,
) -> Report:
    """`compared` are the cases that were set beside other columns, with those columns."""
    terms = Terms.of(card)
    opening = "Each case was scored, calibrated and triaged by members and thresholds from outside its fold."
    columns = {"Calibrated": found, "Before calibration": found.uncalibrated}
    curves = {"Before calibration": uncalibrated, "After calibration": cases.probability}
    scored = "with their site left out" if found.compared_left_out else "out of fold"
    sections = [
        sites_section(found.sites),
        outcome_section("Triage, out of fold", opening, cases, found, terms, {}),
        targets_section(found, "out of fold"),
        *found_sections(found.found_boxes, found, terms, misses),
        comparison_section(found, *compared, terms, f"Cases are as they were scored {scored}."),
        _policies_section(found.policies, recipe.policy, terms),
        performance_section(cases, columns, curves, card.policy),
        _folds_section(found.folds),
        selective_section(cases, found, {}),
        subgroup_section(found),
        _test_section(found.test, terms),
        _training_section(found, recipe, panel),
        cohort_section(found, found, terms, [Bullets(found.capacity)]),
        characteristics_section(found.characteristics),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "Development report",
        f"{card.name}, from {found.cohort}",
        development_verdicts(found, terms),
        sections,
        descriptions(card, found),
        development_summary(found, card),
    )
