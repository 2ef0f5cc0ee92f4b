"""Which cases and labels may stand behind a bound."""

import pandas as pd
import pytest

import demur
from demur.errors import InputError


@pytest.fixture
def site(shifted_phantoms):
    table = pd.read_csv(shifted_phantoms)
    return table.assign(image=[str(shifted_phantoms.parent / image) for image in table.image])


@pytest.mark.parametrize(
    "without_ids", [{"columns": {"patient": "none"}}, {"columns": {"group": "patient", "patient": "none"}}]
)
def test_without_patient_ids_the_evidence_is_exact_only_on_the_users_word(model, site, tmp_path, without_ids):
    found = [
        demur.adapt(model, site, tmp_path / str(word), independent=word, **without_ids).findings["policy"]["evidence"]
        for word in (False, True)
    ]
    assert found == ["unverified", "exact"]


def test_a_plan_keeps_the_users_word_on_patients(model, site, tmp_path):
    pool, evidence = site.drop(columns=["patient", "label"]).assign(truth=site.label), []
    for word in (False, True):
        plan = demur.plan(model, pool, tmp_path / f"plan-{word}", labels=60, independent=word).out
        listed = pd.read_csv(plan / "to-label.csv")
        truth = site.set_index(site.image.str.extract(r"([^/]+)\.png")[0]).label
        listed.assign(label=listed.source_id.map(truth)).to_csv(plan / "to-label.csv", index=False)
        adapted = demur.adapt(model, plan / "to-label.csv", tmp_path / f"site-{word}", plan=plan)
        evidence.append(adapted.findings["policy"]["evidence"])
    assert evidence == ["unverified", "exact"]


@pytest.mark.parametrize("doubt", ["label", "labelled_blind"])
def test_missing_and_unblinded_labels_count_against_the_tier(model, site, tmp_path, doubt):
    whole = demur.adapt(model, site, tmp_path / "whole").findings["policy"]
    site = site.assign(labelled_blind="yes")
    site.loc[::5, doubt] = {"label": "", "labelled_blind": "no"}[doubt]
    result = demur.adapt(model, site, tmp_path / "gaps", skip_bad=True)
    policy = result.findings["policy"]
    assert whole["rule_out"]["threshold"] is not None and policy["rule_out"]["threshold"] is None
    assert policy["unknown"] > 40 and len(result.predictions) == len(site)


def test_a_target_does_not_hold_on_labels_that_were_not_blind(model, like_phantoms, tmp_path):
    rows = pd.read_csv(like_phantoms)
    rows["image"] = [str(like_phantoms.parent / image) for image in rows.image]
    blind, sighted = (
        demur.evaluate(model, rows.assign(labelled_blind=cell), tmp_path / cell).findings for cell in ("yes", "no")
    )
    assert "holds" in {check["verdict"] for check in blind["verdicts"].values()}
    assert "holds" not in {check["verdict"] for check in sighted["verdicts"].values()}
    assert sighted["metrics"]["auroc"] == blind["metrics"]["auroc"]


def test_adapt_on_labels_that_were_all_unblinded_opens_no_tier(model, site, tmp_path):
    policy = demur.adapt(model, site.assign(labelled_blind="no"), tmp_path).findings["policy"]
    assert (policy["rule_out"]["threshold"], policy["rule_in"]["threshold"]) == (None, None)


def test_the_labels_source_is_part_of_the_claim(model, site, tmp_path):
    result = demur.adapt(model, site.assign(label_source="Biopsy"), tmp_path)
    assert demur.load(tmp_path / "model").card.certificate.policy.label_sources == ["biopsy"]
    assert "current care biopsies" in (result.out / "summary.html").read_text()


def test_evaluate_leaves_out_the_images_that_the_model_learned_from(model, rows, site, tmp_path):
    mixed = demur.evaluate(model, pd.concat([site, rows[:50]], ignore_index=True), tmp_path / "mixed").findings
    assert mixed["triage"] == demur.evaluate(model, site, tmp_path / "new").findings["triage"]
    assert [own["problem"] for own in mixed["left_out"]] == ["in_training"] * 50
    with pytest.raises(InputError, match="Every case has an image that the model was adapted on"):
        demur.evaluate(demur.adapt(model, site, tmp_path / "site").out / "model", site, tmp_path / "again")


def test_evaluate_refuses_the_other_class_as_positive(model, site, tmp_path):
    with pytest.raises(InputError, match="the other way round"):
        demur.evaluate(model, site, tmp_path, positive="benign")
