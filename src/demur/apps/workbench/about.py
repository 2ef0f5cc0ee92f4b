"""What the model learned from and what it promises, for the page Model."""

from demur.apps.workbench.standing import VerdictGroup
from demur.data.policy import LABEL_SOURCES, TierName
from demur.io.sites import in_a_row
from demur.model.card import Certificate, ModelCard
from demur.model.predictor import Predictor
from demur.report.findings.targets import stored_reason
from demur.report.model_card import card_rows
from demur.report.text import (
    METRIC_NAMES,
    REASONS,
    Terms,
    Verdict,
    claim,
    evidence_in_words,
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


def _promise(name: TierName, certificate: Certificate, terms: Terms) -> Verdict:
    tier = certificate.policy.tiers[name]
    if tier.threshold is None:
        reason = stored_reason(name, certificate.policy, certificate.settings.rule_out.ceiling)
        return Verdict("closed", f"{reason} The model never gives this answer, and such cases go to a person.")
    side = "below" if name == "rule_out" else "from"
    opening = f"It answers “{terms.tier(name)}” {side} a probability of {share(tier.threshold)}."
    if name == "rule_in" and (least := certificate.policy.min_size_mm):
        opening += f" Lesions under {least:g} mm go to a person instead."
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
        verdicts.append(Verdict("info", f"{basis} {limits} {evidence_in_words(policy.evidence)}"))
    else:
        nothing = "This model decides nothing and promises nothing. Every case goes to a person, with a probability."
        verdicts = [Verdict("closed", nothing), *verdicts, Verdict("info", basis)]
    return VerdictGroup(heading=heading, verdicts=verdicts)


def _whose_figures(certificate: Certificate, card: ModelCard) -> str:
    adapted, cases = certificate.adaptation, certificate.scope.cases
    if adapted and not adapted.plan:
        site = adapted.site.name if adapted.site else "the site that it was adapted to"
        return f"On {adapted.patients:,} patients of {site}, as {cases}"
    if adapted:
        return "On the cases of the model that it was adapted from, not this site's: a plan's cases are no fair test"
    trained_on = in_a_row([source.name for source in card.provenance.trained_on]) or "its training cohort"
    return f"On held-out {cases} of {trained_on}"


def _ranking(predictor: Predictor) -> list[dict[str, object]]:
    card = predictor.card
    return [
        {"whose": _whose_figures(own, card), "metrics": own.performance.metrics}
        for own in predictor.certificates
        if own.in_force
    ]


def _learned(card: ModelCard, rows: dict[str, str]) -> list[str]:
    made = card.provenance
    sentences = [card.about.description, f"It learned from {rows['Trained on']}"]
    if not any(source.description for source in made.trained_on):
        recipe = made.recipe_outline.name
        meant = f", which is meant for {images}" if (images := _MEANT_FOR.get(recipe.partition("-")[0])) else ""
        sentences.append(f"Whoever trained it did not describe those images. Its recipe is “{recipe}”{meant}.")
    if card.finds_lesions:
        sentences.append(
            f"It finds the lesion in a frame with no box, and saw {card.empty_frames:,} frames without one."
        )
    return list(filter(None, sentences))


def about(predictor: Predictor) -> dict[str, object]:
    """The model in sentences, and the words that the page needs."""
    card = predictor.card
    terms, rows = Terms.of(card), card_rows(card)
    return {
        "class_names": {name: terms.shown(name) for name in card.classes},
        "learned": _learned(card, dict(rows)),
        "promises": [_promises(own, terms) for own in predictor.certificates],
        "facts": [row for row in rows if row[0] not in _IN_SENTENCES],
        "reasons": REASONS,
        "ranking": _ranking(predictor),
        "label_sources": LABEL_SOURCES,
    }
