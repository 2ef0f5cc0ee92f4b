"""A benchmark suite: one training cohort, the methods, and the shifted cohorts."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from demur.data.base import Positive, Share, Strict
from demur.data.recipe import Natural, Recipe
from demur.data.settings import Overrides, as_tables, load_recipe, merged, nearest, read_toml, validated
from demur.errors import InputError

INTERNAL = "internal"
FEW_SHOT = "few_shot"
MEAN_COLOUR = "mean_colour"
_METHODS: dict[str, dict[str, Any]] = {
    "baseline": {"extends": "lung-baseline"},
    "mc_dropout": {"extends": "lung-mc-dropout"},
    "ensemble": {"extends": "lung-ensemble"},
    FEW_SHOT: {"extends": "lung-baseline", "backbone": "resnet10t.c3_in1k"},
    "histology": {"extends": "histology"},
    MEAN_COLOUR: {"extends": "histology"},
}


class Source(Strict):
    """A cohort. `classes` keeps only those named, and `columns` maps roles to headers as `--column` does."""

    cohort: str
    positive: list[str] = Field(default_factory=list)
    classes: list[str] = Field(default_factory=list)
    split: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    encoding: str = "utf-8"
    mpp: Positive | None = None
    image_dir: str = ""
    mask_dir: str = ""
    class_level: Natural | None = None

    @field_validator("positive", "classes", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [str(name) for name in (value if isinstance(value, list) else [value])]


class Shift(Source):
    name: str
    kind: Literal["in-distribution", "out-of-distribution"]


class Suite(Strict):
    """`validation` and `test` default to the lung paper's 524 and 159 of 3,005 images."""

    data_root: str = "."
    seed: Natural = 42
    validation: Share = 524 / 3005
    test: Share = 159 / 3005
    methods: list[str] = Field(default=list(_METHODS), min_length=1)
    train: Source
    shifts: list[Shift] = Field(min_length=1)
    settings: dict[str, Any] = Field(default_factory=dict)
    recipes: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [INTERNAL, *(shift.name for shift in self.shifts)]
        if len(set(names)) < len(names):
            raise ValueError(f"each shift needs a name of its own, other than {INTERNAL}")
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on")
        return self


def _recipes(suite: Suite, folder: Path) -> dict[str, Recipe]:
    known = [*_METHODS, *(name for name, own in suite.recipes.items() if "extends" in own)]
    if unknown := [name for name in (*suite.methods, *suite.recipes) if name not in known]:
        raise InputError(
            f"Unknown method {unknown[0]!r}. {nearest(unknown[0], known)} A new one needs extends under [recipes.NAME]."
        )
    recipes = {}
    for name in suite.methods:
        tables = merged(merged(_METHODS.get(name, {}), suite.settings), suite.recipes.get(name, {}))
        parent = tables.pop("extends")
        recipes[name] = load_recipe(parent, tables | {"seed": suite.seed, "protocol": "holdout"}, folder)
    return recipes


def load_suite(path: Path, overrides: Overrides) -> tuple[Suite, dict[str, Recipe]]:
    """The suite and each method's recipe. A `data_root` in the file is relative to the file."""
    tables = read_toml(path)
    tables["data_root"] = str(path.parent / str(tables.get("data_root", ".")))
    changes = as_tables(overrides)
    if isinstance(changes.get("methods"), str):
        changes["methods"] = [name.strip() for name in changes["methods"].split(",")]
    suite = validated(Suite, merged(tables, changes), f"Suite {path.name}")
    return suite, _recipes(suite, path.parent)
