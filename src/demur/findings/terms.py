"""What reports and verdicts call a model's tiers and classes."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.schema.model import ModelCard, TierWords


@dataclass(frozen=True)
class Terms:
    wording: TierWords
    classes: Sequence[str]
    positive: Sequence[str]

    @classmethod
    def of(cls, card: ModelCard) -> "Terms":
        return cls(card.wording, card.classes, card.positive)

    def tier(self, name: str) -> str:
        return str(getattr(self.wording, name))

    def shown(self, name: str) -> str:
        """A class's name. The recipe's words only gloss the usual coding: with --positive 0 they would be a lie."""
        if name not in ("0", "1") or list(self.positive) not in (["1"], ["malignant"]):
            return name
        positive = self.wording.positive or ("malignant" if "malignant" in self.positive else "positive")
        negative = self.wording.negative or ("benign" if positive == "malignant" else "negative")
        return f"{positive if name == '1' else negative} ({name})"

    @property
    def positive_class(self) -> str:
        return ", ".join(map(self.shown, self.positive)) or "none in this cohort"

    @property
    def _is_cancer(self) -> bool:
        return self.positive_class.casefold() in ("malignant", "malignant (1)")

    @property
    def positives(self) -> str:
        return "cancers" if self._is_cancer else "positive cases"

    @property
    def negatives(self) -> str:
        return "benign cases" if self._is_cancer and len(self.classes) <= 2 else "negative cases"

    @property
    def procedures(self) -> str:
        return self.wording.procedure or ("biopsies" if self._is_cancer else "procedures")
