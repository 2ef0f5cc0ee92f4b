"""The verdicts on the model against a reader or another score, and on what the image adds to them."""

from demur.data.performance import Interval, Standing
from demur.io.sites import in_a_row
from demur.report.findings.breakdown import AddedValue, Breakdown, Comparison, ReaderStudy
from demur.report.text import Terms, Verdict, estimate, number

_LEAST_USEFUL_GAIN = 0.02


def _sign(found: Interval) -> int:
    """Which side of 0 the whole interval lies on, or 0."""
    if found.low is None or found.high is None:
        return 0
    return int(found.low > 0) - int(found.high < 0)


def _worse_at(compared: Comparison) -> list[str]:
    return [site for site, difference in compared.by_site.items() if _sign(difference) < 0]


def runs_backwards(compared: Comparison) -> bool:
    return compared.other.high is not None and compared.other.high < 0.5


def standing_against(compared: Comparison) -> Standing:
    """It fails if it is shown to rank worse, or to miss more. It holds only if it ranks better and loses nowhere."""
    falls_short = bool(_worse_at(compared))
    if reader := compared.reader:
        model = reader.strategies["model"]
        if _sign(model.sensitivity_gain) < 0:
            return "fails"
        own = reader.strategies["reader"]
        falls_short |= model.missed > own.missed or model.spared < own.spared
    if _sign(compared.difference) < 0:
        return "fails"
    return "holds" if _sign(compared.difference) > 0 and not falls_short else "too_few"


def _more(count: int) -> str:
    return f"{abs(count)} {'more' if count > 0 else 'fewer'}" if count else "as many"


def against_the_reader(study: ReaderStudy, terms: Terms) -> str:
    """What each would miss and spare. A model that rules nothing out is also shown deciding every case."""
    reader, model = study.strategies["reader"], study.strategies["model" if study.rules_out_any else "model_at_half"]
    opening = "It" if study.rules_out_any else "It rules out no case, so it spares none. If it decided each at 50%, it"
    return (
        f"{opening} would miss {_more(model.missed - reader.missed)} {terms.positives} ({model.missed} of "
        f"{study.positives}, against the reader's {reader.missed}) and lead to {_more(reader.spared - model.spared)} "
        f"needless {terms.procedures} (it spares {model.spared} of {study.negatives}, against {reader.spared})."
    )


def opening_against(name: str, compared: Comparison) -> str:
    other = f"the reader ({name}, acting from {compared.reader.acts_from})" if compared.reader else name
    standing = standing_against(compared)
    if standing == "fails" and _sign(compared.difference) >= 0:
        return f"The model misses more than {other}"
    if standing == "too_few" and _sign(compared.difference) > 0:
        worse = _worse_at(compared)
        but = f"worse at {in_a_row(worse)}" if worse else "its thresholds miss more or spare fewer"
        return f"The model ranks cases better than {other}, but {but}"
    return {
        "fails": f"The model is worse than {other}",
        "holds": f"The model is better than {other}",
        "too_few": f"The model is not shown to be better or worse than {other}",
    }[standing]


def _comparison_verdict(name: str, compared: Comparison, terms: Terms) -> Verdict:
    if compared.difference.value is None:
        return Verdict("too_few", f"The model can't be compared with {name}: the cases that have both lack a class.")
    if runs_backwards(compared):
        return Verdict(
            "info",
            f"The model is not compared with {name}, which runs the other way: its low values are the positive ones "
            f"(AUROC {number(compared.other.value)}). Reverse it.",
        )
    text = (
        f"{opening_against(name, compared)}: AUROC {number(compared.model.value)} against "
        f"{number(compared.other.value)} on {compared.cases} cases, a difference of {estimate(compared.difference)}."
    )
    if compared.reader:
        text += f" {against_the_reader(compared.reader, terms)}"
    if compared.other.value in (0, 1):
        text += f" {name} separates the classes perfectly. If the labels were made from it, this is circular."
    return Verdict(standing_against(compared), text)


def _together_verdict(name: str, study: ReaderStudy, terms: Terms) -> Verdict:
    reader, both = study.strategies["reader"], study.strategies["both"]
    return Verdict(
        "info",
        f"If the reader ({name}) dropped the cases that the model rules out, {_more(both.spared - reader.spared)} "
        f"needless {terms.procedures} would be spared, and {_more(both.missed - reader.missed)} {terms.positives} "
        "missed.",
    )


def added_in_words(added: AddedValue) -> Verdict:
    """The answer alone, without its figures."""
    known = in_a_row(added.columns)
    if added.gain.high is None:
        return Verdict("too_few", f"There are too few patients to tell whether the image adds anything to {known}")
    if _sign(added.gain) > 0:
        return Verdict("holds", f"The image adds to {known}")
    if added.gain.high < _LEAST_USEFUL_GAIN:
        return Verdict("closed", f"The image adds nothing of use to {known}")
    return Verdict("too_few", f"The image is not shown to add anything to {known}")


def _added_verdict(added: AddedValue) -> Verdict:
    status, text = added_in_words(added)
    if added.gain.high is not None:
        text += (
            f": cross-validated AUROC goes from {number(added.without_image.value)} to "
            f"{number(added.with_image.value)}, a change of {estimate(added.gain)}"
        )
    return Verdict(status, f"{text}.")


def comparison_verdicts(found: Breakdown, terms: Terms) -> list[Verdict]:
    verdicts = []
    for name, compared in found.comparisons.items():
        verdicts.append(_comparison_verdict(name, compared, terms))
        for site in _worse_at(compared):
            gap = estimate(compared.by_site[site])
            verdicts.append(Verdict("fails", f"At {site}, the model ranks worse than {name}, by an AUROC of {gap}."))
        if compared.reader and compared.reader.rules_out_any and not runs_backwards(compared):
            verdicts.append(_together_verdict(name, compared.reader, terms))
    return verdicts + list(map(_added_verdict, found.added_value))
