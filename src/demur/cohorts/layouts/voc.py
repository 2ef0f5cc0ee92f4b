"""Pascal VOC: an XML file for each image, in `Annotations/` or beside it."""

from dataclasses import replace
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from demur.cohorts.cells import read_text
from demur.cohorts.rows import ReadOptions, Row
from demur.cohorts.walking import files_under, is_clutter, is_image, split_in
from demur.errors import InputError
from demur.images import limits
from demur.images.boxes import Box, checked_box


def voc_root(folder: Path) -> Path | None:
    """The folder that holds `Annotations` and `JPEGImages`. Downloads nest it once or twice."""
    for depth in ("", "*/", "*/*/"):
        found = [path.parent for path in folder.glob(f"{depth}JPEGImages") if (path.parent / "Annotations").is_dir()]
        found = sorted(root for root in found if not any(map(is_clutter, root.relative_to(folder).parts)))
        if len(found) > 1:
            raise InputError(f"{folder} holds several VOC folders, such as {found[0]} and {found[1]}. Give one.")
        if found:
            return found[0]
    return None


def _number(parent: Element, tag: str, name: str) -> float:
    text = (parent.findtext(tag) or "").strip()
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{name}: <{tag}> is {text!r}, not a plain number.") from None


def _parse(path: Path) -> Element:
    """The annotation, with its tags in lower case and without namespaces."""
    limits.check_file(path, limits.XML_BYTES)
    try:
        root: Element = ElementTree.parse(path).getroot()
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path.name} is not readable XML: {error}. Is it whole, and saved as UTF-8?") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{path.name} is not a VOC annotation: its root is <{root.tag}>.")
    return root


def _objects(annotation: Element, name: str, whole: Row) -> list[Row]:
    if annotation.findtext("size/width", "").strip() not in ("", "0"):
        width, height = (_number(annotation, f"size/{tag}", name) for tag in ("width", "height"))
        whole = replace(whole, stated_size=(round(width), round(height)) if width + height < 1e9 else None)
    rows = []
    for item in annotation.findall("object"):
        row = replace(whole, label=(item.findtext("name") or "").strip())
        try:
            xmin, ymin, xmax, ymax = (_number(item, f"bndbox/{edge}", name) for edge in Box._fields)
            checked_box(name, xmin, ymin, xmax, ymax)
            # VOC counts from 1 and includes both ends. Some tools write 0 for the first pixel all the same.
            row.box = Box(xmin - (xmin >= 1), ymin - (ymin >= 1), xmax, ymax)
        except InputError as error:
            row.fault = str(error)
        rows.append(row)
    return rows or [whole]


def read_annotations(root: Path, annotations: dict[Path, Path], images: dict[Path, Path]) -> list[Row]:
    """Both mappings are keyed on a path without its suffix. An image with no XML is an unlabelled row."""
    rows: list[Row] = []
    unclaimed = dict(images)

    def row_for(path: Path) -> Row:
        return Row(path.relative_to(root).as_posix(), path, split=split_in(path.relative_to(root)))

    for stem, path in annotations.items():
        match = stem
        try:
            annotation = _parse(path)
            if stem not in images:
                match = stem.parent / PureWindowsPath(annotation.findtext("filename", "").strip()).stem
            found = _objects(annotation, path.name, row_for(images.get(match, path.with_suffix(".jpg"))))
        except InputError as error:
            found = [replace(row_for(images.get(stem, path)), fault=str(error))]
        unclaimed.pop(match, None)
        rows.extend(found)
    return rows + [row_for(path) for path in unclaimed.values()]


def by_stem(folder: Path, files: list[Path]) -> dict[Path, Path]:
    found: dict[Path, Path] = {}
    for path in files:
        if (other := found.setdefault(path.relative_to(folder).with_suffix(""), path)) != path:
            raise InputError(f"{other.name} and {path.name} would share one annotation. Keep one of them.")
    return found


def xml_files(files: list[Path]) -> list[Path]:
    return [path for path in files if path.suffix.lower() == ".xml"]


def _split_lists(folder: Path, encoding: str) -> dict[str, list[Path]]:
    files = [path for path in files_under(folder) if path.suffix.lower() == ".txt"] if folder.is_dir() else []
    lines = {path.stem: (line.strip().replace("\\", "/") for line in read_text(path, encoding)) for path in files}
    return {name: [Path(line) for line in own if line] for name, own in lines.items()}


def read_voc(root: Path, options: ReadOptions) -> list[Row]:
    """`ImageSets/Main/NAME.txt` lists the split NAME. Lists may overlap, as `train` and `trainval` do."""
    notes, pictures = root / "Annotations", root / "JPEGImages"
    annotations = by_stem(notes, xml_files(files_under(notes)))
    images = by_stem(pictures, [path for path in files_under(pictures) if is_image(path)])
    lists = _split_lists(root / "ImageSets" / "Main", options.encoding)
    asked = [name for name in lists if name.casefold() == (options.split or "").casefold()]
    split_of: dict[Path, str] = {}
    for name in asked or sorted(lists, key=lambda name: (name.casefold() == "test", -len(lists[name]))):
        stems = (stem if stem in annotations else stem.with_suffix("") for stem in lists[name])
        split_of.update(dict.fromkeys(stems, name))
    rows = read_annotations(root, annotations, images)
    for row in rows:
        row.split = split_of.get(Path(*Path(row.image).parts[1:]).with_suffix(""), "")
    for stem in sorted(split_of.keys() - annotations.keys() - images.keys()):
        rows.append(Row(f"JPEGImages/{stem}.jpg", pictures / f"{stem}.jpg", split=split_of[stem]))
    return rows
