"""Nothing is lost when results are written: not the old run, not an input, not the user's own files."""

import errno
import itertools
import json
import os
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from helpers import calibrated, contents, run

import demur
from demur.errors import InputError
from demur.files import write_atomic
from demur.io.phantoms import write_phantoms
from demur.studies.folders import new_file, output_folder, spare_inputs

NAMES = {
    "train": ["model", "test_predictions.csv"],
    "adapt": ["model"],
    "evaluate": [],
    "screen": ["results.csv"],
    "audit": ["findings.csv", "manifest.csv"],
}
INSIDE = {"model": "model/model.json", "figures": "figures/roc.png"}


def put(path, text="the user's"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def stage(output, command, text, without=()):
    for name in ("report.html", "figures", "predictions.csv", *NAMES[command]):
        if name not in without:
            put(output.staging / INSIDE.get(name, name), text)
    files = sorted(path.name for path in output.staging.iterdir())
    put(
        output.staging / "metrics.json",
        json.dumps({"demur": "0.2.0", "command": command, "files": files, "text": text}),
    )


def write_run(folder, command="train", text="old", force=False, without=(), inputs=()):
    with output_folder(folder, inputs, force, NAMES[command]) as output:
        stage(output, command, text, without)
        output.commit()
    return visible(folder)


def write_new_run(folder):
    return write_run(folder, text="new", force=True, without=["test_predictions.csv"])


def visible(folder):
    return {path: data for path, data in contents(folder).items() if not path.parts[0].startswith(".")}


def hidden(folder):
    return {path.name for path in folder.glob(".*")} - {".lock"}


def look_in(folder):
    """Start another run there, and give up before it has results."""
    with output_folder(folder, [], True, NAMES["train"]):
        pass


def around_renames(patch, event):
    """Call `event` just before and just after each rename."""
    replace = Path.replace

    def watched(source, target):
        event()
        result = replace(source, target)
        event()
        return result

    patch.setattr(Path, "replace", watched)


def kills(folder, work, copies):
    """Copies of `folder` as a kill would leave it, on each side of each rename that `work` makes."""
    states = []
    with pytest.MonkeyPatch.context() as patch:
        around_renames(patch, lambda: states.append(shutil.copytree(folder, copies / str(len(states)))))
        work(folder)
    return states


@pytest.fixture
def new(tmp_path):
    return write_new_run(tmp_path / "expected")


@pytest.fixture
def half_swapped(tmp_path):
    """A killed run's folder, in which the new report has arrived and the new predictions have not."""
    old = write_run(tmp_path / "run")
    for state in kills(tmp_path / "run", write_new_run, tmp_path / "kills"):
        if visible(state) == {Path("report.html"): b"new"}:
            return state, old
    raise AssertionError("The swap never passed through that state.")


def test_force_replaces_the_whole_run_and_nothing_else(tmp_path, new):
    write_run(tmp_path / "run")
    put(tmp_path / "run/notes.txt")
    assert write_new_run(tmp_path / "run") == new | {Path("notes.txt"): b"the user's"}
    assert not hidden(tmp_path / "run")


@pytest.mark.parametrize("failure", [PermissionError(errno.EACCES, "Permission denied"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_rename_leaves_the_old_run_whole(tmp_path, new, failure):
    write_run(tmp_path / "counted")
    moments = len(kills(tmp_path / "counted", write_new_run, tmp_path / "kills"))
    assert moments >= 2 * (6 + 5)
    for moment in range(moments):
        folder, clock = tmp_path / str(moment), itertools.count()
        old = write_run(folder)

        def fail(moment=moment, clock=clock):
            if next(clock) == moment:
                raise failure

        with pytest.MonkeyPatch.context() as patch, pytest.raises(type(failure)):
            around_renames(patch, fail)
            write_new_run(folder)
        assert visible(folder) == (new if moment == moments - 1 else old) and not hidden(folder)


def test_a_kill_at_any_rename_is_undone_even_if_the_undoing_is_killed(tmp_path, new):
    old = write_run(tmp_path / "run")
    *unfinished, finished = kills(tmp_path / "run", write_new_run, tmp_path / "kills")
    assert any(visible(state) not in (old, new) for state in unfinished)
    for state in unfinished:
        assert not (state / "metrics.json").exists() or visible(state) == old
        for again in kills(state, look_in, tmp_path / "again" / state.name):
            assert not (again / "metrics.json").exists() or visible(again) == old
            look_in(again)
            assert visible(again) == old
        assert visible(state) == old and not hidden(state)
    look_in(finished)
    assert visible(finished) == new and not hidden(finished)


def test_a_first_run_killed_at_any_rename_resumes_without_force(tmp_path):
    *unfinished, _ = kills(tmp_path / "run", write_run, tmp_path / "kills")
    assert any(visible(state) for state in unfinished)
    for state in unfinished:
        assert write_run(state) == visible(tmp_path / "run")


def test_a_restored_run_is_still_not_replaced_without_force(half_swapped):
    folder, old = half_swapped
    with pytest.raises(InputError, match="add force=True"):
        write_run(folder, text="newer")
    assert visible(folder) == old


def test_an_old_run_that_cannot_be_put_back_is_kept_for_the_next(tmp_path):
    old, clock = write_run(tmp_path), itertools.count()

    def fail_for_good():
        if next(clock) >= 10:
            raise OSError(errno.EROFS, "Read-only file system")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="safe in"):
        around_renames(patch, fail_for_good)
        write_new_run(tmp_path)
    assert visible(tmp_path) != old
    look_in(tmp_path)
    assert visible(tmp_path) == old


@pytest.mark.parametrize("name", ["report.html", "predictions.csv"])
def test_a_file_saved_after_a_kill_is_not_lost_to_the_recovery(half_swapped, name):
    folder, old = half_swapped
    mine = put(folder / name)
    with pytest.raises(InputError, match=f"{name} there changed"):
        look_in(folder)
    assert mine.read_text() == "the user's"
    mine.unlink()
    recoveries = kills(folder, look_in, folder.parent / "again")
    assert len(recoveries) > 2
    for state in recoveries:
        look_in(state)
        assert visible(state) == old


def test_a_damaged_journal_deletes_nothing(half_swapped):
    folder, _ = half_swapped
    put(folder / ".swap/journal.json", "{")
    before = contents(folder)
    with pytest.raises(InputError, match="damaged"):
        look_in(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", [".staging", ".swap"])
def test_something_in_the_way_of_the_swap_is_found_before_the_work(tmp_path, name):
    put(tmp_path / name)
    with pytest.raises(InputError, match="is in the way"):
        look_in(tmp_path)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "model"),
        ("train", "predictions.csv"),
        ("evaluate", "figures"),
        ("screen", "results.csv"),
        ("audit", "manifest.csv"),
    ],
)
def test_an_unfinished_run_gives_no_right_to_the_users_files(tmp_path, command, name):
    with output_folder(tmp_path, [], False, NAMES["train"]) as output:
        output.differs_from_unfinished_run("key")
    mine = put(tmp_path / INSIDE.get(name, name))
    with pytest.raises(InputError, match=f"already holds {name}|{name} is not part of demur's results"):
        write_run(tmp_path, command)
    assert mine.read_text() == "the user's"


def test_only_a_change_since_an_unfinished_run_is_reported(tmp_path):
    differs = []
    for key, finishes in (("a", False), ("a", False), ("b", True), ("c", False)):
        with output_folder(tmp_path, [], finishes or key == "c", NAMES["train"]) as output:
            differs.append(output.differs_from_unfinished_run(key))
            if finishes:
                stage(output, "train", key)
                output.commit()
    assert differs == [False, False, True, False]


def test_a_file_saved_during_the_run_is_not_replaced(tmp_path):
    with output_folder(tmp_path, [], False) as output:
        stage(output, "evaluate", "new")
        put(tmp_path / "predictions.csv")
        with pytest.raises(InputError, match="already holds predictions"):
            output.commit()
    assert visible(tmp_path) == {Path("predictions.csv"): b"the user's"}


def test_an_output_that_was_not_declared_is_an_error_not_a_loss(tmp_path):
    with output_folder(tmp_path, [], False) as output, pytest.raises(ValueError, match="model"):
        stage(output, "adapt", "new")
        output.commit()


@pytest.mark.parametrize(
    ("first", "second", "stale"),
    [
        ("train", "evaluate", "model"),
        ("train", "adapt", "test_predictions.csv"),
        ("audit", "train", "findings.csv"),
        ("screen", "evaluate", "results.csv"),
    ],
)
def test_force_leaves_no_mix_of_two_commands(tmp_path, first, second, stale):
    old = write_run(tmp_path, first)
    with pytest.raises(InputError, match=f"demur {first}, and its {stale}"):
        write_run(tmp_path, second, "new", force=True)
    assert visible(tmp_path) == old


def test_results_that_do_not_list_their_files_are_still_known(tmp_path):
    write_run(tmp_path)
    put(tmp_path / "metrics.json", json.dumps({"demur": "0.1.0", "command": "train"}))
    with pytest.raises(InputError, match="demur train, and its model"):
        write_run(tmp_path, "evaluate", force=True)
    assert write_new_run(tmp_path)[Path("figures/roc.png")] == b"new"


def test_the_users_own_model_and_manifest_are_no_mix(tmp_path):
    put(tmp_path / "model/model.json")
    put(tmp_path / "manifest.csv")
    write_run(tmp_path, "evaluate")
    found = write_run(tmp_path, "evaluate", "new", force=True)
    assert found[Path("report.html")] == b"new" and found[Path("model/model.json")] == b"the user's"


def test_a_real_training_run_is_not_mixed_with_an_assessment(trained, tmp_path, capsys):
    before = visible(folder := shutil.copytree(trained.out, tmp_path / "run"))
    label, probability = calibrated(50)
    pd.DataFrame({"label": label.astype(int), "probability": probability}).to_csv(tmp_path / "s.csv", index=False)
    assert run("assess", tmp_path / "s.csv", "--out", folder, "--force") == 2
    assert "its model, summary.html would be left" in capsys.readouterr().err and visible(folder) == before


@pytest.mark.parametrize("name", ["predictions.csv", "metrics.json", "model/model.json"])
def test_one_file_of_a_finished_run_is_not_replaced(tmp_path, name):
    write_run(tmp_path)
    with pytest.raises(InputError, match="is part of"):
        new_file(tmp_path / name, [], force=True)
    assert new_file(put(tmp_path / "triage.csv"), [], force=True) == tmp_path / "triage.csv"


def test_a_linked_output_is_replaced_only_by_force_and_never_followed(tmp_path):
    elsewhere = put(tmp_path / "elsewhere/model/model.json")
    (folder := tmp_path / "run").mkdir()
    (folder / "predictions.csv").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="already holds predictions"):
        write_run(folder)
    with pytest.raises(InputError, match="add force=True"):
        new_file(folder / "predictions.csv", [], force=False)
    (folder / "model").symlink_to(elsewhere.parent)
    (folder / ".staging").symlink_to(elsewhere.parent)
    assert write_run(folder, force=True) == write_run(tmp_path / "plain")
    (tmp_path / "link.csv").symlink_to(elsewhere)
    write_atomic(new_file(tmp_path / "link.csv", [], force=True), b"new")
    assert contents(elsewhere.parent) == {Path("model.json"): b"the user's"}


def test_an_output_of_the_wrong_kind_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    os.mkfifo(tmp_path / "pipe")
    for out, kind in ((tmp_path / "link", "broken link"), (put(tmp_path / "file"), "file")):
        with pytest.raises(InputError, match=f"is a {kind}"):
            write_run(out, force=True)
    for out, kind in ((tmp_path / "pipe", "device or a pipe"), (tmp_path, "folder")):
        with pytest.raises(InputError, match=f"is a {kind}"):
            new_file(out, [], force=True)


@pytest.fixture
def linked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/a.csv", "out/figures/b.png", "model/model.json", "out/model/trunk", "other.csv"):
        put(Path(name))
    Path("hard.csv").hardlink_to("data/a.csv")
    links = {
        "soft.csv": "data/a.csv",
        "mount": "data",
        "to-figure.png": "out/figures/b.png",
        "out/figures/away.csv": "../../data/a.csv",
        "by-way-of.csv": "out/figures/away.csv",
        "latest": "model",
        "model/trunk": "../out/model/trunk",
        "loop": "loop",
    }
    for name, target in links.items():
        Path(name).symlink_to(target)


@pytest.mark.usefixtures("linked")
@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("hard.csv", "data/a.csv"),
        ("soft.csv", "data/a.csv"),
        ("data/a.csv", "soft.csv"),
        ("mount/a.csv", "data/a.csv"),
        ("data", "mount/a.csv"),
        ("out/../data/a.csv", "data/a.csv"),
        ("out/figures", "to-figure.png"),
        ("out/figures", "out/figures/away.csv"),
        ("out/figures", "by-way-of.csv"),
        ("latest/new/file.csv", "model"),
        ("model/file.csv", "latest"),
        ("out/model", "model"),
    ],
)
def test_an_input_is_spared_under_any_name(target, source):
    with pytest.raises(InputError, match=f"{source}, which is an input"):
        spare_inputs([Path(target)], ["other.csv", "missing.csv", "loop", "nul\0", source])


@pytest.mark.usefixtures("linked")
def test_outputs_beside_the_inputs_are_allowed():
    inputs = ["data", "data/a.csv", "soft.csv", "latest", "loop", "missing.csv"]
    assert Path("report.html") in write_run(Path("mount"), inputs=inputs)


def test_an_input_is_spared_where_letter_case_is_ignored(tmp_path, monkeypatch):
    source, lstat = put(tmp_path / "cohort.csv"), Path.lstat
    monkeypatch.setattr(Path, "lstat", lambda path: lstat(source if path.name.lower() == source.name else path))
    with pytest.raises(InputError, match="which is an input"):
        new_file(tmp_path / "Cohort.CSV", [source], force=True)


class ReachedTraining(Exception):
    pass


@pytest.fixture
def demo_until_training(monkeypatch):
    module = import_module("demur.studies.demo")

    def stop(*_, **__):
        raise ReachedTraining

    monkeypatch.setattr(
        module, "_COHORTS", {name: (write_phantoms, 3, own[2]) for name, own in module._COHORTS.items()}
    )
    monkeypatch.setattr(module, "train", stop)
    return demur.demo


@pytest.mark.parametrize(
    "name", ["synthetic-new-cases/cohort.csv", "synthetic-development/images/synthetic-first-0001.png"]
)
def test_the_demo_writes_over_the_users_files_only_by_force(demo_until_training, tmp_path, name):
    folder, original = tmp_path / "demo", put(tmp_path / "original")
    (folder / name).parent.mkdir(parents=True)
    (folder / name).hardlink_to(original)
    with pytest.raises(InputError, match=f"already holds {name}"):
        demo_until_training(folder)
    assert contents(folder) == {Path(name): b"the user's"}
    with pytest.raises(ReachedTraining):
        demo_until_training(folder, force=True)
    assert (folder / name).read_bytes() != original.read_bytes() == b"the user's"


def test_an_interrupted_demo_runs_again_without_force(demo_until_training, tmp_path):
    for _ in range(2):
        with pytest.raises(ReachedTraining):
            demo_until_training(tmp_path)
        assert len(contents(tmp_path)) == 6 * (3 + 1)
        (tmp_path / "synthetic-new-cases/cohort.csv").unlink()
