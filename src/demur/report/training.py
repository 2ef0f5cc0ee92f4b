"""The report of `train`."""

from collections.abc import Sequence
from functools import partial

from demur.findings.cases import Finding, Triaged
from demur.findings.targets import percent
from demur.report import figures
from demur.report.blocks import Block, Bullets, Chart, Report, Section, Table, Terms, Verdict
from demur.report.metric_sections import (
    calibration_verdict,
    discrimination_verdict,
    metrics_table,
    performance_section,
    selective_section,
)
from demur.report.model_card import card_rows, closing_sections, cohort_section, terms_of
from demur.report.text import LABELS, NONE, number, share
from demur.report.triage_sections import (
    decided_sentence,
    outcome_blocks,
    outcome_section,
    policy_verdicts,
    target_verdicts,
    targets_section,
)
from demur.schema.model import ModelCard
from demur.stats.arrays import Floats

_PERCENTAGES = ("accuracy", "sensitivity", "specificity")
_TRIAGE_COLUMNS = ("rule_out", "rule_in", "review", "sensitivity", "npv", "ppv")


def classification_cell(name: str, value: float | None) -> str:
    return share(value) if name in _PERCENTAGES else number(value, 4)


def _folds_section(found: Finding) -> Section:
    rows = [
        [
            LABELS[name],
            *(classification_cell(name, value) for value in item["folds"]),
            f"{classification_cell(name, item['mean'])} ± {classification_cell(name, item['sd'])}",
        ]
        for name, item in found["folds"].items()
    ]
    header = ["Metric", *(f"Fold {n}" for n in range(1, len(rows[0]) - 1)), "Mean ± SD"]
    caption = (
        "Each fold's held-out cases. The Youden threshold comes from cases outside the fold. The SD is the "
        "population's."
    )
    return Section("Fold by fold", [Table(caption, header, rows)])


def _policies_section(found: Finding, card: ModelCard, terms: Terms) -> Section:
    settings, both = card.policy_settings, found["policies"]
    named = [(f"Paper's rule, {percent(row['retention'])} retention", row) for row in both["paper"]] + [
        ("Certified", both["certified"])
    ]
    rows = [
        [
            title,
            *(
                NONE if row[name]["mean"] is None else f"{share(row[name]['mean'])} ± {100 * row[name]['sd']:.1f}"
                for name in _TRIAGE_COLUMNS
            ),
            "met" if row["capture_met"] else "not met",
        ]
        for title, row in named
    ]
    used = (
        "Certified"
        if settings.kind == "certified"
        else f"Paper's rule, {percent(settings.paper.retention)} retention" * (settings.kind == "paper")
    )
    header = [
        "Policy",
        *map(terms.tier, _TRIAGE_COLUMNS[:3]),
        "Capture (sensitivity)",
        "NPV",
        "PPV",
        f"{percent(settings.paper.capture)} capture",
    ]
    caption = (
        "Mean ± SD over folds; the marked row is the model's. The paper's rule keeps the share of cases with the least "
        f"mutual information, then takes the widest thresholds that show {percent(settings.paper.npv)} NPV and "
        f"{percent(settings.paper.ppv)} PPV, with no bound."
    )
    return Section(
        "Both policies",
        [Table(caption, header, rows, marked=[at for at, (title, _) in enumerate(named) if title == used])],
    )


def _test_section(found: Finding, terms: Terms) -> Section:
    test = found["test"]
    blocks: list[Block] = []
    if test:
        opening = f"The final model on the {test['cases']} cases of your test split, which nothing above has seen."
        verdicts = [discrimination_verdict(test), calibration_verdict(test), *target_verdicts(test)]
        blocks = [opening, *verdicts, *outcome_blocks(test, terms, {}), metrics_table({"Test split": test})]
    return Section("Your test split", blocks)


def _training_section(found: Finding, card: ModelCard, panel: Sequence[tuple[str, Sequence[object]]]) -> Section:
    draw = partial(figures.learning_curves, found["histories"], card.provenance.recipe["finetune"]["monitor"])
    blocks: list[Block] = [
        Chart(
            "learning_curves",
            "One line for each member of each fold. Lines that part widely mean that training was unstable.",
            draw,
        )
    ]
    if panel:
        whose = "the ensemble's mean" if card.explain == "ensemble" else "the first member's"
        caption = (
            f"Held-out cases, with {whose} Grad-CAM for the predicted class below. The maps are qualitative, and "
            "validate no sign."
        )
        blocks.append(Chart("gradcam", caption, partial(figures.picture_panel, panel), patient_pixels=True))
    return Section("Training", blocks)


def training_report(
    found: Finding, cases: Triaged, uncalibrated: Floats, card: ModelCard, panel: Sequence[tuple[str, Sequence[object]]]
) -> Report:
    terms = terms_of(card)
    verdicts = [
        Verdict("info", f"Out of fold, {decided_sentence(found)}"),
        *policy_verdicts(card.policy, found),
        discrimination_verdict(found),
        calibration_verdict(found),
        Verdict(
            "info",
            "This is internal validation. Before use at another site, run an external test there with demur evaluate.",
        ),
    ]
    opening = "Each case was scored, calibrated and triaged by members and thresholds from outside its fold."
    columns = {"Calibrated": found, "Before calibration": found["uncalibrated"]}
    curves = {"Before calibration": uncalibrated, "After calibration": cases.probability}
    sections = [
        outcome_section("Triage, out of fold", opening, cases, found, terms, {}),
        targets_section(card.policy, found),
        _policies_section(found, card, terms),
        performance_section(cases, columns, curves, card.policy),
        _folds_section(found),
        selective_section(cases, found, {}),
        _test_section(found, terms),
        _training_section(found, card, panel),
        cohort_section(found, [Bullets(found["capacity"])]),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "Development report",
        f"{found['cohort']}, recipe {card.provenance.recipe['name']}",
        verdicts,
        sections,
        found["notices"],
    )
