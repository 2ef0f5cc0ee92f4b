"""The HTTP API."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import save, texture

import demur
from demur.apps import serve as app
from demur.apps import web
from demur.apps.serve import create_app
from demur.errors import InputError
from demur.io import limits
from demur.model.loaded import predictor_of

EDGES = ["xmin", "ymin", "xmax", "ymax"]


def client_for(model, **options):
    return TestClient(create_app(predictor_of(model), **options), base_url="http://127.0.0.1:8000")


@pytest.fixture(scope="module")
def client(model):
    return client_for(model)


@pytest.fixture
def image(rows):
    return {"image": ("a.png", Path(rows.image[0]).read_bytes())}


@pytest.mark.parametrize("views", [1, 2])
def test_the_api_gives_the_row_of_predict(client, model, rows, tmp_path, views):
    rows[:views].drop(columns=["label", "patient"]).assign(lesion="x").to_csv(tmp_path / "m.csv", index=False)
    expected = model.predict(tmp_path / "m.csv").iloc[0]
    files = [("image", ("x.png", Path(path).read_bytes())) for path in rows.image[:views]]
    found = client.post(
        "/v1/predict", files=files, data=rows[EDGES][:views].to_dict("list") | {"explain": "true"}
    ).json()
    assert set(expected.index) <= set(found) and found["explanation"]["heat"].startswith("data:image/png")
    answer = expected.drop(["image", "label", "size_mm"]).to_dict() | {"size_mm": None}
    assert {name: found[name] for name in answer} == pytest.approx(answer)


def test_a_whole_frame_gets_no_tier_unless_it_is_said_to_be_a_crop(client, lesion_crop):
    plain, cropped = (
        client.post("/v1/predict", files={"image": lesion_crop.read_bytes()}, data=data).json()
        for data in ({}, {"cropped": "true"})
    )
    assert (plain["tier"], plain["reason"]) == ("review", "no_box") and "cropped=true" in plain["notices"][0]
    assert cropped["tier"] != "review" and cropped["probability"] == plain["probability"]


def test_a_blank_image_goes_to_review(client, tmp_path):
    blank = save(tmp_path / "glass.png", np.full((64, 64), 250, np.uint8)).read_bytes()
    found = client.post("/v1/predict", files={"image": blank}, data={"explain": "1"}).json()
    assert (found["tier"], found["reason"], found["probability"]) == ("review", "blank", None)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"threshold": "0.5"}, "Unexpected field 'threshold'"),
        ({"xmin": "1"}, "needs all of"),
        (dict(zip(EDGES, ["90", "1", "40", "50"], strict=True)), "left of xmin"),
        (dict(zip(EDGES, ["1", "1", "nan", "50"], strict=True)), "finite"),
        (dict(zip(EDGES, ["500", "1", "600", "50"], strict=True)), "outside"),
        ({"frame": "3"}, "no frame 3"),
        ({"explain": "perhaps"}, "true or false"),
    ],
)
def test_bad_input_names_its_cause(client, image, data, cause):
    response = client.post("/v1/predict", files=image, data=data)
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_bad_bodies(client):
    broken = {"content": b"--x\r\nnonsense", "headers": {"Content-Type": "multipart/form-data; boundary=x"}}
    for request in ({"json": {}}, {"files": {"image": b"text"}}, broken):
        assert client.post("/v1/predict", **request).status_code == 422


@pytest.mark.parametrize(("module", "limit"), [(web, "UPLOAD_BYTES"), (limits, "PIXELS")])
def test_limits_answer_413(client, image, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1000)
    assert client.post("/v1/predict", files=image).status_code == 413


def test_a_large_upload_never_touches_the_disk(client, tmp_path, monkeypatch):
    large = save(tmp_path / "large.bmp", texture(shape=(1500, 1500))).read_bytes()
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", lambda _: pytest.fail("written to disk"))
    assert client.post("/v1/predict", files={"image": large}).status_code == 200


def test_foreign_hosts_and_origins_are_refused(client):
    allowed = ({"Host": "localhost:8000"}, {"Origin": "http://127.0.0.1:8000"})
    refused = (
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:9"},
        {"Origin": "null"},
    )
    assert [client.get("/v1/model", headers=headers).status_code for headers in allowed + refused] == [200] * 2 + [
        403
    ] * 4


def test_other_addresses_need_a_token(model):
    with pytest.raises(InputError, match="DEMUR_TOKEN"):
        demur.serve(model, host="0.0.0.0")
    client = client_for(model, token="secret", any_host=True)
    sent = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer secret", "Host": "ward.example"}]
    assert [client.get("/v1/model", headers=headers).status_code for headers in sent] == [401, 401, 200]
    assert client.get("/healthz").status_code == 200


def test_a_full_queue_answers_503_while_the_event_loop_stays_free(model, image, monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(app, "predict_case", lambda *_: (started.set(), release.wait(30)))
    with client_for(model, queue=1) as client, ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.post, "/v1/predict", files=image)
        assert started.wait(30)
        second, health = client.post("/v1/predict", files=image), client.get("/healthz")
        still_working = not first.done()
        release.set()
        assert (second.status_code, second.headers["Retry-After"], health.status_code, still_working) == (
            503,
            "1",
            200,
            True,
        )
        assert first.result().status_code == client.post("/v1/predict", files=image).status_code == 200


def test_the_schema_is_served_and_no_page_uses_a_cdn(client, model):
    assert set(client.get("/openapi.json").json()["paths"]) == {"/v1/predict", "/v1/exam", "/v1/model", "/healthz"}
    assert (
        client.get("/docs").status_code == 404
        and "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]
    )
    assert client.get("/v1/model").json()["policy"] == model.card.certificate.policy.model_dump()
