"""From pooled logits to probabilities and tiers. Every command's answers come through here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demur.data.policy import Policy, Scaling, SiteMap
from demur.model.card import ModelCard
from demur.model.decisions import Decisions, FoundLesion, Measured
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
    for_found: "Decider | None" = None
    """It decides the cases that were searched for a lesion."""

    @classmethod
    def of(cls, card: ModelCard) -> "Decider":
        scalings = [member.calibration for member in card.members]
        for_found = cls.of(card.under(card.finder.certificate)) if card.finder else None
        return cls(card.classes, card.positive, scalings, card.gate.limit, card.policy, card.site_map, for_found)

    def _class_probabilities(self, calibrated: Floats, before: Floats, after: Floats) -> Floats:
        """The ensemble's mean, with the positive classes together rescaled to the final probability."""
        is_positive = np.isin(self.classes, self.positive)
        scale = np.where(is_positive, divide(after, before)[:, None], divide(1 - after, 1 - before)[:, None])
        return np.asarray(calibrated.mean(axis=1) * np.nan_to_num(scale, nan=1.0))

    def decide(self, cases: Measured) -> Decisions:
        if self.for_found and (searched := cases.searched).any():
            parts = [self._decide(cases[~searched]), self.for_found.decide(cases[searched])]
            return Decisions.joined(parts)[np.argsort(np.argsort(searched, kind="stable"))]
        decisions = self._decide(cases)
        for case, placement in enumerate(cases.placement):
            if placement and placement.lesions:
                self._decide_each_lesion(placement.lesions, decisions, case)
        return decisions

    def _decide_each_lesion(self, lesions: Sequence[FoundLesion], decisions: Decisions, case: int) -> None:
        """The case has its riskiest lesion's answer, so it is ruled out only if all are.

        The highest of several frames would be ruled in more often than a still, so each frame must agree to that.
        """
        logits, distances = np.stack([own.logits for own in lesions]), np.array([own.unfamiliarity for own in lesions])
        each = self._decide(Measured(logits, distances, np.full(len(lesions), ""), np.full(len(lesions), False)))
        answers = list(zip(lesions, each.probability.tolist(), each.tier, strict=True))
        ruled_in = {own.frame for own, _, tier in answers if tier == "rule_in"}
        if decisions.tier[case] == "rule_in" and ruled_in != {own.frame for own in lesions}:
            decisions.tier[case], decisions.reason[case] = "review", "disagreement"
        decisions.lesions[case] = json.dumps(
            [
                {
                    "box": own.box,
                    "frame": own.frame,
                    "confidence": round(own.confidence, 3),
                    "probability": probability,
                    "tier": tier,
                }
                for own, probability, tier in answers
            ]
        )

    def _decide(self, cases: Measured) -> Decisions:
        calibrated = calibrate(cases.logits, self.scalings)
        members = positive_share(calibrated, [self.classes.index(name) for name in self.positive])
        ensemble = Ensemble.of(members)
        probability = apply_site_map(self.site_map, ensemble.probability)
        by_class = self._class_probabilities(calibrated, ensemble.probability, probability)
        predicted = np.array(self.classes, dtype=object)[by_class.argmax(axis=1)]
        predicted[np.isnan(probability)] = ""
        stopped_by = cases.stopped_by(self.cutoff)
        tier, reason = assign(self.policy, probability, ensemble.mutual_information, stopped_by)
        return Decisions(
            probability=probability,
            by_class=by_class,
            predicted_class=predicted,
            members=members,
            mutual_information=ensemble.mutual_information,
            variance=ensemble.variance,
            entropy=ensemble.entropy,
            unfamiliarity=cases.unfamiliarity,
            stopped_by=stopped_by,
            tier=tier,
            reason=reason,
            placement=cases.placement,
            lesions=np.full(len(cases), "", dtype=object),
        )
