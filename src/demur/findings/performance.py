"""Discrimination, calibration and risk-coverage of labelled predictions."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from demur.findings.cases import Finding, Triaged, proportion
from demur.stats import metrics
from demur.stats.arrays import Floats, Ints
from demur.stats.bootstrap import Estimate, bootstrap, resample_count
from demur.stats.discrimination import confusion
from demur.stats.reliability import ECE_VARIANT, ece_floor
from demur.stats.selective import RiskCoverage
from demur.stats.uncertainty import binary_entropy, msp_uncertainty

_NAMES = (
    "auroc",
    "average_precision",
    "ece",
    "brier",
    "calibration_slope",
    "calibration_intercept",
    "observed_expected",
)
_CALIBRATION_BANDS = {
    # (perfect, an estimate that is close enough, an interval that is narrow enough)
    "calibration_slope": (1.0, (0.8, 1.25), (2 / 3, 1.5)),
    "calibration_intercept": (0.0, (-0.25, 0.25), (-0.5, 0.5)),
}
_AREA_DRAWS = 2_000_000


def calibration_verdict(estimates: Mapping[str, Estimate]) -> str:
    """`fails` takes a fault that is both clear and large, and `holds` intervals that leave no room for one."""
    settled = []
    for name, (perfect, close, narrow) in _CALIBRATION_BANDS.items():
        value, low, high = estimates[name]
        if (low > perfect or high < perfect) and not close[0] <= value <= close[1]:
            return "fails"
        settled.append(narrow[0] <= low and high <= narrow[1])
    return "holds" if all(settled) else "too_few"


def _why_undefined(cases: Triaged, estimates: Mapping[str, Estimate]) -> list[str]:
    if not len(cases):
        return ["No case has a score, so no metric is defined."]
    reasons = []
    if len(np.unique(cases.label)) == 1:
        side = "positive" if cases.label[0] else "negative"
        reasons.append(
            f"Every case is {side}. AUROC, average precision and the calibration slope and intercept need both classes."
        )
    elif np.isnan(estimates["calibration_slope"].value):
        reasons.append("The classes' probabilities do not overlap, or do not vary, so no calibration slope exists.")
    if any(np.isfinite(value) and np.isnan(low) for value, low, _ in estimates.values()):
        reasons.append(
            "An interval is left out where there are under ten patients, or too few of one class to resample."
        )
    return reasons


def headline(cases: Triaged) -> Finding:
    """The metrics of the cases that have a score."""
    cases = cases.scored
    estimates = dict.fromkeys(_NAMES, Estimate(np.nan, np.nan, np.nan))
    if len(cases):
        estimates |= metrics.discrimination(cases.label, cases.probability, cases.patient)
        estimates |= metrics.calibration(cases.label, cases.probability, cases.patient)
    prevalence = cases.label.mean() if len(cases) else np.nan
    return {
        "metrics": estimates,
        "calibration": {
            "verdict": calibration_verdict(estimates),
            "ece_variant": ECE_VARIANT,
            "ece_floor": ece_floor(cases.probability) if len(cases) else np.nan,
            "brier_of_prevalence": prevalence * (1 - prevalence),
        },
        "scored_cases": len(cases),
        "resamples": resample_count(len(cases)),
        "undefined": _why_undefined(cases, estimates),
    }


def at_half(cases: Triaged, seed: int) -> Finding:
    """The confusion matrix at 0.5: for every case, and with exact intervals for one case per patient."""
    cases, units = cases.scored, cases.scored.units(seed)
    tp, fn, tn, fp = (confusion(units.label, units.probability >= 0.5)[cell] for cell in ("tp", "fn", "tn", "fp"))
    counts = {
        "accuracy": (tp + tn, len(units)),
        "sensitivity": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "ppv": (tp, tp + fp),
        "npv": (tn, tn + fn),
    }
    by_patient = {name: proportion(*pair) for name, pair in counts.items()}
    return {"by_case": confusion(cases.label, cases.probability >= 0.5), "by_patient": by_patient}


def uncertainty_scores(cases: Triaged) -> dict[str, Floats]:
    """Disagreement is left out where there is only one member."""
    scores = {"msp": msp_uncertainty(cases.probability), "entropy": binary_entropy(cases.probability)}
    if np.isfinite(cases.variance).all() and cases.variance.any():
        scores |= {"mutual_information": cases.mutual_information, "variance": cases.variance}
    return scores | {"random": np.zeros(len(cases))}


def selective(cases: Triaged) -> Finding:
    """AURC and AUGRC of each uncertainty score. Cohorts of over 10,000 cases get no intervals."""
    cases = cases.scored
    found = {}
    for name, score in uncertainty_scores(cases).items() if len(cases) else ():

        def areas(rows: np.ndarray, score: Floats = score, wrong: np.ndarray = cases.wrong) -> Floats:
            curve = RiskCoverage.of(wrong[rows], score[rows])
            return np.array([curve.aurc, curve.augrc])

        count = min(_AREA_DRAWS // len(cases), 1000)
        if count >= 200:
            estimates = bootstrap(areas, cases.patient, count=count)
        else:
            estimates = [Estimate(area, np.nan, np.nan) for area in areas(np.arange(len(cases)))]
        found[name] = dict(zip(("aurc", "augrc"), estimates, strict=True))
    return found


def counts(cases: Triaged) -> Finding:
    return {
        "cases": len(cases),
        "patients": len(np.unique(cases.patient)),
        "positives": int(cases.label.sum()),
        "prevalence": float(cases.label.mean()),
    }


def performance(cases: Triaged, seed: int) -> Finding:
    return counts(cases) | headline(cases) | {"at_half": at_half(cases, seed), "selective": selective(cases)}


def class_table(names: Sequence[str], patient: Ints) -> list[Finding]:
    """Cases and patients of each class. `names` has each case's class."""
    cases = pd.DataFrame({"name": names, "patient": patient}).groupby("name").patient
    return [{"class": name, "cases": len(own), "patients": own.nunique()} for name, own in cases]
