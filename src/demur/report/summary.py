"""The findings in words for a clinician or a board, with no term of statistics."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.data.performance import Performance
from demur.io.sites import in_a_row
from demur.model.card import ModelCard, Named
from demur.report.comparison_verdicts import (
    added_in_words,
    against_the_reader,
    opening_against,
    runs_backwards,
    standing_against,
)
from demur.report.findings.sites import Sites, badness
from demur.report.findings.study import Study
from demur.report.findings.triage import FrozenTest
from demur.report.promises import promises
from demur.report.text import Terms, Verdict, share, worst_first
from demur.report.thousand import Thousand, thousands
from demur.report.verdicts import discrimination_verdict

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
