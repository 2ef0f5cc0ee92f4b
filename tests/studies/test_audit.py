"""`audit`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, read, save, texture
from PIL import Image

import demur
from demur.data.near_copies import near_copies, rings
from demur.errors import InputError


def test_copies_match_and_other_pictures_do_not(tmp_path):
    pictures = [Image.fromarray(texture(seed, (200, 200))) for seed in range(40)]
    pictures[3].save(tmp_path / "lossy.jpg", quality=25)
    pictures += [
        pictures[0].transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        pictures[1].rotate(90),
        pictures[2].rotate(17, Image.Resampling.BICUBIC).crop((20, 20, 180, 180)),
        Image.open(tmp_path / "lossy.jpg").resize((120, 120)),
    ]
    found = near_copies({f"{at:02}": rings(picture) for at, picture in enumerate(pictures)})
    pairs = sorted((int(one), int(other)) for one in found for other in found[one] if one < other)
    assert pairs == [(0, 40), (1, 41), (2, 42), (3, 43)]


def test_every_problem_at_once_and_a_manifest_that_trains(rows, tmp_path):
    rows, rng = rows[:120].copy(), np.random.default_rng(0)
    rows = rows.assign(
        id=[f"c{number}" for number in rows.index],
        scanner=np.where(rows.label == "benign", "A", "=B"),
        age=rng.integers(20, 80, 120),
    )
    (tmp_path / "broken.png").write_text("no picture")
    rows.loc[:2, "image"] = [
        "gone.png",
        "broken.png",
        str(save(tmp_path / "blank.png", np.zeros((176, 224), np.uint8))),
    ]
    rows.loc[3, ["xmin", "xmax"]], rows.loc[4, "xmax"], rows.loc[5, "label"] = [400, 500], 1, ""
    rows.loc[7] = rows.loc[6].copy()
    rows.loc[7, ["id", "patient", "image", "label"]] = (
        "c7",
        "x",
        str(shutil.copy(rows.image[6], tmp_path / "same.png")),
        "other",
    )
    rows.loc[9, "image"] = str(save(tmp_path / "flipped.jpg", np.fliplr(Image.open(rows.image[8]))))
    rows.to_csv(tmp_path / "m.csv", index=False)
    rows[10:11].to_csv(tmp_path / "other.csv", index=False)
    result = demur.audit(tmp_path / "m.csv", tmp_path / "audit", against=tmp_path / "other.csv", positive="malignant")
    listed = pd.read_csv(result.out / "findings.csv", keep_default_na=False)
    assert list(listed) == ["id", "problem", "detail"]
    assert listed[listed.id != ""].groupby("problem").id.agg(" ".join).to_dict() == {
        "missing_file": "c0",
        "unreadable": "c1",
        "blank": "c2",
        "box_outside": "c3",
        "bad_annotation": "c4",
        "missing_label": "c5",
        "exact_duplicate": "c6 c7",
        "conflicting_labels": "c6 c7",
        "near_duplicate": "c8 c9",
        "relabelled_copy": "c8 c9",
        "overlap": "c10",
    }
    suspicious = {probe["probe"]: probe["suspicious"] for probe in result.findings["shortcuts"]}
    assert suspicious["column scanner"] and not suspicious["column age"] and not suspicious["image size"]
    cohort = read(result.out / "manifest.csv")
    group = cohort.cases.set_index("id").patient
    assert len(cohort) == 112 and "c6" not in group and group.c8 == group.c9 and "=B" in set(cohort.extra.scanner)
    assert demur.train(result.out / "manifest.csv", tmp_path / "run", overrides=TINY).findings["patients"] == 111


@pytest.mark.parametrize(("label", "flagged"), [("benign", []), ("", []), ("malignant", ["c0", "c1"])])
def test_a_near_copy_with_another_label_is_named(rows, tmp_path, label, flagged):
    table = rows[:20].assign(id=[f"c{at}" for at in range(20)])
    table.loc[1, "image"] = str(save(tmp_path / "again.jpg", np.asarray(Image.open(table.image[0]))))
    table.loc[:1, "label"] = "benign", label
    result = demur.audit(table, tmp_path / "audit")
    listed = pd.read_csv(result.out / "findings.csv")
    assert listed.id[listed.problem == "relabelled_copy"].tolist() == flagged
    assert ("another label" in " ".join(result.summary)) == bool(flagged)


def test_it_needs_no_labels_but_refuses_a_cohort_of_nothing_usable(tmp_path):
    save(tmp_path / "in/a.png")
    assert demur.audit(tmp_path / "in", tmp_path / "one").findings["usable"] == 1
    (tmp_path / "in/a.png").write_text("")
    with pytest.raises(InputError, match=r"(?s)No case could be read.*a\.png"):
        demur.audit(tmp_path / "in", tmp_path / "none")
