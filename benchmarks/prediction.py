"""`predict`, from files to CSV, against the paper's ensemble; and agreement between precisions and ONNX.

python benchmarks/prediction.py MODEL
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, demur, finish, in_turns, paper_images_per_second

import demur as api
from demur.data.case import View
from demur.io.loading import load_view
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.model.engine.graph import onnx_runtime
from demur.progress import Notices

FILES = 1000


def onnx_tiers(model: api.Model, views: list[View], file: Path, precision: str) -> np.ndarray:
    api.export(model, file, precision=precision)
    session, crop, tiers = onnx_runtime().InferenceSession(file), model.card.trunks[0].crop, []
    for view in views:
        facts, cut = load_view(view, [crop])
        tiers += session.run(["tier"], {"crop": cut[crop][None], "log_aspect": np.float32([facts.aspect])})
    return np.concatenate(tiers)


def start_up(folder: Path, view: View, out: Path) -> None:
    box = ",".join(map(str, view.box))
    ours, imports = np.median(
        in_turns(
            [
                lambda: demur("predict", folder, view.path, "--box", box, "--out", out, "--force"),
                lambda: subprocess.run([sys.executable, "-c", "import torch, timm"], check=True),
            ],
            3,
        ),
        axis=1,
    )
    check("One image, s", ours)
    check("  as a share of importing torch and timm", ours / imports, at_most=0.7)


def main(folder: Path, scratch: Path) -> None:
    views = [own[0] for own in read_cohort([DATA / "tn5000"], ReadOptions(), Notices()).views[:FILES]]
    pd.DataFrame([{"image": view.path, **view.box._asdict()} for view in views]).to_csv(
        scratch / "files.csv", index=False
    )
    start_up(folder, views[0], scratch / "one.csv")
    check("The paper's ensemble, images/s", baseline := paper_images_per_second())
    tiers = {}
    for name, options, least in (("int8", [], 40), ("fp32", ["--device", "cpu", "--precision", "fp32"], None)):
        rate = (
            FILES / demur("predict", folder, scratch / "files.csv", "--out", scratch / f"{name}.csv", *options).seconds
        )
        check(f"{FILES} files in {name}, start-up included, images/s", rate)
        check("  times the paper's ensemble", rate / baseline, at_least=least)
        tiers[name] = pd.read_csv(scratch / f"{name}.csv").tier.to_numpy(object)
        exported = onnx_tiers(api.load(folder), views, scratch / f"{name}.onnx", name)
        check("  tiers that its ONNX file gives too", np.mean(exported == tiers[name]), at_least=1)
    differ = tiers["int8"] != tiers["fp32"]
    check("Tiers that agree, int8 and fp32", 1 - differ.mean())
    crossed = differ & (tiers["int8"] != "review") & (tiers["fp32"] != "review")
    check("  moved between rule-out and rule-in", crossed.sum(), at_most=0)
    check("demur --help, s", min(demur("--help").seconds for _ in range(3)))
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
