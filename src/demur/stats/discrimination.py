"""How well a score ranks positives above negatives. Tied scores share one step of each curve."""

from dataclasses import dataclass

import numpy as np

from demur.stats.arrays import Bools, Floats, Ints, divide


@dataclass(frozen=True)
class Ranking:
    """Cases sorted once, so that any resample's AUROC and AP need only its counts.

    Negatives between two neighbouring positive scores are interchangeable, so every case falls in
    one of three cells for each distinct positive score: negatives above it (and below the one
    before), negatives tied with it, and the positives that have it.
    """

    cell: Ints
    steps: int

    @classmethod
    def of(cls, label: Bools, score: Floats) -> "Ranking":
        levels = np.unique(-score[label])
        step = np.searchsorted(levels, -score)
        tied = np.append(levels, np.nan)[step] == -score
        steps = len(levels) + 1
        return cls(np.where(label, 2, tied.astype(int)) * steps + step, steps)

    def areas(self, rows: Ints) -> Floats:
        """AUROC and average precision of the cases `rows`, which may repeat. NaN without both classes."""
        counts = np.bincount(self.cell.take(rows), minlength=3 * self.steps).astype(float)
        above, tied, positives = counts.reshape(3, self.steps)
        false, true = (above + tied).cumsum(), positives.cumsum()
        if not false[-1] or not true[-1]:
            return np.full(2, np.nan)
        discordant = (positives * (false - tied / 2)).sum()
        precise = (positives * true / np.maximum(true + false, 1)).sum()
        return np.array([1 - discordant / (true[-1] * false[-1]), precise / true[-1]])


def auroc(label: Bools, score: Floats) -> float:
    return float(Ranking.of(label, score).areas(np.arange(len(label)))[0])


@dataclass(frozen=True)
class Curve:
    """Counts of cases at or above each distinct score, from the highest score down."""

    threshold: Floats
    true: Ints
    false: Ints

    @classmethod
    def of(cls, label: Bools, score: Floats) -> "Curve":
        negated, step = np.unique(-score, return_inverse=True)
        true, false = (np.bincount(step[side], minlength=len(negated)).cumsum() for side in (label, ~label))
        return cls(-negated, true, false)

    @property
    def sensitivity(self) -> Floats:
        return divide(self.true, self.true[-1])

    @property
    def false_positive_rate(self) -> Floats:
        return divide(self.false, self.false[-1])

    @property
    def precision(self) -> Floats:
        return divide(self.true, self.true + self.false)


def youden_threshold(label: Bools, score: Floats) -> float:
    """The `score >= t` rule with the largest sensitivity + specificity."""
    curve = Curve.of(label, score)
    return float(curve.threshold[np.argmax(curve.sensitivity - curve.false_positive_rate)])


def fpr_at_tpr(label: Bools, score: Floats, tpr: float = 0.95) -> float:
    """The false-positive rate at the first threshold that finds at least `tpr` of the positives."""
    if label.all() or not label.any():
        return float("nan")
    positives = np.sort(score[label])[::-1]
    threshold = positives[int(np.ceil(tpr * len(positives) - 1e-9)) - 1]
    return float(np.mean(score[~label] >= threshold))


def confusion(label: Bools, called: Bools) -> dict[str, float]:
    """The two-by-two table and its rates. A rate with nothing in its denominator is NaN."""
    tp, fn = int(np.sum(label & called)), int(np.sum(label & ~called))
    fp, tn = int(np.sum(~label & called)), int(np.sum(~label & ~called))
    spread = (float(tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)) ** 0.5
    rates = {
        "accuracy": (tp + tn, len(label)),
        "sensitivity": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "ppv": (tp, tp + fp),
        "npv": (tn, tn + fn),
        "mcc": (tp * tn - fp * fn, spread),
    }
    return {"tp": tp, "fn": fn, "tn": tn, "fp": fp} | {name: float(divide(*r)) for name, r in rates.items()}


def net_benefit(label: Bools, probability: Floats, thresholds: Floats) -> tuple[Floats, Floats]:
    """The decision curve: net benefit of acting on `probability >= t`, and of acting on every case."""
    true, false = (side.sum() - np.searchsorted(np.sort(probability[side]), thresholds) for side in (label, ~label))
    odds = thresholds / (1 - thresholds)
    return (true - false * odds) / len(label), label.mean() - (1 - label.mean()) * odds
