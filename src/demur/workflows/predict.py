"""`demur predict`: triage cohorts, folders or single images into a CSV file."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from demur.cohorts.cells import write_csv
from demur.errors import InputError
from demur.files import PathLike, atomic, content_key
from demur.images import slides
from demur.images.views import View
from demur.inference.explain import explain as explain_view
from demur.inference.model import Model, Predictor
from demur.inference.scoring import CaseScore
from demur.nets.runtime import parallel_map
from demur.progress import Notices
from demur.stats.policy import TIERS
from demur.workflows.options import Reading, read_options
from demur.workflows.output import Result, new_file, spare_inputs


def _file_stem(case: str, view: int, views: int) -> str:
    """An id as a file name. One that had to change gets a hash, so that two ids never share a name."""
    safe = re.sub(r"[^\w#-]", "_", case)[:60]
    return safe + f"-{content_key(case)[:6]}" * (safe != case) + f".view{view}" * (views > 1)


def _write_heat_maps(predictor: Predictor, case: str, score: CaseScore, folder: Path) -> None:
    from demur.report.blocks import Chart
    from demur.report.page import save_chart
    from demur.report.slides import heat_maps

    folder.mkdir(parents=True, exist_ok=True)
    for number, (slide, scored) in enumerate(score.tiles.items(), 1):
        tiles = [tile for tile, _ in scored]
        answers = predictor.decider.answers(np.stack([logits for _, logits in scored]), np.zeros(len(tiles)))
        maps = {
            "Probability": (answers.probability, 1.0),
            "Entropy (nats)": (answers.entropy, math.log(2)),
            "Mutual information (nats)": (answers.mutual_information, max(answers.mutual_information.max(), 0.01)),
        }
        side = tiles[0].side
        draw = partial(heat_maps, slides.thumbnail(slide.path, side), slides.grid_shape(slide.path, side), tiles, maps)
        save_chart(Chart(_file_stem(case, number, len(score.tiles)), "", draw), folder)


def _write_explanations(
    predictor: Predictor, table: pd.DataFrame, cases: Sequence[tuple[View, ...]], folder: Path, whole: bool
) -> None:
    def write(item: tuple[str, str, tuple[View, ...]]) -> None:
        case, predicted, views = item
        for number, view in enumerate(views if predicted else (), 1):
            if not slides.is_slide(view.path) and (
                shown := explain_view(predictor.network, view, predictor.towards(predicted), whole)
            ):
                shown.side_by_side.save(folder / f"{_file_stem(case, number, len(views))}.png")

    folder.mkdir(parents=True, exist_ok=True)
    list(parallel_map(write, zip(table.id, table.predicted_class, cases, strict=True)))


def _check_picture_folder(folder: Path, inputs: set[Path], force: bool) -> None:
    spare_inputs([folder], inputs)
    if folder.exists() and any(folder.iterdir()) and not force:
        raise InputError(f"{folder} is not empty. Choose another folder, or add --force to write into it.")


def predict(
    model: Model | PathLike,
    *inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    box: Sequence[float] | None = None,
    explain: PathLike | None = None,
    explain_with: str | None = None,
    skip_bad: bool = False,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    **reading: Unpack[Reading],
) -> Result:
    """Stream predictions to `out`.

    `explain` is a folder for Grad-CAM pictures, by one `member` or the whole `ensemble` as
    `explain_with` says. Slides' heat maps go there too, or else beside `out`.
    """
    if explain_with not in (None, "member", "ensemble"):
        raise InputError(f"--explain-with is member or ensemble, not {explain_with!r}.")
    sources = [source for item in inputs for source in (item if isinstance(item, list | tuple) else [item])]
    predictor, notices = Predictor(model, device, precision), Notices()
    cohort = predictor.read(sources, read_options(reading), notices, box, skip_bad)  # type: ignore[arg-type]
    read_only = cohort.files | {predictor.model.path}
    path = new_file(out, read_only, force)
    pictures = Path(explain) if explain else path.with_name(f"{path.stem}_heatmaps")
    if explain or pictures.exists():
        _check_picture_folder(pictures, read_only, force)
    tiers, reasons, drawn = Counter[str](), Counter[str](), bool(explain)
    with atomic(path) as scratch:
        for part, scores, views in predictor.stream(cohort, predictor.known_outcomes(cohort, notices), notices):
            write_csv(part.table, scratch, append=bool(tiers))
            tiers.update(part.table.tier)
            reasons.update(filter(None, part.table.reason))
            for case, score in zip(part.table.id, scores, strict=True):
                if score.tiles:
                    drawn = True
                    notices.add(
                        "A slide's tier comes from the mean of its tiles. A policy certified on tiles does "
                        "not speak for slides."
                    )
                    _write_heat_maps(predictor, case, score, pictures)
            if explain:
                _write_explanations(
                    predictor, part.table, views, pictures, (explain_with or predictor.card.explain) == "ensemble"
                )
    counts = ", ".join(f"{tiers[name]} {name}" for name in TIERS)
    summary = [f"{len(cohort)} {'case' if len(cohort) == 1 else 'cases'}: {counts}."]
    summary += [
        "Reasons for review: " + ", ".join(f"{count} {name}" for name, count in reasons.most_common()) + "."
    ] * bool(reasons)
    summary += [f"Predictions: {path}"] + [f"Maps (qualitative): {pictures}"] * drawn
    return Result(
        path, summary, {"cases": len(cohort), "tiers": dict(tiers), "reasons": dict(reasons), "notices": list(notices)}
    )
