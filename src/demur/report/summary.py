"""The one-page summary: results, promises and 1,000 patients, in words for a clinician or a board."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from demur.data.performance import Performance, Record
from demur.data.policy import TierName
from demur.io.sites import in_a_row
from demur.model.card import ModelCard, Named, Source, Unit
from demur.report.comparison_verdicts import (
    added_in_words,
    against_the_reader,
    opening_against,
    runs_backwards,
    standing_against,
)
from demur.report.findings.performance import FrozenTest
from demur.report.findings.sites import Sites, badness
from demur.report.findings.study import Study
from demur.report.text import WHOLE, Terms, Verdict, claim, label_scope, percent, ppv_caveat, share, worst_first
from demur.report.verdicts import discrimination_verdict

PATIENTS = 1000
_LOWER_PREVALENCES = (0.3, 0.1, 0.02, 0.005, 0.001)

_COLUMNS = 50

MOST_RESULTS = 4

_BACKING = {
    "exact": "on {:,} patients that the model had never seen",
    "cross-validated": "approximately, on {:,} held-back patients",
    "held-out": "approximately, on {:,} held-back patients",
}


class Outcomes(Record):
    rule_out: int
    review: int
    rule_in: int


class Thousand(Record):
    """`missed_at_most` is from the 95% interval of the sensitivity."""

    prevalence: float
    positive: Outcomes
    negative: Outcomes
    missed_at_most: int


def _shared_out(total: int, counts: Sequence[float]) -> Outcomes:
    """In proportion to `counts`, rounded by largest remainder so that they still add up."""
    exact = total * np.array(counts) / sum(counts)
    whole = np.floor(exact).astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return Outcomes(rule_out=int(whole[0]), review=int(whole[1]), rule_in=int(whole[2]))


def thousands_from(positives: Sequence[float], negatives: Sequence[float], worst_miss: float) -> list[Thousand]:
    """Each class keeps its shares of the three tiers, as it does if only the prevalence changes."""

    def at(prevalence: float) -> Thousand:
        ill = round(PATIENTS * prevalence)
        positive = _shared_out(ill, positives)
        return Thousand(
            prevalence=prevalence,
            positive=positive,
            negative=_shared_out(PATIENTS - ill, negatives),
            missed_at_most=max(math.ceil(ill * worst_miss), positive.rule_out),
        )

    here = sum(positives) / (sum(positives) + sum(negatives))
    return list(map(at, [here, *[own for own in _LOWER_PREVALENCES if own <= here / 2][:2]]))


def thousands(found: Performance) -> list[Thousand]:
    """None unless both classes are there."""
    if found.positives in (0, found.cases):
        return []
    tiers = found.triage.tiers.rule_out, found.triage.tiers.review, found.triage.tiers.rule_in
    worst_miss = 1 - (found.triage.by_patient.sensitivity.low or 0) if tiers[0].cases else 0
    return thousands_from([tier.positives for tier in tiers], [tier.negatives for tier in tiers], worst_miss)


def icon_array(found: Thousand) -> dict[str, str]:
    """An SVG path for each kind of patient, on a grid of 50 by 20 units. Positives are squares, and negatives dots."""
    counts = {
        f"{side} {tier}": count
        for tier in ("rule_out", "review", "rule_in")
        for side, count in (("positive", getattr(found.positive, tier)), ("negative", getattr(found.negative, tier)))
    }
    paths = {}
    for kind, (start, end) in zip(counts, pairwise(accumulate(counts.values(), initial=0)), strict=True):
        places = (divmod(patient, _COLUMNS) for patient in range(start, end))
        paths[kind] = "".join(f"M{column}.5 {row}.5h.001" for row, column in places)
    return paths


@dataclass(frozen=True)
class Summary:
    card: ModelCard
    tested_on: str
    results: list[Verdict]
    pictured: str
    thousands: list[Thousand]
    promised: list[str]
    not_promised: list[str]
    more_results: int = 0
    also_fails: str = ""

    @property
    def terms(self) -> Terms:
        return Terms.of(self.card)

    @property
    def unit(self) -> Unit:
        return self.card.certificate.scope.unit

    @property
    def purpose(self) -> str:
        card, terms = self.card, self.terms
        seen = "a lesion that a person has boxed" if card.inputs.trained_on_boxes else "an image"
        if card.finds_lesions:
            seen = "a lesion, which it finds unless a person has boxed it,"
        question = f"of {seen} whether it is {terms.positive_class}"
        if self.unit in WHOLE:
            shown = "a boxed lesion" if card.inputs.trained_on_boxes and not card.finds_lesions else "anything"
            question = f"of each {self.unit} whether {shown} in the images is {terms.positive_class}"
        sorting = (
            f"It asks {question}, and then rules that out "
            f"(“{terms.tier('rule_out')}”), rules it in (“{terms.tier('rule_in')}”) or leaves it to a person "
            f"(“{terms.tier('review')}”)."
        )
        return f"{card.about.description.removesuffix('.')}. {sorting}" if card.about.description else sorting

    @property
    def learned_from(self) -> str:
        card, terms = self.card, self.terms
        made = card.provenance
        positives = sum(made.class_counts.get(name, 0) for name in card.positive)
        text = f"{made.cases:,} cases, {positives:,} of them {terms.positives}"
        if of_exams := self.unit in WHOLE:
            text = f"{made.cases:,} images of {made.patients:,} patients"
        if made.trained_on:
            text += f", from {sources_in_words(made.trained_on)}"
        if adapted := card.certificate.adaptation:
            site = f" of {adapted.site.name}" if adapted.site else ""
            text += f". Its thresholds were then set on {adapted.patients:,} patients{site}"
        seen = in_a_row(["the images" if of_exams else "the image", *card.clinical_inputs])
        return f"{text}. It sees {seen} alone."


@dataclass(frozen=True)
class Tested:
    """`where` finishes the words "the results"."""

    where: str
    found: Performance


def faults_in_words(found: Performance, terms: Terms) -> list[str]:
    faults = []
    if isinstance(found, FrozenTest):
        broken = {"rule_out": f"it ruled out too many {terms.positives}", "rule_in": "it ruled in too many by mistake"}
        faults += [broken[name] for name in found.failed_tiers]
    if discrimination_verdict(found).status == "fails":
        faults.append("it did no better than a guess")
    if found.calibration.verdict == "fails":
        faults.append("its percentages can't be taken at face value")
    return faults


def result_in_words(tested: Tested, terms: Terms) -> Verdict:
    found, where = tested.found, tested.where[0].upper() + tested.where[1:]
    tiers, faults = found.triage.tiers, faults_in_words(found, terms)
    text = f"{where}, the model fails: {in_a_row(faults)}. It" if faults else f"{where}, it"
    if not found.triage.by_case.decided.count:
        text += f" decided none of the {found.cases:,} cases: all would go to a person."
        return Verdict("fails" if faults else "closed", text)
    sides = (
        ("out", tiers.rule_out.positives, found.positives, terms.positives),
        ("in", tiers.rule_in.negatives, found.cases - found.positives, terms.negatives),
    )
    mistakes = [f"wrongly ruling {way} {count:,} of {total:,} {kind}" for way, count, total, kind in sides if total]
    text += f" decided {share(found.triage.by_case.decided.value, 0)} of {found.cases:,} cases, {in_a_row(mistakes)}."
    return Verdict("fails" if faults else "info", text)


def _beside_readers(found: Study, terms: Terms) -> list[Verdict]:
    """Readers, and any other column that the model loses to."""
    verdicts = []
    for name, compared in found.comparisons.items():
        standing = standing_against(compared)
        if compared.difference.value is None or runs_backwards(compared):
            continue
        if not (compared.reader or standing == "fails"):
            continue
        text = f"{opening_against(name, compared)}."
        if compared.reader:
            text += f" {against_the_reader(compared.reader, terms)}"
        if compared.left_out:
            total = compared.cases + compared.left_out
            text += f" This leaves out {compared.left_out:,} of {total:,} cases, which lack a score."
        text += "".join(f" {added_in_words(own).text}." for own in found.added_value if own.columns == [name])
        verdicts.append(Verdict(standing, text))
    return verdicts


def tested_at_sites(sites: Sites | None) -> list[Tested]:
    if sites is None:
        return []
    how = ", when trained on the other sites only" if sites.left_out else ""
    return [Tested(f"at {site.name}{how}", site) for site in sites.results]


def sources_in_words(sources: Sequence[Named]) -> str:
    """Descriptions are given only while there is room for them."""
    with_text = sum(len(own.description) for own in sources) <= 300
    described = (
        f"{own.name} ({own.description.removesuffix('.')})" if own.description else own.name for own in sources
    )
    return in_a_row(list(described) if with_text else [own.name for own in sources])


def _share_missed(tested: Tested) -> float:
    """Lowest for a result that lacks a class, and so can't be pictured."""
    found = tested.found
    return found.triage.tiers.rule_out.positives / found.positives if thousands(found) else -1


def _behind_thresholds(card: ModelCard) -> list[Source]:
    adaptation = card.certificate.adaptation
    return [adaptation.site] if adaptation and adaptation.site else card.provenance.trained_on


def _on_a_tier(name: TierName, card: ModelCard, external: Mapping[str, FrozenTest]) -> tuple[bool, str]:
    """Whether it is promised, and the sentence."""
    policy, tier = card.certificate.policy, card.certificate.policy.tiers[name]
    aim, caveat = claim(tier, policy, Terms.of(card)), ppv_caveat(tier, policy)
    if not tier.is_open:
        why = f"Its cases could not show that {aim}" if card.certificate.in_force else "It has no certificate for them"
        return False, f"That any case is {name.replace('rule_', 'ruled ')}. {why}."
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
    names = list(card.certificate.policy.tiers)
    on_tiers = [_on_a_tier(name, card, external) for name in names]
    promised = [text for is_promised, text in on_tiers if is_promised]
    not_promised = [text for is_promised, text in on_tiers if not is_promised]
    for other in (card.certificate_for(*kind, card.certificate.scope.arithmetic) for kind in card.kinds[1:]):
        of_other = card.led_by(other)
        if any(_on_a_tier(name, card, external)[0] and not _on_a_tier(name, of_other, external)[0] for name in names):
            not_promised.append(f"All of that for {other.scope.cases}. The full report says what then holds.")
        elif promised:
            promised.append(f"The same, by a test of its own, for {other.scope.cases}.")
    if promised:
        promised.append("This holds only for patients and images like those that set its thresholds.")
        promised.append(label_scope(card.certificate.policy))
    not_promised.append("That it is right about any one patient, or does as well with other scanners or hospitals.")
    if card.withholds_rule_in:
        not_promised.append(
            "That it can tell a lesion from normal tissue. Unless told that each frame shows one, it rules in no box "
            "that it found."
        )
    if card.certificate.scope.unit in WHOLE:
        not_promised.append("That it is right about any one image or lesion, or where many more images are taken.")
    if any(tier.is_open and tier.metric in ("npv", "ppv") for tier in card.certificate.policy.tiers.values()):
        not_promised.append("That its answers are right as often where the disease is rarer or commoner.")
    if unknown := card.certificate.policy.unknown:
        not_promised.append(
            f"That every label is sound. For {unknown:,} of the patients behind its thresholds the label was missing, "
            "or given by someone who had seen its answer. Each of those was counted against it."
        )
    if unnamed_here or any(source.without_patient for source in _behind_thresholds(card)):
        not_promised.append(
            "That the patients all differ. Some cases, in training or in testing, had no patient id, which can "
            "flatter the results."
        )
    return promised or ["Nothing, so far."], not_promised


def summary_of(found: Study, card: ModelCard, tested: Sequence[Tested], tested_on: str) -> Summary:
    """`tested` begins with the worst result, which is the one that is pictured if it has both classes."""
    terms = Terms.of(card)
    worst, *others = (result_in_words(own, terms) for own in tested)
    results = worst_first([worst, *_beside_readers(found, terms), *others])
    failures_left_off = [verdict for verdict in results[MOST_RESULTS:] if verdict.status == "fails"]
    pictured = tested[0] if thousands(tested[0].found) else max(tested, key=_share_missed)
    unshown = [own.where.partition(",")[0] for own in tested if result_in_words(own, terms) in failures_left_off]
    external = {own.where: own.found for own in tested if isinstance(own.found, FrozenTest)}
    promised, not_promised = promises(card, external, found.without_patient > 0)
    return Summary(
        card=card,
        tested_on=tested_on,
        results=results[:MOST_RESULTS],
        more_results=len(results[MOST_RESULTS:]),
        also_fails=in_a_row(unshown) if unshown else "",
        pictured=pictured.where,
        thousands=thousands(pictured.found),
        promised=promised,
        not_promised=not_promised,
    )


def worst_tested_first(tested: Sequence[Tested]) -> list[Tested]:
    return sorted(tested, key=lambda own: badness(own.found) if isinstance(own.found, FrozenTest) else (True, True, 2))
