"""What a reader does in the worklist while a request is still on its way, in headless Chromium."""

import re
import shutil

import pandas as pd
import pytest
from browsing import IN_A_BROWSER, Hold, expect, exported, go_to, press, sign_in
from servers import Server

pytestmark = IN_A_BROWSER


@pytest.fixture
def site(model, new_rows, tmp_path):
    new_rows[:12].drop(columns="label").to_csv(tmp_path / "cohort.csv", index=False)
    with Server(model.path, "--workspace", tmp_path / "work", "--cohort", tmp_path / "cohort.csv") as server:
        server.wait_for_triage()
        yield server


def test_keys_work_as_soon_as_a_case_is_open_and_its_picture_takes_no_focus(visit, site):
    page = visit(site)
    pictures = Hold(page, "**/views/*")
    sign_in(page, "Ada")
    expect(page.locator("#place")).to_have_text("1 of 12")
    page.keyboard.type("2")
    page.get_by_label("Search").focus()
    pictures.release()
    expect(page.locator("#labels [aria-pressed=true]")).to_contain_text("malignant")
    expect(page.get_by_label("Search")).to_be_focused()


def test_a_blind_reader_sees_nothing_of_the_last_readers_list_while_their_own_loads(visit, site):
    page = visit(site, reader="Ada")
    expect(page.locator("#rows")).to_contain_text("%")
    held = Hold(page, "**/order?*")
    press(page, "Ada")
    sign_in(page, "Bo", blind=True)
    held.wait_for_one()
    assert page.locator("#rows").inner_text() == "" and "review" not in page.locator("#list-status").inner_text()
    held.release()
    expect(page.locator("#rows .name")).to_have_count(12)
    assert "%" not in page.locator("#rows").inner_text()


def test_labels_on_their_way_stay_their_readers_and_are_in_the_export(visit, site, tmp_path):
    page = visit(site, reader="Ada")
    expect(page.locator("#place")).to_have_text("1 of 12")
    held = Hold(page, "**/label")
    page.keyboard.type("2j1j2")
    press(page, "Ada")
    page.get_by_label("Your name").fill("Bo")
    page.get_by_label("Label blind").check()
    press(page, "Start reading")
    held.release()
    expect(page.locator("#list-tier")).to_contain_text("Blind labelling")
    table = exported(page, tmp_path / "all.csv", unblinding=True)
    assert table.loc[table.label != "", ["labelled_by", "labelled_blind"]].values.tolist() == [["Ada", "no"]] * 3


def test_labels_on_their_way_stay_blind_when_the_answers_are_shown(visit, site, tmp_path):
    page = visit(site, reader="Ada", blind=True)
    expect(page.locator("#place")).to_have_text("1 of 12")
    held = Hold(page, "**/label")
    page.keyboard.type("2j1j2")
    page.get_by_label("Blind", exact=True).click()
    press(page, "Show the answers")
    held.release()
    expect(page.locator("#list-status")).to_contain_text("for review")
    table = exported(page, tmp_path / "all.csv")
    assert table.labelled_blind[table.label != ""].tolist() == ["yes"] * 3


def test_a_drop_moves_no_key_to_a_case_that_the_reader_has_not_seen(visit, site, rows, tmp_path):
    files = [shutil.copy(rows.image[at], tmp_path / f"new-{at}.png") for at in range(2)]
    page = visit(site, reader="Ada")
    expect(page.locator("#rows .name")).to_have_count(12)
    name = page.locator("#rows .name").last.inner_text()
    upload = Hold(page, "**/drop")
    page.set_input_files("#list-files", files[0])
    upload.wait_for_one()
    go_to(page, name)
    upload.release()
    expect(page.locator("#place")).to_have_text(re.compile("1[23] of 13"))

    pictures = Hold(page, "**/views/*")
    page.set_input_files("#list-files", files[1])
    expect(page.locator("#place")).to_have_text("1 of 14")
    page.keyboard.type("2")
    expect(page.get_by_role("alert")).to_contain_text("moved to another case")
    pictures.release()
    assert set(exported(page, tmp_path / "all.csv").label) == {""}


def test_choices_made_while_a_preview_is_on_its_way_all_count(visit, site, new_rows, tmp_path):
    page = visit(site, reader="Ada")
    results = {"MRN": new_rows.patient[:2], "Histology": ["Carcinoma", "Colloid"], "Source": "biopsy"}
    pd.DataFrame(results).to_csv(tmp_path / "pathology.csv", index=False)
    page.set_input_files("#join-file", tmp_path / "pathology.csv")
    expect(page.get_by_role("dialog")).to_be_visible()
    held = Hold(page, "**/join")
    page.get_by_label("Carcinoma").select_option("malignant")
    page.get_by_label("Colloid").select_option("benign")
    held.release()
    expect(page.get_by_role("button", name="Label 2 cases")).to_be_enabled()
