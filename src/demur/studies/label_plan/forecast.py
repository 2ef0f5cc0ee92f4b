"""What a plan's labels will probably certify, and what other budgets and targets would."""

from demur.data.cohort import Problem
from demur.data.performance import Record
from demur.data.policy import PolicySettings, RuleIn, RuleOut, Strata, TierName
from demur.report.findings.targets import set_flags
from demur.report.text import TIER_NAMES, Verdict, goal_in_words, share
from demur.stats.label_plan import Choice, Outlook, Planner

_BUDGETS = (100, 150, 300, 500, 1000)
_OTHER_GOALS: dict[TierName, tuple[RuleOut | RuleIn, ...]] = {
    "rule_out": (RuleOut(target=0.99), RuleOut(target=0.95), RuleOut(target=0.9)),
    "rule_in": (RuleIn(metric="specificity", target=0.95), RuleIn(metric="specificity", target=0.9)),
}
_QUICK_SITES = 50
_LIKELY, _UNLIKELY = 0.7, 0.3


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
    """The same budget, with one tier's target changed."""
    rows = []
    for name, own in settings.goals.items():
        goals = (
            own.model_copy(update={"metric": other.metric, "target": other.target}) for other in _OTHER_GOALS[name]
        )
        for goal in [goal for goal in goals if goal != own][:2]:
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
    if budgets:
        text += f" --labels {budgets[0].labels} would probably open it."
    if eased := [row for row in targets if row.goals[name] != own.goals[name]]:
        text += f" These labels would probably open it with {eased[0].flags}, if you plan again before labelling."
    return Verdict("closed" if own.planned[name].opens < _UNLIKELY else "too_few", text)


def planning_verdicts(found: Planning) -> list[Verdict]:
    own = found.forecast
    how = "chosen by score" if own.chosen else "drawn at random, as choosing them would do no better"
    return [
        *(_tier_verdict(name, found) for name in own.planned),
        Verdict(
            "info",
            f"to-label.csv lists {own.labels} patients, {how}, from the {found.passing:,} of {found.patients:,} that "
            "pass the gates. The forecast trusts the model's probabilities. If they are wrong here, less will open, "
            "but no bound will be false.",
        ),
        Verdict(
            "info",
            "Fill in its label column. Leave a label that can't be had empty, and put no other case in its place. "
            f"Keep plan.json from whoever labels, as it holds the scores. Then run: {found.adapt_command}",
        ),
    ]
