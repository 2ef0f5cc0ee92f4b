"""What a model's evidence promises and what it does not, in words for a clinician."""

import math
from collections.abc import Mapping

from demur.data.policy import TierName
from demur.io.sites import in_a_row
from demur.model.card import ModelCard, Source
from demur.report.findings.performance import FrozenTest
from demur.report.text import Terms, claim, label_scope, percent, ppv_caveat

_BACKING = {
    "exact": "on {:,} patients that the model had never seen",
    "cross-validated": "approximately, on {:,} held-back patients",
    "held-out": "approximately, on {:,} held-back patients",
}


def _behind_thresholds(card: ModelCard) -> list[Source]:
    made = card.provenance
    return [made.adapted_to] if made.adapted_to else made.trained_on


def _on_a_tier(name: TierName, card: ModelCard, external: Mapping[str, FrozenTest]) -> tuple[bool, str]:
    """Whether it is promised, and the sentence."""
    policy, tier = card.policy, card.policy.tiers[name]
    aim, caveat = claim(tier, policy, Terms.of(card)), ppv_caveat(tier, policy)
    if not tier.is_open:
        return False, f"That any case is {name.replace('rule_', 'ruled ')}. Its cases could not show that {aim}."
    if failed := [where.partition(",")[0] for where, test in external.items() if name in test.failed_tiers]:
        return False, f"That {aim}. This was its aim, and it failed {in_a_row(failed)}."
    if tier.lower_bound and policy.backing in _BACKING:
        bound = tier.model_copy(update={"target": math.floor(100 * tier.lower_bound.value) / 100})
        return False, (
            f"That {aim}. There is no certificate: this is met only on average over the samples that might have set "
            f"its thresholds. Its own sample shows, with {percent(tier.lower_bound.confidence)} confidence, "
            f"that {claim(bound, policy, Terms.of(card))}."
        )
    if tier.confidence is None or policy.backing not in _BACKING:
        return False, f"That {aim}. This is its aim, but no firm evidence stands behind it.{caveat}"
    backing = _BACKING[policy.backing].format(policy.units)
    if sources := _behind_thresholds(card):
        backing += f", from {in_a_row([source.name for source in sources])}"
    text = f"That {aim}. This was shown with {percent(tier.confidence)} confidence, {backing}.{caveat}"
    if any(test.verdicts[name].verdict != "holds" for test in external.values()):
        text += " The tests above have not confirmed it."
    return True, text


def promises(card: ModelCard, external: Mapping[str, FrozenTest], unnamed_here: bool) -> tuple[list[str], list[str]]:
    """What is promised, and what is not. A target that failed any `external` test is not."""
    on_tiers = [_on_a_tier(name, card, external) for name in card.policy.tiers]
    promised = [text for is_promised, text in on_tiers if is_promised]
    not_promised = [text for is_promised, text in on_tiers if not is_promised]
    if card.finder:
        unaided = card.under(card.finder.certificate)
        lost = [
            name
            for name in card.policy.tiers
            if _on_a_tier(name, card, external)[0] and not _on_a_tier(name, unaided, external)[0]
        ]
        if lost:
            not_promised.append("All of that when it finds the lesion itself. The full report says what then holds.")
        elif promised:
            promised.append("The same, by a test of its own, when it finds the lesion itself.")
    if promised:
        promised.append("This holds only for patients and images like those that set its thresholds.")
        promised.append(label_scope(card.policy))
    not_promised.append("That it is right about any one patient, or does as well with other scanners or hospitals.")
    if any(tier.is_open and tier.metric in ("npv", "ppv") for tier in card.policy.tiers.values()):
        not_promised.append("That its answers are right as often where the disease is rarer or commoner.")
    if unnamed_here or any(source.without_patient for source in _behind_thresholds(card)):
        not_promised.append(
            "That the patients all differ. Some cases, in training or in testing, had no patient id, which can "
            "flatter the results."
        )
    return promised or ["Nothing, so far."], not_promised
