"""The worklist in Chromium, with 20,000 synthetic cases against 200.

python benchmarks/workbench.py MODEL

Each case is a box of its own on one of 200 TN5000 images. All get a copy of one real result, as only the list is timed.
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from harness import DATA, check, finish, in_turns, served
from playwright.sync_api import Page, sync_playwright

from demur.apps.workbench.cases import Details, Picture, State
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.model.loaded import predictor_of

SIZES = 200, 20_000
SHOWN = "old => ![old, '', undefined].includes(document.getElementById('reading').dataset.number)"


def fill(folder: Path, model: Path, cases: int) -> Path:
    files = sorted((DATA / "tn5000").rglob("*.jpg"))[:200]
    with closing(Workspace(predictor_of(model), folder)) as workspace, workspace.database.transaction():
        digests, result = list(map(workspace.images.link, files)), None
        for at in range(cases):
            picture = Picture(
                digest=digests[at % 200], name=files[at % 200].name, box=Box(100 + at // 200, 100, 400, 300)
            )
            case = workspace.cases.add(
                State(details=Details(id=f"case-{at}", patient=f"P{at // 2}"), pictures=(picture,)), ""
            )
            result = result or workspace.triage._score(case.state)
            workspace.triage.store(workspace.predictor.answer_key, case.number, case.state, result)
    return folder


def open_list(page: Page) -> None:
    page.reload()
    page.wait_for_function(f"() => ({SHOWN})('') && document.querySelector('#rows .name')")


def next_case(page: Page) -> None:
    old = page.get_attribute("#reading", "data-number")
    page.keyboard.press("ArrowDown")
    page.wait_for_function(SHOWN, arg=old)


def main(model: Path, scratch: Path) -> None:
    with ExitStack() as stack:
        browser, pages = (
            stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium")),
            [],
        )
        for cases in SIZES:
            _, (port,) = stack.enter_context(served(model, "--workspace", fill(scratch / str(cases), model, cases)))
            pages.append(page := browser.new_page(bypass_csp=True))
            page.goto(f"http://127.0.0.1:{port}")
            page.get_by_label("Your name").fill("Reader")
            page.keyboard.press("Enter")
        for name, step, turns in (("The list opens", open_list, 9), ("The next case shows", next_case, 30)):
            few, many = np.median(in_turns([lambda page=page, step=step: step(page) for page in pages], turns), axis=1)
            check(f"{name}, with {SIZES[0]} cases, ms", 1000 * few)
            check(f"  with {SIZES[1]}, times that", many / few, at_most=2)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
