"""The `thyroid` trunk on one core in other engines and precisions, against the kernels that demur uses.

    python benchmarks/engines.py

`torch.compile` needs a C++ compiler. OpenVINO is timed if it is installed; `pip install --no-deps openvino`
leaves out its telemetry. bf16 is timed where the CPU has it. The error is that of the tokens of real crops,
relative to plain fp32.
"""

import copy
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import DATA, in_turns

from demur.cohorts.reading import read_cohort
from demur.cohorts.rows import ReadOptions
from demur.images.loading import load_view
from demur.nets.network import with_mirror
from demur.nets.runtime import Runtime
from demur.nets.trunk import Trunk, pretrained_trunk
from demur.progress import Notices
from demur.schema.settings import load_recipe

Engine = Callable[[torch.Tensor], object]
RECIPE = load_recipe("thyroid")
PRECISIONS = ("bf16", "fp32") if Runtime.choose("cpu").precision == "bf16" else ("fp32",)


def torch_engines(trunk: Trunk) -> dict[str, Engine]:
    engines: dict[str, Engine] = {}
    for precision in PRECISIONS:
        plain, ours = (copy.deepcopy(trunk).freeze(Runtime("cpu", precision)) for _ in range(2))
        plain._shortcut = None
        engines[f"demur, {precision}"] = ours
        engines[f"timm with fused attention, {precision}"] = plain
        engines[f"torch.compile, {precision}"] = torch.compile(plain, options={"freezing": True})
    return engines


def exported_engines(trunk: Trunk, example: torch.Tensor, folder: Path) -> dict[str, Engine]:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    engines: dict[str, Engine] = {}
    files, options = {name: folder / f"{name}.onnx" for name in ("fp32", "int8")}, onnxruntime.SessionOptions()
    torch.onnx.export(trunk, (example,), files["fp32"], input_names=["crops"], verbose=False)
    quantize_dynamic(files["fp32"], files["int8"], ["MatMul"], per_channel=True)
    options.intra_op_num_threads = 1
    for precision, file in files.items():
        run = onnxruntime.InferenceSession(file, options).run
        engines[f"ONNX Runtime, {precision}"] = lambda crops, run=run: run(None, {"crops": crops.numpy()})[0]
    if importlib.util.find_spec("openvino"):
        import openvino

        for precision in PRECISIONS:
            settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision.replace("fp", "f")}
            model = openvino.Core().compile_model(files["fp32"], "CPU", settings)
            engines[f"OpenVINO, {precision}"] = lambda crops, model=model: model(crops.numpy())[0]
    return engines


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    cases = read_cohort([DATA / "tn5000"], ReadOptions("val"), Notices()).views[:10]
    crops = [with_mirror(torch.tensor(load_view(view, [RECIPE.crop])[1][RECIPE.crop])[None]) for (view,) in cases]
    trunk = pretrained_trunk(RECIPE.backbone[0], "", RECIPE.crop, RECIPE.heads.layers).requires_grad_(False)
    engines, truth = torch_engines(trunk) | exported_engines(trunk, crops[0], folder), trunk(torch.cat(crops))
    times = in_turns([lambda engine=engine: [engine(pair) for pair in crops] for engine in engines.values()], 15)
    for (name, engine), own in zip(engines.items(), times, strict=True):
        error = (torch.cat([torch.as_tensor(engine(pair)) for pair in crops]) - truth).norm() / truth.norm()
        print(
            f"{name}: {len(crops) / np.median(own):.1f} images/s, "
            f"{np.median(times[0] / own):.2f} times demur's {PRECISIONS[0]}, error {error:.1%}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        main(Path(temporary))
