"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from demur.errors import InputError


def _reading(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Reading the input", **details)


def _running(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Running", **details)


def _naming(**details: Any) -> Any:
    return Option(metavar="TEXT", rich_help_panel="Names", **details)


Texts = list[str] | None

Cohort = Annotated[Path, Argument(help="A manifest, a folder of images or classes, or a labelling tool's export.")]
Cohorts = Annotated[
    list[Path], Argument(help="A manifest, a folder or a labelling tool's export. Several are a site each.")
]
Model = Annotated[Path, Argument(help="A model folder, such as run/model.")]
OutFolder = Annotated[Path, Option(metavar="DIR", help="The folder for the results.")]
OutFile = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
Recipe = Annotated[
    str,
    Option(metavar="NAME|FILE", help="fast, breast, thyroid, thyroid-best, thyroid-paper, histology, or a TOML file."),
]
Set = Annotated[Texts, Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeatable.")]
Positive = Annotated[
    Texts, Option(metavar="NAME", help="A positive class. Repeatable. Not needed for 0/1 or benign/malignant.")
]
By = Annotated[Texts, Option(metavar="COLUMN", help="Also report each subgroup of this column. Repeatable.")]
Compare = Annotated[Texts, Option(metavar="COLUMN", help="Compare with the score in this column. Repeatable.")]
CompareFrom = Annotated[
    Texts, Option(metavar="GRADE", help="The reader in --compare acts from this grade, such as 4a.")
]
Keep = Annotated[Texts, Option(metavar="COLUMN", help="Copy this column, or all, into the predictions. Repeatable.")]
Site = Annotated[str | None, Option(metavar="COLUMN", help="The column that holds each case's hospital.")]
Force = Annotated[bool, Option("--force", help="Replace finished results.")]
NoImages = Annotated[bool, Option("--no-images", help="Keep patient pixels out of the report.")]

Name = Annotated[str | None, _naming(help="What reports and pages call the model.")]
Description = Annotated[str | None, _naming(help="A sentence on what the model is for.")]
CohortName = Annotated[Texts, _naming(help="What reports call the cohort. Once for each.")]
CohortDescription = Annotated[Texts, _naming(help="A sentence on the cohort. Once for each.")]

Split = Annotated[str | None, _reading(metavar="NAME", help="Keep only this split.")]
Column = Annotated[
    Texts,
    _reading(metavar="ROLE=NAME", help="Give a column of another name a role; ROLE=none takes it away. Repeatable."),
]
LabelMap = Annotated[Texts, _reading(metavar="OLD=NEW", help="Rename a class. Repeatable.")]
Encoding = Annotated[str, _reading(metavar="NAME", help="The encoding of text files.")]
Mpp = Annotated[
    float | None, _reading(metavar="NUMBER", help="Slides' microns per pixel, in place of what they state.")
]
ImageDir = Annotated[Path | None, _reading(metavar="DIR", help="Where the images lie, if more than one place fits.")]
MaskDir = Annotated[Path | None, _reading(metavar="DIR", help="Where the masks lie, if more than one place fits.")]
ClassLevel = Annotated[int | None, _reading(metavar="N", help="Which level of folders names the classes. 0 for none.")]
Cropped = Annotated[bool, _reading("--cropped", help="Images with no box are crops of the lesion, not whole frames.")]
Find = Annotated[bool, _reading("--find", help="Find every box, even where one is given.")]
SkipBad = Annotated[bool, _reading("--skip-bad", help="Go on past bad cases, and list them.")]

Cache = Annotated[
    Path | None, _running(metavar="DIR", help="For features and members. Default: DEMUR_CACHE, or your cache folder.")
]
Cluster = Annotated[str | None, _running(metavar="ADDRESS", help="A Dask scheduler to train on, or local.")]
Device = Annotated[str, _running(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, _running(metavar="NAME", help="auto, bf16 or fp32.")]


def _pairs(flag: str, texts: Texts) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        left, _, right = (part.strip() for part in text.partition("="))
        if not (left and right) or pairs.setdefault(left, right) != right:
            raise InputError(f"{flag} takes two names joined by =, and each first name once. It got {text!r}.")
    return pairs


def _box(text: str) -> list[float]:
    try:
        return [float(edge) for edge in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"--box takes four numbers, as in --box 10,20,110,140. It got {text!r}.") from None


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """A command's parsed options under the names, and in the forms, of the Python API."""
    values = dict(given)
    if "column" in values:
        values["columns"] = _pairs("--column", values.pop("column"))
    if "label_map" in values:
        values["label_map"] = _pairs("--label-map", values["label_map"])
    if "no_images" in values:
        values["images"] = not values.pop("no_images")
    if values.get("box") is not None:
        values["box"] = _box(values["box"])
    return values
