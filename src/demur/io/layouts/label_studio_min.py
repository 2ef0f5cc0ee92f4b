"""Label Studio's JSON-MIN export, which flattens each annotation, put back into the form of its full export."""

from pathlib import Path

from demur.io.layouts.documents import Fields, as_fields, as_list, records, text
from demur.io.layouts.label_studio import image_fields

_BOOKKEEPING = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")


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
