"""The workspace, through the page's routes."""

import asyncio
import re
import sqlite3
from base64 import b64decode, b64encode
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import read

import demur
from demur.apps import web
from demur.apps.serve import create_app
from demur.apps.workbench import routes
from demur.apps.workbench.cases import MIGRATIONS, StoredResult
from demur.apps.workbench.drops import take_drop, upload_image
from demur.apps.workbench.merging import open_cohort
from demur.apps.workbench.workspace import DATABASE, Workspace
from demur.errors import InputError, StorageError
from demur.io.tables.cells import Upload
from demur.model.loaded import predictor_of
from demur.report.text import REASONS


@pytest.fixture
def workspace(model, tmp_path):
    with closing(Workspace(predictor_of(model), tmp_path / "work")) as own:
        yield own


class Reader:
    def __init__(self, workspace, name="Ada", blind="yes", **options):
        app = create_app(workspace.predictor, workspace=workspace, **options)
        self.client = TestClient(
            app, base_url="http://localhost/page", headers={"Demur-Reader": name, "Demur-Blind": blind}
        )

    def get(self, path, **query):
        return self.client.get(path, params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.client.post(path, json=body)

    def label(self, number, label):
        seen = self.get(f"cases/{number}")["revision"]
        return self.post(f"cases/{number}/label", label=label, seen=seen).raise_for_status().json()

    def export(self, file, **query):
        file.write_bytes(b64decode(self.get("export", **query)["content"]))
        return pd.read_csv(file, dtype=str, keep_default_na=False)


def opened(workspace, table, file):
    table.to_csv(file, index=False)
    return open_cohort(workspace, read(file), file)


def test_a_blind_reader_gets_nothing_of_the_model_until_they_ask(workspace, rows, tmp_path):
    opened(workspace, rows[:3].assign(label="", old_probability="0.9", age="61"), tmp_path / "m.csv")
    ada = Reader(workspace)
    case = ada.get("cases/1")
    assert (case["answer"], case["details"]["extra"], ada.get("cases/1/explanation")) == (None, {}, None)
    assert (ada.get("rows", number=1)[0]["tier"], ada.get("state")["counts"]["review"]) == ("hidden", None)
    assert ada.client.get("order?sort=tier").status_code == ada.post("cases/1/reveal").status_code == 422
    assert ada.label(1, "benign")["opinions"][0]["blind"] and ada.post("cases/1/reveal").json()["answer"]["model"]
    assert not ada.label(1, "malignant")["opinions"][0]["blind"]
    Reader(workspace, "ADA", "no").get("order")
    assert not ada.label(2, "malignant")["opinions"][0]["blind"]
    bo = Reader(workspace, "Bo")
    assert bo.label(3, "malignant")["opinions"][0]["blind"]
    assert not bo.label(2, "malignant")["opinions"][1]["blind"], "he could have copied a label that was not blind"
    bo.get("standing")
    assert not bo.label(3, "benign")["opinions"][0]["blind"]


def test_a_label_that_a_sighted_reader_settles_is_not_blind(workspace, rows, tmp_path):
    opened(workspace, rows[:1].assign(label="benign"), tmp_path / "m.csv")
    seen, bo = Reader(workspace).label(1, "malignant")["revision"], Reader(workspace, "Bo", "no")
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
    assert ada.get(f"cases/{case.number}")["pictures"][0]["box"] == drawn
    assert (
        "A reader's box stays" in said and "no longer gives a label" in said and "no longer has the images of 1" in said
    )


def test_a_late_manifest_tells_namesakes_apart_by_their_folders(workspace, rows, tmp_path):
    paths = ["drop/A/scan.png", "drop/B/scan.png"]
    images = [
        upload_image(workspace, path, Path(file).read_bytes()) for path, file in zip(paths, rows.image[:2], strict=True)
    ]
    take_drop(workspace, images, [], "Ada", None)
    assert {case.state.details.id for case in workspace.cases.where("1")} == {"drop/A/scan", "drop/B/scan"}
    take_drop(workspace, [], [Upload("m.csv", b"image,label\nB/scan.png,benign\nA/scan.png,malignant\n")], "Ada", True)
    assert [workspace.cases.showing(own.digest)[0].state.label for own in images] == ["malignant", "benign"]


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
    case = bo.post("cases/1/label", label="malignant", seen=seen, settles=True).json()
    assert (case["conflict"], case["label"], ada.post("cases/1/undo").status_code) == (True, "", 409)
    assert bo.post("cases/1/undo").json()["label"] == "benign" and len(ada.get("cases/1")["history"]) == 5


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
        exported = ada.export(tmp_path / "m.csv", labelled=True).set_index("id")
        assert exported[["label", "label_withheld"]].T.to_dict("list") == expected
        open_cohort(workspace, read(tmp_path / "m.csv"), tmp_path / "m.csv")
    assert "faulty (faulty annotation)" in ada.get("export")["notes"][0]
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
    workspace.triage.store(workspace.predictor.id, 1, workspace.cases[1].state, StoredResult(answer=old))
    bo = Reader(workspace, "Bo", "no")
    assert bo.get("rows", number=1)[0]["tier"] is None and bo.get("order", show="rule_out") == []
    case = bo.get("cases/1")
    assert case["earlier"] == [old] and bo.get("rows", number=1)[0]["probability"] == case["answer"]["probability"] > 0
    assert Reader(workspace).get("cases/1")["earlier"] == []


def test_the_page_and_the_schema_know_every_reason(workspace):
    ada = Reader(workspace)
    schemas = ada.get("http://localhost/openapi.json")["components"]["schemas"]
    assert ada.get("about")["reasons"] == REASONS
    assert all(words in schemas["Prediction"]["properties"]["reason"]["description"] for words in REASONS.values())


def test_a_dropped_manifest_reaches_no_file_on_the_server(workspace, rows):
    ada, table = Reader(workspace), b64encode(rows[:2].to_csv(index=False).encode()).decode()
    outcome = ada.post("drop", images=[], tables=[{"name": "m.csv", "content": table}]).json()
    assert outcome["waiting"] == ["m.csv"] and ada.get("order") == []
    assert ada.post("drop", images=[{"path": "a.png", "digest": rows.image[0]}], tables=[]).status_code == 422


def test_a_plans_cases_open_blind_and_their_export_goes_to_adapt(workspace, model, shifted_phantoms, tmp_path):
    truth = pd.read_csv(shifted_phantoms).set_index("patient").label
    demur.plan(model, shifted_phantoms, tmp_path / "plan", labels=40)
    open_cohort(workspace, read(tmp_path / "plan/to-label.csv"), tmp_path / "plan/to-label.csv")
    ada = Reader(workspace, blind="auto")
    state = ada.get("state")
    for number in ada.get("order"):
        ada.label(number, truth[ada.get(f"cases/{number}")["details"]["patient"]])
    assert state["blind"] and set(ada.export(tmp_path / "labelled.csv", plan=state["plans"][0]).labelled_blind) == {
        "yes"
    }
    assert (
        demur.adapt(model, tmp_path / "labelled.csv", tmp_path / "site", plan=tmp_path / "plan").out / "model"
    ).is_dir()
    assert bool(ada.get("standing")["sections"]) == state["plans"][0].startswith("random")


def test_the_standing_is_the_sequential_verdict_of_the_export(workspace, model, like_phantoms, rows, tmp_path):
    open_cohort(workspace, read(like_phantoms), like_phantoms)
    workspace.triage.results([(case.number, case.state) for case in workspace.cases.where("1")])
    ada = Reader(workspace)
    ada.export(tmp_path / "labels.csv")
    summary = "\n".join(demur.evaluate(model, tmp_path / "labels.csv", tmp_path / "out", sequential=True).summary)
    (section,) = ada.get("standing")["sections"]
    assert len(section["verdicts"]) == 3 and all(text in summary for _, text in section["verdicts"][:2])
    opened(workspace, rows[:1], tmp_path / "trained-on.csv")
    assert not ada.get("standing")["sections"] and "trained or adapted on 1" in ada.get("standing")["notes"][0]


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
        assert workspace.database.rows("SELECT * FROM readers") == [("ada", 3)] and not workspace.database.rows(
            "SELECT * FROM outbox"
        )
        with pytest.raises(InputError, match="Another demur"):
            Workspace(predictor, tmp_path)
        workspace.database.write("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="schema 99"):
        Workspace(predictor, tmp_path)
