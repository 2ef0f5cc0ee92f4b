"""Clinical variables beside the image."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import TWO_FOLDS
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import demur
from demur.apps.serve import create_app
from demur.errors import InputError
from demur.model.loaded import predictor_of
from demur.stats.calibration import fit_offsets

EDGES = ["xmin", "ymin", "xmax", "ymax"]


def with_history(manifest, seed):
    """Age decides half of the labels, so the image alone can't."""
    rows, rng = pd.read_csv(manifest), np.random.default_rng(seed)
    label = np.where(rng.random(len(rows)) < 0.5, rng.permutation(rows.label), rows.label)
    age = (45 + 20 * (label == max(label)) + rng.normal(0, 8, len(rows))).round()
    return rows.assign(
        image=[str(manifest.parent / own) for own in rows.image],
        label=label,
        age=np.where(rng.random(len(rows)) < 0.1, np.nan, age),
        sex=rng.choice(["F", "M"], len(rows)),
    )


@pytest.fixture(scope="module")
def study(phantoms, tmp_path_factory):
    out = tmp_path_factory.mktemp("inputs")
    return demur.train(with_history(phantoms, 0), out, recipe="thyroid", overrides=TWO_FOLDS, inputs="age, Sex")


@pytest.fixture
def new(like_phantoms):
    return with_history(like_phantoms, 1)


def test_offsets_are_those_of_a_logistic_regression():
    rng = np.random.default_rng(0)
    score, design = rng.normal(size=20_000), rng.normal(size=(20_000, 2))
    label = rng.random(20_000) < expit(2 * score + design @ [1, -0.5])
    slope, *weights = LogisticRegression(C=1e6).fit(np.column_stack([score, design]), label).coef_[0]
    found = fit_offsets(np.column_stack([0 * score, score]), design, label.astype(int))
    assert np.diff(found)[:, 0] == pytest.approx(np.array(weights) / slope, abs=0.005)


def test_the_gain_is_reported_and_the_saved_model_has_it(study, new, tmp_path):
    assert "It sees the image, age and Sex alone." in (study.out / "summary.html").read_text()
    added = study.findings["inputs"]
    assert added["gain"]["low"] > 0.05 and added["missing"]["age"] > 0 == added["missing"]["Sex"]
    tested = demur.evaluate(study.out / "model", new, tmp_path / "out").findings
    assert tested["metrics"]["auroc"]["value"] > added["image_alone"]["high"]


def test_only_values_like_those_of_training_get_a_tier(study, new):
    model = demur.load(study.out / "model")
    familiar = new[model.predict(new).reason != "unfamiliar"][:5]
    odd = familiar.assign(age=["", "61", "610", "61", "61"], sex=["f", "Unknown", "F", "x", " m "])
    reasons = model.predict(odd).reason.tolist()
    assert reasons[1:4] == ["no_certificate", "unfamiliar", "unfamiliar"]
    assert not {reasons[0], reasons[4]} & {"no_certificate", "unfamiliar"}
    with pytest.raises(InputError, match="takes age beside the image"):
        model.predict(new.drop(columns="age"))


def test_the_api_takes_the_values_and_decides_nothing_without_them(study, new, tmp_path):
    model, case = demur.load(study.out / "model"), new.dropna().iloc[0]
    client = TestClient(create_app(predictor_of(model)), base_url="http://127.0.0.1:8000")

    def sent(**fields):
        files = {"image": ("a.png", Path(case.image).read_bytes())}
        return client.post("/v1/predict", files=files, data=case[EDGES].to_dict() | fields).json()

    answer = sent(inputs=json.dumps({"sex": case.sex, "age": case.age}))
    assert answer["probability"] == pytest.approx(model.predict(new.dropna()[:1]).probability.iloc[0])
    assert sent()["reason"] == "no_certificate" and "inputs are" in sent(inputs='{"age": 61}')["detail"]
    with pytest.raises(InputError, match="clinical inputs"):
        demur.export(model, tmp_path / "a.onnx")


def test_a_plans_list_keeps_the_inputs(study, new, tmp_path):
    planned = demur.plan(study.out / "model", new.drop(columns="label"), tmp_path / "plan", labels=30)
    assert {"age", "sex"} <= set(pd.read_csv(planned.out / "to-label.csv"))


@pytest.mark.parametrize(("cell", "message"), [("999", "code for unknown"), ("61 y", "neither numbers nor")])
def test_a_doubtful_column_is_refused_before_training(phantoms, tmp_path, cell, message):
    rows = with_history(phantoms, 0).astype({"age": object})
    rows.loc[0, "age"] = cell
    with pytest.raises(InputError, match=message):
        demur.train(rows, tmp_path, overrides=TWO_FOLDS, inputs="age")
