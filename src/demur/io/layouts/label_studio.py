"""Label Studio's JSON and JSON-MIN exports: a task for each image, with regions in percent of its size."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from demur.data.boxes import Box, Size
from demur.data.cohort import SetAside
from demur.errors import InputError
from demur.io.formats import IMAGE_SUFFIXES
from demur.io.images.decoding import image_size
from demur.io.layouts.documents import (
    Fields,
    as_fields,
    as_list,
    is_true,
    number,
    numbers,
    records,
    single_values,
    stated_size,
    text,
    ticked,
)
from demur.io.layouts.shapes import NO_AREA, annotations_agree, box_of_brush, box_round, ellipse_box, pairs, turned_box
from demur.io.locating import find_images, is_file, name_image_dir, split_named_by
from demur.io.rows import Listing, ReadOptions, Row

_UPLOAD = re.compile(r"(?:^|/)data/upload/(?:\d+/)?([^/]+)$")
_HASH = re.compile(r"^[0-9a-f]{8}-")
_SAME_REGION = 0.5
_GEOMETRY = ("x", "points", "rle", "vertices", "imageDataURL")

_BOOKKEEPING = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")


def _address(value: object) -> str:
    """The path in an image's address. It starts with a slash where its front is another machine's."""
    address = text(value).replace("\\", "/")
    if local := re.search(r"/local-files/?\?d=([^&]*)", address):
        return "/" + unquote(local[1]).replace("\\", "/").lstrip("/")
    if upload := _UPLOAD.search(address):
        return unquote(upload[1])
    if remote := re.match(r"\w+://[^/]*(/[^?#]*)", address):
        return unquote(remote[1])
    return address


def image_fields(data: Fields) -> list[str]:
    return [name for name, value in data.items() if _address(value).lower().endswith(IMAGE_SUFFIXES)]


def is_label_studio(document: object) -> bool:
    """A list of tasks, or one task, as cloud storage holds them."""
    task = as_fields(document[0] if isinstance(document, list) and document else document)
    return isinstance(task.get("data"), dict) and any(name in task for name in ("annotations", "completions"))


def _image_field(data: Fields, where: str) -> str:
    found = image_fields(data)
    if "image" in data and (not found or "image" in found):
        return "image"
    if len(found) != 1:
        raise InputError(f"{where} names {len(found)} images in its data. Export a project with one image to a task.")
    return found[0]


def _locate(names: list[str], path: Path, options: ReadOptions, notes: list[str]) -> list[Path]:
    """An upload gains eight hex digits. They are dropped only where no two uploads then share a name."""
    located = find_images(names, path, "", options, notes)
    if any(map(is_file, located)):
        return located
    uses = Counter(_HASH.sub("", name) for name in set(names))
    plain = [_HASH.sub("", name) if uses[_HASH.sub("", name)] == 1 else name for name in names]
    if plain == names:
        return located
    notes.append("Images were looked for without the prefix that Label Studio gives an upload.")
    return find_images(plain, path, "", options, notes)


def _box(value: Fields, size: Size, where: str) -> Box:
    def pixels(*names: str) -> list[float]:
        """The names are of lengths across and down, in turn."""
        percents = (number(value.get(name), f"{where}: {name}") for name in names)
        return [round(percent * size[at % 2] / 100, 6) for at, percent in enumerate(percents)]

    degrees = number(value.get("rotation") or 0, f"{where}: rotation")
    if "rle" in value:
        return box_of_brush(as_list(value["rle"]), size, where)
    if "points" in value:
        flat = numbers((own for point in as_list(value["points"]) for own in as_list(point)), f"{where}: a point")
        points = [(round(x * size[0] / 100, 6), round(y * size[1] / 100, 6)) for x, y in pairs(flat, where)]
        return box_round(points, where)
    if "radiusX" in value:
        # An ellipse's x and y are its centre, whereas a rectangle's are the corner that it turns about.
        x, y, across, down = pixels("x", "y", "radiusX", "radiusY")
        return ellipse_box((x, y), (across, down), degrees, where)
    if "x" in value:
        x, y, width, height = pixels("x", "y", "width", "height")
        return turned_box(Box(x, y, x + width, y + height), degrees, where, pivot=(x, y))
    raise InputError(f"{where} is not a shape that demur reads. Draw a rectangle, ellipse, polygon or brush mask.")


def _answer(value: Fields) -> str:
    """What a result says other than a region's own label. A taxonomy's answer is the end of each path."""
    paths = (as_list(own) for own in as_list(value.get("taxonomy")))
    given = [*as_list(value.get("choices")), *as_list(value.get("text")), *(own[-1] for own in paths if own)]
    return ticked(map(text, [*given, value.get("number"), value.get("rating")]))


def _answers(results: Sequence[Fields]) -> dict[str, str]:
    answers = ((text(result.get("from_name")), _answer(as_fields(result.get("value")))) for result in results)
    return {name: answer for name, answer in answers if answer}


def _is_drawn(result: Fields) -> bool:
    return any(key in as_fields(result.get("value")) for key in _GEOMETRY)


def _region(results: Sequence[Fields], whole: Row, where: str) -> Row:
    """The results that share a region's id give its shape, its labels and its own choices."""
    labels = {}
    for result in results:
        own = (names for key, names in as_fields(result.get("value")).items() if key.endswith("labels"))
        if label := ticked(text(name) for names in own for name in as_list(names)):
            labels[text(result.get("from_name"))] = label
    further = dict(list(labels.items())[1:])
    row = replace(whole, label=next(iter(labels.values()), ""), extra=whole.extra | further | _answers(results))
    drawn = next(filter(_is_drawn, results))
    with row.keeping_fault():
        if number(drawn.get("image_rotation") or 0, f"{where}: image_rotation") % 360:
            raise InputError(f"{where} was saved with the image turned. Turn it back, and save the task again.")
        if " + " in row.label:
            raise InputError(f"{where} has several labels: {row.label}. Keep one.")
        row.stated_size = stated_size(drawn.get("original_width"), drawn.get("original_height"), where)
        if not row.stated_size and not is_file(row.path):
            raise InputError(f"{where}: its image {row.image} was not found. {name_image_dir()}")
        row.box = _box(drawn["value"], row.stated_size or image_size(row.path), where)
    return row


def _is_keypoint(result: Fields) -> bool:
    value = as_fields(result.get("value"))
    return "x" in value and "keypoint" in text(result.get("type")) + "".join(value)


def _annotation_rows(annotation: Fields, whole: Row, where: str, listing: Listing) -> list[Row]:
    by_region = defaultdict(list)
    for count, result in enumerate(records(annotation.get("result"), f"{where}: 'result'")):
        by_region[text(result.get("id")) or f"#{count}"].append(result)
    regions = [own for own in by_region.values() if any(map(_is_drawn, own))]
    of_image = _answers([result for own in by_region.values() if not any(map(_is_drawn, own)) for result in own])
    listing.image_classes.update(of_image)
    whole, rows = replace(whole, extra=whole.extra | of_image), []
    for count, results in enumerate(regions, 1):
        if any(map(_is_keypoint, results)):
            listing.set_aside.append(SetAside(f"{where}, region {count}", NO_AREA))
        else:
            rows.append(_region(results, whole, f"{where}, region {count}"))
    return rows or [whole]


def _task_rows(task: Fields, whole: Row, where: str, listing: Listing) -> list[Row]:
    """Annotations marked as ground truth outrank the others. Those that are left must agree."""
    listing.set_aside += [SetAside(where, "a model's prediction") for _ in as_list(task.get("predictions"))]
    given = records(task.get("annotations", task.get("completions")), f"{where}: 'annotations'")
    done = [own for own in given if not (is_true(own.get("was_cancelled")) or is_true(own.get("skipped")))]
    listing.set_aside += [SetAside(where, "a cancelled annotation")] * (len(given) - len(done))
    used = [own for own in done if is_true(own.get("ground_truth"))] or done
    listing.set_aside += [SetAside(where, "an annotation beside the ground truth")] * (len(done) - len(used))
    if not used:
        return [whole]
    first, *others = (_annotation_rows(own, whole, where, listing) for own in used)
    if faulty := [row for rows in (first, *others) for row in rows if row.fault and others]:
        return [replace(whole, fault=faulty[0].fault)]
    if not all(annotations_agree(first, other, _SAME_REGION) for other in others):
        fault = f"{where}: its {len(used)} annotators disagree. Keep one annotation, or mark one as ground truth."
        return [replace(whole, fault=fault)]
    listing.set_aside += [SetAside(where, "a later annotation that agrees with the first")] * len(others)
    return first


def read_label_studio(document: object, path: Path, options: ReadOptions) -> Listing:
    listing = Listing("Label Studio", [], annotations={path})
    tasks = records([document] if isinstance(document, dict) else document, path.name)
    places = [f"{path.name}, task {text(task.get('id')) or count}" for count, task in enumerate(tasks, 1)]
    data = [as_fields(task.get("data")) for task in tasks]
    fields = [_image_field(own, where) for own, where in zip(data, places, strict=True)]
    names = [_address(own[field]) for own, field in zip(data, fields, strict=True)]
    located, split = _locate(names, path, options, listing.notes), split_named_by(path)
    for task, where, own, field, name, found in zip(tasks, places, data, fields, names, located, strict=True):
        shown = found.name if _HASH.match(name) else PurePosixPath(name.lstrip("/")).as_posix()
        whole = Row(shown, found, split=split, extra=single_values(own, [field]))
        listing.rows += _task_rows(task, whole, where, listing)
    return listing


def _is_region(value: object) -> bool:
    return any(key in as_fields(value) for key in ("original_width", "x", "points", "rle"))


def is_json_min(document: object) -> bool:
    def is_annotated(entry: Fields) -> bool:
        sizes = ("original_width" in as_fields(own) for value in entry.values() for own in as_list(value))
        return "annotation_id" in entry or ("annotator" in entry and "id" in entry) or any(sizes)

    return any(is_annotated(entry) and image_fields(entry) for entry in map(as_fields, as_list(document)))


def _results(entry: Fields, per_region: set[str]) -> list[Fields]:
    """JSON-MIN has no region ids. Choices go to regions in order, and only where there is one for each."""
    results: list[Fields] = []
    outlines: dict[str, int] = {}
    for name, value in entry.items():
        for region in filter(_is_region, as_list(value)):
            place = repr([region.get(key) for key in ("x", "y", "width", "height", "radiusX", "points", "rle")])
            identity = outlines.setdefault(place, len(outlines))
            results.append({**region, "id": identity, "from_name": name, "value": region})
    for name, value in entry.items():
        answers = value if isinstance(value, list) else [value]
        if name in _BOOKKEEPING or name in image_fields({name: value}) or any(map(_is_region, answers)):
            continue
        values = [own if isinstance(own, dict) else {"choices": [own]} for own in answers]
        if name in per_region and len(values) == len(outlines):
            results += [{"id": at, "from_name": name, "value": own} for at, own in enumerate(values)]
        elif len(values) == 1 and (name not in per_region or not outlines):
            results.append({"from_name": name, "value": values[0]})
    return results


def as_tasks(document: object, path: Path) -> list[Fields]:
    """Entries that share a task's id are its annotators' work."""
    entries = records(document, path.name)
    per_region = {name for entry in entries for name, value in entry.items() if len(as_list(value)) > 1}
    tasks: dict[tuple[str, ...], Fields] = {}
    for count, entry in enumerate(entries):
        data = {name: entry[name] for name in image_fields(entry)}
        identity = (text(entry.get("id")) or f"#{count}", *map(text, data.values()))
        task = tasks.setdefault(identity, {"id": entry.get("id"), "data": data, "annotations": []})
        task["annotations"].append({"result": _results(entry, per_region)})
    return list(tasks.values())
