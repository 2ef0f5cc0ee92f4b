"""The reports of `plan` and of `adapt --plan`."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.data.policy import Strata
from demur.model.card import ModelCard
from demur.report.figures import BLUE, GREY, ORANGE, panels
from demur.report.model_card import card_rows, card_section, descriptions, left_out_table
from demur.report.page import Block, Chart, Report, Section, Table
from demur.report.sections import RATES, evidence_blocks
from demur.report.summary import Summary, promises, purpose_sentence, training_sentence
from demur.report.text import TIER_NAMES, Terms, Verdict, share, threshold
from demur.studies.label_plan.findings import PlannedAdaptation, planned_verdicts
from demur.studies.label_plan.forecast import Forecast, Planning, TierOutlook, planning_verdicts


def _budget_curves(rows: Sequence[Forecast], own: Forecast) -> Figure:
    figure, axes = panels(2, 3.1)
    labels = [row.labels for row in rows]
    for axis, (name, goal) in zip(axes, own.goals.items(), strict=True):
        axis.plot(labels, [row.planned[name].share for row in rows], "o-", color=BLUE, ms=4, label="Planned")
        axis.plot(labels, [row.random[name].share for row in rows], "s--", color=ORANGE, ms=4, label="Random")
        axis.axvline(own.labels, linestyle=":", color=GREY, label="This plan")
        axis.set(
            xlabel="Patients labelled", ylabel="Mean share of cases in the tier", title=f"{TIER_NAMES[name]}: {goal}"
        )
        axis.set_ylim(-0.002, max(axis.get_ylim()[1], 0.05))
        axis.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axis.legend()
    return figure


def _outlook_cells(*tiers: TierOutlook) -> list[str]:
    return [share(value, 0) for tier in tiers for value in (tier.opens, tier.share)]


def _forecast_blocks(found: Planning) -> list[Block]:
    outcomes = [f"{tier} {what}" for tier in TIER_NAMES.values() for what in ("opens", "takes")]
    by_budget = [
        [
            str(row.labels),
            "Chosen" if row.chosen else "Random",
            *_outlook_cells(*row.planned.values()),
            share(row.decided, 0),
            share(sum(tier.share for tier in row.random.values()), 0),
        ]
        for row in found.budgets
    ]
    by_target = [
        [*row.goals.values(), *_outlook_cells(*row.planned.values()), share(row.decided, 0), row.flags]
        for row in (found.forecast, *found.targets)
    ]
    caption = "What each budget would buy. A tier that stays closed counts as taking none."
    return [
        "These figures come from simulated sites with this pool's scores, where the model's probabilities are roughly "
        "right. They are a forecast, not a bound.",
        Chart("budgets", caption, partial(_budget_curves, found.budgets, found.forecast)),
        Table(
            "Other budgets. This plan is marked.",
            ["Labels", "Sample", *outcomes, "Decided", "Decided, if random"],
            by_budget,
            2,
            [found.budgets.index(found.forecast)],
        ),
        Table(
            "Other targets for this budget. To use one, plan again before any case is labelled.",
            [*TIER_NAMES.values(), *outcomes, "Decided", "Option"],
            by_target,
            2,
            [0],
        ),
    ]


def _stratum_names(strata: Strata | None) -> list[str]:
    if strata is None:
        return ["Any"]
    low, high = map(threshold, strata.cuts)
    return [f"Below {low}", f"{low} to {high}", f"From {high}"]


def planning_report(found: Planning, card: ModelCard) -> Report:
    drawn: list[Block] = []
    if found.strata:
        counts = zip(_stratum_names(found.strata), found.strata.pool, found.labels_by_stratum, strict=True)
        caption = "Scores are before any site map. The patients who served to choose the cuts are never drawn."
        drawn = [Table(caption, ["Score", "Patients", "To label"], [list(map(str, row)) for row in counts])]
    sections = [
        Section("Forecast", _forecast_blocks(found)),
        Section("The sample", [*drawn, *left_out_table("Cases that could not be drawn.", found.left_out)]),
    ]
    return Report("Labelling plan", f"{card.name}, at {found.cohort}", planning_verdicts(found), sections)


def planned_summary(found: PlannedAdaptation, card: ModelCard) -> Summary:
    terms, own = Terms.of(card), found.estimated
    result = Verdict(
        "info",
        f"At {found.cohort}, it would decide {share(own.decided, 0)} of cases: {share(own.rule_out, 0)} ruled out and "
        f"{share(own.rule_in, 0)} ruled in.",
    )
    if not own.decided:
        result = Verdict("closed", f"At {found.cohort}, it decides nothing: every case would go to a person.")
    promised, not_promised = promises(card, {}, unnamed_here=False)
    return Summary(
        title=card.name,
        purpose=purpose_sentence(card, terms),
        learned_from=training_sentence(card, terms),
        tested_on=f"No further patients yet. Those {found.cases:,} were drawn by a plan that was fixed beforehand.",
        results=[result],
        more_results=0,
        also_fails="",
        pictured="on the patients that set its thresholds, which flatter it, weighted to stand for the site",
        thousands=found.thousands,
        promised=promised,
        not_promised=not_promised,
        terms=terms,
    )


def planned_report(found: PlannedAdaptation, card: ModelCard) -> Report:
    counts = [
        [name, *map(str, (own.pool, own.positive, own.negative, own.missing))]
        for name, own in zip(_stratum_names(found.strata), found.counts, strict=True)
    ]
    rates = [
        [title, share(getattr(found.estimated, name)), share(getattr(found.frozen, name))]
        for name, title in RATES.items()
    ]
    estimates = (
        "The share decided is the pool's. The rest are weighted estimates for patients who pass the gates, with no "
        "bound. They flatter the new model, whose thresholds these labels set. AUROC and calibration need a random "
        "sample, and demur evaluate."
    )
    sections = [
        Section("Thresholds and their evidence", evidence_blocks(found.policy)),
        Section(
            "The labels", [Table(f"Plan {found.plan}.", ["Score", "Pool", "Positive", "Negative", "Missing"], counts)]
        ),
        Section("Estimates for this site", [Table(estimates, ["", "New model", "Its parent"], rates)]),
        card_section(card_rows(card)),
    ]
    subject = f"{card.name}, at {found.cohort}"
    return Report(
        "Site adaptation, by plan",
        subject,
        planned_verdicts(found),
        sections,
        descriptions(card, None),
        planned_summary(found, card),
    )
