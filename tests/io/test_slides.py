"""Whole slides."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, TINY, TWO_FOLDS, needs_data, run, save, save_dicom, texture
from pydicom import Dataset
from pydicom.uid import VLWholeSlideMicroscopyImageStorage

import demur
from demur.data.case import Tile, View
from demur.data.crop import Tiling
from demur.errors import InputError
from demur.io import slides
from demur.io.images.decoding import decode
from demur.io.masks.reading import mask_boxes

tifffile = pytest.importorskip("tifffile")
pytest.importorskip("openslide")


def write_slide(path, mpp=None, tissue=True, side=1792):
    """Glass, with stained tissue in the right half of the upper half."""
    pixels = np.full((side, side, 3), 242, np.uint8)
    if tissue:
        grain = texture(shape=(side // 2, side // 2), grain=4) // 3
        pixels[: side // 2, side // 2 :] = np.dstack([grain + 150, grain + 40, grain + 120])
    stated = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"} if mpp else {}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, tile=(256, 256), **stated)
        tiff.write(pixels[::4, ::4], tile=(256, 256), subfiletype=1)
    return path


@pytest.mark.parametrize(("mpp", "side"), [(0.5, 448), (0.25, 896)])
def test_tiles_follow_the_tissue_at_the_stated_scale(tmp_path, mpp, side):
    tiles = [view.tile for view in slides.tile_views(View(write_slide(tmp_path / "a.tif", mpp)), Tiling())]
    assert tiles == [Tile(x, y, side, 224) for y in range(0, 896, side) for x in range(896, 1792, side)]


def test_transparent_regions_are_white(tmp_path):
    past_the_edge = slides.read_tile(write_slide(tmp_path / "a.tif", 0.5), Tile(1700, 1700, 448, 224))
    assert np.asarray(past_the_edge).min() > 230


@pytest.mark.draws
def test_a_slide_is_one_row_with_heat_maps_and_glass_goes_to_review(model, tmp_path):
    paths = write_slide(tmp_path / "tissue.tif", 0.5), write_slide(tmp_path / "glass.tif", 0.5, tissue=False)
    table = demur.predict(model, *paths, out=tmp_path / "out.csv").predictions
    assert table.id.tolist() == ["tissue", "glass"] and table.probability.notna().tolist() == [True, False]
    assert (table.tier[1], table.reason[1]) == ("review", "blank")
    assert {path.name for path in (tmp_path / "out_heatmaps").iterdir()} == {
        "tissue.png",
        "tissue.svg",
        "tissue.geojson",
    }


def test_a_slide_gets_no_tier_from_a_model_that_rules_out_its_tiles(tmp_path):
    slide, rng, rows = write_slide(tmp_path / "slide.tif", 0.5), np.random.default_rng(0), []
    for number in range(160):
        tile = np.asarray(slides.read_tile(slide, Tile(896 + rng.integers(448), rng.integers(448), 448, 224))).copy()
        malignant = number % 2  # The classes overlap a little, so that the threshold lies well above most benign tiles.
        tile[60:160, 60:160] = tile[60:160, 60:160] * (rng.uniform(0.3, 0.7) if malignant else rng.uniform(0.65, 1))
        rows.append({"image": save(tmp_path / "tiles" / f"{number}.png", tile), "label": malignant, "patient": number})
    tiles = pd.DataFrame(rows)
    model = demur.load(demur.train(tiles, tmp_path / "run", overrides=TWO_FOLDS).out / "model")
    assert "rule_out" in set(model.predict(tiles.query("label == 0")).tier)
    answer = model.predict(slide).iloc[0]
    assert (answer.tier, answer.reason) == ("review", "no_certificate") and answer.probability < 0.5


@pytest.mark.parametrize("stated", [None, 352.8])
def test_no_plausible_resolution_is_asked_for(model, tmp_path, capsys, stated):
    command = "predict", model.path, write_slide(tmp_path / "a.tif", stated), "--out", tmp_path / "out.csv"
    assert run(*command) == 2 and "--mpp" in capsys.readouterr().err and not (tmp_path / "out.csv").exists()
    assert run(*command, "--mpp", 0.5) == 0 and len(pd.read_csv(tmp_path / "out.csv")) == 1


def test_slides_can_be_training_cases(rows, tmp_path):
    slide = {"image": write_slide(tmp_path / "slide.tif", 0.5), "label": "malignant", "patient": "s"}
    pd.concat([rows[:60], pd.DataFrame([slide])]).to_csv(tmp_path / "m.csv", index=False)
    table = demur.train(tmp_path / "m.csv", tmp_path / "run", overrides=TINY).predictions
    assert len(table) == 61 and 0 < table.probability.iloc[-1] < 1


@needs_data
def test_the_real_slide_is_part_tissue():
    view = View(DATA / "formats/slides/cmu-1-small-region.svs")
    assert 0.2 < len(list(slides.tile_views(view, Tiling()))) / np.prod(slides.grid_shape(view.path, 449)) < 0.7


STAINED = np.full((896, 896, 3), 242, np.uint8)
STAINED[:448, 448:] = 200, 90, 170


def write_ome(path, pixels=STAINED, axes="YXS", byteorder="<", **options):
    metadata = {"axes": axes, "PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    smaller = pixels[::2, ::2] if axes == "YXS" else pixels[:, ::2, ::2]
    with tifffile.TiffWriter(path, ome=True, bigtiff=True, byteorder=byteorder) as tiff:
        tiff.write(pixels, subifds=1, metadata=metadata, **options)
        tiff.write(smaller, subfiletype=1, **options)
    return path


def write_dicom_level(path, pixels=STAINED, mpp=0.5):
    across = len(pixels) // 224
    tiles = pixels.reshape(across, 224, across, 224, 3).swapaxes(1, 2).reshape(-1, 224, 224, 3)
    shared, measures = Dataset(), Dataset()
    measures.PixelSpacing = [mpp / 1000] * 2
    shared.PixelMeasuresSequence = [measures]
    elements = {
        "SOPClassUID": VLWholeSlideMicroscopyImageStorage,
        "SeriesInstanceUID": "1.2.3",
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "DimensionOrganizationType": "TILED_FULL",
        "TotalPixelMatrixColumns": len(pixels),
        "TotalPixelMatrixRows": len(pixels),
        "SharedFunctionalGroupsSequence": [shared],
    }
    return save_dicom(path, tiles, "RGB", **elements)


SLIDES = {
    "a.ome.tif": lambda path: write_ome(path, tile=(256, 256)),
    "a.ome.btf": lambda path: write_ome(path, byteorder=">", tile=(256, 256), compression="zlib"),
    "a.dcm": write_dicom_level,
    "1.2.840.5": write_dicom_level,
}


def expanded(path):
    return [getattr(part, "tile", part) for part in slides.expand(View(path), Tiling())]


@pytest.mark.parametrize("name", SLIDES)
def test_other_containers_are_slides_on_disk_and_refused_in_memory(tmp_path, name):
    path = SLIDES[name](tmp_path / name)
    assert expanded(path) == [Tile(448, 0, 448, 224)]
    with pytest.raises(InputError, match=r"is a whole slide.*demur predict"):
        decode(io.BytesIO(path.read_bytes()), "upload")


def test_a_dicom_slide_is_read_once_from_its_finest_level(tmp_path):
    finest, smaller = write_dicom_level(tmp_path / "a.dcm"), write_dicom_level(tmp_path / "b.dcm", STAINED[::2, ::2], 1)
    assert expanded(finest) == [Tile(448, 0, 448, 224)]
    [(problem, detail)] = expanded(smaller)
    assert problem == "unreadable" and "smaller level" in detail


def test_slides_that_cannot_be_read_are_named(tmp_path):
    planes = np.moveaxis(STAINED, -1, 0)
    channels = write_ome(tmp_path / "a.ome.tif", planes, "CYX", tile=(256, 256), photometric="minisblack")
    assert "3 separate channels" in expanded(channels)[0][1]
    assert "vips tiffsave" in expanded(write_ome(tmp_path / "strips.ome.tif"))[0][1]


def test_a_plain_big_tiff_is_a_picture(tmp_path):
    tifffile.imwrite(tmp_path / "a.btf", STAINED, bigtiff=True)
    assert expanded(tmp_path / "a.btf") == [None]
    assert np.array_equal(decode(io.BytesIO((tmp_path / "a.btf").read_bytes()), "a.btf").image, STAINED)


def test_a_small_mask_is_scaled_to_its_slide(tmp_path):
    mask = save(tmp_path / "mask.png", STAINED[::8, ::8, 1] < 100)
    assert [own[:2] for own in mask_boxes(mask, write_dicom_level(tmp_path / "a.dcm"), None, "whole")] == [
        ((448, 0, 896, 448), None)
    ]
