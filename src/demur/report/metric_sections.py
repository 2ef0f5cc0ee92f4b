"""What a report says of the probabilities themselves."""

from collections.abc import Mapping
from functools import partial

from demur.findings.cases import Finding, Triaged
from demur.report import figures
from demur.report.blocks import Block, Chart, Section, Table, Verdict
from demur.report.text import LABELS, NONE, counted, estimate, number, rate, share
from demur.schema.policy import Policy
from demur.stats.arrays import Floats

_MEANINGS = {
    "auroc": "1 ranks perfectly; 0.5 is chance",
    "average_precision": "1 is perfect; chance is the prevalence",
    "ece": "0 is perfect",
    "brier": "0 is perfect",
    "calibration_slope": "1 is perfect; below 1 is overconfident",
    "calibration_intercept": "0 is perfect; above 0, risk is underestimated",
    "observed_expected": "1 is perfect; above 1, risk is underestimated",
}


def discrimination_verdict(found: Finding, development: Finding | None = None) -> Verdict:
    auroc = found["metrics"]["auroc"]
    if auroc["value"] is None:
        return Verdict("too_few", found["undefined"][0])
    text = f"AUROC is {estimate(auroc)}"
    if development:
        text += f", against {number(development['metrics']['auroc']['value'])} for the model's own cases"
    if auroc["low"] is not None and auroc["low"] <= 0.5:
        backwards = auroc["high"] < 0.5
        more = (
            "That is worse than chance. Is the right class positive?"
            if backwards
            else "That is not shown to beat chance."
        )
        return Verdict("fails", f"{text}. {more}")
    return Verdict("info", f"{text}.")


def calibration_verdict(found: Finding, subject: str = "Calibration") -> Verdict:
    verdict, metrics = found["calibration"]["verdict"], found["metrics"]
    opening = {
        "holds": f"{subject} holds",
        "fails": f"{subject} fails, so the probabilities can't be taken at face value",
        "too_few": f"{subject} has too few cases, or too few errors, to tell",
    }[verdict]
    return Verdict(
        verdict,
        f"{opening}: slope {estimate(metrics['calibration_slope'], 2)}, intercept "
        f"{estimate(metrics['calibration_intercept'], 2)}, ECE {number(metrics['ece']['value'])}.",
    )


def metrics_table(columns: Mapping[str, Finding]) -> Table:
    rows = [
        [LABELS[name], meaning, *(estimate(found["metrics"][name]) for found in columns.values())]
        for name, meaning in _MEANINGS.items()
    ]
    for name, text in (
        ("ece_floor", "ECE of a perfect model on this many cases"),
        ("brier_of_prevalence", "Brier score of the prevalence alone"),
    ):
        rows.append(["For comparison", text, *(number(found["calibration"][name]) for found in columns.values())])
    first = next(iter(columns.values()))
    caption = (
        f"With 95% intervals from {first['resamples']:,} bootstrap resamples of patients. ECE is of the "
        f"{first['calibration']['ece_variant']}."
    )
    return Table(caption, ["Metric", "How to read it", *columns], rows, 2)


def performance_section(
    cases: Triaged, columns: Mapping[str, Finding], curves: Mapping[str, Floats], policy: Policy
) -> Section:
    """The first of `columns` are the findings of `cases`. `curves` are the probabilities for reliability plots."""
    found, scored = next(iter(columns.values())), cases.scored
    blocks: list[Block] = [metrics_table(columns), *found["undefined"]]
    if len(scored) < len(cases):
        blocks.append(
            f"{len(cases) - len(scored)} blank or unreadable cases have no score. They count in the tiers only."
        )
    defined = found["metrics"]["auroc"]["value"] is not None
    if defined:
        caption = "The closer a curve runs to the top, the better the model ranks positives above negatives."
        blocks.append(Chart("roc_and_precision", caption, partial(figures.roc_and_precision, scored, found["metrics"])))
    if len(scored):
        has_score = cases.probability == cases.probability
        kept = {title: probability[has_score] for title, probability in curves.items()}
        caption = (
            "Points on the diagonal mean that probabilities match what happened. Bars are 95% intervals over cases; "
            "the grey numbers count them."
        )
        blocks.append(Chart("reliability", caption, partial(figures.reliability, scored.label, kept)))
        caption = "Where each outcome's probabilities fall. Cases between the two thresholds go to review."
        blocks.append(Chart("risk_distribution", caption, partial(figures.risk_distribution, scored, policy)))
    if defined:
        caption = "Decision curve: the model is of use at the risks where its line is above both others."
        blocks.append(Chart("decision_curve", caption, partial(figures.decision_curve, scored)))
    return Section("Discrimination and calibration", blocks)


def half_section(found: Finding, beside: Mapping[str, Finding]) -> Section:
    cells, patients = found["at_half"]["by_case"], found["at_half"]["by_patient"]
    matrix = [["Positive", str(cells["tp"]), str(cells["fn"])], ["Negative", str(cells["fp"]), str(cells["tn"])]]
    others = [other["at_half"] for other in beside.values()]
    rows = [
        [LABELS[name], share(cells[name]), counted(item), *(rate(other["by_patient"][name]) for other in others)]
        for name, item in patients.items()
    ]
    rows.append(["MCC", number(cells["mcc"]), NONE, *(number(other["by_case"]["mcc"]) for other in others)])
    return Section(
        "If every case were decided at 0.5",
        [
            Table("The confusion matrix.", ["Reference standard", "Called positive", "Called negative"], matrix),
            Table("Its rates.", ["", "Every case", "One case per patient (95% CI)", *beside], rows),
        ],
    )


def selective_section(cases: Triaged, found: Finding, beside: Mapping[str, Finding]) -> Section:
    if not found["selective"]:
        return Section("Risk and coverage", [])
    rows = [
        [LABELS[name], *(estimate(areas[area], 4) for area in ("aurc", "augrc"))]
        + [
            number(other["selective"].get(name, {}).get(area, {}).get("value"), 4)
            for other in beside.values()
            for area in ("aurc", "augrc")
        ]
        for name, areas in found["selective"].items()
    ]
    header = ["Score", "AURC", "AUGRC", *(f"{title}: {area}" for title in beside for area in ("AURC", "AUGRC"))]
    caption = (
        "Cases are kept from the most to the least certain. A lower curve means that the score puts the mistakes last."
    )
    return Section(
        "Risk and coverage",
        [
            Chart("risk_coverage", caption, partial(figures.risk_coverage, cases.scored)),
            Table(
                "Areas under the two curves, for errors at 0.5. Lower is better. Entropy ranks cases as MSP does.",
                header,
                rows,
            ),
        ],
    )


def subgroup_section(found: Finding) -> Section:
    blocks: list[Block] = []
    for name, levels in found["subgroups"].items():
        rows = [
            [level["level"], f"{level['cases']} ({level['positives']})"]
            + [estimate(level["metrics"][metric], 2) for metric in ("auroc", "calibration_intercept")]
            + [
                share(level["triage"]["decided"]["value"]),
                rate(level["triage"]["sensitivity"]),
                rate(level["triage"]["ppv"]),
            ]
            for level in levels
        ]
        header = [name, "Cases (positive)", "AUROC", "Calibration intercept", "Decided", "Sensitivity", "Rule-in PPV"]
        blocks.append(
            Table(f"By {name}. No threshold is certified within a subgroup; a dash is undefined there.", header, rows)
        )
    for name, compared in found["comparisons"].items():
        order = f" Its grades were ordered {' < '.join(compared['order'])}." if compared["order"] else ""
        caption = (
            f"The model against {name}, on the {compared['cases']} cases that have both "
            f"({compared['left_out']} do not).{order}"
        )
        blocks.append(
            Table(
                caption,
                ["", "Model", name, "Difference, paired"],
                [["AUROC", *(estimate(compared[part]) for part in ("model", "other", "difference"))]],
            )
        )
        if compared["other"]["value"] in (0, 1):
            blocks.append(
                f"{name} separates the classes perfectly. If the labels were made from it, this comparison is circular."
            )
    return Section("Subgroups and comparisons", blocks)
