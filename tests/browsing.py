"""Headless Chromium, and the steps that the page's tests share."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from servers import wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
PATIENCE_MS = 120_000
expect.set_options(timeout=PATIENCE_MS)
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
IN_A_BROWSER = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]
EDGES = ["xmin", "ymin", "xmax", "ymax"]
MARKUP = "=<img src=x onerror=alert(1)>.png"
LAG_MS = int(os.environ.get("DEMUR_LAG_MS", "0"))
# Holds up each request and each answer by a random time, mostly short, so that they overtake each other.
LAGGING_FETCH = """{
    const [send, lag] = [fetch, () => new Promise((resume) => setTimeout(resume, %d * Math.random() ** 3))];
    window.fetch = (...request) => lag().then(() => send(...request)).finally(lag);
}"""


def browsers():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


def pages(browser):
    """Gives a function that opens a page. No page may throw, run a user's text or call another address."""
    faults = []

    def open_page(server, fragment="", reader=None, blind=False, context=None, **window):
        page, own = (context or browser.new_context(**window)).new_page(), (server.address, "data:", "blob:")
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        if LAG_MS:
            page.add_init_script(LAGGING_FETCH % LAG_MS)
        page.goto(server.printed + fragment)
        expect(page.locator("nav a[aria-current]")).to_be_visible()
        if reader:
            sign_in(page, reader, blind)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults, faults


def sign_in(page, reader, blind=False):
    page.get_by_label("Your name").fill(reader)
    page.get_by_label("Label blind" if blind else "See the model's answers").check()
    press(page, "Start reading")
    expect(page.locator("#welcome")).to_be_hidden()


def go_to(page, name):
    page.get_by_role("option").filter(has=page.get_by_title(name, exact=True)).first.click()
    expect(page.locator("#list-name")).to_contain_text(name)


def saved(page, keys=""):
    page.keyboard.type(keys)
    expect(page.locator("#saved")).to_have_text("Saved")


def wait_in(page, condition):
    """Playwright hands over a page's events only while it is being called."""
    wait_until(lambda: page.wait_for_timeout(1) or condition())


class Hold:
    """Holds up a page's requests to an address, from now until `release`."""

    def __init__(self, page, address):
        self._page, self._held, self._released = page, [], False
        page.route(address, lambda route: route.continue_() if self._released else self._held.append(route))

    def wait_for_one(self):
        wait_in(self._page, lambda: self._held)

    def release(self):
        self.wait_for_one()
        self._released = True
        for route in self._held:
            route.continue_()


def noted(page, note):
    expect(page.locator("#notes")).to_contain_text(note)
    press(page, "Close the notes")


def drop(page, *paths):
    """As the operating system does it, so that the page gets real folders. It lets go on reaching another element."""
    expect(page.locator("#worklist")).to_be_visible()
    session, data = page.context.new_cdp_session(page), {"items": [], "dragOperationsMask": 1}
    for kind, x in (("dragEnter", 100), ("dragOver", 100), ("drop", 500)):
        event = {"type": kind, "x": x, "y": 300, "data": data | {"files": list(map(str, paths))}}
        session.send("Input.dispatchDragEvent", event)


def exported(page, file, choice="All cases", unblinding=False):
    press(page, "Export")
    if unblinding:
        press(page, choice)
    file.write_bytes(downloaded(page, "Go on" if unblinding else choice))
    return pd.read_csv(file, dtype=str, keep_default_na=False).set_index("id").sort_index()


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def downloaded(page, button):
    with page.expect_download() as waiting:
        press(page, button)
    return Path(waiting.value.path()).read_bytes()


def drag(page, box, size=(224, 176), let_go=True):
    expect(page.locator(".picture:visible")).to_be_visible()
    area = page.locator(".picture:visible").bounding_box()
    start, end = (
        (area["x"] + x * area["width"] / size[0], area["y"] + y * area["height"] / size[1])
        for x, y in (box[2:], box[:2])
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    if let_go:
        page.mouse.up()
