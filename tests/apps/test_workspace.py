"""The workspace, through the page's routes."""

import asyncio
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from helpers import read
from workbench import Reader, open_file, opened, triage_all

import demur
from demur.apps import web
from demur.apps.serve import create_app
from demur.apps.workbench import routes
from demur.apps.workbench.answers import StoredResult
from demur.apps.workbench.database import MIGRATIONS
from demur.apps.workbench.workspace import DATABASE, Workspace
from demur.errors import InputError, StorageError
from demur.model.loaded import predictor_of
from demur.report.text import REASONS


def test_a_label_that_a_sighted_reader_settles_is_not_blind(workspace, rows, tmp_path):
    opened(workspace, rows[:1].assign(label="benign"), tmp_path / "m.csv")
    seen, bo = Reader(workspace).label(1, "malignant")["revision"], Reader(workspace, "Bo", blind=False)
    history = bo.post("cases/1/label", label="malignant", seen=seen, settles=True).json()["history"]
    assert [(own["what"], own["author"]) for own in history[1:]] == [
        ("Label: malignant", "Ada"),
        ("Label: malignant", "Bo"),
    ]
    assert bo.export(tmp_path / "labels.csv").labelled_blind[0] == "no"


def test_a_corrected_cohort_keeps_a_readers_box_and_says_what_it_did_not_take(workspace, rows, tmp_path):
    opened(workspace, rows[:2], tmp_path / "m.csv")
    ada, (case,) = Reader(workspace), workspace.cases.with_file_called(rows.image[0])
    drawn = (rows.loc[0, ["xmin", "ymin", "xmax", "ymax"]] + 3).tolist()
    ada.post(f"cases/{case.number}/views/0/box", box=list(map(int, drawn)), frame=None, seen=99).raise_for_status()
    said = " ".join(opened(workspace, rows[:1].assign(xmin=rows.xmin[0] - 5, label=""), tmp_path / "m.csv"))
    assert ada.get(f"cases/{case.number}")["frames"][0]["box"] == drawn
    assert (
        "A reader's box stays" in said and "no longer gives a label" in said and "no longer has the images of 1" in said
    )


def test_two_readers_at_once_lose_nothing(workspace, rows, tmp_path):
    opened(workspace, rows[:1].assign(label=""), tmp_path / "m.csv")
    ada, bo = Reader(workspace), Reader(workspace, "Bo")
    seen = ada.get("cases/1")["revision"]
    boxes = [
        own.post("cases/1/views/0/box", box=[1, 1, edge, 50], frame=None, seen=seen)
        for own, edge in ((ada, 50), (bo, 60))
    ]
    assert [own.status_code for own in boxes] == [200, 409]
    ada.label(1, "benign")
    case = bo.post("cases/1/label", label="malignant", seen=seen).json()
    assert (case["conflict"], case["label"], ada.post("cases/1/undo").status_code) == (True, "", 409)
    assert bo.post("cases/1/undo").is_success and ada.get("cases/1")["label"] == "benign"
    assert len(ada.get("cases/1")["history"]) == 5


def test_opening_a_cohort_again_undoes_no_readers_work(workspace, rows, tmp_path):
    opened(workspace, rows[:5], tmp_path / "m.csv")
    ada = Reader(workspace)
    before = ada.post("cases/1/views/0/box", box=[1, 1, 20, 20], frame=None, seen=99).json()
    ada.post("cases/2/removed", removed=True)
    assert opened(workspace, rows[:5][::-1], tmp_path / "m.csv")[0] == "0 cases added, and 5 already in the list."
    assert ada.get("cases/1") == before and ada.get("order") == [1, 3, 4, 5]


def test_a_label_does_not_pass_to_another_file_of_the_same_name(workspace, model, rows, tmp_path):
    (image := tmp_path / "IM0001.png").write_bytes(Path(rows.image[0]).read_bytes())
    opened(workspace, rows[:1].assign(image=image), tmp_path / "m.csv")
    ada = Reader(workspace)
    ada.export(tmp_path / "labels.csv")
    image.write_bytes(Path(rows.image[1]).read_bytes())
    assert ada.client.get("cases/1/views/0").status_code == 422
    with pytest.raises(InputError, match="not the file that this row was labelled on"):
        demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out")


def test_every_case_is_exported_so_that_adapt_sees_which_labels_are_missing(workspace, model, rows, tmp_path):
    table = rows[:4].assign(id=["kept", "unlabelled", "removed", "faulty"], label=["benign", "", "malignant", "benign"])
    table.loc[3, "xmax"] = table.xmin[3] - 1
    opened(workspace, table, tmp_path / "m.csv")
    ada, (removed,) = Reader(workspace), workspace.cases.where("id = 'removed'")
    ada.post(f"cases/{removed.number}/removed", removed=True).raise_for_status()
    expected = {
        "kept": ["benign", ""],
        "unlabelled": ["", ""],
        "removed": ["", "removed"],
        "faulty": ["", "faulty annotation"],
    }
    for _ in range(2):
        exported = ada.export(tmp_path / "m.csv").set_index("id")
        assert exported[["label", "label_withheld"]].T.to_dict("list") == expected
        open_file(workspace, tmp_path / "m.csv")
    assert "“faulty annotation”: 'faulty'" in ada.answering(True, "export", unit="images")["notes"][0]
    assert (read(tmp_path / "m.csv").cases.label == "").sum() == 3
    ada.post(f"cases/{removed.number}/removed", removed=False)
    assert ada.export(tmp_path / "again.csv").set_index("id").label["removed"] == "malignant"


def test_a_case_that_a_plan_draws_stays_in_the_export_of_its_pool(workspace, rows, tmp_path):
    opened(workspace, rows[:3].assign(id=["a", "b", "c"], label=""), tmp_path / "pool.csv")
    drawn = ["chosen-0123abcd-1", "chosen-0123abcd-2"]
    opened(workspace, rows[2:4].assign(id=drawn, label="benign"), tmp_path / "to-label.csv")
    ada = Reader(workspace)
    assert ada.export(tmp_path / "all.csv").set_index("id").label.to_dict() == {"a": "", "b": "", "c": "benign"}
    assert sorted(ada.export(tmp_path / "plan.csv", plan="chosen-0123abcd").id) == drawn


def test_a_result_under_the_models_id_alone_is_only_an_earlier_answer(workspace, rows, tmp_path):
    opened(workspace, rows[:1], tmp_path / "m.csv")
    old = {"tier": "rule_out", "reason": "", "probability": -1, "model": workspace.predictor.id}
    workspace.triage.store(workspace.predictor.id, 1, workspace.cases[1].state.inputs, StoredResult(answer=old))
    bo = Reader(workspace, "Bo", blind=False)
    assert bo.get("rows", number=1)[0]["tier"] is None and bo.get("order", show="rule_out") == []
    case = bo.get("cases/1")
    triage_all(workspace)
    assert case["earlier"] == [old] and bo.get("rows", number=1)[0]["probability"] == case["answer"]["probability"] > 0
    assert Reader(workspace).get("cases/1")["earlier"] == []


def test_the_page_and_the_schema_know_every_reason(workspace):
    ada = Reader(workspace)
    schemas = ada.get("http://localhost/openapi.json")["components"]["schemas"]
    assert ada.get("about")["reasons"] == REASONS
    assert all(words in schemas["Prediction"]["properties"]["reason"]["description"] for words in REASONS.values())


def test_a_plans_cases_open_blind_and_their_export_goes_to_adapt(workspace, model, shifted_phantoms, tmp_path):
    truth = pd.read_csv(shifted_phantoms).set_index("patient").label
    demur.plan(model, shifted_phantoms, tmp_path / "plan", labels=40)
    open_file(workspace, tmp_path / "plan/to-label.csv")
    ada = Reader(workspace)
    state = ada.get("state")
    for number in ada.get("order"):
        ada.label(number, truth[ada.get(f"cases/{number}")["details"]["patient"]])
    assert state["blind"] and set(ada.export(tmp_path / "labelled.csv", plan=state["plans"][0]).labelled_blind) == {
        "yes"
    }
    assert (
        demur.adapt(model, tmp_path / "labelled.csv", tmp_path / "site", plan=tmp_path / "plan").out / "model"
    ).is_dir()
    assert set(ada.groups()) == {"counted" if state["plans"][0].startswith("random") else "chosen"}


def test_the_standing_is_the_sequential_verdict_of_the_export(workspace, model, like_phantoms, rows, tmp_path):
    open_file(workspace, like_phantoms)
    triage_all(workspace)
    ada = Reader(workspace, blind=False)
    ada.export(tmp_path / "labels.csv")
    summary = "\n".join(demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out", sequential=True).summary)
    (section,) = ada.get("standing")["sections"]
    assert len(section["verdicts"]) == 3 and all(text in summary for _, text in section["verdicts"][:2])
    opened(workspace, rows[:1], tmp_path / "trained-on.csv")
    assert ada.groups()["trained"] == [121] and ada.get("standing")["sections"] == [section]


def test_every_route_is_behind_the_token_host_and_origin(workspace):
    client, right = Reader(workspace, token="secret").client, {"Authorization": "Bearer secret"}
    all_routes = routes.router.routes
    assert len(all_routes) > 15
    for route in all_routes:
        sent = [{}, right | {"Host": "other.example"}, right | {"Origin": "http://other.example"}]
        method, path = min(route.methods), re.sub(r"\{\w+\}", "1", route.path)
        assert [client.request(method, path, headers=own).status_code for own in sent] == [401, 403, 403]
    assert client.get("state", headers=right | {"Demur-Stamp": "another"}).status_code == 412


def test_an_upload_that_stalls_gets_408(model, monkeypatch):
    monkeypatch.setattr(web, "IDLE_SECONDS", 0.01)
    headers, sent = [(b"host", b"localhost"), (b"content-type", b"multipart/form-data; boundary=x")], []
    scope = {"type": "http", "method": "POST", "path": "/v1/predict", "query_string": b"", "headers": headers}

    async def send(message):
        sent.append(message)

    asyncio.run(create_app(predictor_of(model))(scope, lambda: asyncio.sleep(60), send))
    assert sent[0]["status"] == 408


def test_schemas_older_are_migrated_and_newer_refused(model, tmp_path):
    predictor = predictor_of(model)
    with closing(sqlite3.connect(tmp_path / DATABASE)) as old:
        old.executescript(f"{MIGRATIONS[0]} INSERT INTO readers VALUES ('ada', 3); PRAGMA user_version = 1")
    with closing(Workspace(predictor, tmp_path)) as workspace:
        assert workspace.database.rows("SELECT * FROM readers") == [("ada", 3, 1)] and not workspace.database.rows(
            "SELECT * FROM outbox"
        )
        with pytest.raises(InputError, match="Another demur"):
            Workspace(predictor, tmp_path)
        workspace.database.write("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="schema 99"):
        Workspace(predictor, tmp_path)
