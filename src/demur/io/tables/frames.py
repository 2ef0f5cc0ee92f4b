"""A pandas DataFrame as the rows of text that a saved table would give."""

from typing import Any

import numpy as np
import pandas as pd

from demur.errors import InputError
from demur.io.tables.cells import NumberedRow, number_text

FRAME_NAME = "The DataFrame"


def _text(value: Any) -> str:
    """Numbers keep every digit. True and False are 1 and 0, as a comparison gives labels."""
    if not pd.api.types.is_scalar(value) and not hasattr(value, "__fspath__"):
        raise InputError(
            f"{FRAME_NAME} has a cell of type {type(value).__name__}. Cells are text, numbers or paths; "
            "give arrays and PIL images to Model.predict themselves."
        )
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return number_text(float(value))
    return str(value)


def frame_rows(frame: pd.DataFrame) -> list[NumberedRow]:
    """The header as row -1, then each row under its position, as `iloc` counts. A named index counts as columns."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    rows = ([_text(cell) for cell in row] for row in frame.itertuples(index=False, name=None))
    return [(-1, [str(name) for name in frame.columns]), *enumerate(rows)]
