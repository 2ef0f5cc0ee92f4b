"""A tier needs a certificate for exactly this kind of case."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import ROOT, TINY, TWO_FOLDS, save_dicom
from PIL import Image
from servers import Server

import demur
from demur.apps.serve import create_app
from demur.data.boxes import Box
from demur.errors import InputError, ModelError
from demur.model.aggregators import AGGREGATORS, Aggregate, riskiest_lesion
from demur.model.loaded import predictor_of

EDGES = list(Box._fields)
SMALL_DINOV2 = TWO_FOLDS | {"backbone": "dinov2-small", "weights": "", "crop.size": 56, "heads.layers": [2]}


@pytest.fixture
def new(like_phantoms):
    table = pd.read_csv(like_phantoms)
    return table.assign(image=[str(like_phantoms.parent / image) for image in table.image])


@pytest.fixture
def cine(model, new, tmp_path):
    """A still that is ruled out, and a cine that has it as its middle frame."""
    row = new.loc[model.predict(new).query("tier == 'rule_out'").index[0]]
    still = np.asarray(Image.open(row.image))
    return row, save_dicom(tmp_path / "cine.dcm", np.stack([still[::-1], still, still[:, ::-1]]))


def test_the_riskiest_lesion_is_the_highest_mean_of_views():
    logits = np.array([5.0, -3.0, 2.0, 2.5, -9.0]).reshape(-1, 1, 1)
    found = riskiest_lesion(logits, np.array([0, 0, 1, 1, 2]), np.ones(5), lambda own: own[:, 0, 0])
    assert (found.logits.item(), found.deciding) == (2.25, 2)


def test_a_cine_gets_a_tier_only_in_a_frame_that_is_named(model, cine):
    row, file = cine
    table = model.predict(pd.DataFrame([row, row]).assign(image=str(file), frame=[None, 1], patient=["a", "b"]))
    assert table.tier.tolist() == ["review", "rule_out"] and table.reason.iloc[0] == "no_certificate"
    assert table.probability.iloc[0] == table.probability.iloc[1]
    assert any("no certificate for cines" in notice for notice in table.attrs["notices"])


def test_the_http_api_gives_no_tier_outside_a_certificate(model, cine):
    row, file = cine
    client = TestClient(create_app(predictor_of(model)), base_url="http://localhost")
    answer = client.post("/v1/predict", files={"image": file.read_bytes()}, data=row[EDGES].to_dict()).json()
    assert (answer["tier"], answer["reason"]) == ("review", "no_certificate") and answer["probability"] < 0.5
    assert [own["scope"]["unit"] for own in client.get("/v1/model").json()["certificates"]] == ["image"]


def test_boxes_are_outside_the_certificate_of_a_model_of_whole_images(rows, new, tmp_path):
    whole = demur.load(demur.train(rows.drop(columns=EDGES), tmp_path / "run", overrides=TWO_FOLDS).out / "model")
    boxed = whole.predict(new)
    assert set(boxed.reason) == {"no_certificate"} and boxed.probability.notna().all()
    assert "no_certificate" not in set(whole.predict(new.drop(columns=EDGES)).reason)
    tested = demur.evaluate(whole, new, tmp_path / "test")
    assert "no certificate for images with given boxes" in tested.summary[0]
    assert [check["verdict"] for check in tested.findings["verdicts"].values()] == ["closed", "closed"]

    site = demur.load(demur.adapt(whole, new, tmp_path / "site").out / "model")
    assert "no_certificate" not in set(site.predict(rows).reason)
    assert set(site.predict(rows.drop(columns=EDGES)).reason) == {"no_certificate"}


def test_an_aggregator_is_added_without_touching_a_study_or_an_app(rows, new, tmp_path, monkeypatch):
    def riskiest_view(logits, lesion, confidence, risk):
        deciding = int(risk(logits).argmax())
        return Aggregate(logits[deciding], deciding)

    def in_pairs(table):
        table = table.sort_values("label", ignore_index=True)
        pairs = table.label + (table.groupby("label").cumcount() // 2).astype(str)
        return table.assign(lesion=pairs, patient=pairs)

    monkeypatch.setitem(AGGREGATORS, "riskiest_view", riskiest_view)
    trained = demur.train(in_pairs(rows), tmp_path / "run", overrides=TWO_FOLDS | {"aggregator": "riskiest_view"})
    model, views = demur.load(trained.out / "model"), in_pairs(new)
    highest = model.predict(views.drop(columns="lesion")).probability.groupby(views.lesion, sort=False).max()
    assert model.predict(views).probability.to_numpy() == pytest.approx(highest.to_numpy())
    assert demur.evaluate(model, views, tmp_path / "test").predictions.probability.tolist() == pytest.approx(
        list(highest)
    )
    assert demur.adapt(model, views, tmp_path / "site").findings["scope"]["aggregator"] == "riskiest_view"
    served = TestClient(create_app(predictor_of(model)), base_url="http://localhost").get("/v1/model").json()
    assert served["certificates"][0]["scope"]["aggregator"] == "riskiest_view"

    monkeypatch.delitem(AGGREGATORS, "riskiest_view")
    with pytest.raises(ModelError, match="no aggregator 'riskiest_view'"):
        demur.load(model.path)
    with pytest.raises(InputError, match="no aggregator 'riskiest_view'"):
        demur.train(rows, tmp_path / "again", overrides=TINY | {"aggregator": "riskiest_view"})


@pytest.fixture(scope="module")
def in_int8(dinov2_file, phantoms, tmp_path_factory):
    out = tmp_path_factory.mktemp("int8")
    return demur.train(phantoms, out, recipe="thyroid", overrides=SMALL_DINOV2, images=False).out / "model"


def test_each_arithmetic_has_thresholds_of_its_own(in_int8, new, tmp_path):
    for folder in (in_int8, demur.adapt(in_int8, new, tmp_path).out / "model"):
        thresholds = {
            own.scope.arithmetic: own.policy.rule_in.threshold for own in demur.load(folder).card.certificates
        }
        assert list(thresholds) == ["int8", "fp32"] and thresholds["int8"] != thresholds["fp32"]
        for precision, threshold in thresholds.items():
            table = demur.load(folder, precision=precision).predict(new).query("reason != 'unfamiliar'")
            assert ((table.tier == "rule_in") == (table.probability >= threshold)).all()
        assert set(demur.load(folder, precision="bf16").predict(new[:4]).reason) == {"no_certificate"}


_APPLY = """
import sys
import demur
model, cohort, out = sys.argv[1:]
print(demur.predict(model, cohort, out=f"{out}/predictions.csv").findings["cases"])
for command in ("evaluate", "adapt", "monitor"):
    print(getattr(demur, command)(model, cohort, f"{out}/{command}").findings["cases"])
print(demur.plan(model, cohort, f"{out}/plan", labels=40).findings["cases"])
import torch
"""


@pytest.mark.slow
def test_every_command_that_applies_a_default_model_runs_without_torch(
    in_int8, like_phantoms, new, tmp_path, monkeypatch
):
    for name in ("torch", "timm"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    ran = subprocess.run(
        [sys.executable, "-c", _APPLY, in_int8, like_phantoms, tmp_path], capture_output=True, text=True
    )
    assert ran.stdout.split() == ["120"] * 5 and "torch is not installed" in ran.stderr, ran.stderr

    expected = demur.load(in_int8).predict(new[:1]).iloc[0]
    with Server(in_int8) as server:
        request = {"files": {"image": Path(new.image[0]).read_bytes()}, "data": new.loc[0, EDGES].to_dict()}
        answer = server.client.post(f"{server.address}/v1/predict", **request).json()
    assert (answer["tier"], answer["probability"]) == (expected.tier, pytest.approx(expected.probability))


def test_the_finder_is_named_in_few_modules():
    named = [path.name for path in (ROOT / "src").rglob("*.py") if "finder" in path.read_text().casefold()]
    assert 0 < len(named) <= 15, named
