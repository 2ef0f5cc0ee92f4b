"""`demur serve`: the HTTP API under /v1, with the workbench and the DICOM node beside it."""

import io
import socket
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from demur import __version__
from demur.addresses import is_loopback, refuse_clear_text
from demur.apps.dicom_node.settings import NodeSettings, Tls, node_settings
from demur.apps.web import Admission, Guard, explanation, on_a_worker, read_form, scored_upload
from demur.apps.workbench import routes
from demur.apps.workbench.merging import open_cohort
from demur.apps.workbench.workspace import Workspace, own_token
from demur.arguments import command
from demur.data.boxes import Box
from demur.data.case import Part, View
from demur.data.cohort import Cohort
from demur.data.exams import Per
from demur.data.performance import Metrics
from demur.data.policy import Gate, Policy
from demur.data.recipe import Wording
from demur.errors import ConflictError, DemurError, InputError, LimitError, StorageError, option
from demur.io.dicom.header import read_elements, reading_elements
from demur.io.exams import side_named, sides_apart
from demur.io.reading import CohortSource, Purpose, as_sources, paths_among, read_cohort
from demur.io.rows import ReadOptions
from demur.model.card import RESEARCH_NOTICE, Certificate, Scope
from demur.model.exams import set_aside_notices
from demur.model.loaded import predictor_of
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.model.table import answer_for
from demur.options import ServeOptions
from demur.progress import Notices, say
from demur.report.model_card import card_rows
from demur.report.text import REASONS, evidence_in_words

QUEUE = 32
EXAM_FILES = 256
_STATUSES = {LimitError: 413, ConflictError: 409, StorageError: 507}

_REASONS = "; ".join(f"`{name}` ({words})" for name, words in REASONS.items())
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
    "inputs": {"type": "string", "description": 'For a model of clinical inputs: JSON, such as {"age": 61}.'},
    "cropped": {"type": "boolean", "default": False, "description": "With no box: the image is a crop of the lesion."},
    "explain": {"type": "boolean", "default": False},
}

_SECONDS_TO_FINISH = 3


class ExplanationImages(BaseModel):
    """PNG data URIs of one size. Lay `heat` over `crop`. Grad-CAM is qualitative."""

    crop: str
    heat: str
    tiles: list[dict[str, str]] = Field(
        default=[], description="Of a slide: the `picture` and `place` of its top tiles."
    )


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


class ExamPrediction(BaseModel):
    """An exam's answer. It has the other answer fields of a `Prediction` too."""

    model_config = ConfigDict(extra="allow")

    probability: float | None = Field(description="Null if no lesion was found: the exam then has the lowest rank.")
    tier: Literal["rule_out", "rule_in", "review"]
    reason: str
    deciding_image: str
    images: list[Prediction] = Field(description="What each file gets by itself. Their tiers are not the exam's.")
    model: str
    notices: list[str]


class CertificateInfo(BaseModel):
    scope: Scope
    in_force: bool = Field(description="If not, such cases go to review as `no_certificate`.")
    policy: Policy
    gate: Gate
    adapted: bool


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
_EXAM_FIELDS = {name: _FIELDS[name] for name in (*Box._fields, "frame", "inputs")} | {
    "image": {"type": "string", "format": "binary", "description": "Repeat it, and any fields, for each of its files."}
}


def _form_request(fields: Mapping[str, object]) -> dict[str, Any]:
    form = {"type": "object", "required": ["image"], "properties": fields, "additionalProperties": False}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


def _summary(own: Certificate) -> CertificateInfo:
    return CertificateInfo(**dict(own), adapted=own.site_map is not None)


def describe(predictor: Predictor) -> ModelInfo:
    """`policy` and `gate` are those for cases as they come, with given boxes or none."""
    by_boxes = {own.scope.boxes: own for own in reversed(predictor.certificates)}
    found = by_boxes.pop("found", None)
    own = max(by_boxes.values(), key=lambda certificate: certificate.in_force)
    card = predictor.card.led_by(own)
    return ModelInfo(
        id=predictor.id,
        **{name: getattr(card, name) for name in ("name", "classes", "positive", "wording")},
        policy=own.policy,
        gate=own.gate,
        trained_on_boxes=card.inputs.trained_on_boxes,
        certificates=list(map(_summary, predictor.certificates)),
        found_boxes=found and _summary(found),
        adapted=own.site_map is not None,
        evidence=evidence_in_words(own.policy.evidence),
        card=card_rows(card),
        metrics=own.performance.metrics,
        notice=RESEARCH_NOTICE,
    )


def _row(predictor: Predictor, views: Sequence[View], score: ScoredCase, cropped_option: str) -> dict[str, Any]:
    case = {"id": views[0].path.stem, "image": views[0].path.name, "label": None, "patient": ""}
    if len(predictor.card.classes) > 2:
        case["class"] = ""
    return case | answer_for(predictor, views, score, cropped_option) | {"explanation": None}


def predict_case(predictor: Predictor, views: Sequence[View], with_explanation: bool) -> dict[str, Any]:
    row = _row(predictor, views, scored_upload(predictor, views), "cropped=true")
    return row | {"explanation": explanation(predictor, views[0], row) if with_explanation else None}


def _refuse_several_exams(views: Sequence[View]) -> None:
    studies, sides = set(), [""] * len(views)
    for place, view in enumerate(views):
        with suppress(InputError), reading_elements(""):
            header = read_elements(io.BytesIO(view.content or b""), "")
            sides[place] = side_named(str(header.get("ImageLaterality") or header.get("Laterality") or ""))
            if study := header.get("StudyInstanceUID"):
                studies.add((str(study), str(header.get("PatientID") or "")))
    if len(studies) > 1:
        raise InputError(f"These files are of {len(studies)} DICOM studies. Send each in a request of its own.")
    if sides_apart(sides):
        raise InputError("Left and right are separate exams. Send each side's files in a request of its own.")


def predict_exam(predictor: Predictor, files: Sequence[View]) -> dict[str, Any]:
    """A file that can't be read sends the exam to review, and its own row says why."""
    _refuse_several_exams(files)
    views = [replace(view, part=Part("exam", str(place), view.path.name, "")) for place, view in enumerate(files)]
    (exam,) = predictor.score([views], on_workers=False)
    answer = answer_for(predictor, views, exam, "")
    answer["notices"] += set_aside_notices([exam])
    images = [_row(predictor, [view], part, "") for view, part in zip(files, exam.parts, strict=True)]
    return answer | {"deciding_image": predictor.decide([exam]).region[0].image, "images": images}


def create_app(
    predictor: Predictor,
    token: str | None = None,
    any_host: bool = False,
    open_api: bool = False,
    queue: int = QUEUE,
    workspace: Workspace | None = None,
    node: Callable[[], dict[str, Any]] | None = None,
) -> FastAPI:
    """`node` gives the DICOM node's state. Whoever passes a `workspace` starts it, and closes it."""
    usual: Workspace | None = None
    opening = threading.Lock()

    def usual_workspace() -> Workspace:
        """Opened when a page first asks for it, so that a server that only answers /v1 stores nothing."""
        nonlocal usual
        with opening:
            if usual is None:
                usual = Workspace(predictor, None)
                usual.start()
            return usual

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        nonlocal usual
        yield
        with opening:
            if usual:
                usual.close()
            usual = None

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
    app.add_middleware(Guard, token=token, any_host=any_host, open_api=open_api)
    routes.mount(app, predictor, (lambda: workspace) if workspace else usual_workspace, workspace is not None, node)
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

    @app.post("/v1/predict", response_model=Prediction, responses=REFUSALS, openapi_extra=_form_request(_FIELDS))
    async def predict(request: Request) -> JSONResponse:
        """Triage one case. The upload is neither kept nor logged."""
        form = await read_form(request, "image", *Box._fields, "frame", "inputs", "cropped", "explain")
        own = replace(predictor, cropped=form.flag("cropped"))
        views = form.views(predictor.card.clinical_inputs)
        return JSONResponse(await on_a_worker(predict_case, own, views, form.flag("explain")))

    @app.post("/v1/exam", response_model=ExamPrediction, responses=REFUSALS, openapi_extra=_form_request(_EXAM_FIELDS))
    async def exam(request: Request) -> JSONResponse:
        """Triage one exam, from all its files. The uploads are neither kept nor logged."""
        form = await read_form(request, "image", *Box._fields, "frame", "inputs", most=EXAM_FILES)
        return JSONResponse(await on_a_worker(predict_exam, predictor, form.views(predictor.card.clinical_inputs)))

    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Can't listen on {host} port {port}: {error.strerror}. Try another {option('port')}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_cohort(workspace: Workspace, cohort: CohortSource, options: ServeOptions) -> None:
    """Its labels may become a reference standard, so a doubt about them or about its patients stops it."""
    card, notices = workspace.predictor.card, Notices()

    def read(per: Per) -> Cohort:
        purpose = Purpose(card.positive, card.classes, card.inputs.mask_cases == "components", per=per)
        return read_cohort(as_sources([cohort]), ReadOptions.of(options), notices, purpose)

    asked = cast(Per | None, options.per) or ("exam" if "exam" in (options.columns or {}) else None)
    say(" ".join(open_cohort(workspace, read, next(iter(paths_among([cohort])), None), asked)))


def _start_node(workspace: Workspace, settings: NodeSettings, stack: ExitStack) -> Callable[[], dict[str, Any]]:
    from demur.apps.dicom_node.node import Node

    node = Node(workspace, settings)
    stack.callback(node.stop)
    say(node.summary)
    say(f"{workspace.folder} will hold patient data. Only its owner can open it, and it is not encrypted.")
    if workspace.predictor.needs_box:
        say("Note: This model finds no lesions itself, so every image that arrives goes to review until it has a box.")
    return node.state


@command(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Serve until interrupted. Any `host` but loopback needs a `token` and a `cert`."""
    host = options.host
    if not is_loopback(host) and not options.token:
        raise InputError(
            f"Serving on {host} lets other machines in, so it needs a secret: set DEMUR_TOKEN or {option('token')}."
        )
    if options.cert is None:
        refuse_clear_text(host, options.allow_clear_text, f"Give {option('cert')} and {option('key')}")
    else:
        Tls.load(options.cert, options.key, None, f"{option('cert')} or {option('key')}")
    if options.workspace is None and (options.cohort is not None or options.keep_days is not None):
        raise InputError(
            f"{option('cohort')} and {option('keep_days')} need {option('workspace', 'FOLDER')}, to keep labels in."
        )
    settings = node_settings(options)
    predictor = predictor_of(options.model, options.device, options.precision, each_has_lesion=options.each_has_lesion)
    with ExitStack() as stack:
        listener, opened, node = stack.enter_context(_listen(host, options.port)), None, None
        if options.workspace is not None:
            opened = Workspace(predictor, Path(options.workspace))
            stack.callback(opened.close)
            if options.cohort is not None:
                _open_cohort(opened, options.cohort, options)
            node = _start_node(opened, settings, stack) if settings else None
            opened.start()
            if options.keep_days is not None:
                opened.keep_pixels_for(options.keep_days)
        token = options.token or own_token(opened.folder if opened else None)
        app = create_app(predictor, token, not is_loopback(host), not options.token, workspace=opened, node=node)
        place = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        query = "" if options.token else f"/?token={token}"
        say(f"Serving on {'https' if options.cert else 'http'}://{place}{query} until Ctrl-C.")
        config = uvicorn.Config(
            app,
            log_config=None,  # So that uvicorn leaves the host program's loggers as they are.
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
            ssl_certfile=options.cert,
            ssl_keyfile=options.key,
        )
        uvicorn.Server(config).run([listener])
