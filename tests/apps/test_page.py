"""The pages for one case and for the model, served by the real command, in headless Chromium."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from browsing import EDGES, IN_A_BROWSER, MARKUP, Hold, downloaded, drag, expect, press
from helpers import save, save_dicom, texture
from servers import Server

import demur

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def server(model):
    with Server(model.path) as own:
        yield own


def opened(page, file):
    page.set_input_files("#case-file", file)
    expect(page.locator("#case-tier")).to_contain_text("draw a box")
    return page


@pytest.mark.parametrize(
    ("width", "height", "scale", "zooms"), [(1400, 900, 1, 0), (800, 600, 1, 0), (390, 800, 3, 0), (1800, 800, 1, 1)]
)
def test_a_dragged_box_lands_on_the_same_pixels_and_its_answer_is_in_sight(
    visit, server, model, rows, width, height, scale, zooms
):
    page = opened(visit(server, viewport={"width": width, "height": height}, device_scale_factor=scale), rows.image[0])
    box = [80, 60, 150, 120]
    for _ in range(zooms):
        press(page, "Zoom in")
    drag(page, box)
    expect(page.locator("#case-tier span")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    found, expected = json.loads(downloaded(page, "Download JSON")), model.predict(rows.image[0], box=box).iloc[0]
    assert (found["box"], found["model"]) == (box, model.id) and found["probability"] == pytest.approx(
        expected.probability
    )
    expect(page.locator("#case-tier")).to_contain_text(getattr(model.card.wording, expected.tier))


def test_an_error_does_not_move_the_picture_under_a_drag(visit, server, rows):
    page, box = opened(visit(server), rows.image[0]), rows.loc[0, EDGES].tolist()
    place = page.locator("#page-case .picture").bounding_box()
    page.evaluate("import('./static/dom.js').then(dom => dom.showError('A long message. '.repeat(20)))")
    assert page.locator("#page-case .picture").bounding_box() == place
    drag(page, box)
    press(page, "Close the error")
    assert json.loads(downloaded(page, "Download JSON"))["box"] == box
    press(page, "Show what it looked at")
    page.get_by_label("Opacity").fill("80")
    expect(page.get_by_alt_text("Heat map")).to_have_css("opacity", "0.8")


@pytest.mark.parametrize("way", ["drop", "paste"])
def test_a_dropped_or_pasted_image_is_triaged(visit, server, model, rows, way):
    page = visit(server)
    page.evaluate(
        """([way, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "image.png"));
            const fields = { dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true };
            document.body.dispatchEvent(new (way === "drop" ? DragEvent : ClipboardEvent)(way, fields));
        }""",
        [way, list(Path(rows.image[0]).read_bytes())],
    )
    press(page, "No box")
    found = json.loads(downloaded(page, "Download JSON"))
    assert found["unfamiliarity"] == pytest.approx(model.predict(rows.image[0]).unfamiliarity[0])


def test_a_cine_by_keyboard_and_then_an_error(visit, server, tmp_path):
    page = opened(visit(server), save_dicom(tmp_path / "cine", np.stack([texture() * 0, texture(), texture(1)])))
    expect(page.locator("output:visible")).to_contain_text("1 (0 to 2)")
    page.locator("#page-case").get_by_label("Left").focus()
    for edge, key in (("10", "Tab"), ("10", "Tab"), ("90", "Tab"), ("80", "Enter")):
        page.keyboard.type(edge)
        page.keyboard.press(key)
    expect(page.locator("#case-result")).to_contain_text("for frame 1")
    answer = page.locator("#case-tier").inner_text()
    for key, boxes in (("ArrowLeft", 0), ("ArrowRight", 1)):
        page.locator(".frame:visible").press(key)
        expect(page.locator("#page-case .box")).to_have_count(boxes)
        expect(page.locator("#case-result")).to_contain_text("for frame 1")
        assert page.locator("#case-tier").inner_text() == answer
    page.set_input_files("#case-file", {"name": MARKUP, "mimeType": "image/png", "buffer": b"no picture"})
    expect(page.locator("#case-result")).to_contain_text(f"{MARKUP} is not a PNG")
    expect(page.locator("#case-tier")).to_contain_text("No answer")


def test_frames_follow_the_slider_and_a_box_belongs_to_the_frame_on_screen(visit, server, tmp_path):
    page = opened(visit(server), save_dicom(tmp_path / "cine", np.stack([texture(seed) for seed in range(9)])))
    slider = page.locator(".frame:visible")
    slide = "(slider, frame) => { slider.value = frame; slider.dispatchEvent(new Event('input')); }"
    slider.evaluate(slide, 2)
    expect(page.locator("output:visible")).to_contain_text("2 (0 to 8)")
    held = Hold(page, "**/preview")
    slider.fill("7")
    held.wait_for_one()
    drag(page, [10, 10, 90, 80], (128, 96))
    held.release()
    assert json.loads(downloaded(page, "Download JSON"))["frame"] == 2
    expect(slider).to_have_value("2")
    expect(page.locator("output:visible")).to_contain_text("2 (0 to 8)")


def test_an_unfamiliar_image_gets_no_probability(visit, server, tmp_path):
    page = opened(visit(server), save(tmp_path / "stripes.png", np.tile(np.uint8([0] * 8 + [255] * 8), (176, 14))))
    drag(page, [20, 20, 200, 160])
    expect(page.locator("#case-tier")).to_contain_text("unlike the training images")
    assert "%" not in page.locator("#page-case").inner_text()
    found = json.loads(downloaded(page, "Download JSON"))
    assert (found["predicted_class"], found["probability"], found["member_1"]) == (None, None, None)


def test_a_found_box_is_shown_and_counts_as_given_only_once_accepted(visit, finder_model, rows):
    with Server(finder_model.path) as server:
        page = visit(server)
        page.set_input_files("#case-file", rows.image[0])
        found = json.loads(downloaded(page, "Download JSON"))
        press(page, "Accept the found box")
        given = json.loads(downloaded(page, "Download JSON"))
    assert (found["box_source"], given["box_source"]) == ("found", "given")
    assert given["box"] == [found[edge] for edge in EDGES]


def test_the_model_page_says_what_is_promised_and_why_not(visit, server, model, rows, shifted_phantoms, tmp_path):
    page = visit(server, "#model")
    for text in (
        "no more than 10% of cancers are ruled out",
        "Cross-validated",
        ") of 360 patients",
        "thyroid ultrasound",
    ):
        expect(page.locator("#page-model")).to_contain_text(text)
    strict = {"policy.rule_out.target": 0.999, "policy.rule_in.target": 0.999}
    with Server(demur.adapt(model, shifted_phantoms, tmp_path / "site", overrides=strict).out / "model") as adapted:
        text = visit(adapted, "#model").locator("#page-model").inner_text()
    assert "promises nothing" in text and "Rule-out is closed: there are too few patients" in text
    assert "ertified" not in text and re.search(r"On 240 patients of shifted\d*/cohort.csv, as images", text)
