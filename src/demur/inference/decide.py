"""From pooled logits to the rows of `predictions.csv`. Every command's answers come through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.schema.model import ModelCard, Scaling, SiteMap
from demur.schema.policy import Policy
from demur.stats.arrays import Floats, divide
from demur.stats.calibration import calibrate, positive_share
from demur.stats.policy import assign
from demur.stats.site import apply_site_map
from demur.stats.uncertainty import Ensemble


@dataclass(frozen=True)
class Decider:
    """The statistics of a model, or of one fold. `cutoff` is None when the familiarity gate is off."""

    classes: Sequence[str]
    positive: Sequence[str]
    scalings: Sequence[Scaling]
    cutoff: float | None
    policy: Policy
    site_map: SiteMap | None = None

    @classmethod
    def of(cls, card: ModelCard) -> "Decider":
        scalings = [member.calibration for member in card.members]
        cutoff = card.gate.cutoff if card.gate.enabled else None
        return cls(card.classes, card.positive, scalings, cutoff, card.policy, card.site_map)

    def _class_probabilities(self, calibrated: Floats, before: Floats, after: Floats) -> Floats:
        """The ensemble's mean, with the positive classes together rescaled to the final probability."""
        is_positive = np.isin(self.classes, self.positive)
        scale = np.where(is_positive, divide(after, before)[:, None], divide(1 - after, 1 - before)[:, None])
        return np.asarray(calibrated.mean(axis=1) * np.nan_to_num(scale, nan=1.0))

    def columns(
        self, logits: Floats, unfamiliarity: Floats, unscored: Sequence[str] | None = None
    ) -> dict[str, NDArray[Any]]:
        """`unscored` gives `blank` or `unreadable` for cases whose logits are NaN, and is empty for the rest."""
        calibrated = calibrate(logits, self.scalings)
        members = positive_share(calibrated, [self.classes.index(name) for name in self.positive])
        ensemble = Ensemble.of(members)
        probability = apply_site_map(self.site_map, ensemble.probability)
        unfamiliar = unfamiliarity > (np.inf if self.cutoff is None else self.cutoff)
        tier, reason = assign(self.policy, probability, ensemble.mutual_information, unfamiliar)
        by_class = self._class_probabilities(calibrated, ensemble.probability, probability)
        predicted = np.array(self.classes, dtype=object)[by_class.argmax(axis=1)]
        for row in np.flatnonzero(~np.isfinite(probability + unfamiliarity)).tolist():
            tier[row], reason[row], predicted[row] = ("review", (unscored and unscored[row]) or "unreadable", "")
        columns: dict[str, NDArray[Any]] = {
            "probability": probability,
            "predicted_class": predicted,
            "mutual_information": ensemble.mutual_information,
            "variance": ensemble.variance,
            "entropy": ensemble.entropy,
            "unfamiliarity": unfamiliarity,
            "tier": tier,
            "reason": reason,
        }
        columns |= {f"member_{number}": column for number, column in enumerate(members.T, 1)}
        if len(self.classes) > 2:
            columns |= {f"probability_{name}": column for name, column in zip(self.classes, by_class.T, strict=True)}
        return columns

    def answers(self, logits: Floats, unfamiliarity: Floats) -> pd.DataFrame:
        return pd.DataFrame(self.columns(logits, unfamiliarity))


def prediction_table(
    cases: pd.DataFrame, outcome: dict[str, bool], answers: pd.DataFrame, many_classes: bool
) -> pd.DataFrame:
    """Put each case's id, image, label, patient and any fold before its answers. Unknown labels are empty."""
    cases = cases.reset_index(drop=True)
    front = cases[["id", "image"]].assign(label=cases.label.map(outcome).astype("Int64"), patient=cases.patient)
    if "fold" in cases:
        front["fold"] = cases.fold
    table = pd.concat([front, answers.reset_index(drop=True)], axis=1)
    if many_classes:
        table["class"] = cases.label
    return table
