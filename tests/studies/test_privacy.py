"""What another user of the computer, a labeller or a report's reader can see under the default settings."""

import os

import httpx
import numpy as np
import pandas as pd
import pytest
from helpers import save_dicom
from PIL import Image
from servers import Server

import demur
from demur.errors import InputError


def open_to_others(path):
    """The files that someone else can reach from `path` and read."""
    if path.is_dir():
        return [own for entry in path.iterdir() for own in open_to_others(entry)] if path.stat().st_mode & 0o011 else []
    return [path] if path.stat().st_mode & 0o044 and path.stat().st_size else []


def test_outputs_and_the_cache_are_the_owners_even_in_shared_folders(model, new_rows, tmp_path):
    before, dead = os.umask(0o022), tmp_path / "cache/crops" / ("a" * 24)
    try:
        for folder in (tmp_path / "shared", dead):
            folder.mkdir(parents=True)
        tmp_path.chmod(0o755)
        for out in ("shared", "new"):
            demur.evaluate(model, new_rows[:30], tmp_path / out, cache=tmp_path / "cache")
        demur.predict(model, new_rows[:2], out=tmp_path / "answers.csv")
    finally:
        os.umask(before)
    assert open_to_others(tmp_path) == [] and not dead.exists()
    assert [(tmp_path / out).stat().st_mode & 0o777 for out in ("shared", "new")] == [0o755, 0o700]


@pytest.mark.slow
def test_the_workspace_needs_the_printed_token_and_the_api_does_not(model, like_phantoms, new_rows, tmp_path):
    new_rows[:2].to_csv(tmp_path / "m.csv", index=False)
    with Server(model.path, "--workspace", tmp_path / "work", "--cohort", tmp_path / "m.csv") as server:
        stranger = httpx.Client(base_url=server.address, trust_env=False)
        for path in ("order", "state", "cases/1", "cases/1/views/0", "standing", "../v1/%2e%2e/page/order"):
            assert stranger.get(f"/page/{path}").status_code in (401, 404)
        assert stranger.post("/page/export", json={"unit": "images"}).status_code == 401
        assert len(server.get("order")) == 2 and open_to_others(tmp_path / "work") == []
        image = (like_phantoms.parent / new_rows.image[0]).read_bytes()
        assert stranger.post("/v1/predict", files={"image": image}).json()["reason"] == "no_box"


def test_a_cluster_beyond_loopback_needs_tls(tmp_path, monkeypatch):
    monkeypatch.setattr("demur.training.members._client", None)
    for address in ("tcp://192.0.2.1:8786", "192.0.2.1:8786"):
        with pytest.raises(InputError, match="tls://"):
            demur.train("absent.csv", tmp_path, cluster=address)


@pytest.mark.parametrize(
    ("boxed", "burned_in", "options", "is_shown"),
    [
        (True, "NO", {}, True),
        (True, "YES", {"whole_images": True}, False),
        (False, "NO", {}, False),
        (False, "NO", {"whole_images": True}, True),
        (True, "NO", {"images": False}, False),
    ],
)
def test_a_report_shows_only_lesions_and_nothing_with_burned_in_text(
    rows, tmp_path, boxed, burned_in, options, is_shown
):
    files = [
        save_dicom(tmp_path / f"{at}.dcm", np.asarray(Image.open(own).convert("L")), BurnedInAnnotation=burned_in)
        for at, own in enumerate(rows.image[:6])
    ]
    table = rows[:6].assign(image=files)
    demur.audit(table if boxed else table[["image", "label"]], tmp_path / "out", **options)
    assert ("data:image/jpeg" in (tmp_path / "out/report.html").read_text()) == is_shown


def test_a_labeller_gets_only_what_finds_the_case_in_a_file_that_excel_opens(model, new_rows, tmp_path):
    pool = new_rows.drop(columns="label").assign(grade="4b", accession="Ä1", ward="3")
    demur.plan(model, pool, tmp_path, labels=20, keep="ward")
    assert (tmp_path / "to-label.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert {"grade", "accession", "ward"} & set(pd.read_csv(tmp_path / "to-label.csv")) == {"accession", "ward"}
