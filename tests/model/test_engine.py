"""The engine against torch and timm, and what a model does where int8 is not to be had."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from helpers import ROOT, TINY, TINY_FINETUNE, texture, without_figures
from threadpoolctl import threadpool_limits

import demur
from demur.data.settings import load_recipe
from demur.errors import InputError, ModelError
from demur.model.cache import Cache
from demur.model.engine import dinov2
from demur.model.engine.graph import Graph, graph_file
from demur.model.finder import proposer
from demur.model.networks import EngineTrunk, Extractor, frozen_heads, frozen_trunk
from demur.model.runtime import INT8, PLAIN
from demur.model.specs import FinderSpec, HeadSpec, Member
from demur.progress import Notices
from demur.training.finder import FinderHead
from demur.training.nets import weights
from demur.training.nets.heads import new_head
from demur.training.nets.network import TorchTrunk, torch_head
from demur.training.nets.weights import save_graph, save_tensors
from demur.training.trunks import store_trunks

HEAVY = {"torch", "timm", "torchvision", "onnx", "sklearn", "matplotlib"}


def randomised(network, file, exported):
    generator = torch.Generator().manual_seed(len(file.name))
    for weight in network.parameters():
        weight.data = 0.3 * torch.randn(weight.shape, generator=generator)
    save_tensors(network.state_dict(), file)
    if exported:
        save_graph(network, file, Cache(), Notices())
    assert graph_file(file).exists() == exported
    return file


def stored_trunk(settings, cache=None, notices=None):
    return store_trunks(load_recipe("thyroid", settings), Cache(cache), Notices() if notices is None else notices)[0]


def error_against_timm(stored, file, runtime):
    *sides, bands = stored.spec.crop.shape
    crops = [np.dstack([texture(seed, sides) for seed in range(bands)])]
    expected = TorchTrunk.load(stored.spec, stored.file, PLAIN).extract(crops, 2).astype(float)
    trunk = frozen_trunk(stored.spec, file, runtime)
    assert isinstance(trunk, EngineTrunk)
    return np.linalg.norm(trunk.extract(crops, 2) - expected) / np.linalg.norm(expected)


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
    assert np.array_equal(graph.open(dinov2.int8_product(graph, graph.INPUT, weight))(x)[0], x @ weight.T)


@pytest.mark.parametrize("grey", [True, False])
def test_dinov2_gives_timms_tokens_with_and_without_a_graph(dinov2_file, tmp_path, grey):
    stored = stored_trunk({"crop.grayscale": grey, "crop.size": 56, "heads.layers": [1, 2]})
    bare = tmp_path / shutil.copy(stored.file, tmp_path)
    for file in (stored.file, bare):
        assert error_against_timm(stored, file, PLAIN) < 0.001 < error_against_timm(stored, file, INT8) < 0.1
    new, old = (Extractor(frozen_trunk(stored.spec, file, INT8), "", 1, INT8) for file in (stored.file, bare))
    assert new.identity != old.identity


def test_int8_features_do_not_depend_on_the_number_of_blas_threads(dinov2_file):
    stored, features = stored_trunk({"crop.size": 56, "heads.layers": [1, 2]}), set()
    for threads in (1, 2, 3):
        with threadpool_limits(threads, "blas"):
            trunk = frozen_trunk(stored.spec, stored.file, INT8)
        features.add(trunk.extract([texture(0, (56, 56))[..., None]], 1).tobytes())
    assert len(features) == 1


@pytest.mark.parametrize("backbone", ["resnet10t", pytest.param("convnext_atto", marks=pytest.mark.slow)])
def test_any_trunk_runs_on_a_graph_that_holds_no_weights_and_no_path(backbone):
    stored = stored_trunk(TINY | {"backbone": backbone})
    assert error_against_timm(stored, stored.file, PLAIN) < 0.001
    graph = graph_file(stored.file).read_bytes()
    onnx.checker.check_model(graph)
    assert len(graph) < stored.file.stat().st_size / 10
    assert not any(part.encode() in graph for part in (str(ROOT), sys.prefix, ".py"))


@pytest.mark.parametrize("fault", ["can't be traced", "gives other features"])
def test_a_trunk_with_no_sound_graph_stays_on_torch_with_a_notice(tmp_path, monkeypatch, fault):
    def export(trunk):
        if fault == "can't be traced":
            raise torch.onnx.OnnxExporterError("No such operator")
        return graph_file(miswired.file).read_bytes()

    miswired, notices = stored_trunk(TINY | {"std": [0.5, 0.1, 0.2]} if fault != "can't be traced" else TINY), Notices()
    monkeypatch.setattr(weights, "_graphs", {})
    monkeypatch.setattr(weights, "_export", export)
    stored = stored_trunk(TINY, tmp_path, notices)
    assert isinstance(stored.frozen(PLAIN), TorchTrunk) and "resnet10t can't be exported" in notices[0]


def test_int8_is_refused_for_a_trunk_that_has_no_quantiser():
    with pytest.raises(InputError, match="int8 is only for a frozen DINOv2"):
        stored_trunk(TINY | {"precision": "int8"})


@pytest.mark.parametrize(
    ("kind", "grid", "passes", "views", "exported"),
    [
        ("tokens", 7, 0, ["plain"], False),
        ("tokens", 8, 4, ["plain", "mirror"], False),
        ("tokens", 7, 4, ["plain", "mirror"], True),
        ("pooled", 1, 4, ["plain"], True),
        ("pooled", 1, 4, ["plain"], False),
    ],
)
def test_the_heads_give_torchs_logits_and_embeddings(tmp_path, kind, grid, passes, views, exported):
    sizes = {"channels": 12, "grid": grid, "classes": 3, "width": 5, "hidden": 6, "se_reduction": 2}
    spec = HeadSpec(kind=kind, dropout=(0, 0.3), aspect=True, passes=passes, **sizes)
    members = [Member.model_construct(trunk=own, head=spec, views=views, seed=0) for own in (0, 1, 0)]
    files = [randomised(new_head(spec, at), tmp_path / ("x" * at), exported) for at in (1, 2, 3)]
    features = np.random.default_rng(0).normal(size=(2, 1, len(views), grid, grid, 12)).astype(np.float16)
    pooled = torch.tensor(features[0]).float().mean(dim=(1, 2, 3))
    for aspect in (-0.4, 2.0):
        logits, embeddings = frozen_heads(members, files).run(features, [aspect])
        theirs = [
            torch_head(spec, file)(features[member.trunk, 0].astype("f"), np.float32([aspect]))[0].mean(axis=0)
            for member, file in zip(members, files, strict=True)
        ]
        assert logits[0] == pytest.approx(np.concatenate(theirs), abs=1e-4)
    expected = pooled if kind == "tokens" else torch.nn.functional.layer_norm(pooled, [12])
    assert embeddings == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.parametrize("exported", [True, False], ids=["exported", "formats 1 and 2"])
def test_the_finder_gives_torchs_boxes(tmp_path, exported):
    spec = FinderSpec(channels=6, grid=5, width=4)
    head, tokens = FinderHead(spec), np.random.default_rng(0).normal(size=(1, 5, 5, 6)).astype(np.float32)
    found = proposer(spec, randomised(head, tmp_path / "finder", exported))(tokens)
    for ours, theirs in zip(found, head(torch.tensor(tokens)), strict=True):
        assert ours == pytest.approx(theirs.detach().numpy(), abs=1e-4)


def test_a_changed_or_missing_graph_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained.out / "model", tmp_path / "model")
    shutil.copy(folder / "head-1.onnx", folder / "trunk-1.onnx")
    with pytest.raises(ModelError, match=r"trunk-1\.onnx"):
        demur.load(folder)
    (folder / "trunk-1.onnx").unlink()
    with pytest.raises(ModelError, match=r"trunk-1\.onnx"):
        demur.load(folder)


@pytest.fixture(scope="module")
def in_int8(dinov2_file, like_phantoms, tmp_path_factory):
    settings = TINY | {"backbone": "dinov2-small", "weights": "", "crop.size": 56, "precision": "int8"}
    with without_figures():
        result = demur.train(like_phantoms, tmp_path_factory.mktemp("int8"), recipe="thyroid", overrides=settings)
    return result.out / "model"


@pytest.fixture
def convolutional(trained):
    return trained.out / "model"


@pytest.fixture
def fine_tuned(like_phantoms, tmp_path):
    settings = TINY_FINETUNE | {"members": 1, "finetune.epochs": 1}
    return demur.train(like_phantoms, tmp_path / "run", overrides=settings, images=False).out / "model"


@pytest.mark.parametrize("folder", ["in_int8", "convolutional", pytest.param("fine_tuned", marks=pytest.mark.slow)])
def test_predicting_imports_nothing_heavy(folder, rows, tmp_path, request):
    arguments = ["predict", request.getfixturevalue(folder), rows.image[0], "--out", tmp_path / "one.csv"]
    command = [sys.executable, "-X", "importtime", "-m", "demur", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "onnxruntime" in imported and not imported & HEAVY


@pytest.mark.parametrize("fault", ["switched off", "other sums"])
def test_without_its_int8_a_model_runs_in_fp32_and_says_so(in_int8, rows, tmp_path, monkeypatch, fault):
    def predicted(name, **options):
        result = demur.predict(in_int8, rows[:4], out=tmp_path / f"{name}.csv", **options)
        return result.predictions.probability.tolist(), any("int8" in own for own in result.findings["notices"])

    usual, plain, product = predicted("usual"), predicted("plain", precision="fp32"), dinov2.int8_product
    if fault == "switched off":
        monkeypatch.setenv(dinov2.SWITCH, "1")
    else:
        monkeypatch.setattr(
            dinov2, "int8_product", lambda graph, x, weight, bias=None: product(graph, x, -weight, bias)
        )
    assert predicted("fallen back") == (plain[0], True) and not (plain[1] or usual[1]) and usual[0] != plain[0]
