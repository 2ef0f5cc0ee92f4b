"""Load one view: decode it, check its box and cut its crops."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

from demur.errors import InputError, LimitError
from demur.images import slides
from demur.images.boxes import Box, Size, fit_to_image
from demur.images.crops import cut, is_blank, log_aspect
from demur.images.decoding import decode, pixel_digest, read_image
from demur.images.pixels import Decoded, Pixels
from demur.images.views import View
from demur.schema.crop import Crop

UNUSABLE = ("missing_file", "unreadable", "too_large", "bad_annotation", "box_outside", "blank")


@dataclass
class ViewCheck:
    """What loading a view found out. `problems` maps each kind to its detail."""

    problems: dict[str, str] = field(default_factory=dict)
    size: Size = (0, 0)
    box: Box | None = None
    aspect: float = 0.0
    digest: str = ""
    middle_frame: bool = False

    @property
    def usable(self) -> bool:
        return not self.problems.keys() & UNUSABLE


def picture(view: View) -> Decoded:
    if view.tile:
        return Decoded(slides.read_tile(view.path, view.tile))
    if view.content is not None:
        return decode(io.BytesIO(view.content), view.path.name, view.frame)
    return read_image(view.path, view.frame)


def _place_box(view: View, facts: ViewCheck) -> None:
    name, size, stated = view.path.name, facts.size, view.stated_size
    if stated and stated != size:
        detail = (
            f"The annotation of {name} is for {stated[0]} x {stated[1]} pixels; the image is {size[0]} x {size[1]}."
        )
        if stated[::-1] == size:
            facts.problems["bad_annotation"] = f"{detail} Was it drawn before the EXIF rotation was applied?"
            return
        facts.problems["size_mismatch"] = f"{detail} The box is used as written."
    try:
        facts.box = fit_to_image(view.box, size)
    except InputError as error:
        facts.problems["box_outside"] = f"{name}: {error}"
        return
    if view.box and view.box != facts.box:
        facts.problems["box_clipped"] = f"{name}: the box {view.box} overhangs the {size[0]} x {size[1]} image."
    facts.aspect = log_aspect(facts.box)


def examine(view: View, crop: Crop, digest: bool = False) -> tuple[ViewCheck, Image.Image | None]:
    """Decode and check a view. Bad input raises nothing here; it is in the facts."""
    if view.fault:
        return ViewCheck({"bad_annotation": view.fault}), None
    try:
        if view.content is None and not view.path.is_file():
            return ViewCheck({"missing_file": f"There is no file {view.path}."}), None
        decoded = picture(view)
    except (InputError, OSError) as error:
        return ViewCheck({"too_large" if isinstance(error, LimitError) else "unreadable": str(error)}), None
    image = decoded.image
    facts = ViewCheck(size=image.size, middle_frame=view.frame is None and decoded.frames > 1)
    facts.digest = pixel_digest(image) if digest else ""
    _place_box(view, facts)
    if facts.box and not view.tile and is_blank(image, facts.box, crop):
        facts.problems["blank"] = f"{view.path.name} is blank" + (f" in the box {view.box}." if view.box else ".")
    return facts, image


def load_view(view: View, crops: Sequence[Crop], digest: bool = False) -> tuple[ViewCheck, dict[Crop, Pixels]]:
    """The facts, and each of `crops` if the view is usable."""
    facts, image = examine(view, crops[0], digest)
    if image is None or facts.box is None or not facts.usable:
        return facts, {}
    return facts, {crop: cut(image, facts.box, crop) for crop in crops}
