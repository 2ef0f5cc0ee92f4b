"""The work behind each route. It runs on the inference workers, never on the event loop."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import pandas as pd
from PIL import Image

from demur.apps.server.schemas import FoundBoxInfo, ModelInfo
from demur.data.case import UNUSABLE, View
from demur.data.cohort import Account
from demur.data.labels import class_key
from demur.errors import InputError, LimitError
from demur.io.layouts.manifest import read_manifest
from demur.io.loading import picture
from demur.io.rows import ReadOptions, assemble
from demur.io.tables.cells import Upload
from demur.model.answers import Answer, answer_for, as_answered
from demur.model.card import RESEARCH_NOTICE
from demur.model.predictor import Predictor
from demur.progress import Notices
from demur.report.model_card import card_rows
from demur.report.text import EVIDENCE

_PREVIEW_SIDE = 2560


def _png_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def describe(predictor: Predictor) -> ModelInfo:
    card = predictor.card
    found = card.finder.certificate if card.finder else None
    return ModelInfo(
        id=predictor.id,
        **{name: getattr(card, name) for name in ("name", "classes", "positive", "wording", "policy", "gate")},
        trained_on_boxes=card.inputs.trained_on_boxes,
        found_boxes=found and FoundBoxInfo(policy=found.policy, gate=found.gate, adapted=found.site_map is not None),
        adapted=card.site_map is not None,
        evidence=EVIDENCE[card.policy.evidence],
        card=card_rows(card),
        metrics=card.provenance.performance.metrics,
        notice=RESEARCH_NOTICE,
    )


def explanation(predictor: Predictor, view: View, answer: Answer) -> dict[str, str] | None:
    """Of a case's first view, in the box that the answer is for."""
    card = predictor.card
    if not answer["predicted_class"]:
        return None
    placed = as_answered(view, answer)
    shown = predictor.explainer(placed, [card.classes.index(answer["predicted_class"])], card.explain == "ensemble")
    return {"crop": _png_uri(shown.crop), "heat": _png_uri(shown.heat)} if shown else None


def predict(predictor: Predictor, views: Sequence[View], with_explanation: bool) -> dict[str, Any]:
    """A blank image gets a tier, as in `demur predict`. One that can't be used at all is the sender's to fix."""
    (score,) = predictor.score([views], on_workers=False)
    for kind, detail in score.check.problems:
        if kind in UNUSABLE and kind != "blank":
            raise LimitError(detail) if kind == "too_large" else InputError(detail)
    answer = answer_for(predictor, views, score, "cropped=true")
    case = {"id": views[0].path.stem, "image": views[0].path.name, "label": None, "patient": ""}
    if len(predictor.card.classes) > 2:
        case["class"] = ""
    return case | answer | {"explanation": explanation(predictor, views[0], answer) if with_explanation else None}


def preview(view: View) -> dict[str, Any]:
    """The picture as the model decodes it, so that a box drawn on it lands on the same pixels."""
    decoded = picture(view)
    image = decoded.image
    width, height = image.size
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    shape = {"width": width, "height": height, "pixel_aspect": decoded.pixel_aspect}
    return {"picture": _png_uri(image), **shape, "frame": decoded.frame, "frames": decoded.frames}


def manifest_cases(manifest: Upload, classes: Sequence[str]) -> list[dict[str, Any]]:
    """A manifest's cases, read as every command reads them. Labels take the model's spelling."""
    notices, spelling = Notices(quiet=True), {class_key(name): name for name in classes}
    rows = read_manifest(manifest, ReadOptions()).rows
    for row in rows:
        row.label = spelling.get(class_key(row.label), row.label)
        if row.mask and not row.box:
            row.fault = "The page takes boxes, not masks. demur audit writes a manifest with each mask's box."
    cohort = assemble(manifest.name, rows, notices, Account())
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
