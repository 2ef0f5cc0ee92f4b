"""What a plan's labels will probably certify, and what other budgets and targets would."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from demur.data.cohort import Problem
from demur.data.performance import Record
from demur.data.policy import PolicySettings, Strata, TierName
from demur.errors import option
from demur.model.card import ModelCard
from demur.report.figures import BLUE, GREY, ORANGE, panels
from demur.report.findings.targets import set_flags
from demur.report.model_card import left_out_table
from demur.report.page import Block, Chart, Report, Section, Table
from demur.report.text import TIER_NAMES, Verdict, goal_in_words, share, threshold
from demur.stats.label_plan import Choice, Outlook, Planner
from demur.stats.rounds import ROUND_SHARES, weaker_targets
from demur.studies.label_plan.ways import Way, best_way, ways_table

_BUDGETS = (100, 150, 300, 500, 1000)
_QUICK_SITES = 50
_LIKELY, _UNLIKELY, _WORTHWHILE = 0.7, 0.3, 0.05


class TierOutlook(Record):
    """`share` is of the whole pool, and counts a closed tier as 0."""

    opens: float
    share: float


class Forecast(Record):
    """`chosen` is False where the plan would be a plain random sample. `flags` give targets other than those asked."""

    labels: int
    chosen: bool
    flags: str
    goals: dict[TierName, str]
    planned: dict[TierName, TierOutlook]
    random: dict[TierName, TierOutlook]

    @classmethod
    def of(cls, choice: Choice, labels: int, settings: PolicySettings, passing: float, flags: str = "") -> "Forecast":
        """`passing` is the share of the pool that passes the gates."""

        def by_tier(outlook: Outlook) -> dict[TierName, TierOutlook]:
            tiers = zip(settings.goals, outlook.opens, outlook.share, strict=True)
            return {name: TierOutlook(opens=opens, share=taken * passing) for name, opens, taken in tiers}

        return Forecast(
            labels=labels,
            chosen=choice.design is not None,
            flags=flags,
            goals={name: goal_in_words(own) for name, own in settings.goals.items()},
            planned=by_tier(choice.outlook),
            random=by_tier(choice.if_random),
        )

    @property
    def decided(self) -> float:
        return sum(tier.share for tier in self.planned.values())


class Planning(Record):
    """From `plan`. `patients` are the pool's, and `passing` those of them that pass the gates."""

    model: str
    cohort: str
    cases: int
    patients: int
    passing: int
    plan: str
    strata: Strata | None
    labels_by_stratum: list[int]
    forecast: Forecast
    budgets: list[Forecast]
    targets: list[Forecast]
    ways: list[Way]
    left_out: list[Problem]
    adapt_command: str


def quick_forecast(
    planner: Planner, labels: int, settings: PolicySettings, passing: float, flags: str = ""
) -> Forecast:
    design = planner.choose(labels, settings, _QUICK_SITES).design
    return Forecast.of(planner.forecast(design, labels, settings, 2 * _QUICK_SITES), labels, settings, passing, flags)


def other_budgets(planner: Planner, own: Forecast, settings: PolicySettings, passing: float) -> list[Forecast]:
    """With the plan's `own` among them."""
    budgets = [labels for labels in _BUDGETS if abs(labels / own.labels - 1) > 0.1 and labels <= len(planner.score)]
    others = [quick_forecast(planner, labels, settings, passing) for labels in budgets]
    return sorted([own, *others], key=lambda row: row.labels)


def other_targets(planner: Planner, labels: int, settings: PolicySettings, passing: float) -> list[Forecast]:
    """The same budget, with one tier's target eased."""
    rows = []
    for name, own in settings.goals.items():
        for goal in (own.model_copy(update={"target": target}) for target in weaker_targets(own)):
            changed = settings.model_copy(update={name: goal})
            rows.append(quick_forecast(planner, labels, changed, passing, set_flags(name, goal, settings)))
    return rows


def in_ten(chance: float) -> str:
    """No finer than a forecast deserves."""
    tenths = round(10 * chance)
    return {0: "almost never", 1: "about once in ten", 10: "almost always"}.get(tenths, f"about {tenths} times in ten")


def outlook_in_words(name: TierName, row: Forecast) -> str:
    tier = row.planned[name]
    text = f"{TIER_NAMES[name].lower()} at {row.goals[name]} would open {in_ten(tier.opens)}"
    return f"{text}, and then take about {share(tier.share / tier.opens, 0)} of cases" if tier.opens >= 0.05 else text


def _cost(other: Forecast, own: Forecast) -> str:
    """A design may give up one tier to open the other."""
    lost = [name for name, tier in other.planned.items() if tier.opens < _LIKELY <= own.planned[name].opens]
    price = f", at the price of {TIER_NAMES[lost[0]].lower()}" if lost else ""
    return f"{price}, and decide {share(other.decided, 0)} of cases in place of {share(own.decided, 0)}"


def _tier_verdict(name: TierName, found: Planning) -> Verdict:
    own = found.forecast
    text = f"With these {own.labels} labels, {outlook_in_words(name, own)}."
    if own.chosen:
        text += f" With as many random ones it would open {in_ten(own.random[name].opens)}."
    if own.planned[name].opens >= _LIKELY:
        return Verdict("info", text)
    budgets, targets = (
        [row for row in rows if row.planned[name].opens >= _LIKELY] for rows in (found.budgets, found.targets)
    )
    if larger := [row for row in budgets if row.labels > own.labels]:
        text += f" {option('labels', larger[0].labels)} would probably open it{_cost(larger[0], own)}."
    if eased := [row for row in targets if row.goals[name] != own.goals[name]]:
        text += f" If you plan again with {eased[0].flags}, these would probably open it{_cost(eased[0], own)}."
    return Verdict("closed" if own.planned[name].opens < _UNLIKELY else "too_few", text)


def planning_verdicts(found: Planning) -> list[Verdict]:
    own = found.forecast
    how = "chosen by score" if own.chosen else "drawn at random, as choosing them would do no better"
    notes = (
        f"to-label.csv lists {own.labels} patients, {how}, from the {found.passing:,} of {found.patients:,} that "
        "pass the gates. The forecast trusts the model's probabilities. If they are wrong here, less will open, "
        "but no bound will be false.",
        "Fill in its label column. Leave a label that can't be had empty, and put no other case in its place. "
        f"Keep plan.json from whoever labels, as it holds the scores. Then run: {found.adapt_command}",
    )
    tiers = (_tier_verdict(name, found) for name in own.planned)
    return [best_way(found.ways), *tiers, *(Verdict("info", text) for text in notes)]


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
    header = ["Labels", "Sample", *outcomes, "Decided", "Decided, if random"]
    targets = "Other targets for this budget, each with its own design, which may give up one tier for the other."
    return [
        "These figures come from simulated sites with this pool's scores, where the model's probabilities are roughly "
        "right. They are a forecast, not a bound.",
        ways_table(found.ways),
        Chart("budgets", caption, partial(_budget_curves, found.budgets, found.forecast)),
        Table("Other budgets. This plan is marked.", header, by_budget, 2, [found.budgets.index(found.forecast)]),
        Table(targets, [*TIER_NAMES.values(), *outcomes, "Decided", "Option"], by_target, 2, [0]),
    ]


def stratum_names(strata: Strata | None) -> list[str]:
    if strata is None:
        return ["Any"]
    low, high = map(threshold, strata.cuts)
    return [f"Below {low}", f"{low} to {high}", f"From {high}"]


def planning_report(found: Planning, card: ModelCard) -> Report:
    drawn: list[Block] = []
    if found.strata:
        counts = zip(stratum_names(found.strata), found.strata.pool, found.labels_by_stratum, strict=True)
        caption = "Scores are before any site map. The patients who served to choose the cuts are never drawn."
        drawn = [Table(caption, ["Score", "Patients", "To label"], [list(map(str, row)) for row in counts])]
    sections = [
        Section("Forecast", _forecast_blocks(found)),
        Section("The sample", [*drawn, left_out_table("Cases that could not be drawn.", found.left_out)]),
    ]
    return Report("Labelling plan", f"{card.name}, at {found.cohort}", planning_verdicts(found), sections)


class FurtherRound(Record):
    """From `plan`, after an earlier one. `labels` are the new ones, and `missing` the earlier cases that have none."""

    model: str
    cohort: str
    plan: str
    round: int
    labels: int
    missing: int
    strata: Strata | None
    now: dict[TierName, TierOutlook]
    forecast: dict[TierName, TierOutlook]
    adapt_command: str


def _worth_going_on(found: FurtherRound) -> Verdict:
    now, then = (sum(tier.share for tier in own.values()) for own in (found.now, found.forecast))
    chances = [own.opens for name, own in found.forecast.items() if not found.now[name].opens]
    change = f"{found.labels} more labels would take the share decided from {share(now, 0)} to about {share(then, 0)}."
    if max(chances, default=0) >= _LIKELY or then - now >= _WORTHWHILE:
        return Verdict("info", f"Going on is worth it: {change}")
    if max(chances, default=0) >= _UNLIKELY:
        return Verdict("too_few", f"Going on is a gamble: {change}")
    return Verdict("closed", f"Going on is not worth it: {change} Keep to the earlier plan, or try more labels.")


def round_report(found: FurtherRound, card: ModelCard) -> Report:
    verdicts = [_worth_going_on(found)]
    for name, own in found.forecast.items():
        state = "is open, and stays so" if found.now[name].opens else f"would open {in_ten(own.opens)}"
        verdicts.append(Verdict("info", f"{TIER_NAMES[name]} {state}."))
    if found.missing:
        verdicts.append(
            Verdict("too_few", f"{found.missing} earlier cases have no label, and count as the worst outcome.")
        )
    to_do = (
        f"This is round {found.round} of at most {len(ROUND_SHARES)}. to-label.csv has the labels so far, and ends "
        f"with the {found.labels} new patients. To go on, fill those in and run: {found.adapt_command}"
    )
    rows = [
        [TIER_NAMES[name], share(found.now[name].share, 0), *_outlook_cells(own)]
        for name, own in found.forecast.items()
    ]
    caption = "The new labels are simulated from the risks that the earlier ones show. This is a forecast, not a bound."
    section = Section("Forecast", [Table(caption, ["Tier", "Takes now", "Will be open", "Will take"], rows)])
    return Report("Labelling plan", f"{card.name}, at {found.cohort}", [*verdicts, Verdict("info", to_do)], [section])
