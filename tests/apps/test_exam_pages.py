"""Exams, drops, boxes, blindness and Standing in headless Chromium, with a model that finds lesions."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browsing import EDGES, IN_A_BROWSER, downloaded, drag, drop, expect, exported, go_to, noted, press, saved, sign_in
from dicom_tools import ultrasound
from helpers import empty_phantom
from PIL import Image
from servers import Server

import demur
from demur.files import file_digest
from demur.io.phantoms import write_phantoms
from demur.report.text import REASONS

pytestmark = IN_A_BROWSER
SAME = "Yes, the same"


@pytest.fixture
def serve(finder_model, tmp_path):
    started = []

    def serve(table=None, *options, model=finder_model.path):
        if isinstance(table, pd.DataFrame):
            table.to_csv(tmp_path / "cohort.csv", index=False)
            table = tmp_path / "cohort.csv"
        cohort = [] if table is None else ["--cohort", table]
        started.append(Server(model, "--workspace", tmp_path / f"work-{len(started)}", *cohort, *options))
        started[-1].wait_for_triage()
        return started[-1]

    yield serve
    for server in started:
        server.kill()


def folder_of(path, files, manifest=None, name="m.csv", **options):
    for own, source in files.items():
        (path / own).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, path / own)
    if manifest is not None:
        path.mkdir(exist_ok=True)
        pd.DataFrame(manifest).to_csv(path / name, index=False, **options)
    return path


def open_page(page, name):
    page.get_by_role("link", name=name).click()
    return page.locator("main > section:visible")


def test_a_missing_image_moves_no_label_and_refuses_no_folder(visit, serve, new_rows, tmp_path):
    page, images, names = visit(serve(), reader="Ada"), list(new_rows.image), ["1.png", "2.png", "3.png"]
    for site, files, label in (("A", images[:3], "benign"), ("B", images[3:5], "malignant")):
        listed = {"image": names, "patient": [1, 2, 3], "label": label, "id": [site + own[0] for own in names]}
        drop(page, folder_of(tmp_path / site, dict(zip(names, files, strict=False)), listed))
        noted(page, "3 cases added" if site == "A" else "1 image that did not come with it: '3.png'")
    listed = {"image": ["p11/scan.png", "p12/scan.png"], "patient": ["p11", "p12"], "id": ["C1", "C2"]}
    drop(page, folder_of(tmp_path / "C", {"p11/scan.png": images[5]}, listed, "list.txt", sep="\t"))
    noted(page, "1 image that did not come with it: 'p12/scan.png'")
    table = exported(page, tmp_path / "all.csv")
    assert table.loc[["A3", "B3", "C1", "C2"], ["label", "patient", "image_sha256"]].values.tolist() == [
        ["benign", "3", file_digest(Path(images[2]))],
        ["", "3", ""],
        ["", "p11", file_digest(Path(images[5]))],
        ["", "p12", ""],
    ]


def test_a_manifest_outlasts_a_stop_and_a_drop_opens_its_first_review_case(
    visit, serve, new_rows, empty_frames, tmp_path
):
    page = visit(server := serve(), reader="Ada")
    files = {f"{at}.png": file for at, file in enumerate([*new_rows.image[:8], empty_frames / "empty-0.png"])}
    drop(page, folder_of(tmp_path / "list", {}, {"image": list(files), "label": "benign"}) / "m.csv")
    noted(page, "9 images that did not come")
    go_to(page, "3")
    server.kill()
    drop(page, folder_of(tmp_path / "scans", files))
    expect(page.get_by_role("alert")).to_contain_text("Drop all of those files again")
    server.start()
    page.reload()
    drop(page, tmp_path / "scans")
    press(page, SAME)
    expect(page.locator("#list-status")).to_contain_text("9 of 9 cases labelled, 9 triaged")
    expect(page.locator("#place")).to_have_text("1 of 9")
    expect(page.locator("#list-tier")).to_have_class("tier review")


@pytest.mark.parametrize("window", [(1280, 800), (1920, 1080)])
def test_a_drag_over_a_found_box_saves_the_box_as_dragged(visit, serve, new_rows, window):
    server = serve(new_rows[:5].drop(columns=EDGES))
    page = visit(server, reader="Ada", viewport={"width": window[0], "height": window[1]})
    server.client.headers["Demur-Reader"] = "Ada"
    found = {number: shown["lesions"] for number in range(1, 6) if (shown := server.get(f"cases/{number}"))["lesions"]}
    assert found
    for number, lesions in found.items():
        go_to(page, server.get(f"cases/{number}")["details"]["id"])
        expect(page.locator("#reading .box.found .handle")).to_have_count(4)
        place, box = page.locator("#reading .picture").bounding_box(), np.add(lesions[0]["sightings"][0]["box"], 1)
        for dragged in (box.tolist(), (box - [2, 2, 1, 1]).tolist()):
            drag(page, dragged, let_go=False)
            assert page.locator("#reading .picture").bounding_box() == place
            page.mouse.up()
            saved(page)
            assert server.get(f"cases/{number}")["frames"][0]["box"] == dragged
        handle = page.locator("#reading .handle.right").bounding_box()
        page.mouse.move(handle["x"] + 5, handle["y"] + 5)
        page.mouse.down()
        page.mouse.move(place["x"] + (dragged[2] - 9) * place["width"] / 224, handle["y"] + 40, steps=2)
        page.mouse.up()
        saved(page)
        assert server.get(f"cases/{number}")["frames"][0]["box"] == [*dragged[:2], dragged[2] - 9, dragged[3]]


def test_one_case_shows_every_lesion_gives_a_cines_reason_and_goes_dark_with_blind(
    visit, serve, finder_model, rows, tmp_path
):
    for first, second in zip(rows.image[:20:2], rows.image[1:20:2], strict=True):
        pair = np.hstack([np.asarray(Image.open(own).convert("L")) for own in (first, second)])
        Image.fromarray(pair).save(tmp_path / "pair.png")
        if lesions := json.loads(finder_model.predict(tmp_path / "pair.png").lesions.fillna("")[0] or "[]"):
            break
    page = visit(serve(), "#case", "Ada")
    page.set_input_files("#case-file", tmp_path / "pair.png")
    assert len(lesions) > 1
    expect(page.locator("#page-case .box.found")).to_have_count(len(lesions))
    cine = ultrasound(tmp_path / "cine.dcm", [rows.image[rows.label == own].iloc[0] for own in ("benign", "malignant")])
    reason = REASONS[finder_model.predict(cine).reason[0]]
    page.set_input_files("#case-file", cine)
    expect(page.locator("#case-tier")).to_contain_text(reason)
    open_page(page, "Worklist")
    drop(page, cine)
    expect(page.locator("#list-tier")).to_contain_text(reason)
    page.get_by_label("Blind", exact=True).click()
    expect(page.locator("#list-tier")).to_contain_text("Blind labelling")
    one_case = open_page(page, "One case")
    page.set_input_files("#case-file", tmp_path / "pair.png")
    expect(one_case).to_contain_text("Blind labelling is on")
    assert "%" not in one_case.inner_text() and not one_case.locator(".box").count()


def exams_of(rows, folder, count):
    """Each has a frame with no lesion, and then one with."""
    empty = rows[:count].assign(image=[folder / f"empty-{at}.png" for at in rows.index[:count]])
    for at, file in empty.image.items():
        empty_phantom(np.random.default_rng(1000 + at)).save(file)
    return pd.concat([empty, rows[:count]]).assign(exam=lambda own: "E-" + own.patient)[
        ["image", "patient", "exam", "label"]
    ]


def test_exams_are_read_by_keyboard_and_their_export_is_adapted_on(visit, serve, finder_model, new_rows, tmp_path):
    table = exams_of(new_rows, tmp_path, 60).assign(spacing=0.2)
    truth, page = dict(zip(table.patient, table.label, strict=True)), visit(serve(table.drop(columns="label")))
    page.get_by_label("Your name").press_sequentially("Ada")
    for key in ("Tab", "Space", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#strip button")).to_have_text(["Image 1", "Image 2"])
    for place in range(1, 61):
        expect(page.locator("#place")).to_have_text(f"{place} of 60")
        expect(page.locator("#list-name")).to_contain_text("E-")
        saved(page, "2" if truth[page.locator("#list-name").inner_text().partition(" ")[0]] == "malignant" else "1")
        page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#strip [aria-pressed=true]")).to_have_text("Image 2")
    press(page, "This image: benign")
    saved(page)
    press(page, "Show the model's answer")
    expect(page.locator("#strip button")).to_have_text([re.compile(r"Lesion 1[\d.]+ mm"), re.compile("No lesion")])
    exams = exported(page, tmp_path / "exams.csv", "All exams")
    assert exams.label.tolist() == exams.patient.map(truth).tolist() and (exams.image_label != "").sum() == 1
    assert set(exams.labelled_blind) == {"yes"} and set(exams.label_source) == {"reading"}
    assert len(demur.evaluate(finder_model, tmp_path / "exams.csv", tmp_path / "test", per="exam").predictions) == 60

    easy = {"policy.rule_out.target": 0.7, "policy.rule_out.ceiling": 0.5, "policy.rule_in.target": 0.7}
    site = (
        demur.adapt(finder_model, tmp_path / "exams.csv", tmp_path / "site", per="exam", overrides=easy).out / "model"
    )
    assert all(tier.is_open for tier in demur.load(site).card.certificate.policy.tiers.values())
    page = visit(serve(exams_of(new_rows[60:], tmp_path, 6), model=site), reader="Bo")
    expect(page.locator("#list-status")).to_contain_text("6 triaged")
    expect(page.locator("#rows .chip:is(.rule_in, .rule_out)").first).not_to_contain_text("Provisional")
    expect(open_page(page, "Model")).to_contain_text(
        re.compile("On 60 patients of [^,]*exams.csv, as exams with found")
    )


def test_standing_asks_before_it_unblinds_names_its_cases_and_holds_or_fails(visit, serve, model, rows, tmp_path):
    new_rows = pd.read_csv(write_phantoms(tmp_path, 200, seed=5))
    new_rows["image"] = [str(tmp_path / image) for image in new_rows.image]
    table = pd.concat(
        [new_rows, rows[:1].assign(id="seen", patient="x"), rows[:1].assign(image="gone.png", patient="y")]
    )
    page = visit(server := serve(table, model=model.path), "#standing")
    expect(page.locator("#page-standing")).to_be_hidden()
    sign_in(page, "Ada", blind=True)
    expect(open_page(page, "Worklist")).to_contain_text("201 triaged")
    assert not re.search("benign|malignant", page.locator("#rows").inner_text())
    standing = open_page(page, "Standing")
    for text in ("hidden while you label blind", "1 case that the model was trained", "1 case whose image is missing"):
        expect(standing).to_contain_text(text)
    assert "%" not in standing.inner_text()
    press(page, "Show the verdicts")
    expect(page.get_by_role("dialog")).to_contain_text("will not count as blind")
    press(page, "Go on")
    expect(standing.locator(".verdict.holds").first).to_contain_text(re.compile("were (cancers|kept)"))
    press(page, "x · seen")
    expect(page.locator("#list-name")).to_contain_text("seen")
    server.kill()

    wrong = new_rows.assign(label=new_rows.label.map({"benign": "malignant", "malignant": "benign"}))
    page = visit(serve(wrong[:60], model=model.path), reader="Ada")
    expect(page.locator("#list-status")).to_contain_text("60 triaged")
    expect(open_page(page, "Standing").locator(".verdict.fails").first).to_contain_text("fails")


def test_a_plan_chosen_by_score_goes_through_the_page_to_adapt(visit, serve, model, shifted_phantoms, tmp_path):
    truth = pd.read_csv(shifted_phantoms).set_index("patient").label
    strict = {"policy.rule_out.target": 0.95}
    demur.plan(model, shifted_phantoms, tmp_path / "plan", labels=60, overrides=strict)
    listed = pd.read_csv(tmp_path / "plan/to-label.csv").set_index("id")
    assert listed.plan.iloc[0].startswith("chosen")
    page = visit(serve(tmp_path / "plan/to-label.csv", model=model.path))
    expect(page.get_by_label("Label blind")).to_be_checked()
    sign_in(page, "Ada", blind=True)
    for place in range(1, 61):
        expect(page.locator("#place")).to_have_text(f"{place} of 60")
        expect(page.locator("#list-name")).to_contain_text("chosen")
        name = page.locator("#list-name").inner_text().partition(" ")[0]
        saved(page, "2" if truth[listed.patient[name]] == "malignant" else "1")
        page.keyboard.press("j")
    press(page, "Export")
    expect(page.get_by_role("dialog").get_by_role("button")).to_have_text(["Cancel", re.compile("Cases of plan")])
    (tmp_path / "labelled.csv").write_bytes(downloaded(page, f"Cases of plan {listed.plan.iloc[0]}"))
    site = demur.adapt(model, tmp_path / "labelled.csv", tmp_path / "site", plan=tmp_path / "plan").out / "model"
    assert demur.load(site).card.certificate.policy.evidence == "exact"
    about = open_page(visit(serve(model=site), "#model"), "Model")
    expect(about).to_contain_text("the model that it was adapted from, not this site's")
    assert "cohort.csv/cohort.csv" not in about.inner_text()


def test_a_pathology_table_is_previewed_and_joined(visit, serve, new_rows, empty_frames, tmp_path):
    table = exams_of(new_rows, empty_frames, 3).drop(columns="label")
    page, (first, second, _) = visit(serve(table), reader="Ada"), table.patient[:3]
    results = {"MRN": [first, second, "nobody"], "Histology": ["Carcinoma", "benign", "benign"]}
    pd.DataFrame(results).to_excel(tmp_path / "pathology.xlsx", index=False)
    expect(page.locator("#list-status")).to_contain_text("0 of 3 exams")
    page.set_input_files("#join-file", tmp_path / "pathology.xlsx")
    page.get_by_label("Source of other rows").select_option("biopsy")
    expect(page.get_by_label("Not used")).to_contain_text(re.compile("has no class.*Nothing in the list has this"))
    page.get_by_label("Carcinoma").select_option("malignant")
    press(page, "Label 2 cases")
    noted(page, "labelled 2 cases. Not used: 1 row")
    go_to(page, second)
    page.get_by_label("The label's source").select_option("surgery")
    saved(page, "2")
    exams = exported(page, tmp_path / "exams.csv", "All exams").groupby("patient").first()
    assert exams.loc[[first, second], ["label", "label_source", "label_withheld"]].values.tolist() == [
        ["malignant", "biopsy", ""],
        ["", "", "conflict"],
    ]
