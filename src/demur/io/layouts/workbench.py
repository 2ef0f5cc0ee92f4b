"""The columns that the workbench adds to a manifest."""

from collections.abc import Sequence

from demur.files import file_digest
from demur.io.account import amount
from demur.io.rows import Row

CHECKSUM, READER, TIME, BLIND = "image_sha256", "labelled_by", "labelled_at", "labelled_blind"


def check_images(rows: Sequence[Row]) -> None:
    """Scanners reuse names, so a label must not pass to another file that is called the same."""
    for row in rows:
        wanted = row.extra.pop(CHECKSUM, "").casefold()
        if wanted and not row.fault and row.path.is_file() and file_digest(row.path) != wanted:
            row.fault = (
                f"{row.image} is not the file that this row was labelled on: its SHA-256 differs from {CHECKSUM}. "
                "Give the row the right path, or empty that cell if the file was only converted."
            )


def blinding_notes(rows: Sequence[Row]) -> list[str]:
    if not (seen := sum(bool(row.label) and row.extra.get(BLIND) == "no" for row in rows)):
        return []
    return [
        f"{amount(seen, 'label')} came from a reader who could see the model's answer ({BLIND} is no). If it swayed "
        "them, the results are too good and no bound holds."
    ]
