"""What a blind reader gets from the server, and which of their labels count as blind."""

import re
from pathlib import Path

import pytest
from workbench import Reader, as_upload, opened, triage_all

from demur.apps.workbench import routes
from demur.apps.workbench.answers import Lesion, Sighting

EDGES = ["xmin", "ymin", "xmax", "ymax"]


def is_blind(shown, author):
    return next(own["blind"] for own in shown["opinions"] if own["author"] == author)


def everything(reader):
    """The answer of every route that only reads, for every case."""
    paths = [route.path for route in routes.router.routes if "GET" in route.methods]
    numbers = reader.workspace.database.column("SELECT number FROM cases")
    asked = {re.sub(r"\{view\}", "0", path).replace("{number}", str(own)) for path in paths for own in numbers}
    found = {path: reader.client.get(path[1:], params={"number": numbers}).json() for path in sorted(asked)}
    return found | {"/state": found["/state"] | {"touched": 0}}


def test_nothing_that_a_blind_reader_gets_depends_on_the_models_answers(workspace, new_rows, tmp_path):
    opened(workspace, new_rows[:6].assign(label="", exam=list("AAABBB"), patient=list("AAABBB")), tmp_path / "m.csv")
    opened(workspace, new_rows[6:8].assign(label="", old_probability="0.9"), tmp_path / "lone.csv")
    triage_all(workspace)
    ada = Reader(workspace)
    ada.label(ada.get("order")[-1], "benign")
    before, sighted = everything(ada), everything(Reader(workspace, "Bo", blind=False))
    other = Lesion(sightings=(Sighting(view=0, frame=None, box=(1, 1, 9, 9)),), size_mm=3, probability=0.5)
    for number, inputs in workspace.database.rows("SELECT number, inputs FROM results"):
        result = workspace.triage.stored(number, inputs)
        answer = result.answer | {"tier": "rule_in", "reason": "", "probability": 0.99}
        changed = result.replace(answer=answer, lesions=(other,), unused={1: "doppler"})
        workspace.triage.store(workspace.predictor.answer_key, number, inputs, changed)
    workspace.database.write("DELETE FROM triaged")
    triage_all(workspace)
    assert everything(ada) == before and "old_probability" not in str(before)
    assert everything(Reader(workspace, "Bo", blind=False)) != sighted
    upload = {"image": Path(new_rows.image[0]).read_bytes()}
    refused = ada.client.post("answer", files=upload), ada.client.get("order?sort=tier"), ada.post("cases/1/reveal")
    assert [own.status_code for own in refused] == [422] * 3


@pytest.fixture
def three(workspace, new_rows, tmp_path):
    opened(workspace, new_rows[:3].assign(label=""), tmp_path / "m.csv")
    triage_all(workspace)
    return workspace


def test_a_label_is_blind_until_its_reader_has_seen_the_answer(three):
    ada = Reader(three)
    assert is_blind(ada.label(1, "benign"), "Ada") and ada.post("cases/1/reveal").json()["answer"]["model"]
    assert not is_blind(ada.label(1, "malignant"), "Ada") and is_blind(ada.label(2, "benign"), "Ada")
    Reader(three, "ADA", blind=False).get("order")
    assert Reader(three).get("cases/3")["was_seen"] and not is_blind(ada.label(3, "malignant"), "Ada")


def test_readings_are_independent(three):
    Reader(three, "Cy", blind=False).label(1, "malignant")
    bo = Reader(three, "Bo")
    assert "malignant" not in str([own for path, own in everything(bo).items() if path != "/about"])
    assert bo.get("order", show="labelled") == [] and bo.post("cases/1/label", label="", seen=9, settles=True).is_error
    first = bo.label(1, "benign")
    assert first["conflict"] and is_blind(first, "Bo")
    assert not is_blind(bo.label(1, "malignant"), "Bo"), "he could have copied a label that was not blind"


@pytest.mark.parametrize("route", ["standing", "export", "join"])
def test_whatever_would_unblind_asks_first_and_is_recorded(three, route):
    Reader(three, "Cy").label(2, "malignant")
    ada, patient = Reader(three), three.cases[2].state.details.patient
    table = as_upload("t.csv", f"patient,label\n{patient},benign".encode())
    body = {"export": {"unit": "images"}, "join": {"table": table, "settings": {}}}.get(route, {})
    assert "on 2 cases that you have yet to label" in ada.post(route, **body).json()["detail"]
    assert not ada.get("cases/1")["was_seen"]
    ada.answering(True, route, **body)
    assert [is_blind(ada.label(number, "benign"), "Ada") for number in (1, 2, 3)] == [False, False, True]


@pytest.mark.parametrize(("read", "hidden"), [(2, False), (3, True)])
def test_an_export_opens_the_verdicts_only_if_it_unblinded_every_case_that_they_count(three, read, hidden, tmp_path):
    for number in (1, 2, 3):
        Reader(three, "Cy").label(number, "malignant")
    ada = Reader(three)
    ada.label(read, "malignant")
    ada.export(tmp_path / "labels.csv")
    assert ada.asked and ada.get("standing")["hidden"] is hidden
