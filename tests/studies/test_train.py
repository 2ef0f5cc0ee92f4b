"""`train`: its outputs, and that no label reaches where it must not."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TINY_FINETUNE, contents, cross_validated, flags, run, save, trainer_for
from sklearn.metrics import brier_score_loss, roc_auc_score

import demur
from demur.data.policy import RuleIn
from demur.errors import InputError
from demur.model.loaded import predictor_of
from demur.stats.certify import choose_tier
from demur.stats.policy import fit_policy
from demur.training.partitions import fold_tests, partition, partitions

COLUMNS = (
    "id image label patient fold probability predicted_class mutual_information variance entropy unfamiliarity tier "
    "reason member_1 member_2 size_mm"
)


def test_the_outputs_agree_with_one_another(trained):
    table, found = trained.predictions, json.loads((trained.out / "metrics.json").read_text())
    assert " ".join(table) == COLUMNS and found == trained.findings and found["cases"] == len(table) == 360
    assert found["metrics"]["auroc"]["value"] == pytest.approx(roc_auc_score(table.label, table.probability))
    assert found["metrics"]["auroc"]["value"] > 0.9
    assert found["metrics"]["brier"]["value"] == pytest.approx(brier_score_loss(table.label, table.probability))
    assert table.probability.to_numpy() == pytest.approx(table[["member_1", "member_2"]].mean(axis=1))
    assert {
        name: tier["cases"] for name, tier in found["triage"]["tiers"].items()
    } == table.tier.value_counts().to_dict()
    assert ((table.tier == "review") == (table.reason != "")).all()
    assert [row["retention"] for row in found["policies"]["paper"]] == [0.5, 0.7, 0.8, 0.9, 0.95]


def test_the_report_is_one_offline_file(trained):
    html = (trained.out / "report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:|#)', html)
    assert html.count("not a medical device") == 1 and "The positive class is malignant" in html and "TRIPOD+AI" in html
    figures = {path.name for path in (trained.out / "figures").iterdir()}
    assert {"reliability.png", "reliability.svg", "decision_curve.png", "gradcam.png"} <= figures


@pytest.mark.slow
def test_the_same_seed_gives_the_same_answers_from_a_cold_cache_on_two_threads(trained, model, phantoms, tmp_path):
    """`make test` gives this process one thread, so here the members and the images also run side by side."""
    for arguments in (
        ["train", phantoms, "--recipe", "thyroid", *flags(TINY), "--no-images", "--cache", "cache", "--out", "run"],
        ["predict", "run/model", phantoms, "--out", "two.csv"],
    ):
        command = [sys.executable, "-m", "demur", *arguments]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
    assert (tmp_path / "run/predictions.csv").read_text() == (trained.out / "predictions.csv").read_text()
    assert not (tmp_path / "run/figures/gradcam.png").exists()
    demur.predict(model, phantoms, out=tmp_path / "here.csv")
    assert (tmp_path / "two.csv").read_text() == (tmp_path / "here.csv").read_text()


def test_an_option_from_the_table_reuses_the_members_and_gives_its_row(trained, phantoms, tmp_path, capsys):
    row = next(row for row in trained.findings["targets"] if row["metric"] == "specificity" and row["threshold"])
    assert run("train", phantoms, "--recipe", "thyroid", *flags(TINY), *row["set"].split(), "--out", tmp_path) == 0
    assert "Reusing 8 of 8" in capsys.readouterr().err
    found = json.loads((tmp_path / "metrics.json").read_text())
    assert (found["policy"]["rule_in"]["threshold"], found["triage"]["by_case"]["decided"]["value"]) == (
        row["threshold"],
        row["decided"],
    )


def test_no_figure_counts_a_tier_that_only_the_folds_opened(trained, phantoms, tmp_path, monkeypatch):
    def closed_on_all_cases(basis, *more):
        policy = fit_policy(basis, *more)
        return policy.without("errors", "rule_in") if len(basis) == 360 else policy

    monkeypatch.setattr("demur.training.crossval.fit_policy", closed_on_all_cases)
    result = demur.train(phantoms, tmp_path, recipe="thyroid", overrides=TINY)
    before, after = trained.predictions.tier, result.predictions.tier
    assert (before == "rule_in").any() and after.equals(before.replace("rule_in", "review"))
    assert result.findings["triage"]["by_case"]["rule_in"]["count"] == 0
    assert result.findings["policies"]["paper"] == trained.findings["policies"]["paper"]


def test_shuffled_labels_give_chance_and_close_both_tiers(rows, tmp_path):
    rows.assign(label=np.random.default_rng(0).permutation(rows.label)).to_csv(tmp_path / "m.csv", index=False)
    found = demur.train(
        tmp_path / "m.csv", tmp_path / "run", overrides=TINY | {"policy.rule_in.metric": "ppv"}
    ).findings
    assert 0.38 < found["metrics"]["auroc"]["value"] < 0.6
    assert found["policy"]["rule_out"]["threshold"] is found["policy"]["rule_in"]["threshold"] is None


def test_shuffled_labels_open_rule_in_by_specificity_no_more_often_than_its_error_level():
    """Any score has a threshold with that specificity. Only the test of the tier's risk, at 5%, keeps it closed."""
    rng, goal = np.random.default_rng(0), RuleIn(metric="specificity", target=0.8)
    tiers = [choose_tier(rng.random(360) < 0.5, rng.random(360), goal) for _ in range(4000)]
    assert np.mean([tier.threshold is not None for tier in tiers]) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [TINY | {"protocol": "holdout"}, TINY_FINETUNE | {"finetune.epochs": 2}], ids=["heads", "finetune"]
)
def test_under_holdout_no_folds_labels_reach_its_weights_calibration_or_thresholds(rows, tmp_path, settings):
    test = np.arange(0, len(rows), 3)

    def fitted_with_flipped(flipped, name):
        labels = rows.label.copy()
        labels[flipped] = labels[flipped].map({"benign": "malignant", "malignant": "benign"})
        rows.assign(label=labels).to_csv(tmp_path / "m.csv", index=False)
        trainer = trainer_for(
            tmp_path / "m.csv", "thyroid", settings | {"policy.kind": "paper"}, tmp_path, tmp_path / name
        )
        fold_cases = np.flatnonzero(np.isin(trainer.cases.row, test))
        fold = cross_validated(trainer, [partition(trainer.cases, trainer.recipe, "fold", fold_cases)]).final
        weights = [(job.head_file.read_bytes(), job.trunk_file.read_bytes()) for job in fold.jobs]
        return weights, fold.decider.calibration.scalings, fold.decider.policy

    honest = fitted_with_flipped(test[:0], "honest")
    assert fitted_with_flipped(test, "fold") == honest
    assert all(one != other for one, other in zip(fitted_with_flipped(test + 1, "control"), honest, strict=True))


def test_under_cross_fit_a_fold_is_judged_by_the_others_and_the_gate_by_cases_it_never_saw(phantoms, tmp_path):
    trainer = trainer_for(phantoms, "thyroid", TINY, tmp_path)
    cases = trainer.cases
    study = cross_validated(trainer, partitions(cases, trainer.recipe, fold_tests(cases, trainer.recipe)))
    folds, final = study.folds, study.final
    assert all(np.array_equal(fold.basis.label, np.delete(cases.label, fold.part.test)) for fold in folds)
    assert len(final.basis) == len(final.part.train) == len(cases)
    fitted_on = np.setdiff1d(final.part.train, final.distance.held_out)
    assert final.distance.familiarity.mean == pytest.approx(
        trainer.embeddings(final.jobs)[fitted_on].mean(axis=0), abs=1e-5
    )


@pytest.mark.parametrize("settings", [TINY, TINY_FINETUNE | {"finetune.epochs": 1}], ids=["heads", "finetune"])
def test_thresholds_are_set_on_the_very_logits_that_predict_gives(rows, tmp_path, settings):
    rows = rows[:160].assign(lesion=np.arange(160) // 2, patient=np.arange(160) // 2)
    rows["label"] = rows.label[::2].repeat(2).to_numpy()
    rows.to_csv(tmp_path / "m.csv", index=False)
    result = demur.train(tmp_path / "m.csv", tmp_path / "run", overrides=settings | {"protocol": "holdout"})
    trainer = trainer_for(tmp_path / "m.csv", "fast", settings | {"protocol": "holdout"}, tmp_path)
    final, predictor = (
        cross_validated(
            trainer, partitions(trainer.cases, trainer.recipe, fold_tests(trainer.cases, trainer.recipe))
        ).final,
        predictor_of(result.out / "model"),
    )
    scored = list(predictor.score(trainer.cases.cohort.take(final.part.held_out).views))
    served = predictor.measure(scored, predictor.card.certificate)
    certified = final.measure([final.scores[case] for case in final.part.held_out])
    assert np.array_equal(served.logits, certified.logits)
    assert served.unfamiliarity == pytest.approx(certified.unfamiliarity, rel=1e-5)


def test_the_final_heads_take_as_many_steps_as_the_folds_whose_scores_certify_them(phantoms, tmp_path, monkeypatch):
    trainer = trainer_for(
        phantoms, "thyroid", TINY | {"members": 1, "heads.min_steps": 1}, tmp_path, tmp_path / "cache"
    )
    steps, step = Counter(), torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda own: (steps.update([own]), step(own)))
    cross_validated(trainer, partitions(trainer.cases, trainer.recipe, fold_tests(trainer.cases, trainer.recipe)))
    assert list(steps.values()) == [4 * 8] * 4  # Four epochs of 240 cases, in batches of 32.


def test_a_messy_cohort_with_three_classes_lesions_and_a_test_split(rows, tmp_path):
    rows = rows.assign(lesion="", split=np.where(rows.index < 40, "test", "train"))
    rows.loc[(rows.label == "benign") & (rows.index % 2 == 0), "label"] = "<b>cyst</b>"
    rows.loc[100:101, ["patient", "lesion", "label"]] = "p", "=lesion", "malignant"
    rows.loc[50, "patient"], rows.loc[60, "image"], rows.loc[61, "label"] = rows.patient[0], "gone.png", ""
    rows.loc[70:79, "label"] = "benign"
    rows.loc[70:79, "image"] = [
        str(save(tmp_path / f"copy{number}.png", np.tile(np.uint8([0, 200]), (176, 112)))) for number in range(10)
    ]
    rows.to_csv(tmp_path / "m.csv", index=False)
    options = {"overrides": TINY, "positive": "malignant"}
    with pytest.raises(InputError, match=r"2 cases can't be used(.|\n)*gone.png(.|\n)*skip_bad=True"):
        demur.train(tmp_path / "m.csv", tmp_path / "run", **options)
    result = demur.train(tmp_path / "m.csv", tmp_path / "run", skip_bad=True, **options)
    table, html = result.predictions, (result.out / "report.html").read_text()
    assert sorted(item["problem"] for item in result.findings["left_out"]) == [
        "in_test_split",
        "missing_file",
        "missing_label",
    ]
    assert (len(table), result.findings["test"]["cases"]) == (360 - 40 - 3 - 1, 40)
    assert table.fold[table.id.str.startswith("copy")].nunique() == 1
    assert table.probability.to_numpy() == pytest.approx(table.probability_malignant) and "class" in table
    assert "gone.png" in html and "<b>cyst" not in html and "&lt;b&gt;cyst" in html
    assert "'=lesion" in (result.out / "predictions.csv").read_text()


def test_finished_results_are_kept_and_one_folder_takes_one_run(trained, phantoms, tmp_path):
    before = contents(trained.out)
    with pytest.raises(InputError, match="force=True"):
        demur.train(phantoms, trained.out, overrides=TINY)
    assert contents(trained.out) == before
    from demur.studies.folders import output_folder

    with output_folder(tmp_path, [], False), pytest.raises(InputError, match="Another run"):
        demur.train(phantoms, tmp_path, overrides=TINY)


@pytest.mark.slow
@pytest.mark.draws
def test_fine_tuned_members_on_different_backbones_with_dropout_passes(phantoms, like_phantoms, tmp_path):
    settings = TINY_FINETUNE | {
        "backbone": "test_resnet,mobilenetv3_small_050",
        "dropout_passes": 3,
        "finetune.epochs": 2,
    }
    result = demur.train(phantoms, tmp_path, recipe="thyroid-paper", overrides=settings)
    model = demur.load(tmp_path / "model")
    assert [trunk.architecture for trunk in model.card.trunks] == ["test_resnet", "mobilenetv3_small_050"]
    assert abs(result.findings["cases"] - 120) <= 1 and result.findings["policy"]["evidence"] == "empirical"
    table = model.predict(like_phantoms)
    assert table.filter(like="member_").nunique(axis=1).max() == 6 and "disagreement" in set(table.reason)


def test_screen_reports_a_backbone_without_weights_and_runs_the_others(phantoms, tmp_path):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("resnet10t").state_dict(), tmp_path / "resnet10t.safetensors")
    settings = flags(TINY | {"weights": tmp_path})
    assert run("screen", phantoms, "--backbone", "resnet18", "resnet10t", *settings, "--out", tmp_path / "out") == 0
    found, table = (
        json.loads((tmp_path / "out/metrics.json").read_text()),
        pd.read_csv(tmp_path / "out/predictions.csv"),
    )
    assert list(found["skipped"]) == ["resnet18"]
    assert found["backbones"][0]["auroc"]["value"] == pytest.approx(
        roc_auc_score(table.label, table.probability_resnet10t)
    )
