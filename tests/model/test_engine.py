"""The engine against torch and timm, and what a model does where int8 is not to be had."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import TINY, texture, without_figures
from safetensors.torch import save_file

import demur
from demur.data.policy import Scaling
from demur.data.settings import load_recipe
from demur.model.cache import Cache
from demur.model.engine import int8
from demur.model.engine.dinov2 import Dinov2
from demur.model.engine.graph import Graph
from demur.model.engine.old_formats import TokenHeads
from demur.model.networks import Proposer
from demur.model.runtime import PLAIN
from demur.model.specs import FinderSpec, HeadSpec, Member
from demur.progress import Notices
from demur.training.nets.finder import FinderHead
from demur.training.nets.heads import new_head
from demur.training.nets.network import Readout, TorchTrunk
from demur.training.nets.trunk import Trunk
from demur.training.trunks import store_trunks

HEAVY = {"torch", "timm", "torchvision", "sklearn", "matplotlib"}


def randomised(network, file):
    generator = torch.Generator().manual_seed(len(file.name))
    for weight in network.parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    save_file({name: own.contiguous() for name, own in network.state_dict().items()}, file)
    return file


def test_a_graph_is_valid_onnx():
    graph, weight = Graph((2, 3)), np.arange(12, dtype=np.float32).reshape(4, 3)
    output = graph("Softmax", graph.linear(graph.INPUT, weight, np.ones(4)), axis=-1)
    read_back = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph.written(output)), strict_mode=True)
    onnx.checker.check_model(read_back, full_check=True)
    assert np.array_equal(onnx.numpy_helper.to_array(read_back.graph.initializer[0]), weight.T)
    assert read_back.graph.node[-1].attribute[0].i == -1


def test_int8_sums_are_exact_at_the_extremes_on_this_cpu():
    rng = np.random.default_rng(0)
    x, weight = rng.choice([0.0, 255.0], (9, 256)), rng.choice(np.float32([-127, 127]), (16, 256))
    graph = Graph(x.shape)
    assert np.array_equal(graph.open(int8.product(graph, graph.INPUT, weight))(x)[0], x @ weight.T)


@pytest.mark.parametrize("grey", [True, False])
def test_the_trunk_gives_timms_tokens(dinov2_file, grey):
    (stored,) = store_trunks(load_recipe("thyroid", {"crop.grayscale": grey}), Cache(None), Notices())
    crops = [np.dstack([texture(seed, stored.spec.crop.shape[:2]) for seed in range(1 if grey else 3)])]
    expected = TorchTrunk(Trunk.load(stored.spec, stored.file).freeze(PLAIN), PLAIN).extract(crops, 2).astype(float)
    for in_int8, most in ((False, 0.001), (True, 0.1)):
        found = Dinov2(stored.spec, stored.file, in_int8).extract(crops, 2)
        assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < most


@pytest.mark.parametrize(("grid", "passes", "views"), [(7, 0, ["plain"]), (8, 4, ["plain", "mirror"])])
def test_the_heads_give_torchs_logits(tmp_path, grid, passes, views):
    spec = HeadSpec(
        kind="tokens",
        channels=12,
        grid=grid,
        classes=3,
        width=5,
        hidden=6,
        dropout=(0, 0.3),
        aspect=True,
        passes=passes,
    )
    members = [
        Member(trunk=own, head=spec, views=views, seed=0, calibration=Scaling(scale=[1], bias=[0])) for own in (0, 1, 0)
    ]
    files = [randomised(new_head(spec), tmp_path / ("x" * at)) for at in (1, 2, 3)]
    features = np.random.default_rng(0).normal(size=(2, 1, len(views), grid, grid, 12)).astype(np.float16)
    found, expected = (kind(members, files).run(features, [-0.4]) for kind in (TokenHeads, Readout))
    assert all(np.allclose(ours, theirs, atol=1e-3) for ours, theirs in zip(found, expected, strict=True))


def test_the_finder_gives_torchs_boxes(tmp_path):
    spec = FinderSpec(channels=6, grid=5, width=4)
    head, tokens = FinderHead(spec), np.random.default_rng(0).normal(size=(1, 5, 5, 6)).astype(np.float32)
    belief, boxes = Proposer(spec, randomised(head, tmp_path / "finder")).run(tokens)
    with torch.no_grad():
        logits, expected = head.conclude(head.local(torch.tensor(tokens)))
    assert np.allclose(belief, logits.softmax(1)[0, :-1], atol=1e-4) and np.allclose(
        boxes, expected[0].clamp(0, 1), atol=1e-4
    )


@pytest.fixture(scope="module")
def in_int8(dinov2_file, like_phantoms, tmp_path_factory):
    settings = TINY | {"backbone": "dinov2-small", "weights": "", "crop.size": 56}
    with without_figures():
        result = demur.train(like_phantoms, tmp_path_factory.mktemp("int8"), recipe="thyroid", overrides=settings)
    return result.out / "model"


def test_predicting_imports_nothing_heavy(in_int8, rows, tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "demur",
        "predict",
        in_int8,
        rows.image[0],
        "--out",
        tmp_path / "one.csv",
    ]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "onnxruntime" in imported and not imported & HEAVY


@pytest.mark.parametrize("fault", ["switched off", "other sums"])
def test_without_its_int8_a_model_runs_in_fp32_and_says_so(in_int8, rows, tmp_path, monkeypatch, fault):
    def predicted(name, **options):
        result = demur.predict(in_int8, rows[:4], out=tmp_path / f"{name}.csv", **options)
        return result.predictions.probability.tolist(), any("int8" in own for own in result.findings["notices"])

    usual, plain, product = predicted("usual"), predicted("plain", precision="fp32"), int8.product
    if fault == "switched off":
        monkeypatch.setenv(int8.SWITCH, "1")
    else:
        monkeypatch.setattr(int8, "product", lambda graph, x, weight, bias=None: product(graph, x, -weight, bias))
    assert predicted("fallen back") == plain and plain[1] and not usual[1] and usual[0] != plain[0]
