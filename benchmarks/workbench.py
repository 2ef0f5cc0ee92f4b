"""The worklist in Chromium, with 20,000 synthetic exams against 200.

python benchmarks/workbench.py MODEL

Each exam has two of 200 TN5000 images, with boxes of their own, and all but the last hundred have a made-up label. All
get a copy of one real result, as only the pages are timed.
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
from harness import DATA, check, finish, in_turns, served
from playwright.sync_api import Page, sync_playwright

from demur.apps.workbench.cases import Case, Details, Opinion, Picture, State, joint_inputs, now
from demur.apps.workbench.exams import gather
from demur.apps.workbench.triage import Trial
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.model.loaded import predictor_of

SIZES = 200, 20_000
UNLABELLED = 100
SHOWN = "old => ![old, '', undefined].includes(document.getElementById('reading').dataset.number)"


def add_exam(workspace: Workspace, at: int, pictures: list[Picture], labelled: bool) -> tuple[Case, list[Case]]:
    cases, details = workspace.cases, Details(id=f"exam-{at}", patient=f"P{at}")
    own = (pictures[(at + turn) % 200].replace(box=Box(100 + at // 200, 100 + turn, 400, 300)) for turn in (0, 1))
    images = [cases.add(State(details=details, pictures=(picture,)), "") for picture in own]
    exam = gather(cases, images, details, "")
    if labelled:
        label = Opinion(label=workspace.predictor.card.classes[at % 2], author="Other", at=now(), blind=True)
        cases.change(exam.number, "label", exam.state.replace(opinions=(label,)), "Other")
    return exam, cases.images_of(exam)


def fill(folder: Path, model: Path, exams: int) -> Path:
    files = sorted((DATA / "tn5000").rglob("*.jpg"))[:200]
    with closing(Workspace(predictor_of(model), folder)) as workspace:
        triage, key = workspace.triage, workspace.predictor.answer_key
        pictures = [Picture(digest=workspace.images.link(file), name=file.name) for file in files]
        first, images = add_exam(workspace, 0, pictures, labelled=True)
        triage.step()
        result, (of_image, _) = triage.stored(first.number, joint_inputs(images)), triage.image_results(images)
        *brief, trial = workspace.database.rows("SELECT * FROM triaged")[0][3:]
        with workspace.database.transaction():
            for at in range(1, exams):
                exam, images = add_exam(workspace, at, pictures, labelled=at < exams - UNLABELLED)
                triage.store(key, exam.number, joint_inputs(images), result)
                for image in images:
                    triage.store(key, image.number, image.state.inputs, of_image)
                own = Trial.model_validate_json(trial).replace(fingerprints=(str(at),)).model_dump_json()
                row = key, exam.number, joint_inputs(images), *brief, own
                workspace.database.write("INSERT INTO triaged VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row)
    return folder


def open_list(page: Page) -> None:
    page.reload()
    page.wait_for_function(f"() => ({SHOWN})('') && document.querySelector('#rows .name')")


def next_exam(page: Page) -> None:
    old = page.get_attribute("#reading", "data-number")
    page.keyboard.press("ArrowDown")
    page.wait_for_function(SHOWN, arg=old)


def open_standing(page: Page) -> None:
    page.evaluate("document.getElementById('page-standing').replaceChildren(); location.hash = '#model'")
    page.evaluate("location.hash = '#standing'")
    page.wait_for_function("() => document.getElementById('page-standing').textContent.includes('This rests on')")


def main(model: Path, scratch: Path) -> None:
    with ExitStack() as stack:
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        pages = []
        for exams in SIZES:
            server = stack.enter_context(served(model, "--workspace", fill(scratch / str(exams), model, exams)))
            pages.append(page := browser.new_page(bypass_csp=True))
            page.goto(server.address)
            page.get_by_label("See the model's answers").check()
            page.get_by_label("Your name").fill("Reader")
            page.keyboard.press("Enter")
            page.wait_for_function(SHOWN, arg="")
        steps = ("The list opens", open_list, 9), ("The next exam", next_exam, 30), ("Standing", open_standing, 9)
        for name, step, turns in steps:
            few, many = np.median(in_turns([partial(step, page) for page in pages], turns), axis=1)
            check(f"{name}, with {SIZES[0]} exams, ms", 1000 * few)
            check(f"  with {SIZES[1]}, times that", many / few, at_most=2)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
