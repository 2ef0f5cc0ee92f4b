"""The cache: shared, checked, and kept within its limit."""

import os
import shutil

import pandas as pd
import pytest
from helpers import TINY, TINY_FINDER, TINY_FINETUNE, contents, run

import demur
from demur.errors import InputError
from demur.io.images.crops import cut
from demur.model.cache import Cache, write_sealed
from demur.model.folder import probe_picture
from demur.model.networks import EngineTrunk


@pytest.fixture
def through_the_trunk(monkeypatch):
    """Call it for the number of crops that have gone through a trunk since the last call."""
    seen, extract = [], EngineTrunk.extract

    def counting(trunk, crops, views):
        probe = cut(*probe_picture(), trunk.spec.crop)
        seen.extend(crop for crop in crops if not (crop == probe).all())
        return extract(trunk, crops, views)

    monkeypatch.setattr(EngineTrunk, "extract", counting)

    def count():
        found = len(seen)
        seen.clear()
        return found

    return count


def test_each_crop_goes_through_the_trunk_once_whatever_the_command(rows, tmp_path, through_the_trunk):
    options = {"cache": tmp_path / "cache", "images": False}
    demur.train(rows[:60], tmp_path / "first", overrides=TINY, **options)
    assert through_the_trunk() == 60
    model = demur.train(rows[:100][::-1], tmp_path / "more", overrides=TINY, **options).out / "model"
    assert through_the_trunk() == 40
    site = rows[90:130].copy()
    tested = demur.evaluate(model, site, tmp_path / "evaluate", **options)
    assert through_the_trunk() == 30
    site.loc[100, "image"] = str(shutil.copy(site.image[100], tmp_path / "renamed.png"))
    demur.adapt(model, site, tmp_path / "adapt", **options)
    assert through_the_trunk() == 0
    site.loc[101, "xmin"] -= 5
    demur.monitor(model, site, tmp_path / "monitor", **options)
    assert through_the_trunk() == 1
    assert tested.predictions.probability.tolist() == demur.load(model).predict(rows[100:130]).probability.tolist()


def test_predict_stores_nothing_unless_asked(model, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "default"))
    demur.predict(model, rows[:3], out=tmp_path / "a.csv")
    assert not (tmp_path / "default").exists()
    demur.predict(model, rows[:3], out=tmp_path / "b.csv", cache=tmp_path / "asked")
    assert demur.cache(tmp_path / "asked").findings["kinds"]["features"]["entries"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "damage"),
    [
        (TINY, lambda content: bytes(len(content))),
        (TINY, lambda content: content[: len(content) // 2]),
        (TINY_FINETUNE | {"finetune.epochs": 1}, lambda content: content[:-200] + bytes(min(len(content), 200))),
    ],
    ids=["zeroed", "cut", "fine-tuned, with its last bytes lost"],
)
def test_damaged_entries_are_made_again(rows, tmp_path, settings, damage):
    def answers(name):
        result = demur.train(rows[:100], tmp_path / name, overrides=settings, cache=tmp_path / "cache", images=False)
        return pd.concat([result.predictions, demur.load(result.out / "model").predict(rows[100:110])]).to_csv()

    sound = answers("sound")
    for path, content in contents(tmp_path / "cache").items():
        if path.name != "done":  # With its receipt intact, a member's own files must be what gives it away.
            (tmp_path / "cache" / path).write_bytes(damage(content))
    assert answers("damaged") == sound


def fill(cache, names):
    for age, name in enumerate(names):
        write_sealed(path := cache.feature_file(name * 24), bytes(968))
        os.utime(path, (age, age))


def held(cache):
    return "".join(entry.path.name[0] for entry in cache.entries())


def test_past_the_limit_the_oldest_go_but_not_what_a_run_is_using(tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE_GB", "0.000002")
    fill(cache := Cache(tmp_path), "abc")
    with cache.in_use():
        assert held(cache) == "bc"
        for name in "def":
            write_sealed(cache.feature_file(name * 24), bytes(968))
        with Cache(tmp_path).in_use():
            assert sorted(held(cache)) == ["d", "e", "f"]
        with pytest.raises(InputError, match="A run is using"):
            demur.cache(tmp_path, clear=True)
    assert len(held(cache)) == 2


def test_a_limit_smaller_than_the_cohort_changes_no_answer(trained, phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("DEMUR_CACHE_GB", "0.001")
    result = demur.train(phantoms, tmp_path / "run", recipe="thyroid", overrides=TINY, cache=tmp_path / "cache")
    pd.testing.assert_frame_equal(result.predictions, trained.predictions, check_exact=True)
    assert sum(map(len, contents(tmp_path / "cache").values())) <= 10**6


def test_clearing_removes_our_entries_old_and_new_and_nothing_else(tmp_path, capsys):
    fill(Cache(tmp_path), "ab")
    for name in ("members/list.txt", f"crops/{'c' * 24}/crops.bin", f"runs/{'d' * 24}/crops.bin"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("content")
    assert run("cache", "--cache", tmp_path) == 0 and "features: 2," in capsys.readouterr().out
    assert run("cache", "--cache", tmp_path, "--clear") == 0
    assert [path.name for path, content in contents(tmp_path).items() if content] == ["list.txt"]


def test_evaluate_goes_on_where_the_default_cache_cannot_be_made(model, new_rows, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DEMUR_CACHE", str(tmp_path / "file/cache"))
    assert "No features are kept" in " ".join(
        demur.evaluate(model, new_rows[:12], tmp_path / "out").findings["notices"]
    )


@pytest.mark.slow
def test_adding_a_finder_trains_no_member_again(rows, tmp_path, capsys):
    options = {"recipe": "thyroid", "cache": tmp_path / "cache", "images": False}
    demur.train(rows[:90], tmp_path / "plain", overrides=TINY_FINDER | {"find_lesions": False}, **options)
    capsys.readouterr()
    demur.train(rows[:90], tmp_path / "finding", overrides=TINY_FINDER | {"finder.min_steps": 60}, **options)
    assert "Reusing 8 of 8 trained members." in capsys.readouterr().err
