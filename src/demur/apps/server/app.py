"""The web application: the API under /v1, and the workbench."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from demur import __version__
from demur.apps.server.guard import Admission, Guard
from demur.apps.web import explanation, on_a_worker, read_form
from demur.apps.workbench import routes
from demur.apps.workbench.drops import QuestionError
from demur.apps.workbench.workspace import UsualWorkspace, Workspace
from demur.data.boxes import Box
from demur.data.case import UNUSABLE, View
from demur.data.performance import Metrics
from demur.data.policy import Gate, Policy
from demur.data.recipe import Wording
from demur.errors import ConflictError, DemurError, InputError, LimitError, StorageError
from demur.model.card import RESEARCH_NOTICE, Certificate, Scope
from demur.model.predictor import Predictor
from demur.model.table import answer_for
from demur.report.model_card import card_rows
from demur.report.text import EVIDENCE, REASONS

QUEUE = 32
_STATUSES = {LimitError: 413, ConflictError: 409, QuestionError: 409, StorageError: 507}

_REASONS = "; ".join(f"`{name}` ({words})" for name, words in REASONS.items())


class ExplanationImages(BaseModel):
    """PNG data URIs of one size. Lay `heat` over `crop`. Grad-CAM is qualitative."""

    crop: str
    heat: str


class Prediction(BaseModel):
    """A row of predictions.csv. It also has member_1, member_2 and so on, any probability_CLASS, and a found box."""

    model_config = ConfigDict(extra="allow")

    id: str
    image: str
    label: int | None
    patient: str
    probability: float | None
    predicted_class: str
    mutual_information: float | None
    variance: float | None
    entropy: float | None
    unfamiliarity: float | None
    tier: Literal["rule_out", "rule_in", "review"]
    reason: str = Field(description=f"Why a case goes to review; empty otherwise. The list may grow: {_REASONS}.")
    model: str = Field(description="The id of the model that gave this answer.")
    notices: list[str]
    explanation: ExplanationImages | None


class CertificateInfo(BaseModel):
    scope: Scope
    in_force: bool = Field(description="If not, such cases go to review as `no_certificate`.")
    policy: Policy
    gate: Gate
    adapted: bool

    @classmethod
    def of(cls, own: Certificate) -> "CertificateInfo":
        adapted = own.site_map is not None
        return cls(scope=own.scope, in_force=own.in_force, policy=own.policy, gate=own.gate, adapted=adapted)


class ModelInfo(BaseModel):
    id: str
    name: str
    classes: list[str]
    positive: list[str]
    wording: Wording
    policy: Policy
    gate: Gate
    trained_on_boxes: bool
    certificates: list[CertificateInfo] = Field(description="For each kind of case, in the arithmetic that is served.")
    found_boxes: CertificateInfo | None = Field(
        description="What applies to a case with no box, if the model finds lesions."
    )
    adapted: bool = Field(description="If so, `probability` is recalibrated for a site and the members' are not.")
    evidence: str = Field(description="What stands behind the thresholds, in words.")
    card: list[tuple[str, str]]
    metrics: Metrics
    notice: str


class Refusal(BaseModel):
    detail: str


REFUSALS: dict[int | str, dict[str, Any]] = {
    408: {"model": Refusal, "description": "The upload stalled."},
    413: {"model": Refusal, "description": "Past a limit on bytes, pixels or frames."},
    422: {"model": Refusal, "description": "Bad input. The detail names the cause."},
    503: {"model": Refusal, "description": "The queue is full. See Retry-After."},
}
_FIELDS = {
    "image": {
        "type": "string",
        "format": "binary",
        "description": "Repeat it, and the fields, for several views of one lesion.",
    },
    **{
        edge: {"type": "number", "description": "In pixels of the upright image, 0-based and half-open."}
        for edge in Box._fields
    },
    "frame": {"type": "integer", "minimum": 0, "description": "Of a cine. The middle one by default."},
    "cropped": {"type": "boolean", "default": False, "description": "With no box: the image is a crop of the lesion."},
    "explain": {"type": "boolean", "default": False},
}
_FORM = {"type": "object", "required": ["image"], "properties": _FIELDS, "additionalProperties": False}
PREDICT_REQUEST = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}


def describe(predictor: Predictor) -> ModelInfo:
    """`policy` and `gate` are those for cases as they come, with given boxes or none."""
    by_boxes = {own.scope.boxes: own for own in reversed(predictor.card.certificates_in(predictor.arithmetic))}
    found = by_boxes.pop("found", None)
    own = max(by_boxes.values(), key=lambda certificate: certificate.in_force)
    card = predictor.card.led_by(own)
    return ModelInfo(
        id=predictor.id,
        **{name: getattr(card, name) for name in ("name", "classes", "positive", "wording")},
        policy=own.policy,
        gate=own.gate,
        trained_on_boxes=card.inputs.trained_on_boxes,
        certificates=list(map(CertificateInfo.of, card.certificates_in(predictor.arithmetic))),
        found_boxes=found and CertificateInfo.of(found),
        adapted=own.site_map is not None,
        evidence=EVIDENCE[own.policy.evidence],
        card=card_rows(card),
        metrics=own.performance.metrics,
        notice=RESEARCH_NOTICE,
    )


def predict_case(predictor: Predictor, views: Sequence[View], with_explanation: bool) -> dict[str, Any]:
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


def create_app(
    predictor: Predictor,
    token: str | None = None,
    any_host: bool = False,
    queue: int = QUEUE,
    workspace: Workspace | None = None,
    node: Callable[[], object] | None = None,
) -> FastAPI:
    """`node` gives the DICOM node's state. Whoever passes a `workspace` starts its triage, and closes it."""
    usual = UsualWorkspace(predictor)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        usual.close()

    # The interactive documentation pages load scripts from a CDN, so they are off.
    app = FastAPI(
        title="demur",
        version=__version__,
        description=RESEARCH_NOTICE,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.add_middleware(Admission, queue=queue)
    app.add_middleware(Guard, token=token, any_host=any_host)
    routes.mount(app, predictor, (lambda: workspace) if workspace else usual, node)
    info = describe(predictor)

    @app.exception_handler(InputError)
    @app.exception_handler(StorageError)
    async def refuse(_: Request, error: DemurError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 422))

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/model")
    async def model() -> ModelInfo:
        """What the model was trained on, its targets and their evidence."""
        return info

    @app.post("/v1/predict", response_model=Prediction, responses=REFUSALS, openapi_extra=PREDICT_REQUEST)
    async def predict(request: Request) -> JSONResponse:
        """Triage one case. The upload is neither kept nor logged."""
        form = await read_form(request, "image", *Box._fields, "frame", "cropped", "explain")
        own = replace(predictor, cropped=form.flag("cropped"))
        return JSONResponse(await on_a_worker(predict_case, own, form.views(), form.flag("explain")))

    return app
