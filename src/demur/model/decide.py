"""From scored cases to probabilities and tiers. Every command's answers come through here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from demur.data.boxes import Box
from demur.data.case import View
from demur.data.covariates import Covariates
from demur.data.policy import Policy, Scaling, SiteMap
from demur.model.aggregators import AGGREGATORS, Aggregate, lesion_means
from demur.model.card import JOINED, Boxes, Certificate, ModelCard, Scope
from demur.model.scoring import ScoredCase
from demur.stats.arrays import Bools, Floats, PerCase, Words, divide
from demur.stats.calibration import apply_site_map, calibrate, positive_share
from demur.stats.drift import Batch
from demur.stats.familiarity import NO_LESION_LEEWAY, Familiarity
from demur.stats.policy import assign
from demur.stats.uncertainty import Ensemble

_BEFORE_THE_GATE = ("unreadable", "blank", "wrong_exam", "doppler", "no_certificate")
_NOTHING_FOUND = -9.0
"""The log odds, before calibration, of an exam in which no lesion is found. It is a lowest rank, not an estimate."""


class Region(NamedTuple):
    """Where a case was scored. `lesions` has each lesion's region, logits and unfamiliarity.

    An image lists them if it has several, and a case that was joined lists all that it has.
    """

    source: Boxes
    box: Box | None = None
    frame: int | None = None
    confidence: float = np.nan
    lesions: Sequence[tuple["Region", Floats, float]] = ()
    size_mm: float = np.nan
    """The lesion's longest side, in whichever view shows it largest."""
    view: View | None = None
    tiles: tuple[int, ...] = (0, 0, 0)
    """How many of a slide's are scored, blurred and marked with pen."""
    nothing_found: bool = False
    """Its frames show no lesion, so the case has the lowest rank in place of a probability."""

    @property
    def image(self) -> str:
        """The file, as the user wrote it, if it is part of an exam."""
        if not (self.view and self.view.part):
            return ""
        return self.view.part.image[: self.view.part.image.rfind("/") + 1] + self.view.path.name

    def placed(self, view: View) -> View:
        """An exam's deciding view, or else the case's first `view` with the box that was found for it, if one was."""
        if self.view and self.view.part:
            return self.view
        return replace(view, box=self.box, frame=self.frame) if self.source == "found" else view


@dataclass(frozen=True)
class Measured(PerCase):
    """Each case once its instances are aggregated, before any calibration or threshold."""

    logits: Floats
    """`(cases, members, classes)`, and NaN for a case that could not be scored."""
    unfamiliarity: Floats
    withheld: Words
    """Why a case can get no tier however familiar it is, or an empty string."""
    region: Words

    @classmethod
    def of(cls, logits: Floats, unfamiliarity: Floats) -> "Measured":
        """Cases that nothing but the gate stops."""
        return cls(logits, unfamiliarity, np.full(len(logits), "", dtype=object), np.full(len(logits), None))

    @property
    def scored(self) -> Bools:
        return np.asarray(np.isfinite(self.logits.sum(axis=(1, 2))))

    @property
    def size_mm(self) -> Floats:
        """Of each case's deciding lesion, and NaN where that is unknown."""
        return np.array([np.nan if own is None else own.size_mm for own in self.region])

    @property
    def nothing_found(self) -> Bools:
        return np.array([own is not None and own.nothing_found for own in self.region], dtype=bool)

    def stopped_by(self, cutoff: float | None) -> Words:
        """The first reason that sends each case to review whatever its probability, or an empty string."""
        leeway = np.where(self.withheld == "no_lesion_found", NO_LESION_LEEWAY, 1)
        unfamiliar = (self.unfamiliarity > leeway * (np.inf if cutoff is None else cutoff)) & ~self.before_the_gate
        return np.where(unfamiliar, "unfamiliar", self.withheld)

    @property
    def before_the_gate(self) -> Bools:
        return np.isin(self.withheld, _BEFORE_THE_GATE)


@dataclass(frozen=True)
class Decisions(PerCase):
    """The members' figures are from before any site map. Unscored cases carry NaN."""

    probability: Floats
    by_class: Floats
    predicted_class: Words
    members: Floats
    mutual_information: Floats
    variance: Floats
    entropy: Floats
    unfamiliarity: Floats
    stopped_by: Words
    tier: Words
    reason: Words
    region: Words
    size_mm: Floats
    nothing_found: Bools
    lesions: Words
    """Where a case has several: each one's box and own answer, as JSON."""

    @property
    def batch(self) -> Batch:
        """What the tests for drift compare."""
        return Batch(self.unfamiliarity, self.probability, self.tier, self.stopped_by != "")


def lesion_distances(cases: Sequence[ScoredCase], familiarity: Familiarity) -> list[Floats]:
    """The unfamiliarity of each lesion of each case."""
    distances = familiarity.distance(np.concatenate([case.embeddings for case in cases]))
    of_cases = np.split(distances, np.cumsum([len(case.embeddings) for case in cases])[:-1])
    return [np.maximum(own, case.background) for own, case in zip(of_cases, cases, strict=True)]


def with_doubt(logits: Floats, confidence: Floats, fallback: Sequence[float] | Floats) -> Floats:
    """A found box may not be the lesion. Its logits count as far as it is believed, and `fallback` fills the rest."""
    return np.asarray(confidence * logits + (1 - confidence) * np.asarray(fallback))


def _region(case: ScoredCase, place: int) -> Region:
    instance = case.instances[place]
    view, confidence = instance.view, instance.confidence if case.boxes == "found" else np.nan
    tiles = tuple(map(sum, zip((0, 0, 0), *(own.tiles for own in case.check.views), strict=True)))
    if case.no_lesion or not (view and instance.check):
        return Region("none", confidence=confidence, tiles=tiles, nothing_found=case.nothing_found)
    of_lesion = (own.check for own in case.instances if own.lesion == instance.lesion)
    size = max((own.size_mm for own in of_lesion if own and own.size_mm), default=np.nan)
    if case.boxes == "found":
        return Region("found", view.box, view.frame, confidence, size_mm=size, view=view)
    box = instance.check.box if view.box else None
    return Region("given" if box else "none", box, size_mm=size, view=view, tiles=tiles)


@dataclass(frozen=True)
class Calibration:
    """What turns the instances of a scope's cases into each member's probability. `positive` are class numbers."""

    scope: Scope
    positive: Sequence[int]
    scalings: Sequence[Scaling]
    fallback: Sequence[float] | None
    covariates: Covariates | None = None

    def members(self, logits: Floats) -> Floats:
        """`(cases, members)`: each member's probability of the positive classes."""
        return positive_share(calibrate(logits, self.scalings), self.positive)

    def _risk(self, logits: Floats) -> Floats:
        return np.asarray(self.members(logits).mean(axis=1))

    def _instance_logits(self, case: ScoredCase) -> Floats:
        logits = np.array([own.logits for own in case.instances], dtype=float)
        if self.fallback is not None:
            confidence = np.array([own.confidence for own in case.instances])
            logits = with_doubt(logits, confidence[:, None, None], self.fallback)
        return logits + self.covariates.offset(case.values) if self.covariates else logits

    def _aggregate(self, case: ScoredCase) -> Aggregate:
        logits = self._instance_logits(case)
        if case.nothing_found:
            is_positive = np.isin(np.arange(logits.shape[2]), self.positive)
            return Aggregate(np.broadcast_to((is_positive - 0.5) * _NOTHING_FOUND, logits.shape[1:]), 0)
        if not np.isfinite(logits).all():
            return Aggregate(np.full(logits.shape[1:], np.nan), 0)
        lesion = np.array([own.lesion for own in case.instances])
        confidence = np.array([own.confidence for own in case.instances])
        return AGGREGATORS[self.scope.aggregator](logits, lesion, confidence, self._risk)

    def _where(self, case: ScoredCase, deciding: int, distances: Floats) -> Region:
        region = _region(case, deciding)
        if not (len(distances) > 1 or case.parts) or not np.isfinite(logits := self._instance_logits(case)).all():
            return region
        lesion = np.array([own.lesion for own in case.instances])
        regions = (_region(case, int(first)) for first in np.unique(lesion, return_index=True)[1])
        return region._replace(lesions=list(zip(regions, lesion_means(logits, lesion), distances, strict=True)))

    def _contradicted(self, exam: ScoredCase, logits: Floats) -> str:
        """Why a frame was set aside, if it shows a lesion that leans positive while the exam leans negative."""
        frames = (frame for part in exam.parts for frame in part.parts or [part])
        aside = [frame for frame in frames if frame.objection and not (frame.no_lesion or frame.check.status)]
        if not aside or self._risk(logits[None])[0] >= 0.5:
            return ""
        risks = (self._risk(np.stack([own.logits for own in frame.instances])).max() for frame in aside)
        return min((frame.objection for frame, risk in zip(aside, risks, strict=True) if risk >= 0.5), default="")

    def _withheld(self, case: ScoredCase, logits: Floats, unfamiliarity: float) -> str:
        if reason := case.check.status or case.objection:
            return reason
        if case.no_lesion == "no_box" or not np.isfinite(logits.sum() + unfamiliarity):
            return case.no_lesion or "unreadable"
        if case.kind != (self.scope.unit, self.scope.boxes):
            return "no_certificate"
        if self.covariates and (reason := self.covariates.objection(case.values)):
            return reason
        # An exam's certificate counts the cancers in which nothing was found, and an image's does not.
        return self._contradicted(case, logits) if case.parts else case.no_lesion

    def logits(self, cases: Sequence[ScoredCase]) -> Floats:
        """`(cases, members, classes)`: each case's aggregate."""
        return np.array([self._aggregate(case).logits for case in cases])

    def measure(self, cases: Sequence[ScoredCase], distances: Sequence[Floats]) -> Measured:
        """`distances` are as `lesion_distances` gives them. One unfamiliar lesion makes its case unfamiliar."""
        logits, regions = np.empty((len(cases), *cases[0].instances[0].logits.shape)), np.empty(len(cases), object)
        for row, (case, own) in enumerate(zip(cases, distances, strict=True)):
            logits[row], deciding = self._aggregate(case)
            regions[row] = self._where(case, deciding, own)
        unfamiliarity = np.array([own.max() for own in distances])
        withheld = map(self._withheld, cases, logits, unfamiliarity)
        return Measured(logits, unfamiliarity, np.array(list(withheld), dtype=object), regions)


@dataclass(frozen=True)
class Decider:
    """A certificate at work, or a fold's statistics. `cutoff` is None when the familiarity gate is off."""

    classes: Sequence[str]
    calibration: Calibration
    cutoff: float | None
    policy: Policy
    site_map: SiteMap | None = None
    in_force: bool = True
    tiles: tuple[int, int] | None = None

    @classmethod
    def of(cls, card: ModelCard, certificate: Certificate) -> "Decider":
        fitted = certificate.calibrations, certificate.fallback, certificate.covariates
        calibration = Calibration(certificate.scope, card.positive_indices, *fitted)
        gate, in_force = certificate.gate.limit, certificate.in_force
        return cls(
            card.classes, calibration, gate, certificate.policy, certificate.site_map, in_force, certificate.gate.tiles
        )

    def decide(self, cases: Measured) -> Decisions:
        if not self.in_force:
            has_a_reason = cases.before_the_gate | (cases.withheld == "no_box")
            cases = replace(cases, withheld=np.where(has_a_reason, cases.withheld, "no_certificate"))
        calibrated = calibrate(cases.logits, self.calibration.scalings)
        members = positive_share(calibrated, self.calibration.positive)
        ensemble = Ensemble.of(members)
        probability = apply_site_map(self.site_map, ensemble.probability)
        by_class = self._class_probabilities(calibrated, ensemble.probability, probability)
        predicted = np.array(self.classes, dtype=object)[by_class.argmax(axis=1)]
        predicted[np.isnan(probability)] = ""
        stopped_by = cases.stopped_by(self.cutoff)
        if self.tiles:
            fits = [not own or self.tiles[0] <= own.tiles[0] <= self.tiles[1] for own in cases.region]
            stopped_by = np.where((stopped_by != "") | fits, stopped_by, "no_certificate")
        tier, reason = assign(self.policy, probability, ensemble.mutual_information, stopped_by, cases.size_mm)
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
            region=cases.region,
            size_mm=cases.size_mm,
            nothing_found=cases.nothing_found,
            lesions=np.array(list(map(self._each_lesion, cases.region, cases.withheld)), dtype=object),
        )

    def _class_probabilities(self, calibrated: Floats, before: Floats, after: Floats) -> Floats:
        """The ensemble's mean, with the positive classes together rescaled to the final probability."""
        is_positive = np.isin(np.arange(len(self.classes)), self.calibration.positive)
        scale = np.where(is_positive, divide(after, before)[:, None], divide(1 - after, 1 - before)[:, None])
        return np.asarray(calibrated.mean(axis=1) * np.nan_to_num(scale, nan=1.0))

    def _each_lesion(self, region: Region | None, withheld: str) -> str:
        """The answer that each of a case's lesions would get by itself, as JSON."""
        if region is None or not region.lesions:
            return ""
        regions, logits, distances = zip(*region.lesions, strict=True)
        alone = Measured.of(np.stack(logits), np.array(distances))
        alone.withheld[:], alone.region[:] = withheld, np.fromiter(regions, object)
        each = self.decide(alone)
        listed = [
            _lesion_entry(own) | {"probability": probability, "tier": tier}
            for own, probability, tier in zip(regions, each.probability.tolist(), each.tier, strict=True)
        ]
        if self.calibration.scope.unit in JOINED:  # Its certificate says nothing of any one lesion.
            listed = [{name: value for name, value in own.items() if name != "tier"} for own in listed]
        return json.dumps(listed)


def _lesion_entry(region: Region) -> dict[str, object]:
    confidence, size = (
        round(own, digits) if np.isfinite(own) else None
        for own, digits in ((region.confidence, 3), (region.size_mm, 1))
    )
    image = {"image": region.image} if region.image else {}
    return image | {"box": region.box, "frame": region.frame, "confidence": confidence, "size_mm": size}
