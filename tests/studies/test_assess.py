"""`assess`, and the command line's own promises."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import calibrated, run
from scipy import special
from sklearn import metrics
from sklearn.calibration import calibration_curve

import demur
from demur.data.policy import PolicySettings
from demur.errors import InputError
from demur.report.findings.targets import capacity


def scores(folder, **columns):
    pd.DataFrame(columns).to_csv(folder / "scores.csv", index=False)
    return folder / "scores.csv"


def test_it_agrees_with_scikit_learn_and_statsmodels(tmp_path):
    label, truth = calibrated(2000, spread=4)
    y, z = label.astype(int), 1.4 * special.logit(truth) + 0.6
    p = special.expit(z)
    found = demur.assess(
        scores(tmp_path, label=y, probability=z, member_1=-z), tmp_path / "out", logits=True, independent=True
    ).findings
    observed, predicted = calibration_curve(y, p, n_bins=10)
    expected = {
        "auroc": metrics.roc_auc_score(y, p),
        "average_precision": metrics.average_precision_score(y, p),
        "ece": np.average(np.abs(observed - predicted), weights=np.histogram(p, 10, (0, 1))[0]),
        "brier": metrics.brier_score_loss(y, p),
        "calibration_slope": sm.Logit(y, sm.add_constant(z)).fit(disp=0).params[1],
        "calibration_intercept": sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=z).fit().params[0],
        "observed_expected": y.sum() / p.sum(),
    }
    assert {name: found["metrics"][name]["value"] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert found["calibration"]["verdict"] == "fails" and found["recalibrated"]["calibration"]["verdict"] == "holds"
    assert found["policy"]["evidence"] == "exact" and y[p >= found["policy"]["rule_in"]["threshold"]].mean() > 0.95


def test_logits_too_large_for_a_probability_keep_their_order(tmp_path):
    label, truth = calibrated(1000)
    z = 15 * special.logit(truth) + 40
    found = demur.assess(pd.DataFrame({"label": label, "probability": z}), tmp_path, logits=True).findings
    assert found["metrics"]["auroc"]["value"] == pytest.approx(metrics.roc_auc_score(label, z))
    slope = sm.Logit(label.astype(int), sm.add_constant(z)).fit(disp=0).params[1]
    assert found["metrics"]["calibration_slope"]["value"] == pytest.approx(slope, rel=1e-4)
    assert found["recalibrated"]["calibration"]["verdict"] == "holds"


def test_a_closed_tier_says_how_many_are_needed_and_what_to_try(tmp_path):
    probability = np.append(np.linspace(0.01, 0.4, 280), np.linspace(0.6, 0.99, 120))
    why, _, advice = demur.assess(
        scores(tmp_path, label=1 * (probability > 0.5), probability=probability), tmp_path / "out"
    ).findings["closed"]["rule_out"]
    assert "299" in why and "120" in why and advice.endswith("--set policy.rule_out.target=0.95")
    assert capacity(120, 400, PolicySettings())[1].endswith("overrides={'policy.rule_out.target': 0.95}")


def test_it_reads_our_own_predictions_and_never_calls_them_exact(trained, tmp_path):
    found = demur.assess(trained.out / "predictions.csv", tmp_path, independent=True, by="fold").findings
    assert found["policy"]["evidence"] == "cross-validated" and len(found["subgroups"]["fold"]) == 3
    assert found["metrics"]["brier"]["value"] == pytest.approx(trained.findings["metrics"]["brier"]["value"])
    assert found["triage"]["reasons"].get("unfamiliar") == trained.findings["triage"]["reasons"].get("unfamiliar")


@pytest.mark.draws
def test_a_handful_of_members_with_decimal_commas_and_an_unreadable_case(tmp_path):
    (tmp_path / "s.csv").write_text(
        "Label;Member 1;Member 2;reason\nBenign;0;0,2;\nmalignant;1;0,8;\nbenign;;;unreadable\n"
    )
    result = demur.assess(tmp_path / "s.csv", tmp_path / "out")
    assert result.predictions.probability.tolist() == pytest.approx([0.1, 0.9, np.nan], nan_ok=True)
    assert result.findings["metrics"]["auroc"] == {"value": 1, "low": None, "high": None}
    assert result.findings["policy"]["evidence"] == "unverified" and result.predictions.reason[2] == "unreadable"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [0, 1], "probability": [-2.0, 0.5]}, "row 2.*outside 0 to 1.*logits"),
        ({"label": [0, 1], "probability": [0.5, np.nan]}, "row 3: a score is empty"),
        ({"label": [0, 1], "probability": [0.5, "inf"]}, "not a plain number"),
        ({"label": [0, 1], "score": [0.1, 0.5]}, "no probability column.*label, score"),
        ({"label": ["a", "b"], "probability": [0.1, 0.5]}, "positive"),
    ],
)
def test_bad_scores_exit_with_2_and_one_message(tmp_path, capsys, columns, message):
    with pytest.raises(InputError, match=message):
        demur.assess(scores(tmp_path, **columns), tmp_path / "out")
    assert run("assess", tmp_path / "scores.csv", "--out", tmp_path / "out") == 2
    assert capsys.readouterr().err.count("Error:") == 1


def test_it_will_not_write_over_its_input(trained):
    with pytest.raises(InputError, match="which is an input"):
        demur.assess(trained.out / "predictions.csv", trained.out, force=True)


def test_help_assess_and_the_estimator_never_import_torch(tmp_path):
    table = scores(tmp_path, label=[0, 1], probability=[0.2, 0.7])
    program = """
import contextlib, sys
from demur.apps.cli.main import main
for arguments in (["--help"], ["train", "--help"], sys.argv[1:]):
    with contextlib.suppress(SystemExit):
        main(arguments)
import demur
demur.TriagePolicy().fit([0.2, 0.7], [0, 1])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program, "assess", table, "--out", tmp_path / "out"]).returncode == 0
    assert (tmp_path / "out/report.html").exists()


@pytest.mark.parametrize("spoilt", [{"label": None}, {"Labelled blind": "No"}])
def test_a_label_that_is_missing_or_not_blind_counts_against_its_tier(tmp_path, spoilt):
    probability = np.append(np.linspace(0.01, 0.2, 400), np.linspace(0.6, 0.99, 400))
    table = pd.DataFrame({"label": np.repeat(["0", "1"], 400), "probability": probability, "Labelled blind": "yes"})
    table["label_source"] = "Biopsy"
    whole = demur.assess(table, tmp_path / "whole").findings["policy"]
    assert whole["rule_out"]["threshold"] is not None and whole["label_sources"] == ["biopsy"]

    table.loc[:39, list(spoilt)] = list(spoilt.values())
    result = demur.assess(table, tmp_path / "spoilt", skip_bad=True)
    missing = 40 * ("label" in spoilt)
    assert result.findings["policy"]["rule_out"]["threshold"] is None and result.findings["policy"]["unknown"] == 40
    assert result.findings["cases"] == 800 - missing and len(result.findings["left_out"]) == missing
    assert pd.read_csv(result.out / "predictions.csv").label.isna().sum() == missing


def test_words_among_the_numbers_of_a_subgroup_column_are_named(tmp_path):
    table = pd.DataFrame({"label": [0, 1] * 25, "probability": 0.5, "age": [*map(str, range(20, 68)), ">89", "45 y"]})
    with pytest.raises(InputError, match="cells with '45 y', '>89'"):
        demur.assess(table, tmp_path, by="age")
