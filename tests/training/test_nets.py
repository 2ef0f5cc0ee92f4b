"""Backbones, the fast path, dropout, augmentation and the training schedule."""

import numpy as np
import pytest
import timm
import torch
from helpers import texture
from safetensors.torch import load_file, save_file

from demur.data.crop import Crop
from demur.data.recipe import Finetune
from demur.data.settings import load_recipe
from demur.errors import DemurError, InputError, ModelError, WeightsError
from demur.model.folder import read_card, read_weights
from demur.model.runtime import Runtime
from demur.model.specs import HeadSpec
from demur.studies.screen import PAPER_BACKBONES
from demur.training.members import head_spec
from demur.training.nets import backbones, packed
from demur.training.nets.finetune import Finetuner, augment, best_epoch, epoch_order, rate_factor, should_stop
from demur.training.nets.fitting import Checkpoint, Examples
from demur.training.nets.heads import new_head
from demur.training.nets.onnx_graph import write_onnx
from demur.training.nets.trunk import pretrained_trunk

CPU = Runtime("cpu", "fp32")


def crops(count, size):
    return torch.from_numpy(np.stack([texture(seed, (size, size))[..., None] for seed in range(count)]))


def test_dinov2s_tensors_land_in_the_right_places(dinov2_file):
    theirs, trunk = load_file(dinov2_file), pretrained_trunk("dinov2-small", str(dinov2_file), Crop(), [])
    block, prefix = trunk.backbone.blocks[5], "encoder.layer.5."
    for ours, part in zip(block.attn.qkv.weight.chunk(3), ("query", "key", "value"), strict=True):
        assert torch.equal(ours, theirs[f"{prefix}attention.attention.{part}.weight"])
    assert torch.equal(block.ls2.gamma, theirs[f"{prefix}layer_scale2.lambda1"])
    assert len(trunk.backbone.blocks) == 8 and trunk.backbone.pos_embed.shape == (1, 82, 384)


@pytest.fixture
def fast_cpu():
    runtime = Runtime("cpu", "bf16")
    if not packed.available(runtime.dtype):
        pytest.skip("oneDNN has no packed bf16 products here, so timm would be compared with itself")
    return runtime


def test_the_packed_transformer_gives_timms_tokens(dinov2_file, fast_cpu, monkeypatch):
    trunk = pretrained_trunk("dinov2-small", str(dinov2_file), Crop(), [])
    with torch.inference_mode():
        plain = trunk(crops(2, 126))
    trunk.freeze(fast_cpu)
    monkeypatch.setattr(trunk.backbone, "forward_intermediates", lambda *_, **__: pytest.fail("timm's own path ran"))
    assert (trunk(crops(2, 126)) - plain).abs().mean() < 0.05


@pytest.mark.parametrize(
    "fault",
    [
        lambda added_to: lambda layer, residual, x: added_to(layer, residual, -x),
        lambda added_to: lambda layer, residual, x: added_to(layer, residual, x) - 2 * layer._bias,
        lambda added_to: lambda layer, residual, x: added_to(layer, residual, x) * torch.nan,
        lambda added_to: lambda layer, residual, x: added_to(layer, residual, 1.02 * x),
    ],
    ids=["sign of the input", "sign of the bias", "NaN", "too small to see in bf16"],
)
def test_wrong_fast_kernels_are_refused_and_can_be_turned_off(dinov2_file, fast_cpu, monkeypatch, fault):
    def frozen():
        return pretrained_trunk("dinov2-small", str(dinov2_file), Crop(size=56), []).freeze(fast_cpu)

    right = frozen()(crops(1, 56))
    monkeypatch.setattr(packed.PackedLinear, "added_to", fault(packed.PackedLinear.added_to))
    with pytest.raises(ModelError, match="DEMUR_PLAIN_KERNELS=1"):
        frozen()
    monkeypatch.setenv("DEMUR_PLAIN_KERNELS", "1")
    assert (frozen()(crops(1, 56)) - right).abs().mean() < 0.05


def test_a_fault_in_the_bf16_kernels_alone_is_refused(dinov2_file, fast_cpu, monkeypatch):
    added_to = packed.PackedLinear.added_to

    def wrong_in_bf16(layer, residual, x):
        return added_to(layer, residual, -x if x.dtype == torch.bfloat16 else x)

    monkeypatch.setattr(packed.PackedLinear, "added_to", wrong_in_bf16)
    with pytest.raises(ModelError, match="bfloat16"):
        pretrained_trunk("dinov2-small", str(dinov2_file), Crop(size=56), []).freeze(fast_cpu)


@pytest.mark.parametrize(
    "backbone", sorted({*PAPER_BACKBONES, *load_recipe("lung-ensemble").backbone, "vit_tiny_patch16_224"})
)
def test_the_papers_backbones_run_with_random_weights(backbone):
    for layers in ([], None):
        trunk = pretrained_trunk(backbone, "random", Crop(size=64), layers)
        with torch.no_grad():
            assert trunk(crops(2, 64)).shape == (2, trunk.spec.grid, trunk.spec.grid, trunk.spec.channels)


def test_weights_load_from_a_file_and_a_wrong_file_is_refused(tmp_path):
    source = timm.create_model("resnet10t")
    save_file(source.state_dict(), tmp_path / "resnet10t.safetensors")
    assert torch.equal(
        pretrained_trunk("resnet10t", str(tmp_path), Crop(), None).backbone.layer4[0].conv1.weight,
        source.layer4[0].conv1.weight,
    )
    with pytest.raises(WeightsError, match="does not hold weights"):
        pretrained_trunk("resnet18", str(tmp_path / "resnet10t.safetensors"), Crop(), None)
    with pytest.raises(InputError, match="Did you mean resnet18"):
        pretrained_trunk("resnett18", "", Crop(), None)


def test_weights_that_cannot_be_had_never_become_random(monkeypatch):
    def closed_network(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(backbones, "hf_hub_download", closed_network)
    with pytest.raises(WeightsError, match=r"closed network.*--set weights=FILE"):
        pretrained_trunk("dinov2-small", "", Crop(), [])


def test_mc_dropout_varies_only_our_layers():
    trunk = pretrained_trunk("resnet10t", "random", Crop(size=32), None)
    head = new_head(head_spec(load_recipe("lung-mc-dropout"), trunk.spec, 2, False))
    before = {name: buffer.clone() for name, buffer in trunk.named_buffers()}
    with torch.no_grad():
        passes, again = (head(trunk(crops(3, 32)), None) for _ in range(2))
    assert passes.shape == (3, 50, 2) and len(passes[0, :, 0].unique()) == 50 and torch.equal(passes, again)
    assert all(torch.equal(buffer, before[name]) for name, buffer in trunk.named_buffers())
    kept = [layer.masks.float().mean() for layer in head.classify if hasattr(layer, "masks")]
    assert kept == pytest.approx([0.75, 0.5], abs=0.02)


def test_augmentation_changes_only_what_is_asked():
    images, flips_only = crops(1, 32).repeat(16, 1, 1, 1), load_recipe("lung-baseline").augment
    changed = augment(images, flips_only, torch.Generator().manual_seed(0)).round()
    flips = [images[0].flip(axes).float() for axes in ((), (0,), (1,), (0, 1))]
    assert {next(at for at, flip in enumerate(flips) if torch.equal(flip, image)) for image in changed} == {0, 1, 2, 3}
    varied = augment(images, load_recipe("thyroid-paper").augment, torch.Generator().manual_seed(0))
    assert len(varied.flatten(1).unique(dim=0)) == 16 and 0 <= varied.min() <= varied.max() <= 255


def test_the_inverse_frequency_sampler_balances_the_classes():
    classes = (np.arange(4000) < 400).astype(int)
    assert classes[epoch_order(classes, True, np.random.default_rng(0))].mean() == pytest.approx(0.5, abs=0.03)


def test_schedule_and_early_stopping():
    def history(*values):
        return [{"monitored": value, "stop_loss": 1.0} for value in values]

    plateau = Finetune(schedule="plateau", plateau_epochs=2)
    assert [rate_factor(plateau, history(*[0.5] * epochs)) for epochs in range(1, 6)] == pytest.approx(
        [1, 1, 0.1, 0.1, 0.01]
    )
    assert best_epoch(history(0.5, 0.9, 0.7)) == 1
    patient = Finetune(patience=2, frozen_epochs=4)
    assert [should_stop(patient, history(0.9, *[0.5] * more)) for more in (3, 4, 5)] == [False, False, True]


def test_the_unshortened_paper_recipe_trains_convnext_and_unfreezes_it_at_epoch_16():
    recipe = load_recipe("thyroid-paper")
    trunk, rows = pretrained_trunk(recipe.backbone[0], "random", recipe.crop, None), np.arange(4)
    tuner = Finetuner(trunk, new_head(head_spec(recipe, trunk.spec, 2, True)), recipe.finetune, recipe.augment, CPU)
    examples = Examples(crops(4, 224).numpy(), rows * 0.0, rows, rows % 2, rows, rows % 2, [1])
    watched = trunk.backbone.stem[0].weight, tuner.head.excite[0].weight
    for finished, expected in ((14, [False, True]), (15, [True, True])):
        before = [weight.detach().clone() for weight in watched]
        assert np.isfinite(tuner.train_epoch(examples, [{}] * finished, 42))
        assert [not torch.equal(*pair) for pair in zip(before, watched, strict=True)] == expected
    backbone_rate, head_rate = (group["lr"] for group in tuner.optimizer.param_groups)
    assert head_rate / backbone_rate == pytest.approx(50)


def test_clipping_works_on_a_device_without_foreach_kernels(monkeypatch):
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_has_foreach_support", lambda *_: False)
    monkeypatch.setattr(torch.nn.utils.clip_grad, "_device_has_foreach_support", lambda *_: False)
    recipe, rows = load_recipe("fast", {"method": "finetune"}), np.arange(4)
    trunk = pretrained_trunk("test_resnet", "random", Crop(size=32), None)
    tuner = Finetuner(trunk, new_head(head_spec(recipe, trunk.spec, 2, True)), recipe.finetune, recipe.augment, CPU)
    examples = Examples(crops(4, 32).numpy(), rows * 0.0, rows, rows % 2, rows, rows % 2, [1])
    assert recipe.finetune.clip and np.isfinite(tuner.train_epoch(examples, [], 42))


def new_checkpoint(path):
    network = torch.nn.Linear(64, 64)
    return Checkpoint(path, network, torch.optim.Adam(network.parameters()))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: bytes(len(content)),
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes(512) + content[5512:],
        lambda content: content[:-8] + bytes(8),
        lambda content: content.replace(b"now.bias", b"now.bies"),
        lambda content: content.replace(b"F32", b"I32", 1),
    ],
    ids=["empty", "zeroed", "cut", "a hole", "a zeroed end", "a changed name", "a changed type"],
)
def test_nothing_is_taken_from_a_damaged_checkpoint(tmp_path, capsys, damage):
    saved = new_checkpoint(tmp_path / "checkpoint.safetensors")
    saved.network(torch.ones(64)).sum().backward()
    saved.optimizer.step()
    saved.finish_epoch({"loss": 1.0}, is_best=True)
    whole = new_checkpoint(saved.path)
    whole.resume()
    assert whole.history == saved.history and torch.equal(whole.network.weight, saved.network.weight)

    saved.path.write_bytes(damage(saved.path.read_bytes()))
    fresh = new_checkpoint(saved.path)
    untrained = fresh.network.weight.clone()
    fresh.resume()
    assert not (fresh.history or fresh.best or fresh.optimizer.state) and torch.equal(fresh.network.weight, untrained)
    assert capsys.readouterr().err.count("starts again") == 1


def test_a_model_too_large_for_onnx_is_refused_before_the_export(trained, tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    card = read_card(trained.out / "model")
    stored, familiarity = read_weights(trained.out / "model", card)
    network = stored.in_torch()
    network.register_buffer("ballast", torch.empty(2**29, device="meta"))
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("the export began"))
    with pytest.raises(DemurError, match=r"2\.0\d GiB of weights"):
        write_onnx(network, card, familiarity, {}, tmp_path / "model.onnx")


@pytest.mark.parametrize("grid", [7, 8])
def test_a_head_computes_in_training_what_it_computes_in_service(grid):
    spec = HeadSpec(kind="tokens", channels=12, grid=grid, classes=2, width=5, hidden=6, dropout=(0, 0), aspect=True)
    steps, aspect = torch.randint(-127, 128, (3, grid, grid, 12)).float(), torch.tensor([-0.3, 0, 0.4])
    head = new_head(spec)
    served = head(steps / 16, aspect)
    assert torch.allclose(head.train().from_steps(steps, 1 / 16, aspect), served, atol=1e-5)
