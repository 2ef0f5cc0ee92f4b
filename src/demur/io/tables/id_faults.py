"""Ids that tell nobody apart: placeholders, and those that a spreadsheet took for numbers or dates."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from demur.data.labels import is_missing

_PLACEHOLDER = re.compile(
    r"(patient)?(anon|anonym(ous|e|i[sz]ed|isiert|isé)?|an[oóô]nimo|deidentified|unknown|unidentified)(patient)?(id)?"
    r"|unk|none|nil|missing|removed|redacted|hidden|blank|empty|undefined|unspecified|default|dummy|tbd"
    r"|no(id|name|patientid)|not(available|known|given|specified|applicable|recorded)|patient(id)?"
    r"|unbekannt|inconnu|desconocido|匿名|未知|不详|不明|无|x{3,}|\*+|[\"'〃”„]+|ditto|idem|same(asabove)?"
)
_FILLER_NUMBER = re.compile(r"0{3,}|9{5,}|-1|-9+")
_NUMBERED_NEARBY = 100

_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+))?(?P<e>[eE])\+(?P<power>\d{1,3})")
_DIGITS_KEPT = 15
_DIGITS_SHOWN = 11
# Written out again in full, a rounded number keeps the 6 digits that were shown, or the 15 that were stored.
_PADDED = ((_DIGITS_SHOWN, re.compile(r"[1-9]\d{5}0+")), (_DIGITS_KEPT, re.compile(r"[1-9]\d{14}0+")))
_PADDED_ROWS = 3

_MONTH = (
    "(?i:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|mrz|mär|mai|okt|dez|janv|févr|mars|avr|juin|juil|août|déc"
    "|ene|abr|ago|dic|fev|set|out|gen|mag|giu|lug|ott|mrt|mei)(?<![A-Z])"
)
_DAY = r"(0?[1-9]|[12]\d|3[01])"
_CONVERTED_DATE = re.compile(
    rf"{_DAY}(-|/|\. ?){_MONTH}\.?([- /]\d\d(\d\d)?)?|{_MONTH}\.?[- /]\d\d|\d{{4}}-\d\d-\d\d 00:00:00"
    r"|\d{1,2}月\d{1,2}日|\d{4}年\d{1,2}月(\d{1,2}日)?"
)
_WHOLE_DATE = re.compile(rf"{_DAY}[-/.]{_DAY}[-/.](19|20)\d\d|(19|20)\d\d[-/.](0?[1-9]|1[0-2])[-/.]{_DAY}")


def is_placeholder(patient_id: str) -> bool:
    """Whether an id stands for no one in particular, as ANONYMOUS and 000000 do. ANON017 and 0 are someone."""
    if is_missing(patient_id) or _FILLER_NUMBER.fullmatch(patient_id.strip()):
        return True
    return _PLACEHOLDER.fullmatch(re.sub(r"[\s_.^()<>\[\]-]", "", patient_id.casefold())) is not None


def placeholders(ids: Collection[str]) -> set[str]:
    """The placeholders among a column's distinct ids. 0000 is none where 0001 or the like follows it."""

    def is_in_a_series(filler: str) -> bool:
        if not filler.isdecimal() or len(filler) > _DIGITS_KEPT:
            return False
        alike = (name for name in ids if len(name) == len(filler) and name.isdecimal())
        return any(0 < abs(int(name) - int(filler)) <= _NUMBERED_NEARBY for name in alike)

    return {name for name in ids if name and is_placeholder(name) and not is_in_a_series(name)}


def _lost_digits(name: str) -> bool:
    if not (number := _SCIENTIFIC.fullmatch(name)):
        return False
    power = int(number["power"])
    if number["e"] == "e" and power < _DIGITS_SHOWN:
        return False  # R writes 100000 as 1e+05, and loses nothing.
    return power >= _DIGITS_KEPT or len(number["decimals"] or "") < power


def _rounded(uses: Counter[str]) -> set[str]:
    found = {name for name in uses if "+" in name and _lost_digits(name)}
    for digits, padded in _PADDED:
        long = [name for name in uses if len(name) > digits and name.isdecimal()]
        if all(map(padded.fullmatch, long)) and sum(uses[name] for name in long) >= _PADDED_ROWS:
            found.update(long)
    return found


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", name)))


def _dates(ids: Collection[str], may_be_days: bool) -> set[str]:
    """An id only looks like a date if another has its shape and is none, as with 2024-01-15 and 2024-01-57."""
    found = {name for name in ids if _CONVERTED_DATE.fullmatch(name)}
    if not may_be_days:
        found |= {name for name in ids if _WHOLE_DATE.fullmatch(name)}
    if not found:
        return found
    own_shapes = {_shape(name) for name in ids if name not in found}
    return {name for name in found if _shape(name) not in own_shapes}


def damaged(ids: Iterable[str], may_be_days: bool) -> dict[str, str]:
    """What a spreadsheet did to each id that it changed. `may_be_days` lets a date written in full be an id."""
    uses = Counter(ids)
    as_dates = dict.fromkeys(_dates(uses, may_be_days), "turned into a date")
    return as_dates | dict.fromkeys(_rounded(uses), "rounded as a number")
