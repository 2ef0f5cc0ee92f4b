"""A Cohort that was read once stands in for its path."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from demur.errors import ArgumentError, InputError
from demur.io.reading import Purpose, as_sources, paths_among, read_cohort
from demur.io.rows import ReadOptions
from demur.io.sites import Naming
from demur.progress import Notices

UNLABELLED = Purpose(rests_on_labels=False)


def read(*sources, purpose=UNLABELLED, notices=None, **options):
    notices = Notices(quiet=True) if notices is None else notices
    return read_cohort(as_sources(sources), ReadOptions(**options), notices, purpose)


def site(folder, **columns):
    folder.mkdir()
    mask = Image.new("L", (40, 40))
    mask.paste(255, (5, 5, 20, 25))
    for name in "abcd":
        Image.effect_noise((40, 40), 50).save(folder / f"{name}.png")
        mask.save(folder / f"{name}_mask.png")
    table = {"image": [f"{name}.png" for name in "abcd"], "mask": [f"{name}_mask.png" for name in "abcd"]}
    table |= {"label": ["benign", "malignant", "benign", "cyst"], "patient": [1, 1, 2, 3], "ward": list("xxyy")}
    pd.DataFrame(table | columns).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def whole_result(*sources, purpose):
    notices = Notices(quiet=True)
    cohort = read(*sources, purpose=purpose, notices=notices)
    tables = cohort.cases.to_dict(), cohort.extra.to_dict(), cohort.identified.tolist()
    return cohort.name, cohort.descriptions, tables, cohort.views, cohort.keys, cohort.files, cohort.account, notices


@pytest.mark.parametrize("naming", [None, Naming(), Naming("ward"), Naming(None, ["Leeds"], ["A clinic"])])
def test_it_gives_what_its_path_gives_without_its_files(tmp_path, naming):
    path, purpose = site(tmp_path / "north"), Purpose(["malignant"], naming=naming)
    expected, cohort = whole_result(path, purpose=purpose), read(path)
    shutil.rmtree(path.parent)
    assert whole_result(cohort, purpose=purpose) == expected
    assert paths_among([cohort]) == [path]


def test_it_is_one_of_several_sites_and_is_not_changed_by_that(tmp_path):
    north, south, purpose = site(tmp_path / "north"), site(tmp_path / "south"), Purpose(naming=Naming())
    cohort = read(north)
    expected = whole_result(north, south, purpose=purpose)
    assert whole_result(cohort, south, purpose=purpose) == expected
    assert whole_result(cohort, read(south), purpose=purpose) == expected
    assert whole_result(cohort, purpose=purpose) == whole_result(north, purpose=purpose)


def test_among_sites_it_keeps_the_name_that_it_was_read_with(tmp_path):
    named = read(site(tmp_path / "north"), purpose=Purpose(naming=Naming(names=["Leeds"])))
    south = read(site(tmp_path / "south"))
    for cohort in (named, read(named, purpose=Purpose(naming=Naming()))):
        assert read(cohort, south, purpose=Purpose(naming=Naming())).sites == ["Leeds", "south"]


def test_its_options_stay_and_new_ones_are_refused(tmp_path):
    cohort = read(site(tmp_path / "north", split=list("abbb")), split="b", label_map={"cyst": "NA"})
    again = read(cohort)
    assert again.cases.label.tolist() == ["malignant", "benign", ""]
    assert again.in_another_split.tolist() == [True, False, False]
    assert len(cohort) == 3 and repr(cohort).startswith("<Cohort north/cohort.csv: 3 cases, 3 patients, 3 boxes; 1 'b")
    with pytest.raises(ArgumentError, match="already been read, so split and mpp can't apply"):
        read(cohort, split="a", mpp=0.5)


@pytest.mark.parametrize(
    ("patients", "counted"),
    [([""] * 4, "no patient ids"), (["a", "a", "", ""], "1 patient and 2 cases with no patient")],
)
def test_an_exam_without_a_patient_id_is_not_counted_as_a_patient(tmp_path, patients, counted):
    cohort = read(site(tmp_path / "north", patient=patients, exam=["E1", "E1", "E2", "E3"]))
    assert f"4 cases, {counted}," in repr(cohort)


def test_its_questions_stop_what_rests_on_labels(tmp_path):
    cohort = read(site(tmp_path / "north", patient=["ANONYMOUS"] * 4))
    assert "1 open question" in repr(cohort) and len(read(cohort)) == 4
    with pytest.raises(InputError, match="holds no ids"):
        read(read(cohort), purpose=Purpose())


def test_a_reading_that_does_not_fit_the_command_is_refused(tmp_path):
    cohort = read(site(tmp_path / "north"))
    with pytest.raises(InputError, match="needs 'components'"):
        read(cohort, purpose=Purpose(mask_components=True))
    with pytest.raises(InputError, match="was changed"):
        read(cohort.take([0, 1]))
    cohort.cases.loc[0, "label"] = "malignant"
    with pytest.raises(InputError, match="was changed"):
        read(cohort)


def test_classes_at_another_level_of_folders_are_refused(tmp_path):
    for folder in ("north/solid", "north/cyst", "south/solid"):
        (tmp_path / folder).mkdir(parents=True)
        Image.effect_noise((40, 40), 50).save(tmp_path / folder / "a.png")
    with pytest.raises(InputError, match="level of folders"):
        read(read(tmp_path), purpose=Purpose(["solid"]))
    assert set(read(read(tmp_path, class_level=2), purpose=Purpose(["solid"])).cases.label) == {"solid", "cyst"}


def test_it_keeps_its_files_when_the_working_folder_changes(tmp_path, monkeypatch):
    path = site(tmp_path / "north")
    monkeypatch.chdir(path.parent)
    cohort = read(Path("cohort.csv"))
    monkeypatch.chdir(site(tmp_path / "south").parent)
    assert read(cohort).files == set(path.parent.iterdir())
