"""A reader at a workspace, through the page's routes."""

from base64 import b64decode, b64encode
from pathlib import Path

import pandas as pd
from fastapi.testclient import TestClient

from demur.apps.serve import create_app
from demur.apps.workbench.merging import open_cohort
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.progress import Notices


def as_upload(name, table):
    content = table if isinstance(table, bytes) else table.to_csv(index=False).encode()
    return {"name": name, "content": b64encode(content).decode()}


class Reader:
    def __init__(self, workspace, name="Ada", blind=True, **options):
        self.workspace, self.asked = workspace, []
        app = create_app(workspace.predictor, workspace=workspace, **options)
        self.client = TestClient(app, base_url="http://localhost/page", headers={"Demur-Reader": name})
        self.post("reader", blind=blind)

    def get(self, path, **query):
        return self.client.get(path, params=query).raise_for_status().json()

    def post(self, path, **body):
        return self.client.post(path, json=body)

    def answering(self, answer, path, **body):
        """Gives `answer` to every question, or what it returns for the question's key."""
        answers = {}
        while (response := self.post(path, answers=answers, **body)).status_code == 409:
            key = response.json()["key"]
            assert answer is not None, response.json()["detail"]
            self.asked.append(response.json()["detail"])
            answers[key] = answer(key) if callable(answer) else answer
        assert response.is_success, response.text
        return response.json()

    def label(self, number, label, **more):
        seen = self.get(f"cases/{number}")["revision"]
        return self.post(f"cases/{number}/label", label=label, seen=seen, **more).raise_for_status().json()

    def upload(self, files):
        sent = ({"files": {"image": Path(file).read_bytes()}, "data": {"path": path}} for path, file in files.items())
        return [self.client.post("files", **own).raise_for_status().json() for own in sent]

    def drop(self, files=None, tables=None, answer=None):
        """`files` and `tables` are by their paths in the drop. Gives the notes."""
        uploads = [as_upload(*pair) for pair in (tables or {}).items()]
        return " ".join(self.answering(answer, "drop", images=self.upload(files or {}), tables=uploads))

    def export(self, file, unit="images", **body):
        file.write_bytes(b64decode(self.answering(True, "export", unit=unit, **body)["content"]))
        return pd.read_csv(file, dtype=str, keep_default_na=False)

    def entries(self):
        """By id."""
        shown = (self.get(f"cases/{number}") for number in self.get("order"))
        return {own["details"]["id"]: own for own in shown}

    def groups(self):
        """Standing's, with the numbers of their cases."""
        triage_all(self.workspace)
        return {own["reason"]: [link[0] for link in own["links"]] for own in self.get("standing")["groups"]}


def triage_all(workspace):
    while workspace.triage.step():
        pass


def open_file(workspace, file, per=None):
    def read(per):
        return read_cohort([file], ReadOptions(), Notices(), Purpose(per=per))

    return open_cohort(workspace, read, file, per)


def opened(workspace, table, file, per=None):
    table.to_csv(file, index=False)
    return open_file(workspace, file, per)
