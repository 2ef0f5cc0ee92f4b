"""Rows under a table's header that are no case: totals, notes, units and ruled lines."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice

from demur.data.labels import class_key, is_missing

_TOTAL = (
    r"(grand |sub-?)?totals?|totale|totaal|sum|summe|suma|soma|somme|gesamt(ergebnis|summe)?|ergebnis|итого|всего"
    r"|合计|总计|小计|合計|総計|總計|합계"
)
_STATISTIC = (
    r"mean|average|avg|median|overall|all|count|n|min(imum)?|max(imum)?|s\.?d\.?|std\.?( ?dev)?|standard deviation"
    r"|auc|auroc|accuracy|mittelwert|durchschnitt|anzahl|moyenne|m[eé]dia|promedio|gemiddelde|平均值?|均值"
)
_SUMMARY = re.compile(rf"(?P<total>({_TOTAL})(\W.*)?|.* (total|ergebnis))|({_STATISTIC})( .*|[:=(±].*)?", re.IGNORECASE)
_NOTE = re.compile(r"[*†‡§]|# |//\s|(notes?|source|legend|abbreviations?|nb|备注|注)\s*[:\uff1a]", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[].*[)\]]|(in )?(px|pixels?|[mcuµμ]m|microns?|years?|yrs?|days?|%|units?:?|0 ?(-|–|/|to|or) ?1)(/\w+)?",
    re.IGNORECASE,
)
_RULE = re.compile(r"[-=_+:]{3,}|```\w*")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*%?")
_IMAGE_FILE = re.compile(
    r"\.(png|jpe?g|jp2|tiff?|bmp|gif|webp|dcm|dicom|ima|svs|ndpi|mp4|avi|mov|nii|gz|nrrd)$", re.IGNORECASE
)
_SENTENCE_WORDS = 4
_ROWS_COMPARED = 1000


def may_be_stray(filled: Sequence[str], is_first: bool) -> bool:
    """A quick test of a row's filled cells, which nearly every case fails."""
    first = filled[0]
    if is_first and not any(_NUMBER.fullmatch(cell) or _IMAGE_FILE.search(cell) for cell in filled):
        return True
    if len(filled) == 1 and " " in first and not _IMAGE_FILE.search(first):
        return True
    return bool(_SUMMARY.fullmatch(first) or _NOTE.match(first) or _RULE.fullmatch(first))


class _Body:
    """The rows under a header. Each suspect is judged against the rows that are plainly cases."""

    def __init__(self, roles: Mapping[str, list[str]], count: int, suspects: Mapping[int, list[str]]) -> None:
        self.roles, self.suspects = roles, suspects
        self._last_plain_row = next((index for index in reversed(range(count)) if index not in suspects), -1)
        labels = {cell for index, cell in enumerate(roles.get("label", ())) if index not in suspects}
        self._classes = set(map(class_key, labels))
        self._suspect_labels = Counter(self._cell("label", index) for index in suspects)
        images = self._plain("image")
        self._images_have_suffixes = bool(images) and all(map(_IMAGE_FILE.search, images))
        self._images_are_numbers = any(map(_NUMBER.fullmatch, images))

    def _cell(self, role: str, index: int) -> str:
        cell = self.roles[role][index] if role in self.roles else ""
        return "" if is_missing(cell) else cell

    def _plain(self, role: str) -> list[str]:
        cells = (cell for index, cell in enumerate(self.roles.get(role, ())) if index not in self.suspects)
        return list(islice(filter(None, cells), _ROWS_COMPARED))

    def _has_a_class(self, index: int) -> bool:
        label = self._cell("label", index)
        if not label:
            return False
        is_named_like_a_statistic = self._suspect_labels[label] > 1 and not _NUMBER.fullmatch(label)
        return class_key(label) in self._classes or class_key(label) in ("0", "1") or is_named_like_a_statistic

    def _is_summary(self, index: int, word: str) -> bool:
        """A patient called Max, an image called `total` and a class called `average` are cases."""
        summary = _SUMMARY.fullmatch(word)
        if not summary or self._last_plain_row < 0 or not (summary["total"] or index > self._last_plain_row):
            return False
        if "image" not in self.roles:
            return not self._has_a_class(index)
        image = self._cell("image", index)
        if image == word:
            is_a_path = "/" in word or "\\" in word
            return not is_a_path and (self._images_have_suffixes or not self._has_a_class(index))
        return not image or (_NUMBER.fullmatch(image) is not None and not self._images_are_numbers)

    def _is_note(self, index: int, filled: Sequence[str]) -> bool:
        first, image = filled[0], self._cell("image", index)
        if _NOTE.match(first):
            return image in ("", first) and not self._has_a_class(index)
        if len(filled) > 1 or self._last_plain_row < 0 or self._has_a_class(index):
            return False
        if image and not self._images_have_suffixes:
            return len(first.split()) >= _SENTENCE_WORDS and "/" not in first and "\\" not in first
        return len(first.split()) > 1

    def _is_units(self, filled: Sequence[str]) -> bool:
        """The first row is one of units if most of it is, or if it names no case and has words above numbers."""
        words = [cell for cell in filled if not is_missing(cell)]
        if not words or any(map(_NUMBER.fullmatch, words)) or self._has_a_class(0):
            return False
        if 2 * sum(_UNIT.fullmatch(cell) is not None for cell in words) >= len(words):
            return True
        above = [self._plain(role) for role in self.roles if self._cell(role, 0)]
        is_above_numbers = bool(above) and all(cells and all(map(_NUMBER.fullmatch, cells)) for cells in above)
        return is_above_numbers and not self._cell("image", 0) and self._last_plain_row > 0

    def reason(self, index: int) -> str | None:
        filled = self.suspects[index]
        image = self._cell("image", index)
        if _IMAGE_FILE.search(image) and not (len(filled) == 1 and _NOTE.match(image) and " " in image):
            return None
        if all(map(_RULE.fullmatch, filled)):
            return "a ruled line"
        if index == 0 and self._is_units(filled):
            return "a row of units"
        if self._is_summary(index, filled[0]):
            return "a row of totals or averages"
        return "a note in the table" if self._is_note(index, filled) else None


def stray_rows(roles: Mapping[str, list[str]], count: int, suspects: Mapping[int, list[str]]) -> dict[int, str]:
    """Why each stray row is no case. `suspects` has the filled cells of the rows that `may_be_stray`, by index."""
    body = _Body(roles, count, suspects)
    return {index: reason for index in suspects if (reason := body.reason(index))}
