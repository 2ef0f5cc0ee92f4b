"""The documentation of parameters that several public functions share, written once."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_READING = {
    "split": "Keep only this split.",
    "columns": 'Roles for columns of other names, as in `{"image": "File Name"}`.',
    "encoding": "The encoding of text files.",
    "label_map": 'New names for classes, as in `{"cancer": "malignant"}`.',
    "mpp": "Slides' microns per pixel, in place of what they state.",
    "image_dir": "Where the images lie, if more than one place fits.",
    "mask_dir": "Where the masks lie, if more than one place fits.",
    "class_level": "Which level of folders names the classes, from 1. 0 says that none does.",
}
_SHARED = {
    **_READING,
    "box": "xmin, ymin, xmax, ymax in pixels, for a single image.",
    "by": "Columns whose subgroups are reported too.",
    "cache": "The folder for features and trained members. Default: `DEMUR_CACHE`, or your cache folder.",
    "cluster": 'The address of a Dask scheduler to train on, or `"local"`.',
    "cohort": "A manifest, a folder in one of the known layouts, or a DataFrame with a manifest's columns.",
    "cohort_description": "A sentence on each cohort, for reports.",
    "cohort_name": "What reports call each cohort.",
    "compare_from": 'The grade from which a reader would act, such as `"4a"`, or `"birads=4a"`.',
    "description": "A sentence on what the model is for.",
    "keep": 'Columns of the cohort to copy into the predictions, or `"all"`.',
    "name": "What reports and pages call the model.",
    "site": "The column that holds each case's hospital.",
    "compare": "Columns that hold another score, to set beside the model's.",
    "cropped": "Images with no box are crops of the lesion already, and not whole frames.",
    "device": "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`.",
    "find": "Find every box, even where one is given. The model must have a finder.",
    "force": "Replace finished results.",
    "images": "False keeps patient pixels out of the report.",
    "inputs": "Cohorts, folders, image files, slides, DataFrames, NumPy arrays or PIL images, or lists of them.",
    "model": "A model folder, or a loaded `Model`.",
    "out": "The folder for the results.",
    "overrides": 'Settings to change, as in `{"policy.rule_out.target": 0.95}`.',
    "path": "A model folder, such as `run/model`.",
    "positive": "The positive class or classes. Not needed for 0/1 or benign/malignant.",
    "precision": "`auto`, `bf16` or `fp32`.",
    "recipe": "The name of a built-in recipe, or a TOML file.",
    "skip_bad": "Go on past bad cases, and list them.",
}


def documented(**own: str) -> Callable[[F], F]:
    """Add an `Args` section to the docstring. `own` describes what is particular to this function."""

    def add(function: F) -> F:
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        if "reading" in names:
            names = [*names[:-1], *_READING]
        lines = (f"{name}: {(_SHARED | own)[name]}" for name in names)
        wrapped = (textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="        ") for line in lines)
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *wrapped])
        return function

    return add
