"""The model in sentences: what it learned from, what it promises, and why a tier is closed."""

from pydantic import BaseModel

from demur.apps.workbench.standing import VerdictGroup
from demur.data.policy import GATE_REASONS, Tier, TierName
from demur.model.card import Certificate, ModelCard
from demur.report.findings.targets import stored_reason
from demur.report.model_card import card_rows
from demur.report.text import EVIDENCE, METRIC_NAMES, REASONS, Terms, Verdict, percent, share, supported

_IN_SENTENCES = ("Name", "Policy", "Finder", "Trained on")
"""Rows of the model card that the sentences replace."""
_MEANT_FOR = {
    "thyroid": "thyroid ultrasound",
    "breast": "breast ultrasound",
    "histology": "stained tissue sections",
    "lung": "stained sections of lung",
}


class About(BaseModel):
    class_names: dict[str, str]
    learned: list[str]
    promises: list[VerdictGroup]
    facts: list[tuple[str, str]]
    reasons: dict[str, str] = REASONS
    gate_reasons: tuple[str, ...] = GATE_REASONS
    """A case that goes to review for one of these is shown without a probability."""


def _meaning(tier: Tier, terms: Terms) -> str:
    target = percent(tier.target)
    return {
        "sensitivity": f"at least {target} of {terms.positives} are not ruled out",
        "npv": f"at least {target} of the cases that it rules out are {terms.negatives}",
        "ppv": f"at least {target} of the cases that it rules in are {terms.positives}",
        "specificity": f"at least {target} of {terms.negatives} are not ruled in",
    }[tier.metric]


def _promise(name: TierName, certificate: Certificate, terms: Terms) -> Verdict:
    tier = certificate.policy.tiers[name]
    if tier.threshold is None:
        reason = stored_reason(name, certificate.policy, certificate.policy_settings.rule_out.ceiling)
        return Verdict("closed", f"{reason} The model never gives this answer, and such cases go to a person.")
    side = "below" if name == "rule_out" else "from"
    opening = f"It answers “{terms.tier(name)}” {side} a probability of {share(tier.threshold)}."
    meaning = f"{_meaning(tier, terms)} ({METRIC_NAMES[tier.metric]})"
    if tier.confidence:
        return Verdict("info", f"{opening} With {percent(tier.confidence)} confidence, {meaning}.")
    if tier.lower_bound:
        return Verdict("info", f"{opening} On average only, {meaning}. Its cases support {supported(tier)}.")
    return Verdict("info", f"{opening} It aims that {meaning}, and no confidence bound backs that.")


def _promises(heading: str, certificate: Certificate, terms: Terms) -> VerdictGroup:
    policy, site = certificate.policy, certificate.provenance.adapted_to
    verdicts = [_promise(name, certificate, terms) for name in policy.tiers]
    where = (
        f" of {site.name}" if site else " of the site that it was adapted to" if certificate.provenance.parent else ""
    )
    basis = f"This rests on {policy.units:,} cases{where}, {policy.positives:,} of them positive."
    if any(tier.is_open for tier in policy.tiers.values()):
        verdicts.append(Verdict("info", f"{basis} It speaks only for cases like those. {EVIDENCE[policy.evidence]}"))
    else:
        nothing = "This model decides nothing and promises nothing. Every case goes to a person, with a probability."
        verdicts = [Verdict("closed", nothing), *verdicts, Verdict("info", basis)]
    return VerdictGroup(heading=heading, verdicts=verdicts)


def _learned(card: ModelCard, rows: dict[str, str]) -> list[str]:
    made = card.provenance
    sentences = [card.about.description, f"It learned from {rows['Trained on']}"]
    if not any(source.description for source in made.trained_on):
        recipe = made.recipe_outline.name
        meant = f", which is meant for {images}" if (images := _MEANT_FOR.get(recipe.partition("-")[0])) else ""
        sentences.append(f"Whoever trained it did not describe those images. Its recipe is “{recipe}”{meant}.")
    if card.finder:
        sentences.append(
            f"It finds the lesion in a frame with no box, and saw {card.finder.empty_frames:,} frames without one."
        )
    return list(filter(None, sentences))


def about(card: ModelCard) -> About:
    terms, rows = Terms.of(card), card_rows(card)
    promises = [
        _promises("With a box that a person gave" if card.finder else "What it promises", card.certificate, terms)
    ]
    if card.finder:
        promises.append(_promises("With a box that it found", card.finder.certificate, terms))
    return About(
        class_names={name: terms.shown(name) for name in card.classes},
        learned=_learned(card, dict(rows)),
        promises=promises,
        facts=[row for row in rows if row[0] not in _IN_SENTENCES],
    )
