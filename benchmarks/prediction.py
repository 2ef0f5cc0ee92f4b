"""`predict`, from files to CSV, against the paper's ensemble; and agreement between precisions and ONNX.

python benchmarks/prediction.py MODEL
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import DATA, check, demur, finish, paper_images_per_second, seconds

import demur as api
from demur.cohorts.reading import read_cohort
from demur.cohorts.rows import ReadOptions
from demur.images.loading import load_view
from demur.progress import Notices
from demur.stats.policy import assign

COHORT = DATA / "tn5000"


def peak_gflops() -> float:
    matrix = torch.randn(2048, 2048).bfloat16()
    return 2 * 2048**3 / seconds(lambda: matrix @ matrix, 10) / 1e9


def trunk_gflop(model: api.Model) -> float:
    """A transformer trunk's matrix products for one image."""
    trunk = model.card.trunks[0]
    tokens, width = trunk.grid**2 + 1, trunk.channels // len(trunk.layers)
    return len(model.card.members[0].views) * max(trunk.layers) * (24 * width + 4 * tokens) * width * tokens / 1e9


def onnx_tiers(model: api.Model, file: Path) -> tuple[np.ndarray, float]:
    """The tiers of the `val` split through ONNX Runtime, and its images a second without the reading."""
    import onnxruntime

    api.export(model, file)
    session, crop = onnxruntime.InferenceSession(file), model.card.trunks[0].crop
    loaded = [load_view(views[0], [crop]) for views in read_cohort([COHORT], ReadOptions("val"), Notices()).views]
    crops, aspects = np.stack([cut[crop] for _, cut in loaded]), np.float32([facts.aspect for facts, _ in loaded])
    start = time.perf_counter()
    batches = [
        session.run(None, {"crop": crops[at : at + 4], "log_aspect": aspects[at : at + 4]})
        for at in range(0, len(crops), 4)
    ]
    rate = len(crops) / (time.perf_counter() - start)
    _, probability, information, unfamiliarity = map(np.concatenate, zip(*batches, strict=True))
    return assign(
        model.card.policy, probability, information, np.where(unfamiliarity > model.card.gate.cutoff, "unfamiliar", "")
    ).tier, rate


def main(folder: Path, scratch: Path) -> None:
    model, baseline = api.load(folder, precision="bf16"), paper_images_per_second()
    check("The paper's ensemble, images/s", baseline)
    command = demur("predict", folder, COHORT, "--out", scratch / "all.csv")
    whole = pd.read_csv(scratch / "all.csv", dtype={"id": str}).set_index("id")
    check("The command on all of TN5000, start-up included, images/s", len(whole) / command.seconds)
    check("  times the paper's ensemble", len(whole) / command.seconds / baseline, at_least=25)
    tiers = {}
    for precision in ("bf16", "fp32"):
        loaded, start = api.load(folder, precision=precision), time.perf_counter()
        result = api.predict(loaded, COHORT, split="val", out=scratch / f"{precision}.csv")
        rate = result.findings["cases"] / (time.perf_counter() - start)
        tiers[precision], ids = result.predictions.tier.to_numpy(object), result.predictions.id
        check(f"{precision}, model loaded, images/s", rate)
        check("  times the paper's ensemble", rate / baseline)
        if precision == "bf16":
            check("  the machine's bf16 peak, GFLOP/s", peak := peak_gflops())
            check("  the trunk's share of that peak", rate * trunk_gflop(model) / peak)
    check("Tiers that change with the batch", np.sum(whole.tier[ids].to_numpy(object) != tiers["bf16"]), at_most=0)
    tiers["ONNX"], rate = onnx_tiers(model, scratch / "model.onnx")
    check("ONNX Runtime in fp32, images/s", rate)
    for one, other in (("bf16", "fp32"), ("bf16", "ONNX"), ("fp32", "ONNX")):
        differ = tiers[one] != tiers[other]
        check(f"Tiers that agree, {one} and {other}", 1 - differ.mean(), at_least=0.99)
        check(
            "  moved between rule-out and rule-in",
            np.sum(differ & (tiers[one] != "review") & (tiers[other] != "review")),
            at_most=0,
        )
    check("demur --help, s", min(demur("--help").seconds for _ in range(3)), at_most=0.5)
    finish()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
