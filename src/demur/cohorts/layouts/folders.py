"""Plain folders of images, and folders of class folders."""

from pathlib import Path

from demur.cohorts import tables
from demur.cohorts.rows import Row
from demur.cohorts.walking import is_image, is_split_name
from demur.progress import Notices


def read_folders(root: Path, files: list[Path], notices: Notices) -> list[Row]:
    """Each image's class is its top folder, or the next one where the top folders are splits."""
    images = [path for path in files if is_image(path)]
    if others := sorted(set(files) - set(images)):
        notices.add(f"{len(others)} files in {root.name} are not images and were not read, such as {others[0].name}.")
        listings = [path.name for path in others if path.suffix.lower() in (*tables.SUFFIXES, ".json")]
        if listings:
            notices.add(f"If {listings[0]} lists the labels, boxes or patients, give that file and not its folder.")
    relative = [path.relative_to(root) for path in images]
    by_split = all(is_split_name(path.parts[0]) for path in relative)
    rows = []
    for path in relative:
        folders = [*([] if by_split else [""]), *path.parts[:-1], ""]
        rows.append(Row(path.as_posix(), root / path, split=folders[0], label=folders[1]))
    return rows
