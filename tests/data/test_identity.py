"""Who a case is: the order of rows changes nothing, and no bound counts one patient twice."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, calibrated, read, save, save_dicom, texture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import demur
from demur.data.case import CaseCheck, ViewCheck
from demur.data.checked import CheckedCohort
from demur.data.patients import CaseKey, Patients, key_order, patient_groups
from demur.data.recipe import Recipe
from demur.errors import InputError
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices
from demur.training.partitions import fold_tests

seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([1, 2, 12]))
def test_row_order_changes_no_threshold(seed, digits):
    rng, (label, probability) = np.random.default_rng(seed), calibrated(700, seed, spread=5)
    probability, patient, order = probability.round(digits), rng.integers(350, size=700), rng.permutation(700)
    policy = demur.TriagePolicy(rule_out_target=0.95, rule_in_target=0.9)
    expected = policy.fit(probability, label, patient).policy_
    assert policy.fit(probability[order], label[order], patient[order]).policy_ == expected


@settings(max_examples=20)
@given(seeds)
def test_row_order_changes_no_fold_and_no_patients_case(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"image": [f"{number}.png" for number in range(90)], "label": rng.integers(2, size=90)})
    table["patient"] = rng.integers(50, size=90) if seed % 2 else ""
    shown = dict(zip(table.image, rng.integers(200, size=90).astype(str), strict=True))
    table["xmin"], table["ymin"], table["xmax"], table["ymax"] = np.arange(90), 0, 200, 200

    def folds_and_draws(rows):
        cohort = read_cohort([rows], ReadOptions(), Notices())
        checks = [CaseCheck((ViewCheck(digest=shown[view.path.name], box=view.box),)) for (view,) in cohort.views]
        cases = CheckedCohort.of(cohort, checks, {"0": False, "1": True}, seed)
        parts = [*fold_tests(cases, Recipe(folds=3)), cases.patients.independent]
        return [cases.cohort.cases.id[part].tolist() for part in parts]

    assert folds_and_draws(table.sample(frac=1, random_state=seed)) == folds_and_draws(table)


def test_a_patients_case_is_a_fair_draw_even_among_tied_scores():
    keys = [CaseKey("", str(patient), "") for patient in range(3000) for _ in range(4)]
    label = np.tile(["0", "0", "0", "1"], 3000)
    order = key_order(keys, ["0.5"] * len(keys), label.tolist(), 0)
    drawn = Patients.of(patient_groups([keys[row] for row in order])).independent
    assert drawn.sum() == 3000 and np.mean(label[order][drawn] == "1") == pytest.approx(0.25, abs=0.025)


@pytest.mark.slow
def test_row_order_changes_nothing_that_train_adapt_or_assess_finds(rows, shifted_phantoms, tmp_path):
    """Each order gets a cache of its own, so that the members are really trained twice."""
    site = pd.read_csv(shifted_phantoms)
    site = site.assign(image=[shifted_phantoms.parent / name for name in site.image], patient=site.index // 2)
    rows = rows[:240].sort_values("label", ignore_index=True)
    rows = rows.assign(patient=rows.index // 3, lesion=rows.label + (rows.index // 2).astype(str))
    found = []
    for seed in range(2):
        cohort, local = (table.sample(frac=1, random_state=seed) for table in (rows, site))
        out, options = tmp_path / str(seed), {"images": False, "cache": tmp_path / f"cache{seed}"}
        trained = demur.train(cohort, out / "run", overrides=TINY, **options)
        adapted = demur.adapt(trained.out / "model", local, out / "site", **options)
        assessed = demur.assess(adapted.predictions, out / "scores")
        results = trained, adapted, assessed
        tables = [
            result.predictions.drop(columns="image", errors="ignore").sort_values("id").to_csv(index=False)
            for result in results
        ]
        found.append((tables, [result.findings | {"parent": ""} for result in results]))
        assert adapted.predictions.image.tolist() == list(map(str, local.image))
    assert found[0] == found[1]


def test_two_manifests_do_not_share_their_patients(model, rows, tmp_path):
    for name, row in (("a", 0), ("b", 1)):
        rows[row : row + 1].assign(patient=1, lesion=1, label="").to_csv(tmp_path / f"{name}.csv", index=False)
    table = model.predict(tmp_path / "a.csv", tmp_path / "b.csv")
    assert table.probability.tolist() == model.predict(rows[:2]).probability.tolist() and table.id.is_unique


def test_audited_manifests_can_be_compared_and_joined(rows, tmp_path):
    def audited(name, cases, **options):
        return demur.audit(cases, tmp_path / name, images=False, **options)

    one, other = (audited(name, rows[start : start + 6]).out / "manifest.csv" for name, start in (("a", 0), ("b", 6)))
    assert "overlap" not in audited("apart", one, against=other).findings["problems"]
    assert pd.concat(map(pd.read_csv, (one, other))).group.nunique() == 12
    returning = rows[20:22].assign(patient=[rows.patient[0], "new"])
    assert audited("again", returning, against=one).findings["problems"]["overlap"] == 1


def test_dicom_folders_that_share_a_patient_overlap(tmp_path):
    for seed, (folder, patient) in enumerate([("a", "MRN-17"), ("a", "MRN-18"), ("b", "MRN-19"), ("b", "MRN-18")]):
        (tmp_path / folder).mkdir(exist_ok=True)
        save_dicom(tmp_path / folder / f"{seed}.dcm", texture(seed), PatientID=patient)
    result = demur.audit(tmp_path / "a", tmp_path / "out", against=tmp_path / "b")
    listed = (result.out / "findings.csv").read_text()
    assert (
        "1 has the patient id of 3" in listed and "MRN" not in listed and result.findings["problems"] == {"overlap": 1}
    )


def test_frames_of_one_cine_are_one_patients_and_are_known_again(rows, tmp_path):
    frames = np.stack([np.asarray(Image.open(path)) for path in rows.image[:12]])
    cine = rows[:12].assign(image=save_dicom(tmp_path / "cine.dcm", frames), frame=range(12))
    cohort = pd.concat([cine[:6], rows[12:90]]).drop(columns="patient")
    trained = demur.train(cohort, tmp_path / "run", overrides=TINY, images=False)
    assert trained.findings["patients"] == 79 and trained.predictions.fold[:6].nunique() == 1
    with pytest.raises(InputError, match="trained on"):
        demur.adapt(trained.out / "model", cine[6:], tmp_path / "site")


def test_images_of_one_study_are_one_patients(tmp_path):
    for seed, study in enumerate(["1.2.3", "1.2.3", "1.2.4"]):
        save_dicom(tmp_path / f"{seed}.dcm", texture(seed), StudyInstanceUID=study)
    assert patient_groups(read(tmp_path).keys).tolist() == [0, 0, 1]


@pytest.fixture
def twenty_rows_a_patient():
    probability = np.append(np.linspace(0.01, 0.4, 30), np.linspace(0.6, 0.99, 30))
    table = pd.DataFrame({"label": probability > 0.5, "probability": probability, "patient": range(60)})
    return table.loc[table.index.repeat(20)].reset_index(drop=True)


@pytest.mark.parametrize("fault", ["merged cells", "merged ids", "id", "numbered id", "image", "group"])
def test_no_bound_counts_rows_that_may_be_one_patients(twenty_rows_a_patient, tmp_path, fault):
    table = twenty_rows_a_patient
    patient = table.pop("patient")
    first_only = patient.mask(patient.duplicated())
    table = table.assign(
        **{
            "merged cells": {"patient": first_only},
            "merged ids": {"id": first_only},
            "id": {"id": patient},
            "numbered id": {"id": [f"{name}#{row}" for row, name in patient.items()]},
            "image": {"image": patient},
            "group": {"patient": None, "group": patient},
        }[fault]
    )
    found = demur.assess(table, tmp_path, independent=True).findings
    assert found["patients"] == found["policy"]["units"] == 60 and found["policy"]["rule_out"]["threshold"] is None
    assert found["policy"]["evidence"] == ("unverified" if "merged" in fault else "exact")
    why = "fill the patient down" if "merged" in fault else "repeat another's id"
    assert fault == "group" or why in " ".join(found["notices"])


def test_a_manifests_unnamed_and_repeated_cases_count_no_more_than_a_score_tables(model, shifted_phantoms, tmp_path):
    site = pd.read_csv(shifted_phantoms)[:60]
    site["image"] = [shifted_phantoms.parent / name for name in site.image]
    merged = site.assign(patient=site.patient.where(site.index % 3 == 0))
    adapted = demur.adapt(model, merged, tmp_path / "merged", images=False).findings
    assert (adapted["patients"], adapted["policy"]["evidence"]) == (20, "unverified")
    repeated = site.drop(columns="patient").assign(id=site.index // 4)
    assert demur.evaluate(model, repeated, tmp_path / "repeated", images=False).findings["patients"] == 15


def test_patients_who_are_also_in_another_split_give_no_exact_bound(model, shifted_phantoms, tmp_path):
    site = pd.read_csv(shifted_phantoms)[:60]
    site = site.assign(image=[shifted_phantoms.parent / name for name in site.image], split=["train", "site"] * 30)
    for patient, evidence in ((site.index, "exact"), (site.index // 2, "unverified")):
        found = demur.adapt(model, site.assign(patient=patient), tmp_path / evidence, split="site").findings
        assert found["policy"]["evidence"] == evidence


def test_force_spares_a_projects_own_figures(tmp_path):
    thesis = save(tmp_path / "figures/thesis.png")
    with pytest.raises(InputError, match="not even force"):
        demur.assess(pd.DataFrame({"label": [0, 1], "probability": [0.2, 0.7]}), tmp_path, force=True)
    assert thesis.exists()


def test_an_output_never_lands_on_a_mask_or_an_annotation(model, tmp_path):
    save(tmp_path / "in/test-image/0.png")
    mask = save(tmp_path / "in/test-mask/0.png", np.pad(np.full((40, 72), 255, np.uint8), 28))
    (tmp_path / "in/label4test.csv").write_text("0.png,1\n")
    for out in (mask, tmp_path / "in/label4test.csv"):
        with pytest.raises(InputError, match="which is an input"):
            demur.predict(model, tmp_path / "in", out=out, force=True)
