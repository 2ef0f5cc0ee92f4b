"""`demur predict`: triage cohorts, folders or images into a CSV file, with Grad-CAM pictures and heat maps."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from demur.arguments import command, names
from demur.data.bags import Layout
from demur.data.case import View
from demur.data.policy import TIERS
from demur.errors import InputError, on_command_line, option
from demur.files import atomic, content_key, make_folder, write_atomic
from demur.io import slides
from demur.io.images.crops import outlined
from demur.io.loading import picture
from demur.io.reading import as_sources
from demur.io.tables.cells import write_csv
from demur.model.cache import Cache
from demur.model.decide import Decider, Measured, Region
from demur.model.exams import several_frames_notice
from demur.model.loaded import predictor_of
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.model.table import image_table, prediction_table
from demur.options import PredictOptions
from demur.progress import Notices
from demur.report.slides import Scales, geojson, heat_maps, is_at_hand, tile_scores
from demur.stats.policy import size_notice
from demur.studies.folders import new_file, spare_inputs
from demur.studies.output import Result, kept_columns, with_columns
from demur.workers import parallel_map

_FRAME_SIDE = 480
Explained = tuple[str, str, tuple[View, ...], Region]
"""A case's id, its predicted class (empty if it has none), its views and where it was looked at."""


def _file_stem(case: str, view: int, views: int) -> str:
    """An id as a file name. One that had to change gets a hash, so that two ids never share a name."""
    stem = re.sub(r"[^\w#-]", "_", case)[:60]
    if stem != case:
        stem += f"-{content_key(case)[:6]}"
    return f"{stem}.view{view}" if views > 1 else stem


def _maps_of_tiles(predictor: Predictor, score: ScoredCase) -> Iterator[tuple[View, Layout, Scales]]:
    """For a model of images, which scores each tile as one."""
    by_slide = defaultdict(list)
    for view, logits, *_ in score.instances:
        if view and view.tile and np.isfinite(logits).all():
            by_slide[view.path].append((view.tile, logits))
    for slide, scored in by_slide.items():
        tiles, logits = [tile for tile, _ in scored], np.stack([logits for _, logits in scored])
        decider = Decider.of(predictor.card, predictor.certificate_for("image", "none"))
        answers = decider.decide(Measured.of(logits, np.zeros(len(tiles))))
        information = answers.mutual_information
        scales = {
            "Probability": (answers.probability, 1.0),
            "Entropy (nats)": (answers.entropy, math.log(2)),
            "Mutual information (nats)": (information, max(float(information.max()), 0.01)),
        }
        yield View(slide), Layout(np.array([own[:2] for own in tiles], np.float32), tiles[0].side, True, {}), scales


def write_heat_maps(predictor: Predictor, case: str, score: ScoredCase, folder: Path, with_features: bool) -> bool:
    """Whether there were any. Files of features are too quick to score to draw unasked, so need `with_features`."""
    maps = [
        (own.view, own.layout, tile_scores(own)) for own in score.tile_maps if with_features or is_at_hand(own.view)
    ]
    maps += _maps_of_tiles(predictor, score)
    for number, (view, layout, scales) in enumerate(maps, 1):
        # Matplotlib takes longer to import than an image takes to triage.
        from demur.report.page import Chart, save_chart

        stem = _file_stem(case, number, len(maps)) + f".{_file_stem(view.path.stem, 1, 1)}" * (len(maps) > 1)
        save_chart(Chart(stem, "", partial(heat_maps, view, layout, scales)), folder)
        if layout.in_pixels:
            write_atomic(folder / f"{stem}.geojson", geojson(layout, scales).encode())
    return bool(maps)


def _with_found_boxes(explanation: Image.Image, view: View, region: Region) -> Image.Image:
    """The whole frame goes first, with each lesion that was found in it."""
    if region.source != "found" or region.box is None:
        return explanation
    place = region.image, region.frame
    boxes = [own.box for own, *_ in region.lesions if own.box and (own.image, own.frame) == place] or [region.box]
    frame = outlined(picture(view).image, boxes, None, _FRAME_SIDE)
    joined = Image.new("RGB", (frame.width + explanation.width, max(frame.height, explanation.height)))
    joined.paste(frame)
    joined.paste(explanation, (frame.width, 0))
    return joined


def write_explanations(predictor: Predictor, cases: Iterable[Explained], folder: Path, whole_ensemble: bool) -> None:
    def write(item: Explained) -> None:
        case, predicted, views, region = item
        if views[0].part:
            views = (region.view,) if region.view else ()
        elif np.isfinite(region.confidence):
            views = (region.placed(views[0]),) if region.box else ()
        for number, view in enumerate(views if predicted else (), 1):
            if slides.is_slide(view.path):
                continue
            if shown := predictor.explainer(view, [predictor.card.classes.index(predicted)], whole_ensemble):
                with atomic(folder / f"{_file_stem(case, number, len(views))}.png") as scratch:
                    _with_found_boxes(shown.side_by_side, view, region).save(scratch)

    make_folder(folder)
    list(parallel_map(write, cases))


def _check_picture_folder(folder: Path, inputs: frozenset[Path], force: bool) -> None:
    spare_inputs([folder], inputs)
    if folder.is_file():
        raise InputError(f"The pictures need a folder, and {folder} is a file.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise InputError(
            f"{folder} is not empty. Choose another folder, or add {option('force', True)} to write into it."
        )


def _summary(tiers: Counter[str], reasons: Counter[str]) -> list[str]:
    counts, cases = ", ".join(f"{tiers[name]} {name}" for name in TIERS), tiers.total()
    lines = [f"{cases} {'case' if cases == 1 else 'cases'}: {counts}."]
    if reasons:
        lines.append(f"Reasons for review: {', '.join(f'{count} {name}' for name, count in reasons.most_common())}.")
    return lines


@command(PredictOptions)
def predict(options: PredictOptions) -> Result:
    """Stream predictions to a CSV file."""
    predictor, notices = predictor_of(options.model, options.device, options.precision, options.cropped), Notices()
    cohort = predictor.read(as_sources([options.inputs]), options, notices, options.box)
    predictor = replace(predictor, each_has_lesion=options.each_has_lesion or cohort.boxed == len(cohort))
    cohort = predictor.to_search(cohort) if options.find else cohort
    read_only, outcome = cohort.files | {predictor.path}, predictor.known_outcomes(cohort, notices)
    kept = cohort.extra[kept_columns(cohort.extra, names(options.keep))]
    path = new_file(options.out, read_only, options.force)
    image_path = path.with_name(f"{path.stem}_images{path.suffix}")
    notices.add(*several_frames_notice(cohort))
    pictures = Path(options.explain) if options.explain else path.with_name(f"{path.stem}_heatmaps")
    if options.explain or pictures.exists():
        _check_picture_folder(pictures, read_only, options.force)
    tiers, reasons, tables, has_slides = Counter[str](), Counter[str](), [], False
    sizes = []
    with atomic(path) as scratch, ExitStack() as stack:
        if options.per != "image":
            image_scratch = stack.enter_context(atomic(new_file(image_path, read_only, options.force)))
        if options.cache is not None:
            stack.enter_context((store := Cache(options.cache)).in_use())
            predictor = predictor.with_cache(store)
        for scored in predictor.stream(cohort, notices):
            rows = slice(tiers.total(), tiers.total() + len(scored))
            chunk, decisions = cohort.take(rows), predictor.decide(scored, notices)
            table = with_columns(prediction_table(chunk, outcome, decisions, predictor.card), kept.iloc[rows])
            write_csv(table, scratch, append=bool(tiers))
            if (images := image_table(predictor, chunk, scored, outcome)) is not None:
                write_csv(images, image_scratch, append=bool(tiers))
            if not on_command_line.is_set():  # The command shows no rows, so its memory stays flat.
                tables.append(table)
            tiers.update(decisions.tier)
            sizes.append(decisions.size_mm)
            reasons.update(filter(None, decisions.reason))
            for name, case in zip(chunk.cases.id, scored, strict=True):
                has_slides |= write_heat_maps(predictor, name, case, pictures, bool(options.explain))
            if options.explain and predictor.bags and any(own.tiles and not own.tile_maps for own in scored):
                notices.add("Some cases have no heat map, as their tiles have no coordinates.")
            if options.explain and not predictor.bags:
                whole = (options.explain_with or predictor.card.explain) == "ensemble"
                explained = zip(chunk.cases.id, decisions.predicted_class, chunk.views, decisions.region, strict=True)
                write_explanations(predictor, explained, pictures, whole)
    notices.add(*size_notice(np.concatenate(sizes), predictor.card.certificate.policy.min_size_mm))
    summary = [*_summary(tiers, reasons), f"Predictions: {path}"]
    if options.per != "image":
        summary.append(f"Each image: {image_path}")
    if options.explain or has_slides:
        summary.append(f"Maps (qualitative): {pictures}")
    findings = {"cases": len(cohort), "tiers": dict(tiers), "reasons": dict(reasons), "notices": list(notices)}
    return Result(path, summary, findings, pd.concat(tables) if tables else None)
