"""Read settings from TOML files and overrides, with errors that name the key."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from demur.data.recipe import Recipe
from demur.errors import InputError, option
from demur.files import PathLike

Model = TypeVar("Model", bound=BaseModel)
Overrides = Mapping[str, Any] | Sequence[str] | None
"""Dotted keys with their values, or `key=value` texts as the command line takes them."""

_BUILT_IN = Path(str(files("demur.data") / "recipes"))
_TEXT_KEYS = ("name", "weights", "test_split", "data_root", "wording")


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def nearest(word: str, known: Sequence[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    by_last_part = [name for name in known if name.rpartition(".")[2] == word.rpartition(".")[2]]
    close = difflib.get_close_matches(word, by_last_part, 1, 0) or difflib.get_close_matches(word, known, 1, 0.5)
    return f"Did you mean {close[0]}?" if close else f"Known: {', '.join(name for name in known if '.' not in name)}."


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path.name} is not valid TOML: {error}. Text needs straight quotes ('single' for a Windows "
            "path), numbers a decimal point, and true and false small letters."
        ) from None


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for name, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_tables else value
    return result


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name:
        raise InputError(f"{option('overrides')} takes key=value, not {text!r}.")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value
    return name, value if name.partition(".")[0] in _TEXT_KEYS and not isinstance(parsed, str) else parsed


def as_tables(overrides: Overrides) -> dict[str, Any]:
    """`{"a.b": 1}` or `["a.b=1"]` as `{"a": {"b": 1}}`."""
    texts = [overrides] if isinstance(overrides, str) else overrides or ()
    tables: dict[str, Any] = {}
    for name, value in texts.items() if isinstance(texts, Mapping) else map(_parse_setting, texts):
        value = str(value) if isinstance(value, Path) else value
        for part in reversed(name.split(".")):
            value = {part: value}
        tables = merged(tables, value)
    return tables


def _keys(model: type[BaseModel]) -> list[str]:
    found = []
    for name, field in model.model_fields.items():
        found.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                found.extend(f"{name}.{inner}" for inner in _keys(kind))
    return found


def validated(model: type[Model], values: Mapping[str, Any], source: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        name = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            unknown = error["input"]
            while isinstance(unknown, dict) and unknown:
                inner, unknown = next(iter(unknown.items()))
                name += f".{inner}"
            raise InputError(f"{source}: unknown key {name}. {nearest(name, _keys(model))}") from None
        found = "" if isinstance(error["input"], dict) else f" is {error['input']!r}"
        message = error["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {f'{name}{found}: ' if name else ''}{message}.") from None


def _recipe_tables(recipe: str, folder: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = _BUILT_IN / f"{recipe}.toml" if recipe in built_in_recipes() else (folder / recipe).resolve()
    if not path.is_file():
        raise InputError(f"There is no recipe or recipe file {recipe}. {nearest(recipe, built_in_recipes())}")
    if path in seen:
        raise InputError(f"The recipe {path.name} extends itself.")
    tables = read_toml(path)
    if not tables and path.parent != _BUILT_IN:
        raise InputError(f"The recipe {path.name} is empty.")
    if isinstance(weights := tables.get("weights"), str) and weights not in ("", "random"):
        tables["weights"] = str(path.parent / Path(weights).expanduser())
    parent = tables.pop("extends", None)
    inherited = {} if parent is None else _recipe_tables(str(parent), path.parent, (*seen, path))
    return merged(inherited, {"name": path.stem} | tables)


def load_recipe(recipe: PathLike = "fast", overrides: Overrides = None, folder: Path = Path()) -> Recipe:
    """A built-in recipe by name or a TOML file, then `overrides`."""
    tables = merged(_recipe_tables(str(recipe), folder), as_tables(overrides))
    return validated(Recipe, tables, f"Recipe {Path(recipe).name}")
