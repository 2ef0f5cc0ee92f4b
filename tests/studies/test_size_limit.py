"""Each command honours `policy.rule_in.min_size_mm`, or refuses it."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, calibrated

import demur
from demur.errors import InputError

LIMIT = {"policy.rule_in.min_size_mm": 10}
EASY = {"policy.rule_in.metric": "specificity", "policy.rule_in.target": 0.8}


def with_sizes(manifest, folder):
    """In turn, lesions of 5 mm, of 20 mm, and of no known size."""
    table = pd.read_csv(manifest)
    side = np.maximum(table.xmax - table.xmin, table.ymax - table.ymin)
    table["spacing"] = np.resize([5, 20, np.nan], len(table)) / side
    table["image"] = [str(manifest.parent / image) for image in table.image]
    table.to_csv(folder / "sized.csv", index=False)
    return folder / "sized.csv"


def assert_honoured(result):
    table = result.predictions
    ruled_in, small = table.size_mm[table.tier == "rule_in"], table.size_mm[table.reason == "too_small"]
    assert set(ruled_in.fillna(0)) == {0, 20}
    assert set(small) == {5}
    notice = f"{table.size_mm.isna().sum()} of {len(table)} cases have no lesion of known size"
    assert any(notice in own for own in result.findings["notices"])


@pytest.fixture(scope="module")
def limited(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limited")
    return demur.train(with_sizes(phantoms, folder), folder / "run", recipe="thyroid", overrides=TINY | LIMIT | EASY)


def test_train_certifies_the_limit_and_its_model_keeps_it(limited, like_phantoms, tmp_path):
    assert_honoured(limited)
    assert "except for lesions under 10 mm" in (limited.out / "report.html").read_text("utf-8")
    assert_honoured(demur.predict(limited.out / "model", with_sizes(like_phantoms, tmp_path), out=tmp_path / "new.csv"))


@pytest.mark.parametrize("per", ["image", "exam"])
def test_adapt_certifies_the_limit(trained, like_phantoms, tmp_path, per):
    cohort = with_sizes(like_phantoms, tmp_path)
    rows = pd.read_csv(cohort)
    rows.assign(exam=range(len(rows))).to_csv(cohort, index=False)
    adapted = demur.adapt(trained.out / "model", cohort, tmp_path / "site", per=per, overrides=LIMIT | EASY)
    assert_honoured(adapted)
    assert demur.load(adapted.out / "model").card.certificate.policy.min_size_mm == 10


def test_plan_and_export_refuse_the_limit(limited, trained, like_phantoms, tmp_path):
    with pytest.raises(InputError, match="sees no lesion's size"):
        demur.export(limited.out / "model", tmp_path / "model.onnx")
    for model, overrides in ((limited, None), (trained, LIMIT)):
        with pytest.raises(InputError, match="A plan keeps no sizes"):
            demur.plan(
                model.out / "model", like_phantoms, tmp_path / "plan", labels=50, overrides=overrides, force=True
            )


def test_assess_needs_a_column_of_sizes(tmp_path):
    label, probability = calibrated(300)
    scores = pd.DataFrame({"label": label.astype(int), "probability": probability})
    with pytest.raises(InputError, match="column named size_mm"):
        demur.assess(scores, tmp_path / "none", overrides=LIMIT)
    with pytest.raises(InputError, match="size_mm is '4,5'"):
        demur.assess(scores.assign(size_mm="4,5"), tmp_path / "comma", overrides=LIMIT)
    sized = scores.assign(size_mm=np.resize([5, 20, np.nan], 300))
    assert_honoured(demur.assess(sized, tmp_path / "sized", overrides=LIMIT | EASY))
