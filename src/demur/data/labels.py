"""Class names: one spelling for each, and which of them are positive."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from demur.errors import InputError, on_command_line, option

_SAME = {"benign": "0", "malignant": "1"}
_CODE = re.compile(r"-?\d+|true|false")
_MAY_MEAN_MISSING = re.compile(
    r"-[89]+|9{2,}|8{3,}|none|nil|unknown|unk|missing|undefined|unlabell?ed|pending|tbd|n\.?d|n/d"
    r"|await.*|.+\?|indeterminate|inconclusive"
    r"|not (available|known|done|applicable|recorded)|no data|unbekannt|inconnu|desconocido|未知|不详|不明"
)

_WORDS = {
    *("", "na", "n/a", "n.a.", "n.a", "nan", "-nan", "nat", "null", "\\n", "<na>", "na_character_", "na_real_"),
    *("(null)", "<null>", "[null]", "(blank)", "(missing)", "<missing>", "<undefined>"),
}
# Stata's and SAS's `.`, `.a` to `.z` and `._`, then marks that people type in an empty cell.
_MARKS = re.compile(r"\.[a-z_]|[-.?/\u2010-\u2015\u2026\u2212\uff0d\uff1f]+")
_SPREADSHEET_ERROR = re.compile(
    r"""
      \#[¡¿]?[^\W\d][\w/ .]{0,30}[!?]    # In any language: #REF!, #DIV/0!, #NAME?, #¡VALOR!, and SPSS's #NULL!
    | \#[^\W\d]/[^\W\d](\ n/a)?          # #N/A, #N/B, #N/D, #I/T
    | \#(na|nv|yok|brak|hiányzik|není_k_dispozici|nedostupný|getting_data|error)
    | \#{3,}                             # A column too narrow for its number
    | (err|fehler):\ ?[57]\d\d           # LibreOffice
    | -?1\.\#(ind|qnan)0*                # Windows' C library
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _plain(label: str) -> str:
    label = " ".join(unicodedata.normalize("NFC", label).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def class_key(label: str) -> str:
    """What two spellings of one class have in common. Benign is 0 and malignant is 1."""
    folded = _plain(unicodedata.normalize("NFKC", label)).casefold().removesuffix(".")
    return _SAME.get(folded, folded)


def spelt_as(classes: Iterable[str], label: str) -> str:
    """The label as one of these classes spells it, if it is one of them."""
    return next((name for name in classes if class_key(name) == class_key(label)), label)


def is_spreadsheet_error(cell: str) -> bool:
    return _SPREADSHEET_ERROR.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell is missing in any column. "None" is not, since it can be a class or a subgroup."""
    folded = cell.strip().casefold()
    return folded in _WORDS or _MARKS.fullmatch(folded) is not None or is_spreadsheet_error(folded)


def unify(labels: Sequence[str], label_map: Mapping[str, str] | None = None) -> list[str]:
    """Rename by `label_map`, then give each class its commonest spelling. A class renamed to NA is missing."""
    renames = {class_key(old): "" if is_missing(new) else new for old, new in (label_map or {}).items()}
    counts = Counter(labels)
    renamed = {label: _plain(renames.get(class_key(label), label)) for label in counts}
    spelling: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.isdigit(), label)):
        name = renamed[label]
        spelling.setdefault(class_key(name), name.lower() if name.lower() in _SAME else name)
    final = {label: spelling[class_key(name)] for label, name in renamed.items()}
    return [final[label] for label in labels]


def missing_labels(labels: Iterable[str]) -> set[str]:
    """Those of a column's cells that are no class.

    Beside `+`, a dash is a class. Python's `None` is missing beside numbers, true and false, or benign and
    malignant; beside other names, such as Mild and Severe, it is a class.
    """
    cells = set(labels)
    missing = {cell for cell in cells if is_missing(cell)}
    if "+" in cells:
        missing -= {"-", "\u2212", "–"}
    if all(_CODE.fullmatch(class_key(cell)) for cell in cells - missing - {"None"}):
        missing |= cells & {"None"}
    return missing


def class_names(labels: Iterable[str]) -> list[str]:
    return sorted(set(labels) - {""}, key=class_key)


def may_mean_missing(labels: Iterable[str]) -> list[str]:
    """The classes, such as -99 and "unknown", that only the user can tell from a missing label."""
    classes = class_names(labels)
    keys = {class_key(name) for name in classes}
    odd_one_out = keys - {"0", "1"} if keys in ({"0", "1", "-1"}, {"0", "1", "9"}) else set()
    return [name for name in classes if class_key(name) in odd_one_out or _MAY_MEAN_MISSING.fullmatch(class_key(name))]


def doubtful_labels(labels: Iterable[str], settled: Iterable[str]) -> list[str]:
    """A question for each label that may mean missing, unless it is among those that the user has `settled`."""
    known = set(map(class_key, settled))
    names = (name for name in may_mean_missing(labels) if class_key(name) not in known)
    return [
        f"The label {name} may mean that there is none. If so, add {option('label_map', {name: 'NA'})}; if it is a "
        f"class, add {option('label_map', {name: name})}."
        for name in (shlex.quote(own) if on_command_line.is_set() else own for own in names)
    ]


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def positive_classes(classes: Sequence[str], named: Sequence[str]) -> list[str]:
    """The positive ones among `classes`: those `named`, else 1 or malignant. Nothing else is guessed."""
    keys = {class_key(name) for name in classes}
    wanted = {class_key(name) for name in named}
    if unknown := [name for name in named if class_key(name) not in keys]:
        raise InputError(f"{option('positive', unknown[0])} is not one of the classes: {listed(classes)}.")
    if not wanted and not keys <= {"0", "1"}:
        how = option("positive", "NAME")
        raise InputError(f"Which class is positive? The classes are {listed(classes)}. Name it with {how}.")
    return [name for name in classes if class_key(name) in (wanted or {"1"})]


def outcomes(classes: Sequence[str], model_classes: Sequence[str], positive: Sequence[str]) -> dict[str, bool]:
    """Whether each of `classes` that a model knows is positive. Those it does not know are left out."""
    known = {class_key(name): name in positive for name in model_classes}
    return {name: known[class_key(name)] for name in classes if class_key(name) in known}


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}{'es' if noun.endswith('x') else 's'}"
