"""What a report says of a policy: its verdicts, its outcomes, its evidence and its alternatives."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from demur.findings.cases import Finding, Triaged
from demur.findings.targets import METRIC_NAMES, TIER_NAMES, percent
from demur.report import figures
from demur.report.blocks import Block, Chart, Section, Table, Terms, Verdict
from demur.report.text import EVIDENCE, NONE, REASONS, counted, rate, share, threshold
from demur.schema.policy import Policy

_RATES = {
    "decided": "Decided without review",
    "sensitivity": "Sensitivity: positives not ruled out",
    "npv": "NPV of rule-out",
    "ppv": "PPV of rule-in",
    "specificity": "Specificity: negatives not ruled in",
    "prevalence": "Prevalence",
}


def decided_sentence(found: Finding) -> str:
    rates = found["triage"]["by_case"]
    return (
        f"{share(rates['decided']['value'])} of {found['cases']} cases are decided without review: "
        f"{share(rates['rule_out']['value'])} ruled out and {share(rates['rule_in']['value'])} ruled in."
    )


def _beside(name: str, rates: Finding) -> str:
    """A rule-out figure means little without the NPV and the prevalence."""
    npv = f"NPV {share(rates['npv']['value'])}, " if name == "rule_out" and rates["npv"]["of"] else ""
    return f"({npv}prevalence {share(rates['prevalence']['value'])})"


def policy_verdicts(policy: Policy, found: Finding) -> list[Verdict]:
    """For thresholds that were just set: each tier's backing, and how it did on cases that did not set it."""
    verdicts, rates = [], found["triage"]["by_case"]
    for name, tier in policy.tiers.items():
        if tier.threshold is None:
            verdicts.append(Verdict("closed", " ".join(found["closed"][name])))
            if rates[name]["count"]:
                text = (
                    f"It did open in some folds. The {share(rates[name]['value'])} of cases that it took there "
                    "will go to review."
                )
                verdicts.append(Verdict("closed", text))
            continue
        metric, goal = METRIC_NAMES[tier.metric], percent(tier.target)
        backing = f"set for {goal} {metric} with no confidence bound"
        if tier.confidence:
            backing = (
                f"certified for {goal} {metric} at {percent(tier.confidence)} confidence (evidence: {policy.evidence})"
            )
        text = (
            f"{TIER_NAMES[name]} is open {'below' if name == 'rule_out' else 'from'} a probability of "
            f"{threshold(tier.threshold)}, {backing}."
        )
        if rates[name]["count"]:
            text += (
                f" In cross-validation the {metric} was {share(rates[tier.metric]['value'])} {_beside(name, rates)}."
            )
        else:
            text += (
                f" With one fold fewer it stayed closed, so cross-validation shows none of it {_beside(name, rates)}."
            )
        if (tier.threshold > 0.5) == (name == "rule_out") and tier.threshold != 0.5:
            text += (
                " Its threshold lies past one half: the target holds for the tier as a whole, not for each case in it."
            )
        verdicts.append(Verdict("holds" if tier.confidence else "info", text))
    return verdicts


def target_verdicts(found: Finding) -> list[Verdict]:
    """For frozen thresholds on new cases: holds, fails, or too few cases to tell."""
    verdicts, rates = [], found["triage"]["by_patient"]
    words = {"holds": "holds", "fails": "fails", "too_few": "has too few cases to tell"}
    for name, item in found["verdicts"].items():
        if item["verdict"] == "closed":
            verdicts.append(
                Verdict("closed", f"{TIER_NAMES[name]} is closed in this model, so there is no target to test.")
            )
            continue
        observed, metric = item["observed"], METRIC_NAMES[item["metric"]]
        text = f"{TIER_NAMES[name]}'s target of {percent(item['target'])} {metric} {words[item['verdict']]}: "
        if observed["of"]:
            text += f"it is {rate(observed)}, {observed['count']} of {observed['of']} patients {_beside(name, rates)}."
        else:
            text += "no patient here bears on it."
        if not rates[name]["count"]:
            text += " No patient reached this tier."
        elif name == "rule_out" and rates["npv"]["high"] < 0.9:
            text += " Too many of the cases that it ruled out were positive for the tier to be relied on."
        unsafe = name == "rule_out" and rates["npv"]["of"] and rates["npv"]["high"] < 0.9
        verdicts.append(Verdict("fails" if unsafe else item["verdict"], text))
    return verdicts


def _flow_chart(cases: Triaged, terms: Terms) -> Chart:
    def step(tier: str, text: str, chosen: np.ndarray) -> tuple[str, str, int, int]:
        return tier, text, int(np.sum(chosen & cases.label)), int(np.sum(chosen & ~cases.label))

    held = {reason: step("review", f"Review: {text}", cases.reason == reason) for reason, text in REASONS.items()}
    steps = [item for item in held.values() if item[2] + item[3]]
    gates = sum(bool(held[reason][2] + held[reason][3]) for reason in list(REASONS)[:4])
    steps[gates:gates] = [step(name, terms.tier(name), cases.tier == name) for name in TIER_NAMES]
    caption = (
        "The flow of cases, top to bottom: each coloured bar leaves at that gate or tier, and the pale bar goes on."
    )
    return Chart("flow", caption, partial(figures.flow, steps))


def outcome_blocks(found: Finding, terms: Terms, beside: Mapping[str, Finding]) -> list[Block]:
    triage = found["triage"]
    rows = [
        [
            terms.tier(name),
            *(str(tier[count]) for count in ("cases", "positives", "negatives")),
            share(tier["cases"] / found["cases"]),
            rate(tier["risk"]),
        ]
        for name, tier in triage["tiers"].items()
    ]
    header = ["Tier", "Cases", "Positive", "Negative", "Share of cases", "Patients positive (95% CI)"]
    rates = [
        [text, counted(triage["by_case"][name]), counted(triage["by_patient"][name])]
        + [rate(other["triage"]["by_patient"][name]) for other in beside.values()]
        for name, text in _RATES.items()
    ]
    return [
        Table(f"Tier by reference standard. The positive class is {terms.positive_class}.", header, rows),
        Table(
            "The policy's figures. Intervals are exact, and count one seeded case per patient.",
            ["", "Every case", "One case per patient (95% CI)", *beside],
            rates,
        ),
    ]


def outcome_section(
    title: str, opening: str, cases: Triaged, found: Finding, terms: Terms, beside: Mapping[str, Finding]
) -> Section:
    return Section(title, [opening, *outcome_blocks(found, terms, beside), _flow_chart(cases, terms)])


def evidence_blocks(policy: Policy) -> list[Block]:
    rows = [
        [
            TIER_NAMES[name],
            f"{percent(tier.target)} {METRIC_NAMES[tier.metric]}",
            percent(tier.confidence) if tier.confidence else "none",
            threshold(tier.threshold),
            *(
                [str(tier.in_tier), str(tier.errors), share(1 - tier.errors / tier.in_tier)]
                if tier.in_tier
                else [NONE] * 3
            ),
        ]
        for name, tier in policy.tiers.items()
    ]
    prevalence = share(policy.positives / policy.units if policy.units else None)
    caption = (
        f"Set on {policy.units} cases that passed the gates (unit: {policy.unit}), with a prevalence of {prevalence}."
    )
    if policy.max_mutual_information is not None:
        caption += f" Cases with mutual information above {policy.max_mutual_information:.3g} nats go to review."
    scope = " A bound speaks only for cases drawn like these, and each tier's confidence is its own."
    header = ["Tier", "Target", "Confidence", "Threshold", "In the tier", "Errors", "NPV or PPV"]
    return [EVIDENCE[policy.evidence] + scope * (policy.kind == "certified"), Table(caption, header, rows, 2)]


def targets_section(policy: Policy, found: Finding) -> Section:
    table = found["targets"]
    rows = [
        [
            TIER_NAMES[row["tier"]],
            f"{percent(row['target'])} {METRIC_NAMES[row['metric']]}",
            threshold(row["threshold"]),
            *(share(row[name]) for name in ("final_share", "share")),
            share(row["observed"]) if row["share"] else NONE,
            share(row["decided"]),
            row["set"],
        ]
        for row in table
    ]
    header = ["Tier", "Target", "Threshold", "In tier", "In tier (CV)", "Achieved (CV)", "Decided (CV)", "Option"]
    caption = (
        "Certified targets against the share decided, changing one tier at a time. CV columns use thresholds from "
        "the other folds. A target that you choose after reading this table is exploratory: confirm it on new cases."
    )
    blocks = [
        *evidence_blocks(policy),
        Table(caption, header, rows, 2, [at for at, row in enumerate(table) if row["chosen"]]),
    ]
    if found.get("forecast"):
        caption = (
            "What more labels would buy, by simulating cohorts like this one with labels drawn from the recalibrated "
            "probabilities. It is a forecast, not a bound."
        )
        blocks.append(Chart("labelling_forecast", caption, partial(figures.labelling_forecast, found["forecast"])))
    return Section("Thresholds and their evidence", blocks)
