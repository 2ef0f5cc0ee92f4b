"""Look once at every picture of a cohort, for `audit`."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ImageStat

from demur.auditing.near_duplicates import Rings, rings
from demur.cohorts.cohort import Cohort
from demur.images.crops import region
from demur.images.loading import ViewCheck, examine
from demur.images.slides import SlideSetupError, expand
from demur.images.views import View
from demur.progress import track
from demur.schema.recipe import Recipe

_TILES_PER_SLIDE = 4


@dataclass(frozen=True)
class Survey:
    """Lists have an entry for each case. `pictures` holds each distinct usable picture once, by its hash."""

    cohort: Cohort
    views: list[list[View | None]]
    facts: list[list[ViewCheck]]
    colour: NDArray[np.float64]
    pictures: dict[str, Rings]

    @property
    def digests(self) -> list[list[str]]:
        """Blank pictures are left out: they are all alike, and that says nothing."""
        return [[view.digest for view in views if view.usable] for views in self.facts]


def survey(cohort: Cohort, recipe: Recipe) -> Survey:
    tiling = recipe.slides.model_copy(update={"max_tiles": _TILES_PER_SLIDE})
    colour, pictures = np.full((len(cohort), 3), np.nan), {}

    def look(case: int) -> list[tuple[View | None, ViewCheck]]:
        seen: list[tuple[View | None, ViewCheck]] = []
        try:
            pieces = [piece for view in cohort.views[case] for piece in expand(view, tiling)]
        except SlideSetupError as error:
            pieces = [("unreadable", str(error))]
        for piece in pieces:
            facts, image = (
                examine(piece, recipe.crop, True) if isinstance(piece, View) else (ViewCheck(dict([piece])), None)
            )
            seen.append((piece if isinstance(piece, View) else None, facts))
            if image and facts.box and facts.usable:
                colour[case] = ImageStat.Stat(image.crop(region(facts.box, recipe.crop, image.size))).mean
                pictures[facts.digest] = rings(image)
        return seen

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        looks = list(track(pool.map(look, range(len(cohort))), f"Reading {cohort.name}", len(cohort)))
    finally:
        pool.shutdown(cancel_futures=True)
    views, facts = ([[item[part] for item in seen] for seen in looks] for part in (0, 1))
    return Survey(cohort, views, facts, colour, dict(sorted(pictures.items())))  # type: ignore[arg-type]
