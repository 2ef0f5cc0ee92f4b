"""Copies of a picture and frames of a video are one patient's."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import read, save, texture
from scipy.ndimage import gaussian_filter1d

from demur.data import near_copies
from demur.data.case import CaseCheck
from demur.data.checked import CheckedCohort
from demur.data.patients import patient_groups
from demur.data.recipe import Recipe
from demur.io.loading import load_view
from demur.io.rows import ReadOptions
from demur.io.tables.scores import read_scores

CROP = Recipe().crop


def checked(source):
    cohort = read(source)
    checks = [CaseCheck((load_view(view, [CROP], digest=True)[0],)) for (view,) in cohort.views]
    return CheckedCohort.of(cohort, checks, {}, 0)


def joined(ids, group):
    """The ids of each group of several cases."""
    return sorted(sorted(own) for _, own in pd.Series(list(ids)).groupby(group) if len(own) > 1)


def test_near_copies_are_one_patient_and_count_once(tmp_path):
    for seed in range(30):
        save(tmp_path / f"{seed}.png", texture(seed))
    save(tmp_path / "flipped.png", texture(0)[:, ::-1])
    save(tmp_path / "lossy.jpg", texture(0), quality=40)
    save(tmp_path / "brighter.png", texture(1) // 2 + 100)
    cases = checked(tmp_path)
    assert joined(cases.cohort.cases.id, cases.group) == [["0", "flipped", "lossy"], ["1", "brighter"]]
    assert cases.patients.independent.sum() == 30
    note = cases.patients.caveats(cases.cohort.keys)[0]
    assert note.startswith("5 cases are near copies") and "2 groups of up to 3" in note


def test_a_large_cohort_finds_its_copies_with_a_bounded_number_of_comparisons_for_each(monkeypatch):
    compared, nearest = [], near_copies._nearest

    def counting(signatures, rows, among):
        compared.append(len(rows) * len(among))
        return nearest(signatures, rows, among)

    for name, value in {"_ALL_PAIRS": 0, "_CELL": 32, "_nearest": counting}.items():
        monkeypatch.setattr(near_copies, name, value)
    rng, for_each = np.random.default_rng(0), []
    for count in (512, 4096):
        pictures = rng.normal(size=(count, near_copies.RINGS, near_copies.ANGLES)).astype(np.float16)
        pictures[-50:] = np.roll(pictures[:50], 7, axis=2) + rng.normal(0, 0.1, pictures[:50].shape)
        compared.clear()
        pairs = set(map(tuple, near_copies._shortlist(pictures).tolist()))
        assert {(own, count - 50 + own) for own in range(50)} <= pairs
        for_each.append(sum(compared) / count)
    assert for_each[1] < 1.5 * for_each[0]


def test_a_template_does_not_chain_many_named_patients(tmp_path):
    for seed in range(30):
        save(tmp_path / f"{seed}.png", texture(99) // 10 * 9 + texture(seed) // 10)
    table = pd.DataFrame({"image": [f"{seed}.png" for seed in range(30)], "patient": range(30)})
    table.to_csv(tmp_path / "cohort.csv", index=False)
    cases = checked(tmp_path / "cohort.csv")
    assert len(set(cases.group)) == 30 and "30 cases of over 20 patients" in cases.patients.joined


def test_scoring_alone_looks_for_no_copies(tmp_path):
    ((view,),) = read(save(tmp_path / "a.png")).views
    assert load_view(view, [CROP])[0].rings is None


NAMES = {
    "roboflow": (["train/7_png.rf.0a1b.jpg", "valid/7_png.rf.9f8e.jpg", "train/17_png.rf.0a1b.jpg"], [0, 0, 1]),
    "roboflow video": (["a_mp4-0_jpg.rf.0a.jpg", "a_mp4-0012_jpg.rf.1b.jpg", "b_mp4-0_jpg.rf.2c.jpg"], [0, 0, 1]),
    "cvat": (["a/frame_000000.PNG", "a/frame_000007.PNG", "b/frame_000000.PNG"], [0, 0, 1]),
    "cvat, then roboflow": (["frame_000001_PNG.rf.0a.jpg", "frame_000002_PNG.rf.1b.jpg", "1_PNG.rf.2c.jpg"], [0, 0, 1]),
    "other names": (["frame_1.png", "frame_2.png", "scan_000003.png"], [0, 1, 2]),
}


@pytest.mark.parametrize(("names", "expected"), NAMES.values(), ids=NAMES)
def test_exported_names_tell_the_origin(tmp_path, names, expected):
    table = pd.DataFrame({"image": names, "label": [0, 1, 1], "probability": [0.1, 0.5, 0.9]})
    table.to_csv(tmp_path / "cohort.csv", index=False)
    assert patient_groups(read(tmp_path / "cohort.csv").keys).tolist() == expected
    assert read_scores(table, ReadOptions(), False, [], 0).patients.independent.sum() == len(set(expected))


def test_frames_that_name_their_patients_stay_apart(tmp_path):
    (tmp_path / "cohort.csv").write_text("image,patient\nframe_000000.PNG,a\nframe_000001.PNG,b\n")
    assert patient_groups(read(tmp_path / "cohort.csv").keys).tolist() == [0, 1]


def task(number, mode):
    return f"<task><id>{number}</id><mode>{mode}</mode></task>"


PROJECT = (
    f"<project><tasks>{task(1, 'interpolation')}{task(2, 'interpolation')}{task(3, 'annotation')}</tasks></project>"
)


@pytest.mark.parametrize(
    ("meta", "tasks", "expected"),
    [
        (task(1, "interpolation"), ["", ""], [0, 0]),
        (task(1, "annotation"), ["", ""], [0, 1]),
        (PROJECT, [1, 1, 2, 2, 3, 3], [0, 0, 1, 1, 2, 3]),
    ],
)
def test_a_cvat_video_task_is_one_group(tmp_path, meta, tasks, expected):
    images = "".join(f'<image name="{at}.png" task_id="{own}"/>' for at, own in enumerate(tasks))
    (tmp_path / "annotations.xml").write_text(f"<annotations><meta>{meta}</meta>{images}</annotations>")
    assert patient_groups(read(tmp_path / "annotations.xml").keys).tolist() == expected


def test_a_coco_video_is_one_group(tmp_path):
    images = [{"id": at, "file_name": f"{at}.png", "video_id": video} for at, video in enumerate([0, 0, 1])]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "categories": []}))
    assert patient_groups(read(tmp_path / "coco.json", columns={"label": "object"}).keys).tolist() == [0, 0, 1]


def test_the_best_correlation_is_that_of_trying_every_turn_flip_and_zoom():
    """The search also tries half turns, so it may do a little better on unrelated pictures."""
    rng = np.random.default_rng(0)
    one = rng.normal(size=(3, near_copies.RINGS, near_copies.ANGLES))
    other = np.stack([np.roll(one[0], (3, 7), (0, 1)), np.roll(one[1, :, ::-1], (-8, 40), (0, 1)), one[0]])
    noisy = other + rng.normal(0, 0.5, other.shape)
    one, other = (gaussian_filter1d(own, 1, mode="wrap").astype(np.float16) for own in (one, noisy))

    def correlations(first, second):
        for zoom in range(-8, 9):
            here, there = first[max(zoom, 0) : 32 + min(zoom, 0)], second[max(-zoom, 0) : 32 + min(-zoom, 0)]
            for turned in (np.roll(there[:, ::side], turn, 1) for side in (1, -1) for turn in range(96)):
                yield np.vdot(here, turned) / np.linalg.norm(here) / np.linalg.norm(turned)

    weight = np.sqrt(near_copies._RADII)[:, None]
    expected = [max(correlations(*pair)) for pair in zip(one * weight, other * weight, strict=True)]
    assert min(expected[:2]) > 0.85 and expected[2] < 0.2
    assert near_copies._best_correlation(one, other) == pytest.approx(expected, abs=0.005)
