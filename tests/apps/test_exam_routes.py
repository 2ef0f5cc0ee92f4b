"""Exams in the HTTP API and on the page Standing."""

import json
from pathlib import Path

import pytest
from dicom_tools import ultrasound
from fastapi.testclient import TestClient

from demur.apps.serve import create_app
from demur.model.loaded import predictor_of


@pytest.fixture
def post(finder_model):
    client = TestClient(create_app(predictor_of(finder_model)), base_url="http://127.0.0.1:8000")
    return lambda *paths: client.post("/v1/exam", files=[("image", (own.name, own.read_bytes())) for own in paths])


def test_an_exam_gets_the_row_of_predict_and_each_image_its_own(post, finder_model, rows, tmp_path):
    files = list(map(Path, rows.image[:18]))
    rows[:18][["image"]].assign(exam="E").to_csv(tmp_path / "m.csv", index=False)
    expected, found = finder_model.predict(tmp_path / "m.csv", per="exam").iloc[0], post(*files).json()
    assert found["probability"] == pytest.approx(expected.probability, abs=1e-5)
    assert (found["tier"], found["reason"]) == ("review", "no_certificate")
    assert found["deciding_image"] == Path(expected.deciding_image).name
    assert found["deciding_image"] in [own["image"] for own in json.loads(found["lesions"])]
    assert [own["image"] for own in found["images"]] == [own.name for own in files]
    assert found["images"][1]["probability"] == pytest.approx(finder_model.predict(files[1]).probability[0], abs=1e-5)


def test_nothing_found_is_no_number_and_a_bad_file_is_not_passed_over(post, rows, empty_frames, tmp_path):
    empty = post(empty_frames / "empty-0.png").json()
    assert [empty[name] for name in ("probability", "member_1", "entropy")] == [None] * 3
    (tmp_path / "bad.png").write_text("no picture")
    damaged = post(Path(rows.image[0]), tmp_path / "bad.png").json()
    assert damaged["reason"] == damaged["images"][1]["reason"] == "unreadable" and damaged["probability"] is None


@pytest.mark.parametrize(("other", "cause"), [({"patient": "B"}, "2 DICOM studies"), ({"Laterality": "R"}, "Left and")])
def test_two_exams_in_one_request_are_refused(post, rows, tmp_path, other, cause):
    first = ultrasound(tmp_path / "a.dcm", rows.image[:1], Laterality="L")
    refusal = post(first, ultrasound(tmp_path / "b.dcm", rows.image[1:2], **other))
    assert refusal.status_code == 422 and cause in refusal.json()["detail"]
