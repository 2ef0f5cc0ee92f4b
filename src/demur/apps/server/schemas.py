"""The HTTP API's shapes, for its OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from demur.data.boxes import Box
from demur.data.performance import Metrics
from demur.data.policy import Gate, Policy
from demur.model.card import TierWords


class ExplanationImages(BaseModel):
    """PNG data URIs of one size. Lay `heat` over `crop`. Grad-CAM is qualitative."""

    crop: str
    heat: str


class Prediction(BaseModel):
    """A row of predictions.csv. It also has member_1, member_2 and so on, any probability_CLASS, and a finder's box."""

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
    reason: str = Field(description="Why a case goes to review; empty otherwise. The list of reasons may grow.")
    model: str = Field(description="The id of the model that gave this answer.")
    notices: list[str]
    explanation: ExplanationImages | None


class FoundBoxInfo(BaseModel):
    policy: Policy
    gate: Gate
    adapted: bool


class ModelInfo(BaseModel):
    id: str
    name: str
    classes: list[str]
    positive: list[str]
    wording: TierWords
    policy: Policy
    gate: Gate
    trained_on_boxes: bool
    found_boxes: FoundBoxInfo | None = Field(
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
