"""What the two result objects share: their place in the source's study, and their UIDs."""

import hashlib
import io
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement

from demur.apps.dicom_node.intake import MAKER, text_of
from demur.data.case import View
from demur.data.policy import GATE_REASONS
from demur.io.images.pixels import Decoded
from demur.io.loading import picture
from demur.model.answers import Answer, as_answered
from demur.model.card import ModelCard
from demur.version import __version__

RESEARCH_ONLY = "RESEARCH USE ONLY"
UTF_8 = "ISO_IR 192"
OF_THE_STUDY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_SERIES_NUMBERS = {"report": 9901, "picture": 9902}


def derived_uid(*parts: object) -> str:
    """The same for the same parts, so that an archive knows an object that is sent again."""
    return f"2.25.{int.from_bytes(hashlib.sha256(repr((MAKER, *parts)).encode()).digest()[:16])}"


@dataclass(frozen=True)
class Finding:
    """One image's answer. `view` has the box and the frame that the answer is for."""

    number: int
    source: Any
    view: View
    decoded: Decoded
    answer: Answer
    card: ModelCard

    @classmethod
    def of(cls, number: int, source: Any, view: View, answer: Answer, card: ModelCard) -> "Finding":
        answered = as_answered(view, answer)
        return cls(number, source, answered, picture(answered), answer, card)

    @property
    def probability(self) -> float | None:
        """None where a gate stopped the case, as the number would then mean nothing."""
        return None if self.answer["reason"] in GATE_REASONS else self.answer["probability"]

    @property
    def tier_words(self) -> str:
        return str(getattr(self.card.wording, self.answer["tier"]))

    @property
    def _study(self) -> tuple[str, ...]:
        """With the patient, as a study that is filed under another one keeps its UIDs."""
        return str(self.answer["model"]), self.source.StudyInstanceUID, text_of(self.source, "PatientID")

    def uid(self, role: str) -> str:
        return derived_uid(role, *self._study, self.source.SOPInstanceUID)

    def identity(self, kind: str) -> dict[str, Any]:
        """Keywords for highdicom. A study gets one series of each kind from each model."""
        return {
            "series_instance_uid": derived_uid(kind, *self._study),
            "series_number": _SERIES_NUMBERS[kind],
            "series_description": f"{MAKER} triage {kind}, {RESEARCH_ONLY.lower()}",
            "sop_instance_uid": self.uid(kind),
            "instance_number": self.number,
            "manufacturer": MAKER,
            "manufacturer_model_name": self.answer["model"],
            "software_versions": __version__,
            "specific_character_set": UTF_8,
        }


def filed_with_source(result: Dataset, finding: Finding) -> bytes:
    """Patient and study are copied unchecked: an archive must find them as it has them, valid or not."""
    for name in (*OF_THE_STUDY, *(own for own in _IF_PRESENT if own in finding.source)):
        result[name] = DataElement(
            name, dictionary_VR(name), text_of(finding.source, name), validation_mode=config.IGNORE
        )
    result.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()
