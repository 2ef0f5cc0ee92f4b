"""NIfTI and NRRD masks, as 3D Slicer and ITK-SNAP write them.

Both lay voxels out in a patient's space, so a mask is placed by its geometry and never by its shape alone.
All of it here is in DICOM's space (LPS), where ITK gives a picture with no geometry the plain axes.
"""

import bz2
import gzip
import io
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from demur.errors import DemurError, InputError
from demur.io import limits
from demur.io.formats import opened_file
from demur.io.images.decoding import Shape
from demur.io.masks.values import Drawing, Layer, Plane, refuse_picture

Affine = NDArray[np.float64]
"""4 x 4, from a voxel's three indices to its place."""

UNPACKED_BYTES = 512 * 2**20
_NIFTI_EXTENSION_BYTES = 16 * 2**20
_FROM_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_NRRD_SPACES = {
    **dict.fromkeys(("right-anterior-superior", "ras"), _FROM_RAS),
    **dict.fromkeys(("left-anterior-superior", "las"), np.diag([1.0, -1.0, 1.0, 1.0])),
}
_REDRAW = "Save it from 3D Slicer or ITK-SNAP on this image's own grid, or as PNG."


class Volume(NamedTuple):
    voxels: NDArray[Any]
    """`(layers, i, j, k)`."""
    affine: Affine | None
    uncropped: tuple[int, ...] | None = None
    """The size of the grid that `affine` is of, where Slicer has saved a part of it and says what of."""
    offset: tuple[int, ...] | None = None
    """Where that part starts."""


def _unpacked(stream: IO[bytes] | io.BufferedIOBase, most: int) -> bytes:
    """Read to the end, where the checksum is, but no further than the header gives reason to."""
    content = stream.read(most + 1)
    if len(content) > most:
        raise ValueError("more data than the header states")
    return content


def _read_nifti(file: IO[bytes], name: str) -> Volume:
    from nibabel import Nifti1Image, Nifti2Image

    is_packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    stream = gzip.GzipFile(fileobj=file) if is_packed else file
    head = stream.read(540)
    kind: Any = Nifti2Image if head[4:7] == b"n+2" else Nifti1Image
    header = kind.header_class(head[: kind.header_class.sizeof_hdr], check=False)
    if header["magic"] not in (b"n+1", b"n+2"):
        raise ValueError("not a NIfTI file that holds its own voxels")
    size = math.prod(header.get_data_shape()) * header.get_data_dtype().itemsize
    limits.check(size, UNPACKED_BYTES, "bytes when unpacked", name)
    stream.seek(0)
    image = kind.from_bytes(_unpacked(stream, size + _NIFTI_EXTENSION_BYTES))
    voxels = np.asanyarray(image.dataobj)
    voxels = voxels.reshape((*voxels.shape, 1, 1, 1)[:5], order="F")
    # The fourth axis is time, and the fifth is a voxel's several values.
    voxels = voxels[:, :, 0] if voxels.shape[2] == 1 else voxels.squeeze(axis=3)
    is_placed = header["sform_code"] or header["qform_code"]
    return Volume(np.moveaxis(voxels, -1, 0), _FROM_RAS @ image.affine if is_placed else None)


def _nrrd_affine(header: dict[str, Any], axes: list[int]) -> Affine | None:
    if "space directions" not in header:
        return None
    affine = np.eye(4)
    for column, axis in enumerate(axes):
        direction = header["space directions"][axis]
        affine[: len(direction), column] = direction
    if len(axes) == 2:
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    origin = header.get("space origin", ())
    affine[: len(origin), 3] = origin
    return np.asarray(_NRRD_SPACES.get(header.get("space", "").lower(), np.eye(4)) @ affine)


def _as_slicer_cropped_it(voxels: NDArray[Any], affine: Affine | None, header: dict[str, Any]) -> Volume:
    """Slicer may keep only the part that was drawn on. It notes where that starts, and the image's own grid."""
    if affine is None or "Segmentation_ReferenceImageExtentOffset" not in header:
        return Volume(voxels, affine)
    noted = re.search(r"Reference image geometry\|([^|]+)", header.get("Segmentation_ConversionParameters", ""))
    if noted:
        numbers = np.array(noted[1].strip(";").split(";"), float)
        grid, (first, last) = _FROM_RAS @ numbers[:16].reshape(4, 4), numbers[16:].reshape(3, 2).T
        within = np.linalg.solve(grid, affine)
        if np.allclose(within[:3, :3], np.eye(3), atol=1e-3) and np.allclose(within, within.round(), atol=0.05):
            uncropped, offset = last - first + 1, within[:3, 3].round() - first
            return Volume(voxels, _moved(grid, first), tuple(map(int, uncropped)), tuple(map(int, offset)))
        return Volume(voxels, affine)
    start = np.array(header["Segmentation_ReferenceImageExtentOffset"].split(), int)
    return Volume(voxels, _moved(affine, -start), offset=tuple(map(int, start)))


def _moved(affine: Affine, voxels: NDArray[Any]) -> Affine:
    moved = affine.copy()
    moved[:, 3] = affine @ [*voxels, 1]
    return moved


def _read_nrrd(file: IO[bytes], name: str) -> Volume:
    import nrrd

    header = nrrd.read_header(file)
    if header.keys() & {"data file", "datafile"}:
        raise InputError(f"{name} keeps its voxels in another file. Save it as one .nrrd file.")
    count = math.prod(map(int, header["sizes"]))
    width = 1 if re.search("char|int8", header["type"]) else 2 if re.search("short|int16", header["type"]) else 8
    limits.check(count * width, UNPACKED_BYTES, "bytes when unpacked", name)
    if header["encoding"] in ("gzip", "gz", "bzip2", "bz2"):
        stream = gzip.GzipFile(fileobj=file) if header["encoding"].startswith("gz") else bz2.BZ2File(file)
        file, header["encoding"] = io.BytesIO(_unpacked(stream, count * width)), "raw"
    voxels = nrrd.read_data(header, file)
    kinds = header.get("kinds", ["domain"] * voxels.ndim)
    directions = header.get("space directions", [[0.0]] * voxels.ndim)
    axes = [
        axis
        for axis, (kind, direction) in enumerate(zip(kinds, directions, strict=True))
        if kind in ("domain", "space", "time", "???") and direction is not None and np.isfinite(direction).all()
    ]
    if len(axes) not in (2, 3) or voxels.ndim > len(axes) + 1:
        raise InputError(f"{name} has {voxels.ndim} axes, of the kinds {', '.join(kinds)}. {_REDRAW}")
    sizes = [voxels.shape[axis] for axis in axes]
    voxels = np.moveaxis(voxels, axes, range(-len(axes), 0)).reshape(-1, *(*sizes, 1)[:3])
    if any("Fractional" in header.get(f"Segmentation_{own}Representation", "") for own in ("Source", "Master")):
        voxels = (voxels > 0).view(np.uint8)
    return _as_slicer_cropped_it(voxels, _nrrd_affine(header, axes), header)


def read_volume(path: Path, name: str) -> Volume:
    with opened_file(path, name) as file, warnings.catch_warnings(action="ignore"):
        is_nrrd = file.read(4) == b"NRRD"
        file.seek(0)
        try:
            volume = (_read_nrrd if is_nrrd else _read_nifti)(file, name)
        except ImportError:  # Not an InputError, which would cost one case: this stops the run.
            raise DemurError(f'{name} is a NIfTI or NRRD file. Install the extra: pip install ".[masks]"') from None
        except (DemurError, MemoryError):
            raise
        except Exception:  # noqa: BLE001 (both libraries raise errors of many kinds, their own among them)
            raise InputError(f"{name} is damaged, or is not a NIfTI or NRRD file. Export it again.") from None
    if volume.voxels.dtype.kind not in "uif" or not volume.voxels.size:
        raise InputError(f"{name} does not hold one number for each voxel. Export it as a label map.")
    limits.check(volume.voxels.shape[0], limits.FRAMES, "layers", name)
    return volume


def _axes_on(affine: Affine, image: Affine) -> tuple[list[int], list[int]] | None:
    """For the image's columns, rows and frames: the mask's axis along each, and which of them run backwards."""
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    if not (np.isfinite(affine).all() and lengths.all()):
        return None
    cosines = image[:3, :3].T @ (affine[:3, :3] / lengths)
    order = [int(axis) for axis in np.abs(cosines).argmax(axis=1)]
    along = cosines[range(3), order]
    if sorted(order) != [0, 1, 2] or np.abs(along).min() < 0.999:
        return None
    return order, [axis for axis in range(3) if along[axis] < 0]


def _turn_to_image(affine: Affine, grid: tuple[int, ...], image: Affine) -> tuple[list[int], list[int]] | None:
    """As `_axes_on`. A mask that is turned or mirrored must also start where the image does.

    A program that reorients a mask moves its origin to another corner. One that saves a bare array leaves
    the origin at 0, and then the directions say nothing of how the array lay.
    """
    if (axes := _axes_on(affine, image)) is None:
        return None
    order, backwards = axes[0], [axis for axis in axes[1] if grid[axes[0][axis]] > 1]
    if order == [0, 1, 2] and not backwards:
        return order, backwards
    corner = np.zeros(3)
    for axis in backwards:
        corner[order[axis]] = grid[order[axis]] - 1
    away = image[:3, :2].T @ (_moved(affine, corner) - image)[:3, 3]
    is_there = (np.abs(away) < np.linalg.norm(affine[:3, order[:2]], axis=0) / 2).all()
    if 2 in backwards:
        depth = image[:3, 2] @ (_moved(affine, corner) - image)[:3, 3]
        is_there &= abs(depth) < np.linalg.norm(affine[:3, order[2]]) / 2
    return (order, backwards) if is_there else None


def _placement(volume: Volume, grid: tuple[int, ...], image: Affine, name: str) -> tuple[list[int], list[int]]:
    if volume.affine is None:
        if grid[0] == grid[1]:
            raise InputError(f"{name} is square and states no directions, so it may lie either way round. {_REDRAW}")
        return [0, 1, 2], []
    if turn := _turn_to_image(volume.affine, grid, image):
        return turn
    if _axes_on(volume.affine, np.eye(4)) == ([0, 1, 2], []) and not volume.affine[:3, 3].any():
        return [0, 1, 2], []  # Its tool did not read the image's geometry.
    raise InputError(f"{name} is turned or mirrored against its image, and its origin does not show how. {_REDRAW}")


def _uncropped(voxels: NDArray[Any], offset: tuple[int, ...], grid: tuple[int, ...], name: str) -> NDArray[Any]:
    limits.check(len(voxels) * math.prod(grid) * voxels.itemsize, 8 * UNPACKED_BYTES, "bytes when unpacked", name)
    whole = np.zeros((len(voxels), *grid), voxels.dtype)
    target = [slice(max(start, 0), max(start + size, 0)) for start, size in zip(offset, voxels.shape[1:], strict=True)]
    source = [slice(max(-start, 0), max(size - start, 0)) for start, size in zip(offset, grid, strict=True)]
    if np.count_nonzero(voxels[:, *source]) < np.count_nonzero(voxels):
        raise InputError(f"{name} marks voxels outside its image. Was it drawn on another?")
    whole[:, *target] = voxels[:, *source]
    return whole


def _layers(voxels: NDArray[Any], name: str) -> Iterator[Layer]:
    """`voxels` is `(layers, frames, rows, columns)`. Zero is the background. Fractions count from half the highest."""
    is_fractional = voxels.dtype.kind == "f" and not np.array_equal(voxels, voxels.round(), equal_nan=True)
    floor = float(np.nanmax(voxels)) / 2 if is_fractional else 0
    for layer in voxels:
        for frame in np.flatnonzero([(values > floor).any() for values in layer]):
            values = np.nan_to_num(layer[frame])
            refuse_picture(Plane(values), name)
            labels = (values > floor).view(np.uint8) if is_fractional else values.clip(min=0)
            yield Layer(labels, int(frame) if len(layer) > 1 else None)


def volume_drawing(path: Path, name: str, shape: Shape, image: Affine) -> Drawing:
    """The mask on the image's grid. `image` is that grid's geometry, as `reading.image_geometry` gives it."""
    volume = read_volume(path, name)
    if not volume.voxels.any():
        return Drawing(shape.size, [])
    if shape.turned:
        raise InputError(
            f"{name} is for an image with an EXIF rotation, which 3D Slicer and ITK-SNAP may not have applied. "
            "Save the mask as a PNG of the upright image."
        )
    wanted = (*shape.size, shape.frames)
    grid = volume.uncropped or (wanted if volume.offset else volume.voxels.shape[1:])
    order, backwards = _placement(volume, grid, image, name)
    found = tuple(grid[axis] for axis in order)
    if found not in (wanted, (*shape.size, 1)):
        raise InputError(
            f"{name} is {' x '.join(map(str, found))} and its image {' x '.join(map(str, wanted))}, in columns, "
            f"rows and frames. {_REDRAW}"
        )
    voxels = _uncropped(volume.voxels, volume.offset, grid, name) if volume.offset else volume.voxels
    voxels = np.flip(voxels.transpose(0, *(axis + 1 for axis in order)), tuple(axis + 1 for axis in backwards))
    return Drawing(shape.size, _layers(voxels.transpose(0, 3, 2, 1), name))
