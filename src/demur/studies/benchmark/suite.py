"""A benchmark suite: its file, its cohorts, kept apart from the training set, and what is measured on each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator
from scipy.special import entr

from demur.data.base import Positive, Share, Strict
from demur.data.checked import CheckedCohort, training_cases, usable_cases
from demur.data.cohort import Cohort, Problem
from demur.data.crop import Crop, Tiling
from demur.data.labels import class_key, class_names, listed, positive_classes
from demur.data.patients import split
from demur.data.performance import Interval, Record
from demur.data.policy import Policy
from demur.data.recipe import Natural, Recipe
from demur.data.settings import Overrides, as_tables, load_recipe, merged, nearest, read_toml, validated
from demur.errors import InputError, option
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices
from demur.report.findings.performance import Triaged
from demur.report.findings.study import ClassCount
from demur.report.text import Verdict, number, share
from demur.stats.arrays import Bools, Floats, Ints, divide
from demur.stats.binomial import exact_interval
from demur.stats.metrics import Estimate, Ranking, bootstrap, brier, ece, fpr_at_tpr
from demur.stats.uncertainty import RiskCoverage, binary_entropy
from demur.training.crop_table import CropTable, crop_cohort
from demur.training.partitions import Partition

INTERNAL = "internal"
FEW_SHOT = "few_shot"
MEAN_COLOUR = "mean_colour"

ALL = "all"
_RESAMPLES = 1000
_MEASURES = ("accuracy", "entropy", "auroc", "aupr", "fpr", "ece", "brier", "augrc")
Row = tuple[str, str, Estimate]
"""Subset, metric and estimate."""

_COLOUR_SUFFICES = 0.9
_METHODS: dict[str, dict[str, Any]] = {
    "baseline": {"extends": "lung-baseline"},
    "mc_dropout": {"extends": "lung-mc-dropout"},
    "ensemble": {"extends": "lung-ensemble"},
    FEW_SHOT: {"extends": "lung-baseline", "backbone": "resnet10t.c3_in1k"},
    "histology": {"extends": "histology"},
    MEAN_COLOUR: {"extends": "histology"},
}


class CohortEntry(Strict):
    """A cohort. `classes` keeps only those named, and the other keys are the reading options of their names."""

    cohort: str
    positive: list[str] = Field(default_factory=list)
    classes: list[str] = Field(default_factory=list)
    split: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    encoding: str = "utf-8"
    mpp: Positive | None = None
    image_dir: str = ""
    mask_dir: str = ""
    class_level: Natural | None = None

    @field_validator("positive", "classes", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [str(name) for name in (value if isinstance(value, list) else [value])]


class Shift(CohortEntry):
    name: str
    kind: Literal["in-distribution", "out-of-distribution"]


class Suite(Strict):
    """`validation` and `test` default to the lung paper's 524 and 159 of 3,005 images."""

    data_root: str = "."
    seed: Natural = 42
    validation: Share = 524 / 3005
    test: Share = 159 / 3005
    methods: list[str] = Field(default=list(_METHODS), min_length=1)
    train: CohortEntry
    shifts: list[Shift] = Field(min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    recipes: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [INTERNAL, *(shift.name for shift in self.shifts)]
        if len(set(names)) < len(names):
            raise ValueError(f"each shift needs a name of its own, other than {INTERNAL}")
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on")
        return self


def _recipes(suite: Suite, folder: Path) -> dict[str, Recipe]:
    known = [*_METHODS, *(name for name, own in suite.recipes.items() if "extends" in own)]
    if unknown := [name for name in (*suite.methods, *suite.recipes) if name not in known]:
        raise InputError(
            f"Unknown method {unknown[0]!r}. {nearest(unknown[0], known)} A new one needs extends under [recipes.NAME]."
        )
    recipes = {}
    for name in suite.methods:
        tables = merged(merged(_METHODS.get(name, {}), suite.settings), suite.recipes.get(name, {}))
        parent = tables.pop("extends")
        recipes[name] = load_recipe(parent, tables | {"seed": suite.seed, "protocol": "holdout"}, folder)
    return recipes


def load_suite(path: Path, overrides: Overrides) -> tuple[Suite, dict[str, Recipe]]:
    """The suite and each method's recipe. A `data_root` in the file is relative to the file."""
    tables = read_toml(path)
    tables["data_root"] = str(path.parent / str(tables.get("data_root", ".")))
    changes = as_tables(overrides)
    if isinstance(changes.get("methods"), str):
        changes["methods"] = [name.strip() for name in changes["methods"].split(",")]
    suite = validated(Suite, merged(tables, changes), f"Suite {path.name}")
    return suite, _recipes(suite, path.parent)


def _read(source: CohortEntry, root: Path, notices: Notices) -> Cohort:
    image_dir, mask_dir = (root / folder if folder else None for folder in (source.image_dir, source.mask_dir))
    options = ReadOptions(
        source.split, source.columns, source.encoding, {}, source.mpp, image_dir, mask_dir, source.class_level
    )
    cohort = read_cohort([root / source.cohort], options, notices, Purpose(source.positive, source.classes))
    present = class_names(cohort.cases.label)
    keys = set(map(class_key, present))
    if absent := [name for name in (*source.classes, *source.positive) if class_key(name) not in keys]:
        raise InputError(f"{source.cohort} has no class {listed(absent)}. It has {listed(present) or 'no labels'}.")
    if source.classes:
        cohort = cohort.take(cohort.cases.label.map(class_key).isin(set(map(class_key, source.classes))).to_numpy())
    if not source.positive and not {class_key(name) for name in class_names(cohort.cases.label)} <= {"0", "1"}:
        raise InputError(
            f"Which classes of {source.cohort} are positive? Add positive = [...] with some of {listed(present)}."
        )
    return cohort


def read_suite_cohorts(suite: Suite, notices: Notices) -> dict[str, Cohort]:
    """The training cohort, under the name `internal`, then the shifts."""
    root, sources = Path(suite.data_root), {INTERNAL: suite.train} | {shift.name: shift for shift in suite.shifts}
    if missing := dict.fromkeys(str(root / s.cohort) for s in sources.values() if not (root / s.cohort).exists()):
        raise InputError(
            f"These cohorts do not exist: {', '.join(missing)}. Point to your data with "
            f"{option('overrides', {'data_root': 'DIR'})}."
        )
    return {name: _read(source, root, notices) for name, source in sources.items()}


def _unseen(
    shifted: CheckedCohort, name: str, training: CheckedCohort, same_file: bool, notices: Notices
) -> CheckedCohort:
    """Leave out a shifted cohort's cases that share an image with training, or a patient of the same file."""
    seen = shifted.seen_in(training.fingerprints)
    if same_file:
        patients = {key.patient for key in training.cohort.keys} - {""}
        seen |= np.array([key.patient in patients for key in shifted.cohort.keys], dtype=bool)
    seen = shifted.same_patient_as(seen)
    if seen.all():
        raise InputError(f"Every case of the shift {name} is in the training cohort.")
    if seen.any():
        notices.add(
            f"{seen.sum()} cases of {name} share an image or a patient with the training or validation cases, "
            "and are left out."
        )
    return shifted.take(~seen)


class Cropped(NamedTuple):
    cases: CheckedCohort
    table: CropTable


class SuiteData(NamedTuple):
    """The training cohort with its partition, and the cohorts to test on."""

    training: Cropped
    part: Partition
    tests: dict[str, Cropped]


def crop_suite(
    suite: Suite,
    cohorts: dict[str, Cohort],
    crops: Sequence[Crop],
    tiling: Tiling,
    scratch: Path,
    skip_bad: bool,
    notices: Notices,
) -> SuiteData:
    checks, table = crop_cohort(cohorts[INTERNAL], crops, tiling, scratch)
    cases = training_cases(cohorts[INTERNAL], checks, suite.train.positive, suite.seed, skip_bad, notices)
    shares = [1 - suite.validation - suite.test, suite.validation, suite.test]
    purpose = "training, validation and test subsets"
    side = split(cases.class_index, cases.group, shares, suite.seed, cases.classes, purpose)
    train, stop, test = (np.flatnonzero(side == number) for number in range(3))
    tests, used, root = {INTERNAL: Cropped(cases.take(test), table)}, cases.take(side < 2), Path(suite.data_root)
    for shift in suite.shifts:
        cohort = cohorts[shift.name]
        checks, own_table = crop_cohort(cohort, crops, tiling, scratch)
        classes = class_names(cohort.cases.label)
        positive = positive_classes(classes, shift.positive)
        shifted = usable_cases(cohort, checks, suite.seed, skip_bad, notices)
        shifted = replace(shifted, outcome={name: name in positive for name in classes})
        same_file = (root / shift.cohort).samefile(root / suite.train.cohort)
        tests[shift.name] = Cropped(_unseen(shifted, shift.name, used, same_file, notices), own_table)
    return SuiteData(Cropped(cases, table), Partition("benchmark", train, stop, stop[:0], test), tests)


@dataclass(frozen=True)
class Outcome:
    """A method's answers on a cohort. `scores` are its OOD scores, higher for stranger cases."""

    cases: Triaged
    classes: np.ndarray
    tier_without_gate: np.ndarray
    scores: Mapping[str, Floats]


def _measures(label: Bools, probability: Floats) -> Floats:
    wrong, entropy = (probability >= 0.5) != label, binary_entropy(probability)
    areas = Ranking.of(label, probability).areas(np.arange(len(label)))
    calibration = ece(label, probability), brier(label, probability)
    fpr, augrc = fpr_at_tpr(label, probability), RiskCoverage.of(wrong, entropy).augrc
    return np.array([1 - wrong.mean(), entropy.mean(), *areas, fpr, *calibration, augrc])


def _share(hits: Bools, patient: Ints) -> Estimate:
    """A bootstrap of no hits, or of all, claims certainty, so those get the exact interval over patients."""
    if hits.all() or not hits.any():
        patients = len(np.unique(patient))
        return Estimate(float(hits.mean()), *exact_interval(patients * int(hits.all()), patients))
    return bootstrap(lambda rows: np.array([hits[rows].mean()]), patient, count=_RESAMPLES)[0]


def _classification(cases: Triaged, tier_without_gate: np.ndarray, subset: str) -> Iterator[Row]:
    estimates = bootstrap(
        lambda rows: _measures(cases.label[rows], cases.probability[rows]), cases.patient, count=_RESAMPLES
    )
    found = dict(zip(_MEASURES, estimates, strict=True)) | {"accuracy": _share(~cases.wrong, cases.patient)}
    if subset != ALL:
        found = {"sensitivity" if cases.label[0] else "specificity": found["accuracy"], "entropy": found["entropy"]}
    wrong_tier = np.where(cases.label, "rule_out", "rule_in")
    found |= {
        "cases": Estimate(len(cases), np.nan, np.nan),
        "reviewed": _share(cases.tier == "review", cases.patient),
        "wrong_unreviewed": _share(cases.tier == wrong_tier, cases.patient),
        "wrong_unreviewed_count": Estimate(int(np.sum(cases.tier == wrong_tier)), np.nan, np.nan),
        "wrong_unreviewed_without_gate": _share(tier_without_gate == wrong_tier, cases.patient),
    }
    return ((subset, metric, estimate) for metric, estimate in found.items())


def _separation(strange: Bools, score: Floats, patient: Ints) -> list[Estimate]:
    ranking = Ranking.of(strange, score)
    return bootstrap(
        lambda rows: np.append(ranking.areas(rows), fpr_at_tpr(strange[rows], score[rows])), patient, count=_RESAMPLES
    )


def _detection(shifted: Outcome, chosen: Bools, internal: Outcome, subset: str) -> Iterator[Row]:
    """Telling the shifted cases, as positives, from the internal test's by each score."""
    strange = np.repeat([False, True], [len(internal.cases), chosen.sum()])
    patient = np.append(internal.cases.patient, shifted.cases.patient[chosen] + internal.cases.patient.max() + 1)
    for name, own in shifted.scores.items():
        estimates = _separation(strange, np.append(internal.scores[name], own[chosen]), patient)
        for metric, estimate in zip(("auroc", "aupr", "fpr"), estimates, strict=True):
            yield subset, f"ood_{metric}_{name}", estimate


def shift_rows(outcome: Outcome, internal: Outcome) -> Iterator[Row]:
    subsets = {str(name): outcome.classes == name for name in np.unique(outcome.classes)}
    for subset, chosen in [(ALL, np.full(len(outcome.cases), True)), *subsets.items()]:
        yield from _classification(outcome.cases[chosen], outcome.tier_without_gate[chosen], subset)
        if outcome is not internal:
            yield from _detection(outcome, chosen, internal, subset)


def few_shot_rows(tasks: Sequence[tuple[Ints, Floats]], binary: bool) -> Iterator[Row]:
    """Means over tasks, each given as its queries' true places and probabilities. Intervals resample the tasks.

    Tasks that do not set positives against negatives have accuracy and entropy only.
    """
    if binary:
        values = np.array([_measures(answers == 1, probability[:, 1]) for answers, probability in tasks])
    else:
        values = np.array([[np.mean(p.argmax(axis=1) == answers), entr(p).sum(axis=1).mean()] for answers, p in tasks])
    estimates = bootstrap(
        lambda rows: divide(values[rows].sum(axis=0), len(rows)), np.arange(len(tasks)), count=_RESAMPLES
    )
    return ((ALL, metric, estimate) for metric, estimate in zip(_MEASURES, estimates, strict=False))


class Measure(Interval):
    """A row of `results.csv`."""

    method: str
    cohort: str
    subset: str
    metric: str


class SuiteCohort(Record):
    name: str
    purpose: str
    positive: list[str]
    classes: list[ClassCount]


class Benchmark(Record):
    cases: int
    suite: str
    cohorts: list[SuiteCohort]
    methods: dict[str, dict[str, Any]]
    policies: dict[str, Policy]
    results: list[Measure]
    left_out: list[Problem]


def benchmark_verdicts(found: Benchmark) -> list[Verdict]:
    values = {(row.method, row.cohort, row.metric): row.value or 0 for row in found.results if row.subset == ALL}
    shifts, verdicts = [cohort.name for cohort in found.cohorts if cohort.purpose.endswith("shift")], []
    for method in (method for method in found.methods if method != FEW_SHOT):
        sizes = {shift: values[method, shift, "cases"] for shift in shifts}
        reviewed, wrong, ungated = (
            sum(values[method, shift, metric] * size for shift, size in sizes.items())
            for metric in ("reviewed", "wrong_unreviewed", "wrong_unreviewed_without_gate")
        )
        cases = sum(sizes.values())
        text = (
            f"{method}: {wrong:.0f} wrong answers pass unreviewed among {cases:.0f} shifted cases, with "
            f"{share(reviewed / cases, 0)} sent to review. Without the familiarity gate, {ungated:.0f} would."
        )
        verdicts.append(Verdict("info", text))
    if (colour := values.get((MEAN_COLOUR, INTERNAL, "auroc"), 0)) >= _COLOUR_SUFFICES:
        text = (
            f"Mean colour alone gives an internal AUROC of {number(colour)}, so a high internal score proves "
            "little here."
        )
        verdicts.append(Verdict("too_few", text))
    return verdicts
