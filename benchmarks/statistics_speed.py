"""`assess`: its bootstrap against SciPy's, its time as tables grow, and its rule-in tier against MAPIE's.

python benchmarks/statistics_speed.py RUN/predictions.csv
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Run, check, demur, finish, seconds
from mapie.risk_control import BinaryClassificationController
from scipy import special, stats
from sklearn.metrics import average_precision_score, roc_auc_score

from demur.data.policy import RuleIn
from demur.stats.certify import choose_tier
from demur.stats.metrics import discrimination

RNG = np.random.default_rng(0)


def synthetic(cases: int) -> tuple[np.ndarray, np.ndarray]:
    probability = special.expit(RNG.normal(0, 2.5, cases))
    return RNG.random(cases) < probability, probability


def bootstrap_speed() -> None:
    label, score = synthetic(5000)
    ours = seconds(lambda: discrimination(label, score, np.arange(len(label))))
    start = time.perf_counter()
    for metric in (roc_auc_score, average_precision_score):
        stats.bootstrap((label, score), metric, paired=True, vectorized=False, n_resamples=2000, method="percentile")
    check("2,000 resamples of AUROC and AP on 5,000 synthetic cases, s", ours)
    check("  times faster than SciPy over scikit-learn", (time.perf_counter() - start) / ours, at_least=15)


def assessed(rows: int, scratch: Path) -> Run:
    """A synthetic table, with two columns that split it into 11 subgroups."""
    label, score = synthetic(rows)
    table = pd.DataFrame({"label": label.astype(int), "probability": score, "patient": np.arange(rows) * 9 // 10})
    table["scanner"], table["sex"] = RNG.choice(list("ABCDEFGHI"), rows), RNG.choice(["F", "M"], rows)
    table.to_csv(file := scratch / f"{rows}.csv", index=False)
    return demur("assess", file, "--by", "scanner", "--by", "sex", "--out", scratch / str(rows))


def growth(scratch: Path) -> None:
    small, middle, large = (assessed(rows, scratch) for rows in (400, 20_000, 200_000))
    check("400 synthetic rows in 11 subgroups, s", small.seconds, at_most=10)
    check("20,000 rows, s", middle.seconds)
    check("200,000 rows, s", large.seconds)
    check("  times 20,000", large.seconds / middle.seconds, at_most=10)
    check("  private memory, GiB", large.peak_gib, at_most=2)


def mapie_threshold(label: np.ndarray, score: np.ndarray) -> float | None:
    controller = BinaryClassificationController(
        lambda scores: np.column_stack([1 - scores, scores]), "precision", 0.95, confidence_level=0.95
    )
    with warnings.catch_warnings(action="ignore"):
        controller.calibrate(score, label.astype(int))
    return controller.best_predict_param


def against_mapie(predictions: Path) -> None:
    """Both get the same resampled cohorts, for 95% PPV at 95% confidence. A closed tier counts as empty."""
    table = pd.read_csv(predictions)
    label, score = table.label.to_numpy(bool), table.probability.to_numpy()
    for size in (1000, 4000):
        shares = []
        for _ in range(100):
            rows = RNG.integers(len(label), size=size)
            cohort = label[rows], score[rows]
            thresholds = choose_tier(*cohort, RuleIn(metric="ppv")).threshold, mapie_threshold(*cohort)
            shares.append([0 if threshold is None else np.mean(score >= threshold) for threshold in thresholds])
        ours, theirs = np.mean(shares, axis=0)
        check(f"Share ruled in at {size} cases, MAPIE", theirs)
        check("  ours", ours, at_least=round(theirs, 4))


if __name__ == "__main__":
    bootstrap_speed()
    against_mapie(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as temporary:
        growth(Path(temporary))
    finish()
