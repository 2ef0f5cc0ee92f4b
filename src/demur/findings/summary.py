"""The findings in words for a clinician or a board, with no term of statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.cohorts.sites import in_a_row
from demur.findings.commands import Adaptation, Development, Evaluation, Study
from demur.findings.comparison_verdicts import (
    added_in_words,
    against_the_reader,
    opening_against,
    runs_backwards,
    standing_against,
)
from demur.findings.planned import PlannedAdaptation
from demur.findings.promises import promises
from demur.findings.sites import Sites, badness
from demur.findings.terms import Terms
from demur.findings.text import share
from demur.findings.thousand import Thousand, thousands
from demur.findings.triage import FrozenTest
from demur.findings.verdict import Verdict, worst_first
from demur.findings.verdicts import discrimination_verdict
from demur.schema.findings import Performance
from demur.schema.model import ModelCard, Named

_MOST_RESULTS = 4


@dataclass(frozen=True)
class Summary:
    title: str
    purpose: str
    learned_from: str
    tested_on: str
    results: list[Verdict]
    more_results: int
    also_fails: str
    pictured: str
    thousands: list[Thousand]
    promised: list[str]
    not_promised: list[str]
    terms: Terms


@dataclass(frozen=True)
class _Tested:
    """`where` finishes the words "the results"."""

    where: str
    found: Performance


def _faults(found: Performance, terms: Terms) -> list[str]:
    faults = []
    if isinstance(found, FrozenTest):
        broken = {"rule_out": f"it ruled out too many {terms.positives}", "rule_in": "it ruled in too many by mistake"}
        faults += [broken[name] for name in found.failed_tiers]
    if discrimination_verdict(found).status == "fails":
        faults.append("it did no better than a guess")
    if found.calibration.verdict == "fails":
        faults.append("its percentages can't be taken at face value")
    return faults


def _result(tested: _Tested, terms: Terms) -> Verdict:
    found, where = tested.found, tested.where[0].upper() + tested.where[1:]
    tiers, faults = found.triage.tiers, _faults(found, terms)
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
            text += (
                f" This leaves out {compared.left_out:,} of {compared.cases + compared.left_out:,} cases, which lack a "
                "score."
            )
        text += "".join(f" {added_in_words(own).text}." for own in found.added_value if own.columns == [name])
        verdicts.append(Verdict(standing, text))
    return verdicts


def _at_sites(sites: Sites | None) -> list[_Tested]:
    if sites is None:
        return []
    how = ", when trained on the other sites only" if sites.left_out else ""
    return [_Tested(f"at {site.name}{how}", site) for site in sites.results]


def _in_words(sources: Sequence[Named]) -> str:
    """Descriptions are given only while there is room for them."""
    with_text = sum(len(own.description) for own in sources) <= 300
    return in_a_row(
        [
            f"{own.name} ({own.description.removesuffix('.')})" if own.description and with_text else own.name
            for own in sources
        ]
    )


def _learned_from(card: ModelCard, terms: Terms) -> str:
    made = card.provenance
    positives = sum(made.class_counts.get(name, 0) for name in card.positive)
    text = f"{made.cases:,} cases, {positives:,} of them {terms.positives}"
    if made.trained_on:
        text += f", from {_in_words(made.trained_on)}"
    if made.parent:
        site = f" of {made.adapted_to.name}" if made.adapted_to else ""
        text += f". Its thresholds were then set on {made.site_patients:,} patients{site}"
    return f"{text}. It sees the image alone."


def _purpose(card: ModelCard, terms: Terms) -> str:
    seen = "a lesion that a person has boxed" if card.inputs.trained_on_boxes else "an image"
    if card.finder:
        seen = "a lesion, which it finds unless a person has boxed it,"
    sorting = (
        f"It asks of {seen} whether it is {terms.positive_class}, and then rules that out "
        f"(“{terms.tier('rule_out')}”), rules it in (“{terms.tier('rule_in')}”) or leaves it to a person "
        f"(“{terms.tier('review')}”)."
    )
    return f"{card.about.description.removesuffix('.')}. {sorting}" if card.about.description else sorting


def _share_missed(tested: _Tested) -> float:
    """Lowest for a result that lacks a class, and so can't be pictured."""
    found = tested.found
    return found.triage.tiers.rule_out.positives / found.positives if thousands(found) else -1


def _summary(
    found: Study, card: ModelCard, tested: Sequence[_Tested], first: Sequence[Verdict], tested_on: str
) -> Summary:
    """`tested` begins with the worst result, which is the one that is pictured if it has both classes."""
    terms = Terms.of(card)
    worst, *others = (_result(own, terms) for own in tested)
    results = [*first, *worst_first([worst, *_beside_readers(found, terms), *others])]
    failures_left_off = [verdict for verdict in results[_MOST_RESULTS:] if verdict.status == "fails"]
    pictured = tested[0] if thousands(tested[0].found) else max(tested, key=_share_missed)
    unshown = [own.where.partition(",")[0] for own in tested if _result(own, terms) in failures_left_off]
    external = {own.where: own.found for own in tested if isinstance(own.found, FrozenTest)}
    promised, not_promised = promises(card, external, found.without_patient > 0)
    return Summary(
        title=card.name,
        purpose=_purpose(card, terms),
        learned_from=_learned_from(card, terms),
        tested_on=tested_on,
        results=results[:_MOST_RESULTS],
        more_results=len(results[_MOST_RESULTS:]),
        also_fails=in_a_row(unshown) if unshown else "",
        pictured=pictured.where,
        thousands=thousands(pictured.found),
        promised=promised,
        not_promised=not_promised,
        terms=terms,
    )


def _worst_first(tested: Sequence[_Tested]) -> list[_Tested]:
    return sorted(tested, key=lambda own: badness(own.found) if isinstance(own.found, FrozenTest) else (True, True, 2))


def development_summary(found: Development, card: ModelCard) -> Summary:
    external, terms = _worst_first(_at_sites(found.sites)), Terms.of(card)
    if found.test:
        split = _Tested("on its own test cases, set aside beforehand", found.test)
        external = [split, *external] if _faults(found.test, terms) else _worst_first([split, *external])
    tested_on = "No other hospital's cases yet. Results are usually worse there."
    if found.sites and found.sites.results:
        tested_on = "Each of those sites in turn, with a model that had learned from the others only."
    inside = _Tested("on held-back cases like those that it learned from", found)
    if not (finding := found.found_boxes):
        return _summary(found, card, [*external, inside], [], tested_on)
    unaided = [_Tested(f"{own.where}, finding the lesion itself", own.found) for own in _at_sites(finding.sites)]
    alone = _Tested("on held-back cases, finding the lesion itself", finding)
    external = external if found.test and _faults(found.test, terms) else _worst_first([*external, *unaided])
    return _summary(found, card, [*external, alone, inside], [], tested_on)


def evaluation_summary(found: Evaluation, card: ModelCard) -> Summary:
    whole = _Tested("at all sites together" if found.sites else f"on {found.cohort}", found)
    warnings = [Verdict("fails", warning) for warning in found.warnings]
    tested = _worst_first([*_at_sites(found.sites), whole])
    tested_on = f"{found.cases:,} cases from {_in_words(found.sources)}."
    if found.sites and found.cohort in found.descriptions:
        study = Named(name=found.cohort, description=found.descriptions[found.cohort])
        tested_on = f"{_in_words([study])}: {tested_on}"
    return _summary(found, card, tested, warnings, tested_on)


def adaptation_summary(found: Adaptation, card: ModelCard) -> Summary:
    terms = Terms.of(card)
    tested_on = f"{found.cases:,} cases from {_in_words(found.sources)}, each with thresholds set on the others."
    summary = _summary(found, card, [_Tested(f"on {found.cohort}, after adaptation", found)], [], tested_on)
    before = _result(_Tested("before adaptation, on the same cases", found.frozen), terms)
    adapted, *others = summary.results[: _MOST_RESULTS - 1]
    decides = found.triage.by_case.decided.count > 0
    summary.results[:] = worst_first([adapted, *others, before]) if decides else [adapted, *others, before]
    return summary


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
        purpose=_purpose(card, terms),
        learned_from=_learned_from(card, terms),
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
