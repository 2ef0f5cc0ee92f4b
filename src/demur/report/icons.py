"""A thousand patients as a grid of marks."""

from itertools import accumulate, pairwise

from demur.findings.thousand import Thousand

_COLUMNS = 50


def icon_array(found: Thousand) -> dict[str, str]:
    """An SVG path for each kind of patient, on a grid of 50 by 20 units. Positives are squares, and negatives dots."""
    counts = {
        f"{side} {tier}": count
        for tier in ("rule_out", "review", "rule_in")
        for side, count in (("positive", getattr(found.positive, tier)), ("negative", getattr(found.negative, tier)))
    }
    paths = {}
    for kind, (start, end) in zip(counts, pairwise(accumulate(counts.values(), initial=0)), strict=True):
        places = (divmod(patient, _COLUMNS) for patient in range(start, end))
        paths[kind] = "".join(f"M{column}.5 {row}.5h.001" for row, column in places)
    return paths
