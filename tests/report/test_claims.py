"""What a promise says of a PPV's conditions, of where the labels came from, and of unknown labels."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import demur
from demur.data.policy import Policy, PolicySettings, RuleOut, Tier
from demur.data.recipe import Wording
from demur.report.findings.performance import Triaged, policy_test
from demur.report.findings.study import label_sources
from demur.report.findings.targets import SiteStudy, site_thresholds
from demur.report.text import Terms, claim, label_scope
from demur.report.verdicts import open_tier_sentence
from demur.stats.arrays import logit

TERMS = Terms(Wording(), ["benign", "malignant"], ["malignant"])
POLICY = Policy(
    kind="certified",
    evidence="exact",
    unit="one seeded case per patient",
    units=1000,
    positives=700,
    max_mutual_information=None,
    rule_out=Tier(threshold=0.1, metric="sensitivity", target=0.99, confidence=0.95, in_tier=100, errors=2),
    rule_in=Tier(threshold=0.8, metric="ppv", target=0.95, confidence=0.95, in_tier=505, errors=15),
)


def separated(unknown):
    """200 negatives, then 200 positives, in tiers that make no error."""
    label, probability, none = np.arange(400) >= 200, np.linspace(0.01, 0.99, 400), np.full(400, "", dtype=object)
    return Triaged(
        label=label,
        unknown=np.isin(np.arange(400), unknown),
        unblinded=np.full(400, False),
        patient=np.arange(400),
        attributed=np.full(400, True),
        independent=np.full(400, True),
        probability=probability,
        log_odds=logit(probability),
        ranking=probability,
        mutual_information=np.zeros(400),
        variance=np.zeros(400),
        stopped_by=none,
        tier=np.where(label, "rule_in", "rule_out").astype(object),
        reason=none,
    )


def test_rule_in_is_by_specificity_unless_asked_otherwise():
    assert demur.TriagePolicy().fit([0.2, 0.7], [0, 1]).policy_.rule_in.metric == "specificity"


def test_a_ppv_tier_states_its_specificity_and_the_prevalence_that_it_needs():
    # The odds needed are 19 * (16 / 301) / (490 / 700) = 1.44.
    assert open_tier_sentence("rule_in", POLICY.rule_in, POLICY).endswith(
        "specificity was 95.0%, so reaching that target needs a prevalence of about 59% or more. These cases had 70%."
    )
    assert "prevalence" not in open_tier_sentence("rule_out", POLICY.rule_out, POLICY)


@pytest.mark.parametrize(
    ("cells", "sources", "words"),
    [
        (["Biopsy", " surgery", "biopsy"], ["biopsy", "surgery"], "only the cases that current care biopsies"),
        (["biopsy", "Follow up"], ["biopsy", "follow-up"], "'biopsy', 'follow-up'. This covers only"),
        (["biopsy", "007", "MDT"], ["007", "MDT", "biopsy"], "'007', 'MDT', 'biopsy'"),
        (["biopsy", ""], ["biopsy", "not recorded"], "Where some labels came from is not recorded"),
        (["", ""], [], "add a column label_source"),
    ],
)
def test_claims_fit_where_the_labels_came_from(cells, sources, words):
    assert label_sources(pd.DataFrame({"Label source": cells, "ward": "a"})) == sources
    policy, biopsied = POLICY.model_copy(update={"label_sources": sources}), sources == ["biopsy", "surgery"]
    assert words in label_scope(policy)
    assert ("1% of the cancers that current care biopsies" in claim(policy.rule_out, policy, TERMS)) == biopsied
    assert ("current care biopsies" in open_tier_sentence("rule_out", policy.rule_out, policy)) == biopsied


def test_unknown_labels_close_a_tier_and_its_rows_of_the_table_and_the_reason_says_so():
    settings = PolicySettings(rule_out=RuleOut(target=0.95))
    study = SiteStudy.of(separated(unknown=range(20)), settings, "exact", 0, ["biopsy"])
    found = site_thresholds(study, 0)
    assert not found.policy.rule_out.is_open and found.policy.rule_in.is_open and found.policy.biopsied_only
    assert "20 labels are missing or were not given blind" in found.closed["rule_out"][0]
    assert [row.threshold for row in found.targets if row.tier == "rule_out"] == [None] * 7
    assert len(study.cross_fitted().labelled) == 380


def test_a_frozen_target_holds_only_if_unknown_labels_could_not_undo_it():
    policy = POLICY.model_copy(update={"rule_out": POLICY.rule_out.model_copy(update={"target": 0.95})})
    cases = separated(unknown=range(20))
    found = policy_test(cases, policy, 0.1)
    assert (found.cases, found.verdicts["rule_out"].verdict, found.verdicts["rule_in"].verdict) == (
        380,
        "too_few",
        "holds",
    )
    assert policy_test(replace(cases, unknown=np.full(400, False)), policy, 0.1).verdicts["rule_out"].verdict == "holds"


def test_predict_and_the_estimator_do_not_import_matplotlib():
    program = "import sys, demur; demur.predict, demur.TriagePolicy; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
