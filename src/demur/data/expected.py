"""The kind of exam that a model is for, and the views that it must not decide."""

import re
from typing import Literal

from pydantic import Field, field_validator

from demur.data.base import Strict
from demur.data.case import ViewCheck

_NO_MODALITY = ("", "OT", "SC")
_GENERIC_WORDS = re.compile(
    r"SMALL|PARTS?|SOFT|TISSUES?|SUPERFICIAL|WHOLE|BODY|GENERAL|OTHER|UNKNOWN|UNSPECIFIED|UNDEFINED|NONE|NULL|DEFAULT"
    r"|ULTRASOUND|BILATERAL|LEFT|RIGHT|GLAND|LYMPH|NODES?|ANONYMI[SZ]ED|ANONYMOUS|REMOVED|^(US|NA|SMP)$"
)


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.upper()))


class ExpectedExam(Strict):
    """A DICOM `Modality`, and words of which `BodyPartExamined` must hold one. Either may be empty, to allow any."""

    modality: str = ""
    body_parts: list[str] = Field(default_factory=list)

    @field_validator("modality")
    @classmethod
    def _as_code(cls, value: str) -> str:
        return value.strip().upper()

    @field_validator("body_parts", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    def objection(self, check: ViewCheck) -> Literal["wrong_exam", "doppler", ""]:
        """Why the view must not be decided, if it must not. Tags that are empty or generic contradict nothing."""
        modality, part = check.modality.strip().upper(), _letters(check.body_part)
        if self.modality and modality not in (self.modality, *_NO_MODALITY):
            return "wrong_exam"
        is_expected = not self.body_parts or any(_letters(word) in part for word in self.body_parts)
        if not is_expected and _GENERIC_WORDS.sub("", part):
            return "wrong_exam"
        return "doppler" if check.doppler and (self.modality or modality) == "US" else ""
