"""What clinical variables add to the image."""

from demur.data.performance import Interval, Record
from demur.io.sites import in_a_row
from demur.report.findings.performance import Triaged
from demur.report.page import Section, Table
from demur.report.text import Verdict, estimate, number
from demur.stats.metrics import auroc_difference
from demur.training.crossval import CrossValidation, OutOfFold


class InputsAdded(Record):
    """Out-of-fold AUROCs, on the same cases. `missing` counts the cases that lack each variable."""

    missing: dict[str, int]
    image_alone: Interval
    with_inputs: Interval
    gain: Interval


def added_by_inputs(study: CrossValidation, cases: Triaged) -> InputsAdded | None:
    """`cases` are the study's, out of fold. None if the model takes no variables."""
    if not (covariates := study.final.decider.calibration.covariates):
        return None
    alone, scored = OutOfFold.of(study.cases, [fold.without_inputs() for fold in study.folds]), cases.has_score
    with_inputs, image_alone = (own.ranking[scored] for own in (cases, Triaged.of(alone.cases, alone.decisions)))
    areas = auroc_difference(cases.label[scored], with_inputs, image_alone, cases.patient[scored])
    columns = zip(*(views[0].values or () for views in alone.cases.cohort.views), strict=True)
    return InputsAdded(
        missing={own.name: cells.count("") for own, cells in zip(covariates.variables, columns, strict=True)},
        image_alone=Interval.of_estimate(areas["other"]),
        with_inputs=Interval.of_estimate(areas["model"]),
        gain=Interval.of_estimate(areas["difference"]),
    )


def inputs_verdicts(found: InputsAdded | None) -> list[Verdict]:
    if found is None:
        return []
    text = (
        f"With {in_a_row(list(found.missing))} beside the image, out-of-fold AUROC goes from "
        f"{number(found.image_alone.value)} to {number(found.with_inputs.value)}, a change of {estimate(found.gain)}."
    )
    return [Verdict("holds", text) if (found.gain.low or 0) > 0 else Verdict("info", f"{text} No gain is shown.")]


def inputs_section(found: InputsAdded | None) -> Section:
    if found is None:
        return Section("Clinical inputs", [])
    areas = [["AUROC", *map(estimate, (found.image_alone, found.with_inputs, found.gain))]]
    gaps = [[name, str(count)] for name, count in found.missing.items()]
    caption = "A missing value counts as the average. If none was missing here, a case that lacks it goes to review."
    tables = [
        Table("Out of fold, with 95% intervals.", ["", "The image alone", "With the inputs", "Change, paired"], areas),
        Table(caption, ["Input", "Cases without it"], gaps),
    ]
    return Section("Clinical inputs", tables)
