"""Can something that is not the disease tell the classes apart?"""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from pydantic import Field
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from demur.data.patients import Numbers, assign_parts
from demur.data.performance import Interval, Record
from demur.report.findings.breakdown import as_numbers, column
from demur.stats.arrays import Bools, Floats
from demur.stats.bootstrap import bootstrap
from demur.stats.discrimination import Ranking
from demur.studies.audit.survey import Survey

SUSPICIOUS_AUROC = 0.7
_FOLDS = 5
_BINS = 8
_MAX_CLASSES = 10


class Shortcut(Record):
    probe: str
    target: str = Field(serialization_alias="class")
    auroc: Interval
    suspicious: bool


def _probes(survey: Survey, kept: Bools) -> Iterator[tuple[str, Floats | list[str]]]:
    checks = [min(survey.cases.checks[case].views, key=lambda view: view.content) for case in np.flatnonzero(kept)]
    yield "image size", np.log([view.size for view in checks])
    if survey.cohort.boxed:
        sides = np.log([(view.box.width, view.box.height) for view in checks if view.box])
        yield "box size and shape", np.column_stack([sides, sides[:, 1] - sides[:, 0]])
    yield "mean colour", survey.colour[kept]
    extra = survey.cohort.extra[kept]
    for name in extra:
        cells = column(extra, name, "column")
        numbers = as_numbers(cells)
        yield f"column {name}", cells if numbers is None else numbers[:, None]


def _design(values: Floats | list[str]) -> sparse.csr_array:
    """Categories one-hot; numbers both as they are and in bins, so a relation need not be a straight line."""
    if isinstance(values, list):
        return sparse.csr_array(OneHotEncoder().fit_transform(np.array(values, dtype=object)[:, None]))
    bins = (pd.DataFrame(values).rank(pct=True).fillna(-1) * _BINS).to_numpy().astype(int)
    with warnings.catch_warnings(action="ignore"):  # A column may be wholly empty.
        scaled = np.nan_to_num(StandardScaler().fit_transform(values))
    return sparse.csr_array(sparse.hstack([scaled, OneHotEncoder().fit_transform(bins)]))


def _out_of_fold(design: sparse.csr_array, label: Bools, fold: Numbers) -> Floats:
    """Balanced weights keep each fold's prevalence out of its scores, which would bias the pooled AUROC."""
    score = np.zeros(len(label))
    for number in np.unique(fold):
        train, test = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        if 0 < label[train].sum() < len(train):
            model = LogisticRegression(max_iter=1000, class_weight="balanced").fit(design[train], label[train])
            score[test] = model.decision_function(design[test]).round(3)
    return score


def shortcuts(survey: Survey, kept: Bools, group: Numbers, positive: Sequence[str], seed: int) -> list[Shortcut]:
    """Each probe's cross-validated AUROC. With no positive class, it is that of the class it picks out best."""
    labels, group = survey.cohort.cases.label[kept], group[kept]
    common = sorted(labels.value_counts().index[:_MAX_CLASSES])
    if len(common) < 2:
        return []
    targets = {", ".join(positive): positive} if positive else {name: [name] for name in common[len(common) == 2 :]}
    fold, found = assign_parts(pd.factorize(labels)[0], group, [1 / _FOLDS] * _FOLDS, seed), []
    for probe, values in _probes(survey, kept):
        design, results = _design(values), []
        for target, names in targets.items():
            label = labels.isin(names).to_numpy()
            results.append(
                (bootstrap(Ranking.of(label, _out_of_fold(design, label, fold)).areas, group, count=500)[0], target)
            )
        auroc, target = max(results)
        suspicious = auroc.value >= SUSPICIOUS_AUROC and auroc.low > 0.5
        found.append(Shortcut(probe=probe, target=target, auroc=Interval.of_estimate(auroc), suspicious=suspicious))
    return found
