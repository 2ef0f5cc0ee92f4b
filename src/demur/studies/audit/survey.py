"""Look once at every picture of a cohort, for `audit`."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import ImageStat

from demur.data.case import CaseCheck, View, ViewCheck
from demur.data.checked import CheckedCohort
from demur.data.cohort import Cohort
from demur.data.recipe import Recipe
from demur.io.images.crops import region
from demur.io.images.near_copies import Rings, rings
from demur.io.loading import examine
from demur.io.slides import SlideSetupError, expand
from demur.progress import track

_TILES_PER_SLIDE = 4


@dataclass(frozen=True)
class Survey:
    """In key order. `pictures` holds each distinct usable picture once, by its hash."""

    cases: CheckedCohort
    first_views: list[View | None]
    """Each case's first view or tile, if it has one."""
    colour: NDArray[np.float64]
    pictures: dict[str, Rings]

    @property
    def cohort(self) -> Cohort:
        return self.cases.cohort

    @property
    def digests(self) -> list[list[str]]:
        """Blank pictures are left out: they are all alike, and that says nothing."""
        return [[view.digest for view in check.views if view.usable] for check in self.cases.checks]


def survey(cohort: Cohort, recipe: Recipe) -> Survey:
    tiling, crop = recipe.slides.model_copy(update={"max_tiles": _TILES_PER_SLIDE}), recipe.crop
    colour, pictures = np.full((len(cohort), 3), np.nan), {}
    first_views: list[View | None] = [None] * len(cohort)

    def look(case: int) -> CaseCheck:
        try:
            pieces = [piece for view in cohort.views[case] for piece in expand(view, tiling)]
        except SlideSetupError as error:
            pieces = [("unreadable", str(error))]
        checks, colours = [], []
        for piece in pieces:
            if not isinstance(piece, View):
                checks.append(ViewCheck(dict([piece])))
                continue
            check, image = examine(piece, crop, True)
            checks.append(check)
            first_views[case] = first_views[case] or piece
            if image and check.box and check.usable:
                colours.append(ImageStat.Stat(image.crop(region(check.box, crop, image.size))).mean)
                pictures[check.digest] = rings(image)
        if colours:
            colour[case] = np.mean(colours, axis=0)
        return CaseCheck(tuple(checks))

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        checks = list(track(pool.map(look, range(len(cohort))), f"Reading {cohort.name}", len(cohort)))
    finally:
        pool.shutdown(cancel_futures=True)
    cases = CheckedCohort.of(cohort, checks, {}, recipe.seed)
    return Survey(cases, [first_views[row] for row in cases.row], colour[cases.row], dict(sorted(pictures.items())))
