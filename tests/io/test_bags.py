"""Files of features."""

import os

import h5py
import numpy as np
import pytest
import torch

from demur.data.bags import Encoder
from demur.data.case import View
from demur.errors import InputError
from demur.io.bags import read_bag

VECTORS = np.arange(1, 49, dtype=np.float32).reshape(6, 8) / 4
CORNERS = np.array([[x, y] for y in (0, 512) for x in (0, 512, 1024)])


def write_hdf5(path, arrays, stated=None, on=""):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        (file[on] if on else file).attrs.update(stated or {})
    return View(path)


def test_each_tools_hdf5_gives_its_vectors_encoder_and_places(tmp_path):
    clam = read_bag(write_hdf5(tmp_path / "clam.h5", {"features": VECTORS, "coords": CORNERS}))
    assert (clam.vectors == VECTORS).all() and clam.encoder == Encoder(width=8)
    assert (clam.layout.side, clam.layout.in_pixels) == (512, True)
    trident = write_hdf5(tmp_path / "trident.h5", {"features": VECTORS}, {"encoder": "uni_v2"}, "features")
    assert read_bag(trident).encoder.name == "uni_v2" and read_bag(trident).layout is None
    stated = {"extractor": "ctranspath", "unit": "um", "tile_size_um": 256.0}
    stamp = write_hdf5(tmp_path / "stamp.h5", {"feats": VECTORS.astype(np.float16), "coords": CORNERS / 2}, stated)
    assert read_bag(stamp).encoder == Encoder(width=8, name="ctranspath", tile_microns=256)
    assert not read_bag(stamp).layout.in_pixels
    assert (read_bag(View(stamp.path, mpp=0.5)).layout.corners == CORNERS).all()


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_saved_tensor_is_read_as_torch_reads_it(tmp_path, kind):
    strided = torch.from_numpy(VECTORS).to(kind).T[1:, 2:]
    for saved in (strided, {"features": strided}):
        torch.save(saved, tmp_path / "a.pt")
        assert (read_bag(View(tmp_path / "a.pt")).vectors == strided.float().numpy()).all()


def test_no_pickle_is_run(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(Makes(), tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Makes()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(InputError, match=r"Python object|Object arrays"):
            read_bag(View(tmp_path / name))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": VECTORS[:0]}, "empty bag"),
        ({"features": np.where(VECTORS == 1, np.nan, VECTORS)}, "NaN, infinite or huge values in 1 of its 6"),
        ({"features": np.vstack([VECTORS, np.zeros((2, 8))])}, "only zeros in 2"),
        ({"features": np.ones((4, 5, 3))}, "not a row of numbers"),
        ({"coords": CORNERS}, "no array called features or feats. It holds coords"),
        ({"features": VECTORS, "coords": CORNERS[:5]}, "do not give an x and a y"),
    ],
)
def test_a_bad_bag_is_refused_with_its_cause(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        read_bag(write_hdf5(tmp_path / "a.h5", arrays))
