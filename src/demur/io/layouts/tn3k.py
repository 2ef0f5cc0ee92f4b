"""TN3K's layout: `SPLIT-image/`, `SPLIT-mask/` and `label4SPLIT.csv`, which has no header."""

import re
from pathlib import Path

from demur.errors import InputError
from demur.io.listing import Listing
from demur.io.rows import ReadOptions, Row
from demur.io.tables.cells import read_text
from demur.io.walking import files_under, is_image


def tn3k_splits(root: Path) -> list[str]:
    names = (folder.name.removesuffix("-image") for folder in sorted(root.glob("*-image")))
    return [name for name in names if (root / f"{name}-mask").is_dir()]


def _labels(path: Path, encoding: str) -> dict[str, str]:
    labels: dict[str, str] = {}
    for number, line in enumerate(read_text(path, encoding) if path.exists() else (), 1):
        cells = [cell for cell in (cell.strip().strip('"') for cell in re.split(r"[,;\t]", line)) if cell]
        if cells and (len(cells) != 2 or labels.setdefault(cells[0], cells[1]) != cells[1]):
            raise InputError(f"{path.name}, row {number}: each file name needs one label, as in 0000.jpg,1.")
    return labels


def read_tn3k(root: Path, options: ReadOptions) -> Listing:
    listing = Listing("TN3K", [])
    for split in tn3k_splits(root):
        table = root / f"label4{split}.csv"
        labels = _labels(table, options.encoding)
        listing.annotations |= {table} if table.exists() else set()
        masks = {path.stem: path for path in files_under(root / f"{split}-mask")}
        names = {path.name for path in files_under(root / f"{split}-image") if is_image(path)}
        for name in sorted(names | labels.keys()):
            image, mask = f"{split}-image/{name}", masks.get(Path(name).stem, root / f"{split}-mask" / name)
            listing.rows.append(Row(image, root / image, label=labels.get(name, ""), split=split, mask=mask))
    return listing
