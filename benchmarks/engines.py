"""The `thyroid` trunk on one core in each engine and precision, against timm in fp32.

    python benchmarks/engines.py

bf16 is timed where the CPU has it. The error is that of the tokens of real crops, relative to timm's.
"""

import numpy as np
import torch
from harness import DATA, in_turns

from demur.data.settings import load_recipe
from demur.io.loading import load_view
from demur.io.reading import read_cohort
from demur.io.rows import ReadOptions
from demur.model.cache import Cache
from demur.model.networks import frozen_trunk
from demur.model.runtime import PLAIN, Runtime
from demur.progress import Notices
from demur.training.nets.devices import training_runtime
from demur.training.nets.network import TorchTrunk
from demur.training.trunks import store_trunks


def main() -> None:
    torch.set_num_threads(1)
    (stored,) = store_trunks(load_recipe("thyroid"), Cache(None), Notices())
    spec, cases = stored.spec, read_cohort([DATA / "tn5000"], ReadOptions("val"), Notices()).views[:10]
    crops = [load_view(view, [spec.crop])[1][spec.crop] for (view,) in cases]
    engines = {"timm, fp32": TorchTrunk.load(spec, stored.file, PLAIN)}
    for precision in dict.fromkeys(["fp32", "int8", training_runtime("cpu").precision]):
        engines[f"demur, {precision}"] = frozen_trunk(spec, stored.file, Runtime("cpu", precision))
    runs = [lambda own=own: np.array([own.extract([crop], 1) for crop in crops], float) for own in engines.values()]
    times, truth = in_turns(runs, 9), runs[0]()
    for name, run, own in zip(engines, runs, times, strict=True):
        error = np.linalg.norm(run() - truth) / np.linalg.norm(truth)
        print(
            f"{name}: {len(crops) / np.median(own):.1f} images/s, "
            f"{np.median(times[0] / own):.2f} times timm, error {error:.1%}"
        )


if __name__ == "__main__":
    main()
