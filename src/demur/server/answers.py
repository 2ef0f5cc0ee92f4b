"""The work behind each route. It runs on the inference workers, never on the event loop."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import pandas as pd
from PIL import Image

from demur.cohorts.cells import Upload
from demur.cohorts.cohort import assemble
from demur.cohorts.labels import class_key
from demur.cohorts.layouts.manifest import read_manifest
from demur.cohorts.problems import MIDDLE_FRAME
from demur.cohorts.rows import ReadOptions
from demur.errors import InputError, LimitError
from demur.findings.cases import plain
from demur.images.loading import UNUSABLE, picture
from demur.images.views import View
from demur.inference.explain import explain
from demur.inference.model import NO_BOX, RANDOM_WEIGHTS, Predictor
from demur.inference.scoring import batched, pool, score_views
from demur.progress import Notices
from demur.report.model_card import card_rows
from demur.report.text import EVIDENCE
from demur.schema.model import RESEARCH_NOTICE
from demur.server.schemas import ModelInfo

_PREVIEW_SIDE = 1600


def _png_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def describe(predictor: Predictor) -> ModelInfo:
    card = predictor.card
    return ModelInfo(
        id=predictor.model.id,
        **{name: getattr(card, name) for name in ("classes", "positive", "wording", "policy", "gate")},
        trained_on_boxes=card.inputs.trained_on_boxes,
        adapted=card.site_map is not None,
        evidence=EVIDENCE[card.policy.evidence],
        card=card_rows(card),
        metrics=card.provenance.findings["metrics"],
        notice=RESEARCH_NOTICE,
    )


def predict(predictor: Predictor, views: Sequence[View], with_explanation: bool) -> dict[str, Any]:
    """A blank image gets a tier, as in `demur predict`. One that can't be used at all is the sender's to fix."""
    network, card = predictor.network, predictor.card
    batches = batched(((0, view) for view in views), network.runtime.batch)
    score = pool(network, (scored for batch in batches for scored in score_views(network, batch, False)))
    for kind, detail in score.problems.items():
        if kind in UNUSABLE and kind != "blank":
            raise LimitError(detail) if kind == "too_large" else InputError(detail)
    answer = {name: values[0] for name, values in predictor.columns([score]).items()}
    notices = [*score.problems.values(), *[MIDDLE_FRAME] * score.middle_frame, *[RANDOM_WEIGHTS] * card.random_weights]
    if card.inputs.trained_on_boxes and not all(view.box for view in views):
        notices.append(NO_BOX.format("this case has"))
    shown = None
    if with_explanation and answer["predicted_class"]:
        shown = explain(network, views[0], predictor.towards(answer["predicted_class"]), card.explain == "ensemble")
    case = {"id": views[0].path.stem, "image": views[0].path.name, "label": None, "patient": ""}
    more = {"notices": notices, "explanation": shown and {"crop": _png_uri(shown.crop), "heat": _png_uri(shown.heat)}}
    found: dict[str, Any] = plain(case | answer | ({"class": ""} if len(card.classes) > 2 else {}) | more)
    return found


def preview(view: View) -> dict[str, Any]:
    """The picture as the model decodes it, so that a box drawn on it lands on the same pixels."""
    image, frame, frames = picture(view)
    width, height = image.size
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return {"picture": _png_uri(image), "width": width, "height": height, "frame": frame, "frames": frames}


def manifest_cases(manifest: Upload, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A manifest's cases, read as every command reads them. Labels take the model's spelling."""
    notices, spelling = Notices(quiet=True), {class_key(name): name for name in classes}
    rows = read_manifest(manifest, ReadOptions(), notices)
    for row in rows:
        row.label = spelling.get(class_key(row.label), row.label)
        if row.mask and not row.box:
            row.fault = "The page takes boxes, not masks. demur audit writes a manifest with each mask's box."
    cohort = assemble([], rows, notices)
    table: pd.DataFrame = cohort.cases[["id", "label", "patient"]]
    return [
        case
        | {
            "views": [
                {"image": view.path.as_posix().replace("\\", "/"), "box": view.box, "frame": view.frame}
                for view in views
            ],
            "error": next((view.fault for view in views if view.fault), ""),
        }
        for case, views in zip(table.to_dict("records"), cohort.views, strict=True)
    ]
