"""One look for every figure, in Okabe and Ito's colours, which colour-blind readers can tell apart."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREEN, PINK, YELLOW, SKY, GREY = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#7a8796",
)
SERIES = (BLUE, ORANGE, GREEN, PINK, YELLOW, SKY)
DASHES = ("-", "--", "-.", ":")
TIER_COLOURS = {"rule_out": BLUE, "review": GREY, "rule_in": ORANGE}

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "svg.hashsalt": "demur",
    # A class called "$5 to $10" is text, not a formula.
    "text.parse_math": False,
    "text.usetex": False,
}
_CURVE_POINTS = 600


def panels(count: int, height: float = 3.4, width: float | None = None) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width or min(4.6 * count + 1, 9.6), height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def thinned(*series: Any) -> list[Any]:
    """At most a few hundred evenly spaced points of a long curve, with both its ends."""
    kept = np.unique(np.linspace(0, len(series[0]) - 1, _CURVE_POINTS).round().astype(int))
    return [np.asarray(values)[kept] for values in series]
