"""Each layout of a cohort, and how rows become cases and groups."""

import numpy as np
import pytest
from helpers import DATA, needs_data, read, save, save_dicom, texture
from hypothesis import given
from hypothesis import strategies as st

from demur.data.patients import CaseKey, patient_groups, split
from demur.errors import InputError
from demur.training.nets.few_shot import draw_episode


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def boxes(cohort):
    return [
        (label, view.box and tuple(round(edge, 1) for edge in view.box))
        for label, (view,) in zip(cohort.cases.label, cohort.views, strict=True)
    ]


def test_class_folders_ignore_clutter_and_find_dicom_without_a_suffix(tmp_path):
    save(tmp_path / "normal/x.PNG", format="PNG")
    save(tmp_path / "tumour/deep/x.png")
    save_dicom(tmp_path / "tumour/IM0001", texture(), PatientID="SECRET")
    for junk in (".DS_Store", "normal/._x.PNG", "normal/Thumbs.db", "__MACOSX/x.png"):
        write(tmp_path / junk, "junk")
    assert read(tmp_path).cases[["id", "label", "patient"]].to_numpy().tolist() == [
        ["normal/x", "normal", ""],
        ["IM0001", "tumour", "dicom-patient-1"],
        ["tumour/deep/x", "tumour", ""],
    ]


def test_tn3k_names_restart_in_each_split(tmp_path):
    mask = np.zeros((96, 128), np.uint8)
    mask[20:70, 10:60] = 255
    for name, label in (("test", 1), ("trainval", 0)):
        save(tmp_path / f"{name}-image/0000.jpg")
        save(tmp_path / f"{name}-mask/0000.jpg", mask)
        write(tmp_path / f"label4{name}.csv", f"0000.jpg,{label}\n")
    assert read(tmp_path).cases.id.tolist() == ["test-image/0000", "trainval-image/0000"]
    assert boxes(read(tmp_path, split="test")) == [("1", (10, 20, 60, 70))]


@needs_data
def test_the_real_layouts():
    thyroid = read(DATA / "tn5000")
    assert (len(thyroid), (thyroid.cases.label == "1").sum(), (thyroid.cases.split == "val").sum()) == (4000, 2843, 500)
    assert read(DATA / "tn3k-sample", split="test").boxed == 3
    assert read(DATA / "ddti/cohort.csv").cases.patient.nunique() == 291


def test_views_of_a_lesion_are_one_case_within_a_patient(tmp_path):
    rows = ["a.png,1,p,L", "b.png,,p,L", "c.png,0,q,L", "d.png,0,,L", "e.png,0,,L", "f.png,0,r,M", "g.png,1,r,M"]
    cohort = read(write(tmp_path / "m.csv", "\n".join(["image,label,patient,lesion", *rows])))
    assert cohort.cases.id.tolist() == ["p/L", "q/L", "L", "L#2", "M"]
    assert list(map(len, cohort.views)) == [2, 1, 1, 1, 2]
    assert cohort.cases.label[0] == "1" and "disagree on the label" in cohort.views[-1][0].fault


def test_groups_join_through_patients_and_identical_images():
    groups = patient_groups(
        [CaseKey("", name, "") for name in ("p", "p", "q", "", "", "")], [["a"], ["b"], ["b"], ["c"], ["c"], ["d"]]
    )
    assert groups.tolist() == [0, 0, 0, 1, 1, 2]


@given(st.integers(0, 10**6), st.sampled_from([(0.2,) * 5, (0.85, 0.1, 0.05)]))
def test_splits_are_grouped_and_stratified(seed, shares):
    rng = np.random.default_rng(seed)
    groups = rng.integers(300, size=600)
    classes = rng.choice(3, 300, p=[0.7, 0.2, 0.1])[groups]
    part = split(classes, groups, shares, seed, "abc", "parts")
    assert all(len(set(part[groups == group])) == 1 for group in set(groups))
    for kind in range(3):
        assert np.bincount(part[classes == kind]) == pytest.approx(np.multiply(shares, np.sum(classes == kind)), abs=4)


def test_a_class_too_small_for_every_fold_is_named():
    with pytest.raises(InputError, match=r"'rare' has too few patients \(2\)"):
        split((np.arange(40) < 4).astype(int), np.arange(40) // 2, [0.2] * 5, 0, ["common", "rare"], "folds")


@given(st.integers(0, 10**6))
def test_few_shot_support_and_query_never_share_a_patient(seed):
    rng = np.random.default_rng(seed)
    classes, groups = np.arange(120) % 4, rng.integers(40, size=120)
    episode = draw_episode(classes, groups, 3, 5, None, rng)
    assert episode.support.shape == (3, 5) and not set(groups[episode.support.ravel()]) & set(groups[episode.query])
    assert (classes[episode.query] == episode.classes[episode.answers]).all()
