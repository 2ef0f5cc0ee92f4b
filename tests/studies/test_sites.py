"""Several sites: leaving each out, and what is said of them."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import TWO_FOLDS, calibrated, flags, run

import demur
from demur.errors import InputError

ANSWERS = ["probability", "unfamiliarity", "tier", "reason", "member_1", "member_2"]


@pytest.fixture
def three(rows):
    patient = pd.factorize(rows.patient)[0]
    return {name: rows[patient % 3 == at] for at, name in enumerate(("north", "south", "west"))}


def left_out(result, site):
    table = pd.read_csv(result.out / "site_predictions.csv")
    return table[table.site == site].set_index("id").sort_index()


@pytest.mark.slow
def test_a_left_out_sites_labels_reach_nothing_that_scores_it(three, tmp_path):
    changed = three | {"west": three["west"].assign(label=np.random.default_rng(0).permutation(three["west"].label))}
    first, second = (
        demur.train(own, tmp_path / name, recipe="thyroid", overrides=TWO_FOLDS, cache=tmp_path / f"cache-{name}")
        for name, own in (("first", three), ("second", changed))
    )
    assert (left_out(first, "west").label != left_out(second, "west").label).mean() > 0.3
    pd.testing.assert_frame_equal(left_out(first, "west")[ANSWERS], left_out(second, "west")[ANSWERS])
    policies = [
        next(site["policy"] for site in own.findings["sites"]["results"] if site["name"] == "west")
        for own in (first, second)
    ]
    assert policies[0] == policies[1]
    # The same labels do reach the other sites, so this comparison can tell.
    assert not np.allclose(left_out(first, "north").probability, left_out(second, "north").probability, atol=0.01)
    assert second.findings["sites"]["results"][0]["name"] == "west" and second.summary[0].startswith("At west")


@pytest.mark.slow
def test_files_and_a_column_give_the_same_sites(three, tmp_path):
    for name, table in three.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    files = [tmp_path / f"{name}.csv" for name in three]
    assert run("train", *files, "--recipe=thyroid", "--out", tmp_path / "files", *flags(TWO_FOLDS)) == 0
    joined = pd.concat(table.assign(Hospital=name) for name, table in three.items())
    by_column = demur.train(joined, tmp_path / "column", recipe="thyroid", overrides=TWO_FOLDS, site="hospital")
    for found in (json.loads((tmp_path / "files/metrics.json").read_text()), by_column.findings):
        assert {site["name"]: site["cases"] for site in found["sites"]["results"]} == {
            name: len(table) for name, table in three.items()
        }
        expected = found["sites"]["pooled"]["auroc"]
        assert expected["new_site"]["low"] < expected["mean"]["low"] < expected["mean"]["value"]
    assert set(pd.read_csv(tmp_path / "files/predictions.csv")) <= set(
        pd.read_csv(tmp_path / "files/site_predictions.csv")
    )


def test_a_column_called_site_is_not_the_hospital_unless_named(model, new_rows, tmp_path):
    lobes = new_rows[:80].assign(site=["left", "right"] * 40)
    assert demur.evaluate(model, lobes, tmp_path / "plain").findings["sites"] is None
    assert len(demur.evaluate(model, lobes, tmp_path / "named", site="site").findings["sites"]["results"]) == 2
    with pytest.raises(InputError, match="is empty in 1 of 80 rows"):
        demur.evaluate(model, lobes.assign(site=["", *lobes.site[1:]]), tmp_path / "gap", site="site")


def test_a_shared_image_is_a_leak_and_a_site_with_one_class_is_tested_as_far_as_it_can_be(three, tmp_path):
    three["south"] = pd.concat([three["south"], three["north"][:4].assign(patient=list("abcd"))])
    three["west"] = three["west"][three["west"].label == "benign"]
    result = demur.train(three, tmp_path, recipe="thyroid", overrides=TWO_FOLDS)
    results = {site["name"]: site for site in result.findings["sites"]["results"]}
    assert any("That is a leak" in note for note in result.findings["notices"])
    assert results["west"]["metrics"]["auroc"]["value"] is None and results["west"]["cases"] == len(three["west"])
    assert any("There is no AUROC for west" in line for line in result.summary)
    assert any("Two sites can't say what to expect" in line for line in result.summary)


def scores(seed, noise=0.0):
    label, probability = calibrated(300, seed)
    probability = np.where(np.random.default_rng(seed + 50).random(300) < noise, 1 - probability, probability)
    return pd.DataFrame({"label": label.astype(int), "probability": probability, "patient": np.arange(300)})


def test_assess_puts_the_worst_site_first_and_keeps_each_sites_patients_apart(tmp_path):
    found = demur.assess({"a": scores(1), "b": scores(2, noise=0.4), "c": scores(3)}, tmp_path / "dict").findings
    assert found["patients"] == 900 and found["sites"]["results"][0]["name"] == "b"
    table = pd.concat(scores(seed).assign(centre=name) for seed, name in enumerate("abc"))
    found = demur.assess(table, tmp_path / "column", site="centre").findings
    assert found["patients"] == 900 and any("number its own patients" in note for note in found["notices"])


def test_one_small_site_does_not_change_how_the_others_ids_are_read(tmp_path):
    a, b = scores(1).assign(centre="a"), scores(2).assign(centre="b", patient=np.arange(270, 570))
    table = pd.concat([a, b, scores(3)[:3].assign(centre="tiny")])
    assert demur.assess(table, tmp_path, site="centre").findings["patients"] == 570


def test_sites_that_may_be_one_are_refused(tmp_path):
    with pytest.raises(InputError, match="Spell them alike"):
        demur.assess(scores(1).assign(centre=["Kraków", "Krakow"] * 150), tmp_path, site="centre")
    with pytest.raises(InputError, match="hold the same scores"):
        demur.assess({"a": scores(1), "b": scores(1)[::-1]}, tmp_path)
