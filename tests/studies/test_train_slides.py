"""The recipe `slides`, on synthetic bags and slides, and studies of many hospitals."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import DATA, TINY, needs_data
from PIL import Image, ImageFilter
from sklearn.metrics import roc_auc_score

import demur
from demur.apps.serve import create_app
from demur.data.case import View
from demur.errors import InputError
from demur.io import slides
from demur.model.loaded import predictor_of
from demur.training.partitions import site_groups

LENIENT = {name: value for name, value in TINY.items() if name.startswith("policy")} | {"folds": 3, "members": 2}
TILES, WIDTH = 100, 24


def write_bag(path, vectors, encoder="uni"):
    with h5py.File(path, "w") as file:
        file.update(features=vectors, coords=np.column_stack(np.divmod(np.arange(len(vectors)), 10)) * 256)
        file["features"].attrs["encoder"] = encoder
    return str(path)


def bags(folder, count, seed, classes=2):
    """Each slide has a stain of its own. In one of a class above 0, the first three tiles are of that tumour."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        vectors, kind = rng.normal(size=(TILES, WIDTH)) + 0.2 * rng.normal(size=WIDTH), number % classes
        vectors[:3, 4 * kind : 4 * kind + 4] += 4 * bool(kind)
        image = write_bag(folder / f"{seed}-{number}.h5", vectors)
        rows.append({"image": image, "label": kind, "patient": f"p{number}", "hospital": f"H{rng.integers(10)}"})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return bags(tmp_path_factory.mktemp("bags"), 240, 0)


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    return demur.train(cohort, tmp_path_factory.mktemp("slides"), recipe="slides", overrides=LENIENT, site="hospital")


@pytest.fixture(scope="module")
def slide_model(study):
    return demur.load(study.out / "model")


def test_scarce_tumour_is_found_and_its_tiles_are_on_top(slide_model, tmp_path):
    new = bags(tmp_path, 200, 1)
    found = demur.evaluate(slide_model, new, tmp_path / "out").findings
    assert found["metrics"]["auroc"]["value"] > 0.97 and found["triage"]["by_case"]["decided"]["value"] > 0.5
    assert "fails" not in {own["verdict"] for own in found["verdicts"].values()}
    cases = predictor_of(slide_model).score([View(Path(image))] for image in new.image[1::2])
    assert np.mean([np.argsort(-case.tile_maps[0].log_odds)[:3] < 3 for case in cases]) > 0.9


def test_many_hospitals_are_left_out_in_groups_and_counted(study):
    rows, sites = pd.read_csv(study.out / "site_predictions.csv"), study.findings["sites"]
    assert rows.groupby("site").fold.nunique().eq(1).all() and rows.fold.nunique() == 3
    assert len(sites["results"]) == 10 and sites["pooled"]["auroc"]["new_site"]
    assert sites["auroc"]["value"] == pytest.approx(roc_auc_score(rows.label, rows.probability), abs=1e-3)
    caught = rows.query("label == 1").groupby("site").tier.agg(lambda tier: np.mean(tier != "rule_out"))
    assert (sites["targets"]["rule_out"]["judged"], sites["targets"]["rule_out"]["met"]) == (10, sum(caught >= 0.9))
    assert sum("had not seen" in line for line in study.summary) == 2


def test_groups_of_sites_are_even_and_few_sites_stay_apart():
    assert site_groups("bcab", 5) == [["a"], ["b"], ["c"]]
    cases = [f"site {size}" for size in range(1, 31) for _ in range(size)]
    sizes = [sum(map(cases.count, group)) for group in site_groups(cases, 5)]
    assert sum(sizes) == len(cases) and max(sizes) - min(sizes) <= 1


def test_another_encoder_or_width_is_refused(slide_model, cohort, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(TILES, WIDTH))
    others = write_bag(tmp_path / "named.h5", vectors, "conch"), write_bag(tmp_path / "narrow.h5", vectors[:, 1:])
    for other, message in zip(others, ("from conch", "23 numbers a tile"), strict=True):
        with pytest.raises(InputError, match=message):
            slide_model.predict(other)
        with pytest.raises(InputError, match=message):
            mixed = cohort.assign(image=[other, *cohort.image[1:]])
            demur.train(mixed, tmp_path / "run", recipe="slides", overrides=LENIENT)
    assert demur.audit(mixed, tmp_path / "audit").findings["usable"] == len(cohort) - 1
    with pytest.raises(InputError, match="recipe='slides'"):
        demur.train(cohort, tmp_path / "run", overrides=TINY)


def test_a_slide_of_strange_tiles_is_not_decided(slide_model, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(TILES, WIDTH))
    vectors[:10, -6:] += 12
    assert slide_model.predict(write_bag(tmp_path / "a.h5", vectors)).reason[0] == "unfamiliar"


def test_a_bag_far_larger_than_any_behind_the_certificate_needs_its_own(slide_model, tmp_path):
    rng = np.random.default_rng(0)
    files = [write_bag(tmp_path / f"{own}.h5", rng.normal(size=(5 * TILES, WIDTH))) for own in range(20)]
    assert set(slide_model.predict(files).reason) == {"no_certificate"}
    labelled = pd.DataFrame({"image": files, "label": np.arange(20) % 2, "patient": range(20)})
    adapted = demur.load(demur.adapt(slide_model, labelled, tmp_path / "site").out / "model")
    assert "no_certificate" not in set(adapted.predict(files).reason)


def test_a_training_bag_is_known_in_another_order_and_precision(slide_model, cohort, tmp_path):
    np.save(
        tmp_path / "copy.npy", h5py.File(cohort.image[0])["features"][()].astype(np.float32).astype(np.float16)[::-1]
    )
    with pytest.raises(InputError, match="that the model was trained on"):
        demur.evaluate(slide_model, pd.DataFrame({"image": [tmp_path / "copy.npy"], "label": 0}), tmp_path / "out")


def test_a_patients_slides_are_one_bag(cohort, tmp_path):
    paired = cohort.assign(patient=[f"p{own // 4}-{own % 2}" for own in range(len(cohort))])
    run = demur.train(paired, tmp_path / "run", recipe="slides", overrides=LENIENT, per="patient")
    assert len(run.predictions) == 120 and len(pd.read_csv(run.out / "image_predictions.csv")) == 240
    model, two = demur.load(run.out / "model"), paired.iloc[[1, 3]]
    joined = write_bag(tmp_path / "joined.h5", np.vstack([h5py.File(own)["features"] for own in two.image]))
    pooled, as_one = model.predict(two, per="patient").iloc[0], model.predict(joined).iloc[0]
    assert pooled.probability == pytest.approx(as_one.probability, abs=1e-5) and pooled.tiles == 2 * TILES
    assert as_one.reason == "no_certificate" != pooled.reason


def test_three_classes_are_told_apart(tmp_path):
    three = bags(tmp_path, 180, 2, classes=3)
    rows = demur.train(three, tmp_path / "run", recipe="slides", overrides=LENIENT, positive=["1", "2"]).predictions
    assert np.mean(rows.predicted_class == rows["class"]) > 0.9


@pytest.mark.draws
def test_maps_go_to_files_and_to_the_api(slide_model, cohort, tmp_path):
    bag = Path(cohort.image[1])
    row = demur.predict(slide_model, bag, out=tmp_path / "a.csv", explain=tmp_path / "maps").predictions.iloc[0]
    assert {own.suffix for own in (tmp_path / "maps").iterdir()} == {".png", ".svg", ".geojson"}
    tiles = json.loads(next((tmp_path / "maps").glob("*.geojson")).read_text())["features"]
    top = max(tiles, key=lambda own: own["properties"]["measurements"]["Tile score"])
    assert len(tiles) == TILES and top["geometry"]["coordinates"][0][0] in ([0, 0], [0, 256], [0, 512])
    client = TestClient(create_app(predictor_of(slide_model)), base_url="http://127.0.0.1:8000")
    answer = client.post("/v1/predict", files={"image": ("a.h5", bag.read_bytes())}, data={"explain": "true"}).json()
    assert answer["probability"] == pytest.approx(row.probability) and answer["explanation"]["heat"]


def test_audit_says_when_the_hospital_gives_the_label_away(cohort, tmp_path):
    telling = cohort.assign(hospital=cohort.hospital + cohort.label.astype(str))
    for site in (None, "hospital"):
        assert "hospital's scanner" in demur.audit(telling, tmp_path / f"{site}", site=site).summary[0]
    assert "scanner" not in " ".join(demur.audit(cohort, tmp_path / "fair", site="hospital").summary)


def write_slide(path, rng, tumour, mpp=1.0):
    """Nine tiles of tissue at one micron a pixel. The first is blurred, the second inked, and the last any tumour."""
    pixels = (rng.normal(0, 14, (192, 192, 1)) + np.array([190, 110, 170])).clip(0, 255).astype(np.uint8)
    pixels[:64, :64] = Image.fromarray(pixels[:64, :64]).filter(ImageFilter.GaussianBlur(6))
    pixels[:40, 64:128] = 30, 150, 70
    pixels[128:, 128:] //= 1 + tumour
    scaled = np.asarray(Image.fromarray(pixels).resize((int(192 / mpp),) * 2, Image.Resampling.NEAREST))
    with pytest.importorskip("tifffile").TiffWriter(path) as tiff:
        tiff.write(scaled, tile=(64, 64), resolution=(1e4 / mpp,) * 2, resolutionunit="CENTIMETER")
        tiff.write(scaled[::2, ::2], tile=(64, 64), subfiletype=1)
    return str(path)


@pytest.mark.draws
def test_slide_files_train_and_are_read_at_the_scale_of_training(tmp_path):
    rng = np.random.default_rng(0)
    files = [write_slide(tmp_path / f"{own}.tif", rng, own % 2) for own in range(40)]
    table = pd.DataFrame({"image": files, "label": np.arange(40) % 2, "patient": range(40)})
    run = demur.train(table, tmp_path / "run", recipe="slides", overrides=TINY | {"slides.tile": 64, "folds": 2})
    assert run.findings["metrics"]["auroc"]["value"] > 0.9 and (run.out / "figures/slide_1.png").exists()
    finer = write_slide(tmp_path / "finer.tif", rng, True, mpp=0.5)
    row = demur.predict(run.out / "model", finer, out=tmp_path / "a.csv").predictions.iloc[0]
    assert (row.tiles, row.blurred_tiles, row.pen_marked_tiles) == (7, 1, 1) and row.probability > 0.5
    tiles = json.loads((tmp_path / "a_heatmaps/finer.geojson").read_text())["features"]
    scored = [own for own in tiles if "measurements" in own["properties"]]
    top = max(scored, key=lambda own: own["properties"]["measurements"]["Tile score"])
    assert top["geometry"]["coordinates"][0][::2] == [[256, 256], [384, 384], [256, 256]]


@needs_data
def test_real_tiles_are_not_set_aside_until_they_are_blurred():
    tiles = [Image.open(path) for path in sorted((DATA / "lc25000").glob("*/*.jpeg"))[::10]]
    assert not any(map(slides.tile_fault, tiles))
    assert {slides.tile_fault(own.filter(ImageFilter.GaussianBlur(4))) for own in tiles} == {"blurred"}
