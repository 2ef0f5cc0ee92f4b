"""What users stored with a release opens whole. Each file in `formats` was written by the release that it is of."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from threadpoolctl import threadpool_limits
from workbench import Reader

import demur
from demur.apps.workbench.workspace import DATABASE, Workspace
from demur.files import file_digest
from demur.io.phantoms import write_phantoms
from demur.model.loaded import predictor_of

FORMATS = ROOT / "tests" / "formats"
DINOV2 = FORMATS / "2-dinov2"


def tolerance(name):
    """The answers were stored with AVX2. Other kernels round floats another way, which int8 magnifies."""
    features = np._core._multiarray_umath.__cpu_features__
    return 1e-3 if name.startswith("fp32") or (features["AVX2"] and not features["AVX512F"]) else 0.03


@pytest.mark.parametrize("name", ["int8", "fp32", "int8-finder", "fp32-finder", "int8-finder-adapted"])
def test_a_stored_dinov2_model_gives_its_stored_answers(name, stored_dinov2):
    with threadpool_limits(2, "blas"):  # As when they were stored: format 2's int8 weights depend on it.
        table = demur.load(stored_dinov2 / name).predict(DINOV2 / "cohort.csv", each_has_lesion=True)
    expected = pd.read_csv(DINOV2 / name / "expected.csv", keep_default_na=False)
    for column in ("probability", "unfamiliarity"):
        assert table[column].to_numpy() == pytest.approx(expected[column], abs=tolerance(name))
    if name.endswith("adapted"):  # On boxed cases alone, which left the first site's thresholds for found boxes.
        expected.loc[12:, ["tier", "reason"]] = "review", "no_certificate"
    if tolerance(name) == 1e-3:
        assert (table.tier.tolist(), table.reason.tolist()) == (expected.tier.tolist(), expected.reason.tolist())


@pytest.mark.parametrize(("name", "other"), [("int8", "fp32"), ("fp32", "bf16")])
def test_stored_thresholds_give_no_tier_in_another_arithmetic(name, other, stored_dinov2):
    table = demur.load(stored_dinov2 / name, precision=other).predict(DINOV2 / "cohort.csv")[:12]
    assert set(table.reason) == {"no_certificate"} and table.probability.notna().all()


def test_a_format_1_model_with_both_tiers_open_is_unverified():
    stored = json.loads((FORMATS / "1" / "model" / "model.json").read_text())["policy"]
    policy = demur.load(FORMATS / "1" / "model").card.certificate.policy
    assert (stored["evidence"], policy.evidence) == ("exact", "unverified")
    assert [tier.threshold for tier in policy.tiers.values()] == [stored[name]["threshold"] for name in policy.tiers]


def test_a_stored_plan_certifies_what_it_did(tmp_path):
    write_phantoms(tmp_path / "pool", 600, seed=11)
    (tmp_path / "plan").mkdir()
    labelled = shutil.copy(FORMATS / "2" / "labelled.csv", tmp_path / "plan")
    found = demur.adapt(FORMATS / "2" / "model", labelled, tmp_path / "site", plan=FORMATS / "2" / "plan.json").findings
    policy = found["policy"]
    assert policy["evidence"] == "exact"
    assert policy["rule_out"]["threshold"] == pytest.approx(0.104145, abs=1e-5)
    assert policy["rule_in"]["threshold"] == pytest.approx(0.633122, abs=1e-5)


def test_a_stored_workspace_opens_with_every_label_box_and_change(tmp_path):
    (tmp_path / "images").mkdir()
    for image in (FORMATS / "2" / "images").iterdir():
        shutil.copy(image, tmp_path / "images" / f"{file_digest(image)}.png")
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        database.executescript((FORMATS / "2" / "workspace.sql").read_text())

    with closing(Workspace(predictor_of(FORMATS / "2" / "model"), tmp_path)) as workspace:
        cases = list(Reader(workspace, "C", blind=False).entries().values())
    cases.sort(key=lambda case: case["details"]["id"])
    assert [(case["label"], case["conflict"]) for case in cases] == [
        ("", True),
        ("", False),
        ("", False),
        ("malignant", False),
    ]
    assert [own["label"] for own in cases[0]["opinions"]] == ["malignant", "benign"]
    assert [len(case["history"]) for case in cases] == [3, 1, 1, 3]
    assert cases[3]["frames"][0]["box"] == [90, 50, 170, 120]
    assert cases[0]["answer"]["probability"] == pytest.approx(0.046627, abs=1e-3)
