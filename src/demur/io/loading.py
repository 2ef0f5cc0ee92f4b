"""Load one view: decode it, check its box and cut its crops."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from PIL import Image

from demur.data.boxes import Box, Size, fit_to_image
from demur.data.case import View, ViewCheck
from demur.data.crop import Crop
from demur.data.near_copies import rings
from demur.errors import InputError, LimitError
from demur.files import file_digest
from demur.io import limits, slides
from demur.io.formats import opened_file
from demur.io.images.crops import cut, is_blank, log_aspect, region
from demur.io.images.decoding import decode, decode_frames, pixel_digest, read_image
from demur.io.images.pixels import Acquisition, Decoded, Pixels
from demur.io.images.repeats import without_repeats
from demur.io.images.screen import has_flow, split_panes

_NEARLY_SQUARE = 1.01
_TN5000_SLIP = (818, 628), Box(327, 95, 629, 214)
"""The stated size and the box of 002589.xml, which must not stop the paper's commands."""
_MOST_OF_A_FRAME = 0.5


@lru_cache(maxsize=8)
def _digest_of_version(path: Path, modified: int, size: int) -> str:
    """A slide is asked for once for each tile, so the answer is kept while the file stays as it is."""
    return file_digest(path)[:20]


def picture(view: View) -> Decoded:
    if isinstance(view.decoded, Exception):
        raise view.decoded
    if view.decoded is not None:
        return view.decoded
    if view.picture is not None:
        return Decoded(view.picture)
    if view.tile:
        return Decoded(slides.read_tile(view.path, view.tile))
    if view.content is not None:
        return decode(io.BytesIO(view.content), view.path.name, view.frame)
    return read_image(view.path, view.frame)


def decoded_once(view: View) -> View:
    """The view with its picture or its error, so that each further crop of it needs no decoding."""
    try:
        return view if view.fault else replace(view, decoded=picture(view))
    except (InputError, OSError) as error:
        return replace(view, decoded=error)


def distinct_frames(view: View) -> Iterator[View]:
    """A decoded view of each frame of a cine that is not a near repeat. Any other view gives only itself.

    If the cine is damaged, the last view is unreadable, and the frames before it are not to be trusted.
    """
    if view.frame is not None or view.picture is not None or view.tile or view.fault:
        yield view
        return
    name = view.path.name
    try:
        with opened_file(view.path, name) if view.content is None else io.BytesIO(view.content) as file:
            for decoded in without_repeats(decode_frames(file, name)):
                yield replace(view, frame=decoded.frame if decoded.frames > 1 else None, decoded=decoded)
    except (InputError, OSError) as error:
        yield replace(view, decoded=error)


def _square_size(decoded: Decoded, name: str) -> Size | None:
    """The size with square pixels, or None if they are square. The coarser side grows, so no detail is lost."""
    (width, height), aspect = decoded.image.size, decoded.pixel_aspect
    stretch = max(aspect, 1 / aspect)
    if stretch <= _NEARLY_SQUARE:
        return None
    if stretch > limits.PIXEL_ASPECT:
        raise InputError(
            f"{name} says that its pixels are {stretch:.3g} times as long as they are broad; the limit is "
            f"{limits.PIXEL_ASPECT}. Correct its header, or export the picture as PNG."
        )
    size = (round(width * stretch), height) if aspect > 1 else (width, round(height * stretch))
    limits.check(size[0] * size[1], limits.PIXELS, "pixels once they are made square", name)
    return size


def in_square_pixels(box: Box, check: ViewCheck) -> Box:
    if check.square_size is None:
        return box
    return box.scaled(check.square_size[0] / check.size[0], check.square_size[1] / check.size[1])


def _place_box(view: View, check: ViewCheck) -> None:
    name, size, stated = view.path.name, check.size, view.stated_size
    if stated and stated != size:
        detail = (
            f"The annotation of {name} is for {stated[0]} x {stated[1]} pixels; the image is {size[0]} x {size[1]}."
        )
        if stated[::-1] == size:
            check.problems["bad_annotation"] = f"{detail} Was it drawn before the EXIF rotation was applied?"
            return
        if (stated, view.box) != _TN5000_SLIP:
            check.problems["bad_annotation"] = f"{detail} Was it resized? Scale the box, or correct the stated size."
            return
        check.problems["size_mismatch"] = f"{detail} It is a known slip in TN5000, and is used as the paper used it."
    try:
        check.box = fit_to_image(view.box, size)
    except InputError as error:
        check.problems["box_outside"] = f"{name}: {error}"
        return
    if view.box and view.box != check.box:
        check.problems["box_clipped"] = f"{name}: the box {view.box} overhangs the {size[0]} x {size[1]} image."
    check.aspect = log_aspect(in_square_pixels(check.box, check))


def _describe_scan(view: View, image: Image.Image, stated: Acquisition, check: ViewCheck) -> None:
    box = check.box if view.box else None
    check.modality, check.body_part, check.burned_in = stated.modality, stated.body_part, stated.burned_in
    check.doppler = stated.doppler or has_flow(image, box)
    if box is None:
        check.panes = split_panes(image, [region.place for region in stated.regions])
        return
    check.doppler = check.doppler or (stated.says_colour and has_flow(image))
    if spacing := view.spacing or stated.spacing_in(box):
        check.size_mm = max(box.width * spacing[0], box.height * spacing[1])


def examine(view: View, crop: Crop, digest: bool = False) -> tuple[ViewCheck, Image.Image | None]:
    """Decode and check a view, in stored pixels. Bad input raises nothing here; it is in the check."""
    if view.fault:
        return ViewCheck({"bad_annotation": view.fault}), None
    try:
        if view.on_disk and not view.path.is_file():
            return ViewCheck({"missing_file": f"There is no file {view.path}."}), None
        decoded = picture(view)
        square_size = _square_size(decoded, view.path.name)
    except (InputError, OSError) as error:
        return ViewCheck({"too_large" if isinstance(error, LimitError) else "unreadable": str(error)}), None
    image = view.edit(decoded.image) if view.edit else decoded.image
    middle_frame = view.frame is None and decoded.frames > 1
    check = ViewCheck(size=image.size, square_size=square_size, middle_frame=middle_frame, frames=decoded.frames)
    if digest:
        check.digest = pixel_digest(image)
        check.rings = None if view.tile else rings(image)
        if view.on_disk and (view.tile or decoded.frames > 1):
            status = view.path.stat()
            check.file_digest = _digest_of_version(view.path, status.st_mtime_ns, status.st_size)
    _place_box(view, check)
    if check.box and not view.tile and is_blank(image, check.box, crop):
        check.problems["blank"] = f"{view.path.name} is blank" + (f" in the box {view.box}." if view.box else ".")
    if check.box and not view.tile:
        _describe_scan(view, image, decoded.acquisition, check)
    return check, image


def load_view(view: View, crops: Sequence[Crop], digest: bool = False) -> tuple[ViewCheck, dict[Crop, Pixels]]:
    """The check, and each of `crops` if the view is usable."""
    check, image = examine(view, crops[0], digest)
    if image is None or check.box is None or not check.usable:
        return check, {}
    if check.square_size:
        image = image.resize(check.square_size, Image.Resampling.LANCZOS)
    box = in_square_pixels(check.box, check)
    return check, {crop: cut(image, box, crop) for crop in crops}


def crop_to_show(view: View, crop: Crop, even_whole: bool) -> Image.Image | None:
    """A crop for a report. A frame's edges may hold a name, so there is none of most of a frame, unless `even_whole`.

    There is never one of a file that declares burned-in text.
    """
    check, crops = load_view(view, [crop])
    if not crops or check.box is None or check.burned_in:
        return None
    is_whole = Box(*region(check.box, crop, check.size)).area > _MOST_OF_A_FRAME * Box(0, 0, *check.size).area
    return None if is_whole and not (even_whole or view.tile) else Image.fromarray(crops[crop].squeeze())
