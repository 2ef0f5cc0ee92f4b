"""`evaluate`, `adapt` and `monitor`."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import contents, run, save, save_dicom
from PIL import Image
from sklearn.metrics import roc_auc_score

import demur
from demur.errors import InputError
from demur.report.findings.performance import check_target, rates


@pytest.fixture
def site(shifted_phantoms):
    table = pd.read_csv(shifted_phantoms)
    return table.assign(image=[str(shifted_phantoms.parent / image) for image in table.image])


def saved(table, folder):
    table.to_csv(folder / "site.csv", index=False)
    return folder / "site.csv"


def test_an_external_test_fails_at_a_shifted_site(model, site, tmp_path):
    rng, sick = np.random.default_rng(0), site.label == "malignant"
    grade = np.clip(2 * sick + rng.integers(3, size=len(site)), 0, 3)
    site = site.assign(
        label=site.label.replace("malignant", "cancer"),
        sex=rng.choice(["F", "f ", "M", ""], len(site)),
        age=rng.integers(20, 80, len(site)),
        tirads=np.array(["3", "4a", "4b", "5"])[grade],
    )
    with pytest.raises(InputError, match="label_map="):
        demur.evaluate(model, saved(site, tmp_path), tmp_path / "out")
    result = demur.evaluate(
        model,
        saved(site, tmp_path),
        tmp_path / "out",
        label_map={"cancer": "malignant"},
        by=["sex", "age"],
        compare="tirads",
    )
    found, html = result.findings, (result.out / "report.html").read_text()
    assert found["calibration"]["verdict"] == found["verdicts"]["rule_in"]["verdict"] == "fails"
    assert [len(found["subgroups"][name]) for name in ("sex", "age")] == [3, 4]
    assert found["comparisons"]["tirads"]["other"]["value"] == pytest.approx(roc_auc_score(sick, grade))
    assert re.search(r"malignant</td><td[^>]*>positive<", html)
    assert "most confident mistakes" in html and "image/jpeg" in html and not found["left_out"]


@pytest.mark.parametrize(
    ("right", "total", "expected"),
    [(100, 100, "holds"), (5, 5, "too_few"), (82, 100, "too_few"), (60, 100, "fails"), (0, 0, "too_few")],
)
def test_verdicts(model, right, total, expected):
    seen = rates(np.arange(total) < right, np.full(total, "rule_in"), interval=True)
    assert check_target(model.card.certificate.policy.rule_in, seen, 0.1).verdict == expected


def test_a_tier_that_keeps_its_sensitivity_fails_above_its_ceiling(model):
    cells = [980, 20, 10]
    seen = rates(np.repeat([True, True, False], cells), np.repeat(["review", "rule_out", "rule_out"], cells), True)
    assert [check_target(model.card.certificate.policy.rule_out, seen, ceiling).verdict for ceiling in (0.1, 0.9)] == [
        "fails",
        "holds",
    ]


def test_adapt_certifies_only_the_models_own_outcome(model, shifted_phantoms, tmp_path):
    with pytest.raises(InputError, match=r"other way round.*label_map="):
        demur.adapt(model, shifted_phantoms, tmp_path, positive="benign")
    assert not (tmp_path / "model").exists()


def test_training_images_are_noticed_under_any_name_and_container(model, rows, site, tmp_path):
    copy = save_dicom(
        tmp_path / "renamed.dcm", np.asarray(Image.open(rows.image[0])), PatientID="ID-8841", PatientName="Doe^Jane"
    )
    cohort = saved(pd.concat([rows[:1].assign(image=str(copy), patient=""), site[:40]]), tmp_path)
    tested = demur.evaluate(model, cohort, tmp_path / "test", images=False, resize="letterbox")
    assert (tested.findings["cases"], tested.findings["left_out"][0]["id"]) == (40, "renamed")
    assert "image/jpeg" not in (tested.out / "report.html").read_text()
    assert not any(b"ID-8841" in content or b"Doe^" in content for content in contents(tested.out).values())
    assert (tested.predictions.probability.to_numpy() != model.predict(cohort).probability[1:]).all()
    adapted = demur.adapt(model, cohort, tmp_path / "adapt").findings
    assert (adapted["cases"], adapted["left_out"][0]["id"]) == (40, "renamed")


def test_adaptation(model, shifted_phantoms, like_phantoms, tmp_path):
    parent = contents(model.path)
    assert run("monitor", model.path, shifted_phantoms, "--out", tmp_path / "before") == 3
    result = demur.adapt(model, shifted_phantoms, tmp_path / "adapt", overrides=["policy.rule_out.target=0.99"])
    found, local = result.findings, demur.load(result.out / "model")
    assert contents(model.path) == parent and local.card.certificate.adaptation.parent == model.id
    assert found["metrics"]["ece"]["value"] < 0.08 < 0.15 < found["frozen"]["metrics"]["ece"]["value"]
    assert found["policy"]["evidence"] == "exact" and found["policy"]["rule_out"]["threshold"] is None
    assert "too few patients" in found["closed"]["rule_out"][0] and found["forecast"]["more_patients"]["rule_out"] > 500
    before, after = model.predict(shifted_phantoms), local.predict(shifted_phantoms)
    assert (before.probability.rank() == after.probability.rank()).all() and (before.member_1 == after.member_1).all()
    assert (after.tier == "rule_in").sum() == local.card.certificate.policy.rule_in.in_tier > 0
    assert not demur.monitor(local, shifted_phantoms, tmp_path / "after").alarm
    again = demur.adapt(local, shifted_phantoms, tmp_path / "again").findings
    assert again["site_map"] == pytest.approx(found["site_map"])
    stripes = save(tmp_path / "stripes.png", np.tile(np.uint8([0, 0, 0, 255, 255, 255]), (96, 16)))
    assert local.predict(stripes).reason[0] == "unfamiliar"


def test_no_alarm_on_like_cases_whatever_their_class_names(model, like_phantoms, tmp_path, capsys):
    assert run("monitor", model.path, like_phantoms, "--label-map", "benign=odd", "--out", tmp_path) == 0
    assert "no proof of accuracy" in capsys.readouterr().out


@pytest.mark.draws
@pytest.mark.parametrize("command", [demur.evaluate, demur.adapt])
@pytest.mark.parametrize("cases", [1, 70])
def test_one_class_gives_what_is_defined(model, site, tmp_path, command, cases):
    found = command(model, saved(site[site.label == "malignant"][:cases], tmp_path), tmp_path / "out").findings
    assert found["metrics"]["auroc"]["value"] is None and found["metrics"]["brier"]["value"] > 0
    assert "both classes" in found["undefined"][0]
    assert command is demur.evaluate or found["policy"]["rule_in"]["closed_because"] == "one_class"


def test_adapt_cannot_replace_its_parent_or_retrain(model, shifted_phantoms, tmp_path):
    with pytest.raises(InputError, match="which is an input"):
        demur.adapt(model, shifted_phantoms, model.path.parent, force=True)
    with pytest.raises(InputError, match="only keys under policy"):
        demur.adapt(model, shifted_phantoms, tmp_path, overrides=["folds=3"])
