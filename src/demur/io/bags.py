"""Read a slide's features: HDF5 as CLAM, TRIDENT and STAMP write it, a NumPy array, or a saved torch tensor."""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from demur.data.bags import Bag, Corners, Encoder, Layout
from demur.data.case import View
from demur.errors import InputError
from demur.io import limits
from demur.io.formats import opened_file

_VECTOR_KEYS = ("features", "feats")
_STORAGES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "BFloat16Storage": "<u2"}
_STORAGES |= {"LongStorage": "<i8", "IntStorage": "<i4"}
_LARGEST_VALUE = 1e9
_MICRONS_AT_1X = 10

Contents = tuple[Mapping[str, Any], Mapping[str, Any]]
"""A file's arrays, and what it states about them."""


class _TensorReader(pickle.Unpickler):
    """Rebuilds tensors and dicts from a torch archive. It imports nothing, so a file can't run any code."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name, self._folder = archive, name, archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        known = {"collections.OrderedDict": OrderedDict, "torch._utils._rebuild_tensor_v2": self._tensor}
        if f"{module}.{name}" not in known:
            raise InputError(f"{self._name} holds a Python object ({module}.{name}). Save only the tensor of features.")
        return known[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, kind, key, *_ = pid
        member = self._archive.getinfo(f"{self._folder}/data/{key}")
        limits.check(member.file_size // np.dtype(kind).itemsize, limits.BAG_NUMBERS, "numbers", self._name)
        values = np.frombuffer(self._archive.read(member), kind)
        return (values.astype(np.uint32) << 16).view(np.float32) if kind == _STORAGES["BFloat16Storage"] else values

    @staticmethod
    def _tensor(values: NDArray[Any], offset: int, shape: tuple[int, ...], steps: tuple[int, ...], *_: Any) -> Any:
        size = values.itemsize
        return np.ndarray(shape, values.dtype, values, offset * size, [step * size for step in steps])


def _from_torch(file: IO[bytes], name: str) -> Contents:
    if not zipfile.is_zipfile(file):
        raise InputError(f"{name} is damaged, or was saved by a torch older than 1.6. Save it again.")
    with zipfile.ZipFile(file) as archive:
        found = _TensorReader(archive, name).load()
    return (found, found) if isinstance(found, dict) else ({"features": found}, {})


def _from_hdf5(file: IO[bytes], name: str) -> Contents:
    import h5py

    with h5py.File(file) as opened:
        arrays, stated = dict.fromkeys(opened), dict(opened.attrs)
        for key in arrays.keys() & {*_VECTOR_KEYS, "coords"}:
            dataset = opened[key] if isinstance(opened.get(key, getlink=True), h5py.HardLink) else None
            if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
                raise InputError(f"{name}: {key} is not an array that lies in this file.")
            limits.check(math.prod(dataset.shape), limits.BAG_NUMBERS, "numbers", name)
            arrays[key], stated = dataset[()], stated | dict(dataset.attrs)
    return arrays, stated


def _vectors(arrays: Mapping[str, Any], name: str) -> NDArray[np.float32]:
    if not (keys := [key for key in _VECTOR_KEYS if key in arrays]):
        found = ", ".join(map(str, list(arrays)[:6])) or "nothing"
        raise InputError(f"{name} has no array called features or feats. It holds {found}.")
    values = np.asarray(arrays[keys[0]])
    values = values[0] if values.ndim == 3 and len(values) == 1 else values[None] if values.ndim == 1 else values
    if not values.size:
        raise InputError(f"{name} is an empty bag: it has no tiles.")
    if values.ndim != 2 or values.dtype.kind not in "fi":
        raise InputError(
            f"{name} holds {values.dtype} of shape {values.shape}, and not a row of numbers for each tile."
        )
    limits.check(values.size, limits.BAG_NUMBERS, "numbers", name)
    highest, lowest = values.max(axis=1).astype(float), values.min(axis=1).astype(float)
    if bad := np.sum(~((highest < _LARGEST_VALUE) & (lowest > -_LARGEST_VALUE))):
        raise InputError(f"{name} has NaN, infinite or huge values in {bad} of its {len(values)} tiles.")
    if zeros := np.sum((highest == 0) & (lowest == 0)):
        raise InputError(f"{name} has only zeros in {zeros} of its {len(values)} tiles. Remove any padding.")
    return np.ascontiguousarray(values, np.float32)


def _text(value: Any) -> str:
    return (value.decode() if isinstance(value, bytes) else str(value or "")).strip()


def _encoder(width: int, stated: Mapping[str, Any]) -> Encoder:
    """STAMP states a tile's microns, and TRIDENT its pixels at a magnification."""
    microns = stated.get("tile_size_um") or (_text(stated.get("unit")) == "um" and stated.get("tile_size"))
    if not microns and stated.get("target_magnification") and stated.get("patch_size"):
        microns = stated["patch_size"] * _MICRONS_AT_1X / stated["target_magnification"]
    name = _text(stated.get("encoder") or stated.get("extractor"))
    return Encoder(width=width, name=name, tile_microns=float(microns) if microns else None)


def _commonest_step(corners: Corners) -> float:
    """Between neighbours in a row or a column."""
    ordered = (own[np.lexsort(own.T)] for own in (corners, corners[:, ::-1]))
    steps = np.concatenate([np.diff(own[:, 0])[np.diff(own[:, 1]) == 0] for own in ordered])
    values, counts = np.unique(steps[steps > 0].round(1), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else 256.0


def _layout(arrays: Mapping[str, Any], stated: Mapping[str, Any], tiles: int, view: View) -> Layout | None:
    """CLAM and TRIDENT give pixels. STAMP's are microns, which become pixels only with the slide's own scale."""
    if "coords" not in arrays:
        return None
    corners = np.asarray(arrays["coords"], np.float32).reshape(-1, 2)
    if len(corners) != tiles or not np.isfinite(corners).all():
        raise InputError(f"{view.path.name} has {tiles} tiles, and its coords do not give an x and a y for each.")
    unit = _text(stated.get("unit")) or ("um" if "tile_size_um" in stated else "px" if "features" in arrays else "")
    if unit == "um" and view.mpp:
        corners, unit = corners / np.float32(view.mpp), "px"
    return Layout(corners, float(stated.get("patch_size_level0") or _commonest_step(corners)), unit == "px", {})


def read_bag(view: View) -> Bag:
    name, suffix = view.path.name, view.path.suffix.lower()
    if view.box or view.frame is not None:
        raise InputError(f"{name} holds features, so it takes no box and no frame.")
    with opened_file(view.path, name) if view.content is None else io.BytesIO(view.content) as file:
        try:
            if suffix == ".npy":
                contents: Contents = {"features": np.lib.format.read_array(file, allow_pickle=False)}, {}
            else:
                contents = _from_torch(file, name) if suffix == ".pt" else _from_hdf5(file, name)
            arrays, stated = contents
            vectors = _vectors(arrays, name)
            return Bag(vectors, _encoder(vectors.shape[1], stated), _layout(arrays, stated, len(vectors), view))
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 - HDF5, zip and pickle share no narrower type for a damaged file.
            raise InputError(f"{name} can't be read as features: {error}") from None
