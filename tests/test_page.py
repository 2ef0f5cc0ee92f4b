"""The real page, served by the real command, in headless Chromium."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import save_dicom, texture

import demur

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
EDGES = ["xmin", "ymin", "xmax", "ymax"]
MARKUP = "=<img src=x onerror=alert(1)>.png"


@contextmanager
def served(folder):
    with subprocess.Popen(
        [sys.executable, "-m", "demur", "serve", folder, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def address(model):
    with served(model.path) as found:
        yield found


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, address):
    faults, pages = [], []

    def open_page(fragment="", address=address, **window):
        pages.append(page := browser.new_page(**window))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "request", lambda request: request.url.startswith((address, "data:", "blob:")) or faults.append(request.url)
        )
        page.goto(f"{address}/{fragment}")
        expect(page.locator("footer")).to_contain_text("not a medical device")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def downloaded(page, button):
    with page.expect_download() as waiting:
        page.get_by_role("button", name=button).click()
    return Path(waiting.value.path()).read_bytes()


@pytest.mark.parametrize(
    ("width", "height", "scale", "zoom"), [(1400, 900, 1, 1), (700, 1000, 2, 1), (1200, 1000, 1, 0.8)]
)
def test_a_dragged_box_lands_on_the_same_pixels_at_any_size(visit, model, rows, width, height, scale, zoom):
    page, box = (
        visit(viewport={"width": width, "height": height}, device_scale_factor=scale),
        rows.loc[0, EDGES].tolist(),
    )
    page.evaluate("zoom => document.body.style.zoom = zoom", zoom)
    page.set_input_files("#case-file", rows.image[0])
    expect(page.locator("#case-result")).to_contain_text("draw a box")
    area = page.locator("#picture").bounding_box()
    start, end = (
        (area["x"] + x * area["width"] / 224, area["y"] + y * area["height"] / 176) for x, y in (box[2:], box[:2])
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()
    found, expected = json.loads(downloaded(page, "Download JSON")), model.predict(rows.image[0], box=box).iloc[0]
    assert found["box"] == box and found["probability"] == pytest.approx(expected.probability)
    expect(page.locator(".tier strong")).to_contain_text(getattr(model.card.wording, expected.tier))
    page.get_by_label("Opacity").fill("80")
    expect(page.get_by_alt_text("Grad-CAM")).to_have_css("opacity", "0.8")


@pytest.mark.parametrize("way", ["drop", "paste"])
def test_a_dropped_or_pasted_image_is_triaged(visit, model, rows, way):
    page = visit()
    page.evaluate(
        """([way, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "image.png"));
            const fields = { dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true };
            document.body.dispatchEvent(new (way === "drop" ? DragEvent : ClipboardEvent)(way, fields));
        }""",
        [way, list(Path(rows.image[0]).read_bytes())],
    )
    page.get_by_role("button", name="whole image").click()
    found = json.loads(downloaded(page, "Download JSON"))
    assert found["probability"] == pytest.approx(model.predict(rows.image[0]).probability[0])


def test_a_cine_by_keyboard_and_then_an_error(visit, tmp_path):
    page = visit()
    page.set_input_files("#case-file", save_dicom(tmp_path / "cine", np.stack([texture() * 0, texture(), texture(1)])))
    expect(page.locator("#frame-number")).to_contain_text("1 (0 to 2)")
    page.get_by_label("Left").focus()
    for edge, key in (("10", "Tab"), ("10", "Tab"), ("90", "Tab"), ("80", "Enter")):
        page.keyboard.type(edge)
        page.keyboard.press(key)
    expect(page.locator(".members")).to_contain_text("Member 2")
    page.locator("#frame").press("ArrowLeft")
    expect(page.locator(".tier")).to_contain_text("The image is blank")
    page.set_input_files("#case-file", {"name": MARKUP, "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP} is not a PNG")
    expect(page.locator(".tier")).to_have_count(0)


def test_the_worklist_from_drop_to_external_test(visit, model, rows, tmp_path):
    rows = rows[:30].drop(columns="label")
    names = [MARKUP, *(Path(path).name for path in rows.image[1:])]
    files = [shutil.copy(path, tmp_path / name) for path, name in zip(rows.image, names, strict=True)]
    rows.assign(image=names).to_csv(tmp_path / "list.csv", sep=";", index=False)
    expected = model.predict(tmp_path / "list.csv")
    page = visit("#worklist")
    page.set_input_files("#list-files", [*files, tmp_path / "list.csv"])
    expect(page.locator("#list-status")).to_contain_text(
        f"30 of 30 triaged, {(expected.tier == 'review').sum()} for review"
    )
    waiting = ["review" in text for text in page.locator("#rows .chip").all_inner_texts()]
    assert waiting == sorted(waiting, reverse=True) and any(waiting)
    page.get_by_role("button", name="Case").click()
    expect(page.locator("#rows td").first).to_have_text(MARKUP.removesuffix(".png"))
    page.keyboard.press("ArrowDown")
    page.keyboard.type("2j1j2j10")
    expect(page.locator("#list-result").get_by_alt_text("Grad-CAM")).to_be_visible()
    page.reload()
    expect(page.locator("#list-status")).to_contain_text("3 labelled")
    (tmp_path / "labels.csv").write_bytes(downloaded(page, "Download manifest"))
    assert pd.read_csv(tmp_path / "labels.csv").image[0] == f"'{MARKUP}"
    tested = demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out").predictions
    assert tested.label.tolist() == [1, 0, 1] and tested.probability.tolist() == expected.probability[:3].tolist()


def test_only_an_adapted_model_says_that_its_members_are_not_recalibrated(
    visit, address, model, rows, shifted_phantoms, tmp_path
):
    with served(demur.adapt(model, shifted_phantoms, tmp_path / "site").out / "model") as adapted:
        for server, notes in ((address, 0), (adapted, 1)):
            page = visit(address=server)
            page.set_input_files("#case-file", rows.image[0])
            page.get_by_role("button", name="whole image").click()
            expect(page.locator(".members")).to_contain_text("Member 2")
            expect(page.get_by_text("before this site's recalibration")).to_have_count(notes)


def test_the_model_page(visit):
    page = visit("#model")
    for text in ("90% sensitivity", "Cross-validated", ") of 360 patients"):
        expect(page.locator("#page-model")).to_contain_text(text)
