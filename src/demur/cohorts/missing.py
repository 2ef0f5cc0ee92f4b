"""Missing values, as statistics packages, databases and spreadsheets write them."""

import re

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


def is_spreadsheet_error(cell: str) -> bool:
    return _SPREADSHEET_ERROR.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell is missing in any column. "None" is not, since it can be a class or a subgroup."""
    folded = cell.strip().casefold()
    return folded in _WORDS or _MARKS.fullmatch(folded) is not None or is_spreadsheet_error(folded)
