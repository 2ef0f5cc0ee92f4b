"""JSON, XML and YAML files within their size limits, and the values in them, whatever their types turn out to be."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import yaml
from defusedxml import DefusedXmlException, ElementTree

from demur.data.boxes import Size
from demur.errors import InputError
from demur.io import limits
from demur.io.tables.cells import read_text

Fields = dict[str, Any]

YAML_BYTES = 2**20
EXPORT_BYTES = 100 * 2**20
"""For XML or text that covers a whole cohort."""
AND = " + "
_LARGEST_NUMBER = 1e9
_HEAD_BYTES = 4096


@contextmanager
def _reading(path: Path, limit: int) -> Iterator[None]:
    try:
        limits.check_file(path, limit)
        yield
    except OSError as error:
        raise InputError(f"{path.name} could not be read: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply to be an annotation file. Export it again.") from None


def head_of(path: Path) -> str:
    """Enough of a file's ASCII to tell its kind. Empty if it can't be read."""
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def load_text(path: Path, encoding: str, limit: int = EXPORT_BYTES) -> str:
    with _reading(path, limit):
        return read_text(path, encoding).content


def load_json(path: Path, encoding: str) -> Any:
    with _reading(path, limits.JSON_BYTES):
        try:
            return json.loads(read_text(path, encoding).content)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"{path.name} is not readable JSON at {place}. Is it whole? Export it again.") from None
        except ValueError:
            raise InputError(f"{path.name} holds a number of thousands of digits. Export it again.") from None


def load_yaml(path: Path, encoding: str) -> Any:
    """Every value stays text, so classes called no and yes stay so. An alias is shared, and never expanded."""
    with _reading(path, YAML_BYTES):
        try:
            return yaml.load(read_text(path, encoding).content, yaml.BaseLoader)
        except (yaml.YAMLError, ValueError, OverflowError):
            raise InputError(f"{path.name} is not readable YAML. Check its indents, brackets and quotes.") from None


def load_xml(path: Path, limit: int) -> Element:
    """The root, with every tag in lower case and without its namespace."""
    with _reading(path, limit):
        try:
            root: Element = ElementTree.parse(path).getroot()
        except DefusedXmlException:
            raise InputError(f"{path.name} is not readable XML: it declares entities. Remove its DOCTYPE.") from None
        except (ParseError, ValueError, LookupError) as error:
            raise InputError(f"{path.name} is not readable XML: {error}. Is it whole, and saved as UTF-8?") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def text(value: object) -> str:
    """A single value as text. Null, a list and an object give none."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if not isinstance(value, str | int | float):
        return ""
    return str(value).strip().encode(errors="replace").decode()


def ticked(names: Iterable[str]) -> str:
    """Several tags, flags or choices as one attribute's value."""
    return AND.join(sorted(set(names) - {""}))


def is_true(value: object) -> bool:
    return text(value).lower() in ("1", "1.0", "true", "yes")


def number(value: object, what: str) -> float:
    """`what` names the file and the field."""
    try:
        found = float(text(value))
    except ValueError:
        raise InputError(f"{what} is {text(value)[:40]!r}, not a plain number.") from None
    if not abs(found) < _LARGEST_NUMBER:
        raise InputError(f"{what} is {found:g}, which is no place or size in an image.")
    return found


def numbers(values: Iterable[object], what: str) -> list[float]:
    return [number(value, what) for value in values]


def stated_size(width: object, height: object, where: str) -> Size | None:
    """Tools write 0, or nothing, where they don't know it."""
    if text(width) in ("", "0"):
        return None
    return round(number(width, f"{where}: the image's width")), round(number(height, f"{where}: the image's height"))


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_fields(value: object) -> Fields:
    return value if isinstance(value, dict) else {}


def records(value: object, what: str) -> list[Fields]:
    """A list of objects, which may be null. Anything else is refused, since it could hide a case."""
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"{what} is not a list of objects. Export it again.")
    return value


def single_values(fields: Fields, without: Iterable[str] = ()) -> dict[str, str]:
    skipped = set(without)
    return {text(name): text(value) for name, value in fields.items() if name not in skipped and text(value)}
