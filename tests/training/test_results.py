"""A study that is run again takes its readings and scores from the cache, and never takes stale ones."""

import shutil
from collections import Counter

import pandas as pd
import pytest
from helpers import TINY, TINY_FINDER
from PIL import Image

import demur
from demur.data.case import View, ViewCheck
from demur.io import loading
from demur.io.phantoms import write_exams
from demur.model.cache import Cache
from demur.model.networks import FrozenHeads
from demur.model.scoring import Instance
from demur.training.results import Results

QUICK = {"folds": 2, "members": 1, "heads.min_steps": 20}


@pytest.fixture
def work(monkeypatch):
    """Counts the files that are decoded and the crops that are scored."""
    counts, read_image, run = Counter(), loading.read_image, FrozenHeads.run
    monkeypatch.setattr(loading, "read_image", lambda *given: counts.update(["decoded"]) or read_image(*given))
    monkeypatch.setattr(FrozenHeads, "run", lambda *given: counts.update(["scored"]) or run(*given))
    return counts


def tables_of(result):
    return {file.name: file.read_bytes() for file in result.out.glob("*.csv")}


@pytest.mark.parametrize(
    ("per", "settings"),
    [
        ("image", TINY),
        pytest.param("image", TINY_FINDER | {"finder.min_steps": 80, "finder.epochs": 1}, marks=pytest.mark.slow),
        pytest.param("patient", TINY_FINDER | {"finder.min_steps": 80, "finder.epochs": 1}, marks=pytest.mark.slow),
    ],
)
def test_a_second_run_decodes_and_scores_nothing_and_gives_the_same_files(like_phantoms, tmp_path, work, per, settings):
    cohort = like_phantoms if per == "image" else write_exams(tmp_path / "exams", 50)
    asked = {"recipe": "thyroid", "overrides": settings | QUICK, "per": per, "images": False}
    first, cold = demur.train(cohort, tmp_path / "first", **asked), work.copy()
    work.clear()
    second = demur.train(cohort, tmp_path / "second", **asked)
    assert cold["scored"] >= 120 and work == {"scored": 1}  # The probe picture of the saved model.
    assert tables_of(second) == tables_of(first) and second.findings == first.findings


def test_a_changed_file_box_or_head_gives_what_an_empty_cache_gives(like_phantoms, tmp_path):
    cohort = shutil.copytree(like_phantoms.parent, tmp_path / "data") / like_phantoms.name
    rows, settings = pd.read_csv(cohort), TINY | QUICK

    def trained(name):
        return tables_of(demur.train(cohort, tmp_path / name, overrides=settings, cache=tmp_path / "cache"))

    before = trained("before")
    image = cohort.parent / rows.image[0]
    Image.open(image).point(lambda value: value // 2).save(image)
    rows.assign(xmin=rows.xmin - 3 * (rows.index == 1)).to_csv(cohort, index=False)
    changed = trained("changed")
    settings["heads.min_steps"] += 5
    other_heads = trained("other-heads")
    for kind in ("results", "members"):
        shutil.rmtree(tmp_path / "cache" / kind)
    assert before != changed != other_heads == trained("afresh")


def test_an_entry_is_of_one_work_on_the_same_bytes_and_a_fault_is_tried_again(tmp_path):
    files, asked = [tmp_path / name for name in "ab"], []
    for file in files:
        file.write_text("one")
    checks = [ViewCheck(size=(3, 4)), ViewCheck({"unreadable": "The disk did not answer."})]

    def results(work="work", **more):
        asked.clear()
        cases, store = [[View(file, **more)] for file in files], Results(Cache(tmp_path / "cache"))
        assert store.of(work, cases, lambda missing: asked.extend(missing) or [checks[at] for at in missing]) == checks
        return asked.copy()

    assert [results(), results(), results("other work"), results(frame=2)] == [[0, 1], [1], [0, 1], [0, 1]]
    files[0].write_text("two")
    assert [results(), results()] == [[0, 1], [1]]
    for file in (tmp_path / "cache").glob("results/*/results"):
        file.write_bytes(file.read_bytes().replace(b"3", b"5"))
    assert results() == [0, 1]


def test_clinical_variables_come_back_but_are_not_written(tmp_path):
    (file := tmp_path / "a").write_text("one")
    view = View(file, values=("sixty-one", "female"))
    result = [Instance(view, None), view.values]
    Results(Cache(tmp_path)).of("work", [[view]], lambda _: [result])
    assert Results(Cache(tmp_path)).of("work", [[view]], None) == [result]
    assert b"female" not in next(tmp_path.glob("results/*/results")).read_bytes()
