"""The model in sentences: what it learned from, what it promises, and why a tier is closed."""

from pydantic import BaseModel

from demur.apps.workbench.standing import VerdictGroup
from demur.data.policy import GATE_REASONS, TierName
from demur.model.card import Certificate, ModelCard
from demur.model.predictor import Predictor
from demur.report.findings.targets import stored_reason
from demur.report.model_card import card_rows
from demur.report.text import (
    EVIDENCE,
    METRIC_NAMES,
    REASONS,
    Terms,
    Verdict,
    claim,
    label_scope,
    percent,
    ppv_caveat,
    share,
    supported,
)

_IN_SENTENCES = ("Name", "Certificate", "Trained on")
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


def _promise(name: TierName, certificate: Certificate, terms: Terms) -> Verdict:
    tier = certificate.policy.tiers[name]
    if tier.threshold is None:
        reason = stored_reason(name, certificate.policy, certificate.settings.rule_out.ceiling)
        return Verdict("closed", f"{reason} The model never gives this answer, and such cases go to a person.")
    side = "below" if name == "rule_out" else "from"
    opening = f"It answers “{terms.tier(name)}” {side} a probability of {share(tier.threshold)}."
    meaning = f"{claim(tier, certificate.policy, terms)} ({METRIC_NAMES[tier.metric]})"
    if tier.confidence:
        return Verdict(
            "info",
            f"{opening} With {percent(tier.confidence)} confidence, {meaning}.{ppv_caveat(tier, certificate.policy)}",
        )
    if tier.lower_bound:
        return Verdict("info", f"{opening} On average only, {meaning}. Its cases support {supported(tier)}.")
    return Verdict("info", f"{opening} It aims that {meaning}, and no confidence bound backs that.")


def _promises(certificate: Certificate, terms: Terms) -> VerdictGroup:
    policy, adapted = certificate.policy, certificate.adaptation
    heading = f"What it promises for {certificate.scope.cases}"
    if not certificate.in_force:
        nothing = "Nothing: it has no certificate for them. Each goes to a person, with a probability."
        return VerdictGroup(heading=heading, verdicts=[Verdict("closed", nothing)])
    verdicts = [_promise(name, certificate, terms) for name in policy.tiers]
    where = f" of {adapted.site.name if adapted.site else 'the site that it was adapted to'}" if adapted else ""
    basis = f"This rests on {policy.units:,} cases{where}, {policy.positives:,} of them positive."
    if any(tier.is_open for tier in policy.tiers.values()):
        limits = f"It speaks only for cases like those. {label_scope(policy)}"
        verdicts.append(Verdict("info", f"{basis} {limits} {EVIDENCE[policy.evidence]}"))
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


def about(predictor: Predictor) -> About:
    card = predictor.card
    terms, rows = Terms.of(card), card_rows(card)
    return About(
        class_names={name: terms.shown(name) for name in card.classes},
        learned=_learned(card, dict(rows)),
        promises=[_promises(own, terms) for own in card.certificates_in(predictor.arithmetic)],
        facts=[row for row in rows if row[0] not in _IN_SENTENCES],
    )
