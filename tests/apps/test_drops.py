"""A label joins a file only by its path within one drop, or by a person's answer."""

import random
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from dicom_tools import ultrasound
from workbench import Reader, triage_all

from demur.apps.workbench.workspace import Workspace
from demur.files import file_digest
from demur.model.loaded import predictor_of


def labels_by_file(workspace):
    return {(own.state.pictures[0].digest, own.state.label) for own in workspace.cases.where("images ISNULL")}


@pytest.mark.parametrize("seed", range(12))
def test_no_label_reaches_another_file_than_its_rows(model, new_rows, tmp_path, seed):
    """Three sites use the same names. Each row's label is its own file's checksum, and each answer is truthful."""
    rng, files, predictor = random.Random(seed), iter(new_rows.image), predictor_of(model)
    names = rng.choice([["1.png", "2.png", "3.png"], ["p1/scan.png", "p2/scan.png", "p3/scan.png"]])
    sites = {site: {name: next(files) for name in names} for site in "ABC"}
    folders = dict(zip(sites, rng.choice([("A/", "B/", "C/"), ("scans/",) * 3, ("",) * 3]), strict=True))
    workspace, dropped, joined = Workspace(predictor, tmp_path / "work"), set(), set()
    for _ in range(8):
        images, tables, ada = {}, {}, Reader(workspace)
        for site in rng.sample(sorted(sites), 1 if folders["A"] == folders["B"] else rng.randint(1, 2)):
            sent = {name: file for name, file in sites[site].items() if rng.random() < 0.65}
            images |= {folders[site] + name: file for name, file in sent.items()}
            if rng.random() < 0.75:
                labels = [f"x{file_digest(Path(file))}" for file in sites[site].values()]
                rows = pd.DataFrame({"image": names, "label": labels, "patient": [1, 2, 3] if seed % 2 else ""})
                tables[f"{folders[site]}m.csv"] = rows
                joined |= {label for name, label in zip(names, labels, strict=True) if name in sent}
            dropped.add(site)
        if rng.random() < 0.25:
            ada.upload(images)
            workspace.close()
            ada = Reader(workspace := Workspace(predictor, tmp_path / "work"))
        ada.drop(images, tables, answer=lambda key, dropped=dropped: len(dropped) == 1 and key != "folders")
        found = {(digest, label) for digest, label in labels_by_file(workspace) if label and ":" not in digest}
        assert all(label == f"x{digest}" for digest, label in found)
        assert joined <= {label for _, label in found}
    workspace.close()


def test_files_under_another_path_are_a_question_and_rivals_are_none(workspace, new_rows):
    ada, (one, other, third) = Reader(workspace), new_rows.image[:3]
    rivals = pd.DataFrame({"image": ["p11/scan.png", "p12/scan.png"], "label": ["benign", "malignant"]})
    assert "2 images that did not come" in ada.drop({"scan.png": third}, {"m.csv": rivals})
    ada.drop({"x/A/a.png": one, "x/B/a.png": other}, answer=False)
    ada.drop(tables={"late.csv": b"image,label\nB/a.png,benign\nA/a.png,malignant\n"}, answer=True)
    assert "An earlier drop" in ada.asked[-1]
    states = [workspace.cases.showing(file_digest(Path(own)))[0].state for own in (one, other, third)]
    assert [own.label for own in states] == ["malignant", "benign", ""]


def test_a_dropped_manifest_reaches_no_file_on_the_server_and_its_labels_wait(workspace, rows, tmp_path):
    ada = Reader(workspace)
    for _ in range(2):
        assert "2 images that did not come" in ada.drop(tables={"m.csv": rows[:2]})
    assert [own["absent"] for own in ada.entries().values()] == [True, True]
    assert ada.export(tmp_path / "all.csv")[["label", "label_withheld"]].values.tolist() == [["", "no image"]] * 2
    assert ada.post("drop", images=[{"path": "a.png", "digest": rows.image[0]}], tables=[]).status_code == 422


def test_rows_make_exams_on_a_persons_word_and_differing_labels_stay_the_images(workspace, new_rows):
    ada, files = Reader(workspace, blind=False), {f"{at}.png": new_rows.image[at] for at in range(5)}
    labels = ["malignant", "", "benign", "malignant", "benign"]
    listed = pd.DataFrame({"image": [*files, "5.png"], "label": [*labels, "benign"], "patient": list("AABBCC")})
    notes = ada.drop(files, {"m.csv": listed}, answer=True)
    triage_all(workspace)
    exams = ada.entries()
    assert "Do they make exams?" in ada.asked[0] and "the exam has none, for 1 case: 'B'" in notes
    assert {name: (own["label"], own["absent"]) for name, own in exams.items()} == {
        "A": ("malignant", False),
        "B": ("", False),
        "C": ("benign", True),
    }
    assert [sorted(frame["label"] for frame in exams[name]["frames"]) for name in "AB"] == [["", ""], labels[2:4]]
    assert "0 images added" in ada.drop(files, {"m.csv": listed}) and len(ada.entries()) == 3


def test_dropped_dicom_files_join_their_study_and_one_alone_stays_an_image(workspace, new_rows, tmp_path):
    ada = Reader(workspace, blind=False)
    files = [ultrasound(tmp_path / f"{at}.dcm", [new_rows.image[at]], own) for at, own in enumerate(["P1", "P1", "P2"])]
    ada.drop({"0.dcm": files[0]})
    assert not ada.label(1, "benign")["is_exam"]
    ada.drop({own.name: own for own in files[1:]})
    rows = ada.get("rows", number=ada.get("order"))
    assert sorted((own["patient"], own["date"], own["images"], own["label"]) for own in rows) == [
        ("P1", "2024-01-05", 2, ""),
        ("P2", "2024-01-05", 1, ""),
    ]


def test_without_a_folder_images_stay_as_long_as_their_labels(model, new_rows, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with closing(Workspace(predictor_of(model), None)) as first:
        Reader(first).drop({"1.png": new_rows.image[0]}, {"m.csv": b"image,label\n1.png,benign"})
    with closing(Workspace(predictor_of(model), None)) as second:
        (case,) = Reader(second, blind=False).entries().values()
    assert (case["label"], case["absent"]) == ("benign", False)
