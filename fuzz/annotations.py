"""Fuzz the readers of labelling tools' files. They may raise nothing but DemurError.

    python fuzz/annotations.py -max_total_time=360 -rss_limit_mb=1500

It takes libFuzzer's flags, or a saved crash to replay. An input's first byte picks a file of one of the
tests' sample exports, and the rest replaces that file.
"""

import contextlib
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from tool_samples import SAMPLES, as_text, damaged, lay_out

with atheris.instrument_imports(include=["demur.cohorts"]):
    from demur.errors import DemurError
    from demur.io.layouts.tools import SUFFIXES, read_tool_file, read_tool_folder
    from demur.io.locating import files_under
    from demur.io.rows import ReadOptions

TARGETS = [(sample, name) for sample, files in SAMPLES.items() for name in files]
OPTIONS = (ReadOptions(), ReadOptions(split="train", columns={"label": "diagnosis"}, label_map={"0": "benign"}))


def confine_walks_to(scratch):
    """A mutated data file may name any folder as a split. None outside the scratch folder is searched."""

    def hook(event, arguments):
        if event == "os.scandir" and isinstance(arguments[0], str | Path):
            folder = os.path.realpath(arguments[0])
            if not Path(folder).is_relative_to(scratch):
                raise PermissionError(13, "outside the fuzzer's folder", folder)

    sys.addaudithook(hook)


def check(read, *arguments):
    with contextlib.suppress(DemurError):
        listing = read(*arguments)
        for box in (row.box for row in listing.rows if row.box) if listing else ():
            assert all(map(math.isfinite, box)) and box.area > 0, box


def read_one(scratch, data):
    if not data:
        return
    sample, name = TARGETS[data[0] % 128 % len(TARGETS)]
    root, options = scratch / sample / "export", OPTIONS[data[0] // 128]
    (root / name).write_bytes(data[1:])
    check(read_tool_folder, root, files_under(root), options)
    if name.endswith(SUFFIXES):
        check(read_tool_file, root / name, options)
    lay_out(root, {name: SAMPLES[sample][name]})


def mutate(data, max_size, seed):
    chance = random.Random(seed)
    if chance.random() < 0.3:
        return atheris.Mutate(data, max_size)
    return (data[:1] + damaged(data[1:].decode(errors="ignore"), chance).encode())[:max_size]


def main():
    with tempfile.TemporaryDirectory(prefix="demur-fuzz-") as folder:
        scratch = Path(folder).resolve()
        (scratch / "corpus").mkdir()
        for sample, files in SAMPLES.items():
            lay_out(scratch / sample / "export", files | {"a.png": None})
        for number, (sample, name) in enumerate(TARGETS):
            (scratch / "corpus" / str(number)).write_bytes(bytes([number]) + as_text(SAMPLES[sample][name]).encode())
        confine_walks_to(scratch)
        corpus = [str(scratch / "corpus")] if all(own.startswith("-") for own in sys.argv[1:]) else []
        atheris.Setup([*sys.argv, *corpus], lambda data: read_one(scratch, data), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
