"""The worklist, served by the real command, in headless Chromium."""

import json
import re
import resource
import shutil
import socket
from pathlib import Path

import pandas as pd
import pytest
from browsing import EDGES, IN_A_BROWSER, MARKUP, drag, expect, exported, go_to, noted, press, saved, sign_in, wait_in
from helpers import ROOT, TINY, without_figures
from servers import Server

import demur

pytestmark = IN_A_BROWSER
SAME = "Yes, the same"


@pytest.fixture(scope="module")
def model(phantoms, tmp_path_factory):
    """Its classes are called 0 and 1."""
    out, numbers = tmp_path_factory.mktemp("numbered"), {"benign": 0, "malignant": 1}
    with without_figures():
        demur.train(phantoms, out, recipe="thyroid", overrides=TINY, label_map=numbers)
    return demur.load(out / "model")


@pytest.fixture
def cohort(like_phantoms, tmp_path):
    table = pd.read_csv(like_phantoms)[:12].drop(columns="label").assign(id=[f"c{at}" for at in range(12)], ward="=A1")
    table.assign(image=[like_phantoms.parent / own for own in table.image]).to_csv(tmp_path / "cohort.csv", index=False)
    return tmp_path / "cohort.csv"


@pytest.fixture
def site(model, cohort, tmp_path):
    with Server(model.path, "--workspace", tmp_path / "work", "--cohort", cohort) as server:
        server.wait_for_triage()
        yield server


@pytest.fixture
def plain(model, tmp_path):
    with Server(model.path, data=tmp_path / "data") as server:
        yield server


def add(page, files, note, answer=None):
    expect(page.locator("#worklist")).to_be_visible()
    page.set_input_files("#list-files", files)
    if answer:
        press(page, answer)
    noted(page, note)


def manifest(folder, rows):
    folder.mkdir(exist_ok=True)
    rows.to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


def test_a_whole_sitting(visit, site, model, tmp_path):
    ada = visit(site, reader="Ada", blind=True)
    go_to(ada, "c3")
    assert "%" not in ada.locator("#worklist").inner_text()
    drag(ada, [80, 60, 150, 120])
    saved(ada, "1")
    press(ada, "Show the model's answer")
    expect(ada.locator("#list-result")).to_contain_text(model.id[:8])
    expect(ada.locator("#list-result .big")).to_contain_text("%")
    bo = visit(site, reader="Bo", blind=True)
    for name, key in (("c3", "0"), ("c4", "0"), ("c5", "1u")):
        go_to(bo, name)
        saved(bo, key)
    expect(ada.locator("#list-result")).to_contain_text("The labels conflict")
    press(ada, "Settle as malignant (1)")
    saved(ada)
    site.kill()
    expect(ada.locator("#trouble")).to_contain_text("not answering")
    site.start()
    ada.reload()
    expect(ada.locator("#list-name")).to_contain_text("c3")
    table = exported(ada, tmp_path / "labels.csv", unblinding=True)
    assert table.loc[table.label != "", ["label", "labelled_by", "labelled_blind", "ward"]].values.tolist() == [
        ["1", "Ada", "no", "'=A1"],  # She settled it after she had seen the answer.
        ["0", "Bo", "yes", "'=A1"],
    ]
    assert table.loc["c3", EDGES].tolist() == ["80", "60", "150", "120"]
    tested = demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out", skip_bad=True).predictions.set_index("id")
    assert tested.probability["c3"] == pytest.approx(
        model.predict(table.image["c3"], box=[80, 60, 150, 120]).probability[0]
    )
    bo.get_by_role("link", name="Standing").click()
    press(bo, "Show the verdicts")
    press(bo, "Go on")
    expect(bo.locator("#page-standing")).to_contain_text("however often you look")


def test_keys_do_what_they_say(visit, site, tmp_path):
    page = visit(site, reader="Ada")
    page.get_by_label("Order").select_option("id")
    expect(page.locator("#rows .name")).to_have_text([f"c{at}" for at in range(12)])
    go_to(page, "c0")
    press(page, "benign (0)")
    page.keyboard.press("ArrowDown")
    saved(page, "1j0j1x")
    page.get_by_label("Search").press_sequentially("c10")
    expect(page.locator("#place")).to_have_text("1 of 1")
    press(page, "Remove case")
    saved(page)
    table = exported(page, tmp_path / "all.csv")
    assert table.label[table.label != ""].to_dict() == {"c0": "0", "c1": "1", "c2": "0"}
    assert table.label_withheld["c10"] == "removed"


def test_a_drop_leaves_a_blind_readers_case_open(visit, site, rows, tmp_path):
    page = visit(site, reader="Ada", blind=True)
    expect(page.locator("#place")).to_have_text("1 of 12")
    saved(page, "1j1")
    add(page, shutil.copy(rows.image[0], tmp_path / "new.png"), "1 case added")
    expect(page.locator("#place")).to_have_text("2 of 13")


def test_two_patients_files_of_one_name_and_two_tabs(visit, plain, rows, tmp_path):
    one = visit(plain, "#worklist", "Ada")
    other = visit(plain, "#worklist", "Bo", context=one.context)
    for at, (page, patient) in enumerate([(one, "A"), (other, "B")]):
        table = manifest(
            tmp_path / patient, rows[EDGES][at : at + 1].assign(image="IM0001.png", id=patient, patient=patient)
        )
        add(page, [shutil.copy(rows.image[at], tmp_path / patient / "IM0001.png"), table], "1 case added")
        go_to(page, patient)
        saved(page, str(at))
    plain.kill()
    plain.start()
    one.reload()
    table = exported(one, tmp_path / "all.csv")
    assert table.label.to_dict() == {"A": "0", "B": "1"} and table.image_sha256.nunique() == 2
    expect(one.locator("#reading .picture")).to_be_visible()
    press(one, "Clear")
    press(one, "Clear it")
    expect(one.locator("#list-status")).to_contain_text("0 of 0")
    assert not list((tmp_path / "data").rglob("*.png"))


def test_labels_outlive_the_model_and_an_open_page_follows_it(visit, site, model, shifted_phantoms, tmp_path):
    page = visit(site, reader="Ada")
    go_to(page, "c1")
    saved(page, "1")
    site.kill()
    adapted = demur.load(demur.adapt(model, shifted_phantoms, tmp_path / "site").out / "model")
    site.model = adapted.path
    site.start()
    expect(page.locator("#notes")).to_contain_text(adapted.id[:8])
    for text in ("by Ada", f"adapted ({adapted.id[:8]})", f"Model {model.id[:8]}", "before this site's recalibration"):
        expect(page.locator("#list-result")).to_contain_text(text)


def test_manifests_that_come_late_corrected_or_again(visit, plain, rows, tmp_path):
    page, table = (
        visit(plain, "#worklist", "Ada"),
        rows[:2].assign(image=[Path(own).name for own in rows.image[:2]], id=["a", "b"], label=["0", ""]),
    )
    add(page, list(rows.image[:2]), "2 cases added")
    page.set_input_files("#list-files", manifest(tmp_path, table))
    press(page, "Yes, the same")
    expect(page.locator("#notes")).to_contain_text("0 cases added, and 2 already")
    second_nodule = table[:1].assign(id="a2", label="", xmin=1, ymin=1, xmax=20, ymax=20)
    add(page, manifest(tmp_path, pd.concat([table, second_nodule])), "1 case added", SAME)
    add(page, manifest(tmp_path, table.assign(label=["1", ""], xmax=table.xmax + 3)), "A new label for 1 case", SAME)
    first = exported(page, tmp_path / "export.csv")
    add(page, tmp_path / "export.csv", "0 cases added, and 3 already")
    assert exported(page, tmp_path / "again.csv").equals(first)
    assert first.label.to_dict() == {"a": "1", "a2": "", "b": ""} and first.xmax["b"] == str(table.xmax[1] + 3)


def test_a_folder_with_clutter_and_a_damaged_image_that_is_replaced(visit, model, new_rows, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    (folder / "README.txt").write_text("Exported on Monday.")
    (folder / "Thumbs.db").write_bytes(b"\0")
    (folder / "cut.png").write_bytes(Path(new_rows.image[0]).read_bytes()[:900])
    shutil.copy(new_rows.image[1], folder / MARKUP)
    with Server(model.path, "--workspace", tmp_path / "work") as server:
        page = visit(server, reader="Ada")
        expect(page.locator("#worklist")).to_be_visible()
        page.set_input_files("#list-folder", folder)
        expect(page.locator("#notes")).to_contain_text("2 cases added")
        assert "README" in page.locator("#notes").inner_text() and "--" not in page.locator("#notes").inner_text()
        press(page, "Close the notes")
        go_to(page, MARKUP.removesuffix(".png"))
        saved(page, "0")
        go_to(page, "cut")
        saved(page, "1")
        page.get_by_label("Replace this image").set_input_files(new_rows.image[0])
        expect(page.locator("#list-tier")).to_contain_text("Reason for review")
        exported(page, tmp_path / "labels.csv")
    assert sorted(demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out", cropped=True).predictions.label) == [
        0,
        1,
    ]


def test_triage_goes_on_after_a_restart(visit, model, phantoms, tmp_path):
    with Server(model.path, "--workspace", tmp_path / "work", "--cohort", phantoms) as server:
        server.kill()
        server.options = server.options[:2]
        server.start()
        expect(visit(server, reader="Ada").locator("#list-status")).to_contain_text("360 triaged")


def test_every_label_that_was_shown_as_saved_survives_a_kill(visit, site):
    page, answered = visit(site, reader="Ada", blind=True), []
    page.on(
        "response", lambda response: response.url.endswith("/label") and response.ok and answered.append(response.url)
    )
    expect(page.locator("#place")).to_have_text("1 of 12")
    page.keyboard.type("1j" * 12)
    wait_in(page, lambda: len(answered) >= 3)
    site.kill()
    expect(page.locator("#trouble")).to_be_visible()
    site.start()
    site.client.headers["Demur-Reader"] = "Ada"
    assert {site.get(url.removesuffix("/label"))["label"] for url in answered} == {"1"}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_reported_and_loses_nothing(visit, site):
    page = visit(site, reader="Ada")
    expect(page.locator("#list-status")).to_contain_text("12 triaged")
    go_to(page, "c0")
    saved(page, "0")
    resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, (0, -1))
    page.keyboard.type("1")
    expect(page.get_by_role("alert")).to_contain_text("disk is full")
    expect(page.locator("#saved")).to_have_text("Not saved")
    expect(page.locator("#labels [aria-pressed=true]")).to_contain_text("benign")
    go_to(page, "c1")
    page.keyboard.type("1")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("c0: .*c1: "))
    press(page, "Close the error")
    resource.prlimit(site.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    go_to(page, "c0")
    expect(page.locator("#list-result")).to_contain_text("Not saved: the workspace's disk is full")
    saved(page, "1")
    expect(page.locator("#rows .conflict")).to_have_text(["Not saved"])


def test_stalled_uploads_block_neither_the_page_nor_a_stop(visit, plain, rows):
    head = "POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=x\r\n"
    stalled = [socket.create_connection(("127.0.0.1", plain.port)) for _ in range(40)]
    for connection in stalled:
        connection.sendall(f"{head}Content-Length: 9999\r\n\r\n--x\r\n".encode())
    page = visit(plain)
    page.set_input_files("#case-file", rows.image[0])
    expect(page.locator("#case-tier")).to_contain_text("draw a box")
    plain.process.terminate()
    assert plain.process.wait(60) is not None
    for connection in stalled:
        connection.close()


def test_a_worklist_that_the_release_stored_is_brought_over_whole(visit, plain, tmp_path):
    folder = ROOT / "tests/formats/1"
    stored = json.loads((folder / "worklist.json").read_text())
    (cases,) = map(json.loads, stored.values())
    page = visit(plain, "#model")
    page.evaluate("stored => Object.assign(localStorage, stored)", stored)
    page.get_by_role("link", name="Worklist").click()
    sign_in(page, "Ada")
    expect(page.locator("#notes")).to_contain_text(f"{len(cases)} cases brought over")
    page.reload()
    add(page, sorted(folder.glob("images/*.png")), "0 cases added")
    table = exported(page, tmp_path / "all.csv")
    for case in cases:
        (row,), (view,) = table[table.index == case["id"]].itertuples(), case["views"]
        assert [row.label, row.patient, *(float(getattr(row, edge)) for edge in EDGES)] == [
            {"": "", "benign": "0", "malignant": "1"}[case["label"]],
            case["patient"],
            *view["box"],
        ]
    assert len(table) == len(cases) and all(table.image_sha256)
    go_to(page, cases[0]["id"])
    expect(page.locator("#list-result")).to_contain_text(f"{cases[0]['result']['probability']:.1%}")


def test_an_old_browser_list_can_be_brought_over_after_enter_has_put_it_off(visit, site):
    page = visit(site, "#model")
    page.evaluate(
        "stored => Object.assign(localStorage, stored)",
        json.loads((ROOT / "tests/formats/1/worklist.json").read_text()),
    )
    page.get_by_role("link", name="Worklist").click()
    sign_in(page, "Ada")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Enter")
    page.reload()
    press(page, "Bring over the old list")
    noted(page, "cases brought over")
    expect(page.locator("#old-list")).to_be_hidden()


def test_labels_in_words_do_not_conflict_with_a_model_whose_classes_are_numbers(visit, model, new_rows, tmp_path):
    stored = ROOT / "tests/formats/2/model"
    new_rows[:1].assign(label="malignant").to_csv(tmp_path / "m.csv", index=False)
    with Server(stored, "--workspace", tmp_path / "work", "--cohort", tmp_path / "m.csv") as server:
        server.kill()
        server.model = model.path
        server.start()
        page = visit(server, reader="Ada")
        expect(page.locator("#place")).to_have_text("1 of 1")
        expect(page.locator("#list")).to_be_focused()
        saved(page, "1")
        expect(page.locator("#rows .label")).to_have_text("malignant (1)")
        assert exported(page, tmp_path / "all.csv").label.tolist() == ["1"]
