"""Whatever a release offered is still there, and the README's commands run. See `surface.py`."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import surface
from helpers import ROOT, TINY, TINY_FINDER, flags, run
from surface import OPTIONAL, REQUIRED

from demur.io.rows import ReadOptions

_BY_POSITION = ("arguments", "positional", "inputs", "outputs")


def still_holds(name, released, today):
    if name == "columns" and isinstance(released, list):
        return [column for column in today if column in released] == released
    if name == "arguments" and released and today == [*released[:-1], f"{released[-1]}..."]:
        return True  # The last argument may now be given several times.
    if name in _BY_POSITION and isinstance(released, list):
        return today[: len(released)] == released
    if released == OPTIONAL:
        return today != REQUIRED
    return released in (None, REQUIRED) or today in (None, OPTIONAL, released)


def test_the_reading_keywords_keep_their_released_defaults():
    """The record of a signature can't see the defaults of keywords that it gathers with `**`."""
    released = {"columns": None, "encoding": "utf-8", "label_map": None, "mpp": None, "split": None}
    assert ReadOptions.of(released) == ReadOptions.of({})


def has_no_example(name, now):
    """Whether `name` lies under an object whose keys the data chooses, and which is empty today."""
    container, star, _ = name.partition(".*")
    return bool(star) and now.get(container) == "object" and f"{container}.*" not in now


def broken(released, today):
    """What a user of the release would find missing or changed."""
    found = []
    for subject, entries in released.items():
        now = today.get(subject, {})
        for name, value in entries.items():
            if has_no_example(name, now):
                continue
            if name not in now:
                found.append(f"{subject}: {name} is gone")
            elif not still_holds(name, value, now[name]):
                found.append(f"{subject}: {name} was {value}, and is {now[name]}")
        found += [
            f"{subject}: {name} is new and required" for name in now if name not in entries and now[name] == REQUIRED
        ]
    return found


@pytest.fixture(scope="module")
def today(phantoms, shifted_phantoms, tmp_path_factory):
    pytest.importorskip("onnxruntime")
    return surface.record(phantoms, shifted_phantoms, TINY, tmp_path_factory.mktemp("surface"))


@pytest.mark.slow
@pytest.mark.parametrize("part", ["commands", "python", "recipes", "http", "outputs"])
@pytest.mark.parametrize("release", sorted(path.name for path in surface.RELEASES.iterdir() if path.is_dir()))
def test_nothing_released_is_gone_or_changed(release, part, today):
    changes = broken(surface.load(release, part), today[part])
    assert not changes, "\n".join(changes)


@pytest.mark.parametrize(
    ("released", "now", "breaks"),
    [
        ({"a": "number"}, {"a": "number", "b": "string"}, False),
        ({"a": "number"}, {"b": "number"}, True),
        ({"a": "number"}, {"a": "string"}, True),
        ({"a": "number", "b": None}, {"a": None, "b": "string"}, False),
        ({"a.b": "number"}, {"a": None}, True),
        ({"a.*.b": "number"}, {"a": "object"}, False),
        ({"a.*.b": "number"}, {"a": "object", "a.*": "object"}, True),
        ({"columns": ["a", "b"]}, {"columns": ["a", "new", "b"]}, False),
        ({"columns": ["a", "b"]}, {"columns": ["b", "a"]}, True),
        ({"positional": ["a", "b"]}, {"positional": ["a", "new", "b"]}, True),
        ({"arguments": ["a", "b"]}, {"arguments": ["a", "b..."]}, False),
        ({"arguments": ["a", "b..."]}, {"arguments": ["a", "b"]}, True),
        ({"arguments": ["a", "b"]}, {"arguments": ["a...", "b"]}, True),
        ({"a=": "'auto'"}, {"a=": "None"}, True),
        ({"a=": REQUIRED, "b=": OPTIONAL}, {"a=": "None", "b=": "'utf-8'"}, False),
        ({"a=": OPTIONAL}, {"a=": REQUIRED}, True),
        ({}, {"--new": REQUIRED}, True),
    ],
)
def test_additions_pass_and_breaks_do_not(released, now, breaks):
    assert bool(broken({"subject": released}, {"subject": now})) == breaks


@pytest.mark.slow
def test_the_readmes_commands_run_as_written(phantoms, like_phantoms, shifted_phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in ((phantoms, "cohort.csv"), (shifted_phantoms, "other-site.csv")):
        shutil.copytree(source.parent / "images", "images", dirs_exist_ok=True)
        shutil.copy(source, name)
    shutil.copytree(like_phantoms.parent / "images", "new-cases")
    lines = re.findall(r"^    demur (.*)$", (ROOT / "README.md").read_text(), re.M)
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {"audit", "train", "predict", "evaluate", "adapt", "serve"} <= {words[0] for words in commands}

    policy = {key: value for key, value in TINY.items() if key.startswith("policy.")}
    settings = {
        "audit": TINY,
        "train": TINY_FINDER | {"heads.loose_boxes": 0, "finder.epochs": 4, "finder.min_steps": 100, "folds": 2},
        "adapt": policy,
    }
    for words in commands:
        if words[0] == "serve":
            with surface.serving(*words) as client:
                assert client.get("/healthz").json() == {"status": "ok"}
        else:
            assert run(*words, *flags(settings.get(words[0], {}))) == 0, words

    for promised in ("audit/report.html", "run/report.html", "external/report.html", "site/model/model.json"):
        assert (tmp_path / promised).is_file()
    assert pd.read_csv("triage.csv").probability.notna().sum() == len(pd.read_csv(like_phantoms))
