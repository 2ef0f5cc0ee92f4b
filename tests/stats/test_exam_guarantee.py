"""An exam's certificate, by simulation. Synthetic frames go through the real joining, aggregating and certifying.

Each scenario's population is the truth, and sites are drawn from it with replacement. `pytest -s` shows the rates.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from scipy import stats

from demur.data.case import CaseCheck, ViewCheck
from demur.data.policy import PolicySettings, RuleIn, RuleOut, Scaling
from demur.model.aggregators import FOR_EXAMS
from demur.model.card import Scope
from demur.model.decide import Calibration, lesion_distances
from demur.model.exams import joined_case
from demur.model.scoring import Instance, ScoredCase
from demur.stats.familiarity import Familiarity, cutoff
from demur.stats.policy import Scored, fit_policy, tiers_of

pytestmark = pytest.mark.slow

EXAMS, SITES, PATIENTS, WIDTH = 2000, 2000, 400, 24
SETTINGS = PolicySettings(rule_out=RuleOut(target=0.95), rule_in=RuleIn(target=0.95))
FAMILIARITY = Familiarity(np.zeros(WIDTH, np.float32), np.eye(WIDTH, dtype=np.float32) / WIDTH**0.5)
CHECK = CaseCheck((ViewCheck(),))


@dataclass(frozen=True)
class Scenario:
    """Ranges include both ends. A cancer patient's first lesion is the cancer, and the others are benign."""

    frames: tuple[int, int] = (1, 12)
    cancer_frames: tuple[int, int] | None = None
    lesions: int = 1
    missed_lesions: float = 0
    missed_views: float = 0
    invented: float = 0
    cine: bool = False
    """Each lesion shows in a tenth of the frames."""


SCENARIOS = {
    "1 to 40 frames": Scenario(frames=(1, 40)),
    "several lesions": Scenario(frames=(4, 12), lesions=4),
    "more frames for sicker patients": Scenario(frames=(1, 6), cancer_frames=(8, 24), lesions=2),
    "a finder that misses and invents": Scenario(missed_lesions=0.015, missed_views=0.1, invented=0.05, frames=(2, 12)),
    "a cancer in a tenth of a cine": Scenario(frames=(30, 30), lesions=2, invented=0.01, cine=True),
}


def frame(log_odds, embedding, confidence, no_lesion=""):
    instance = Instance(None, np.array([[0, log_odds]]), confidence=confidence)
    return ScoredCase(CHECK, [instance], embedding[None], "found", no_lesion)


def frames_of(scenario, has_cancer, rng):
    count = rng.integers(*(has_cancer and scenario.cancer_frames) or scenario.frames, endpoint=True)
    lesions = rng.integers(1, scenario.lesions, endpoint=True)
    log_odds, looks = rng.normal(-1.7, 1.2, lesions), rng.normal(size=(lesions, WIDTH))
    log_odds[0] += 3.6 * has_cancer
    found = rng.random(lesions) >= scenario.missed_lesions
    shown = np.arange(count) // (count // 10) if scenario.cine else np.arange(count) % lesions
    frames = []
    for lesion, noise, (error, seen, stray, belief) in zip(
        shown, rng.normal(size=(count, WIDTH)), np.c_[rng.normal(size=count), rng.random((count, 3))], strict=True
    ):
        if lesion < lesions and found[lesion] and seen >= scenario.missed_views:
            frames.append(frame(log_odds[lesion] + error, 0.87 * looks[lesion] + 0.5 * noise, 0.7 + 0.3 * belief))
        elif stray < scenario.invented:
            frames.append(frame(1.5 * error, noise, 0.5 + 0.3 * belief))
        else:
            frames.append(frame(error, noise, 0.1, "no_lesion_found"))
    return frames


def as_scored(cases, label, aggregator):
    scope = Scope(unit=cases[0].unit, aggregator=aggregator, boxes="found", arithmetic="fp32")
    calibration = Calibration(scope, [1], [Scaling(scale=[1, 1], bias=[0, 0])], fallback=[0, -1])
    measured = calibration.measure(cases, lesion_distances(cases, FAMILIARITY))
    stopped = measured.stopped_by(cutoff(measured.unfamiliarity, SETTINGS.familiar_share)) != ""
    probability = calibration.members(measured.logits)[:, 0]
    return Scored(label, probability, np.zeros(len(label)), stopped, np.full(len(label), True))


@cache
def population(name):
    scenario, rng = SCENARIOS[name], np.random.default_rng(list(SCENARIOS).index(name))
    label = rng.random(EXAMS) < 0.4
    unit = "cine" if scenario.cine else "exam"
    exams = [joined_case(frames_of(scenario, own, rng), unit, FAMILIARITY) for own in label]
    return exams, as_scored(exams, label, FOR_EXAMS)


def policies(world, sites):
    rng = np.random.default_rng(0)
    return [fit_policy(world[rng.integers(len(world), size=PATIENTS)], SETTINGS, "exact") for _ in range(sites)]


def false_claims(policy, passing):
    """Whether the true sensitivity, and the true specificity, is under its target."""
    tier = tiers_of(policy, passing)
    sensitivity, specificity = np.mean(tier[passing.label] != "rule_out"), np.mean(tier[~passing.label] != "rule_in")
    return sensitivity < SETTINGS.rule_out.target, specificity < SETTINGS.rule_in.target


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_exams_certificate_is_false_at_no_more_than_one_site_in_twenty(name):
    _, world = population(name)
    fitted, passing = policies(world, SITES), world.units
    false = np.mean([false_claims(policy, passing) for policy in fitted], axis=0)
    opened = np.mean([(policy.rule_out.is_open, policy.rule_in.is_open) for policy in fitted], axis=0)
    print(f"\n{name}: rule-out and rule-in are false at {false} of sites, and open at {opened}")
    assert world.stopped.mean() < 0.02
    assert opened.min() > 0.7
    assert false.max() <= stats.binom.ppf(0.999, SITES, 0.05) / SITES


def test_cancers_in_which_nothing_was_found_tie_at_the_lowest_score_and_count():
    exams, world = population("a finder that misses and invents")
    nothing = np.array([exam.no_lesion == "no_lesion_found" for exam in exams]) & ~world.stopped
    assert np.sum(nothing & world.label) >= 5
    assert set(world.probability[nothing]) == {world.probability.min()}


def test_in_if_any_frame_is_in_breaks_an_images_certificate():
    exams, world = population("1 to 40 frames")
    images = as_scored([exam.parts[0] for exam in exams], world.label, "riskiest_lesion")
    benign = [exam for exam, label in zip(exams, world.label, strict=True) if not label][:400]
    parts = [part for exam in benign for part in exam.parts]
    frames = as_scored(parts, np.full(len(parts), False), "riskiest_lesion")
    first = np.cumsum([0, *(len(exam.parts) for exam in benign[:-1])])
    fitted = policies(images, 200)
    of_exams = [1 - np.logical_or.reduceat(tiers_of(own, frames) == "rule_in", first).mean() for own in fitted]
    false = np.mean(np.array(of_exams) < SETTINGS.rule_in.target)
    print(f"\nany frame: false at {false} of sites, with a specificity of {np.mean(of_exams):.2f}")
    assert np.mean([false_claims(own, images.units)[1] for own in fitted]) < 0.1
    assert false > 0.9
