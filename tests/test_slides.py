"""Whole slides."""

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, needs_data, run, texture

import demur
from demur.images import slides
from demur.images.views import Tile, View
from demur.schema.crop import Tiling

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
    assert {path.name for path in (tmp_path / "out_heatmaps").iterdir()} == {"tissue.png", "tissue.svg"}


@pytest.mark.parametrize("stated", [None, 352.8])
def test_no_plausible_resolution_is_asked_for(model, tmp_path, capsys, stated):
    command = "predict", model.path, write_slide(tmp_path / "a.tif", stated), "--out", tmp_path / "out.csv"
    assert run(*command) == 2 and "--mpp" in capsys.readouterr().err and not (tmp_path / "out.csv").exists()
    assert run(*command, "--mpp", 0.5) == 0 and len(pd.read_csv(tmp_path / "out.csv")) == 1


def test_slides_can_be_training_cases(rows, tmp_path):
    from helpers import TINY

    slide = {"image": write_slide(tmp_path / "slide.tif", 0.5), "label": "malignant", "patient": "s"}
    pd.concat([rows[:60], pd.DataFrame([slide])]).to_csv(tmp_path / "m.csv", index=False)
    table = demur.train(tmp_path / "m.csv", tmp_path / "run", overrides=TINY).predictions
    assert len(table) == 61 and 0 < table.probability.iloc[-1] < 1


@needs_data
def test_the_real_slide_is_part_tissue():
    view = View(DATA / "formats/slides/cmu-1-small-region.svs")
    assert 0.2 < len(list(slides.tile_views(view, Tiling()))) / np.prod(slides.grid_shape(view.path, 449)) < 0.7
