"""Backbones, the fast path, dropout, augmentation and the training schedule."""

import numpy as np
import pytest
import timm
import torch
from helpers import texture
from safetensors.torch import load_file, save_file

from demur.errors import InputError, WeightsError
from demur.nets import backbones
from demur.nets.augment import augment
from demur.nets.examples import Examples
from demur.nets.finetune import Finetuner, best_epoch, epoch_order, rate_factor, should_stop
from demur.nets.heads import new_head
from demur.nets.runtime import Runtime
from demur.nets.trunk import pretrained_trunk
from demur.schema.crop import Crop
from demur.schema.recipe import Finetune
from demur.schema.settings import load_recipe
from demur.training.members import head_spec
from demur.workflows.screen import PAPER_BACKBONES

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


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_packed_transformer_gives_timms_tokens(dinov2_file, precision, tolerance):
    trunk = pretrained_trunk("dinov2-small", str(dinov2_file), Crop(), [])
    with torch.inference_mode():
        plain = trunk(crops(2, 126))
    fast = trunk.freeze(Runtime("cpu", precision))(crops(2, 126))
    assert (fast - plain).abs().mean() < tolerance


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
    def closed_network(*_):
        raise ConnectionError

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_: None)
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
    examples = Examples(crops(4, 224).numpy(), rows * 0.0, rows, rows % 2, rows, rows % 2, [1], rows, False)
    watched = trunk.backbone.stem[0].weight, tuner.head.excite[0].weight
    for finished, expected in ((14, [False, True]), (15, [True, True])):
        before = [weight.detach().clone() for weight in watched]
        assert np.isfinite(tuner.train_epoch(examples, [{}] * finished, 42))
        assert [not torch.equal(*pair) for pair in zip(before, watched, strict=True)] == expected
    backbone_rate, head_rate = (group["lr"] for group in tuner.optimizer.param_groups)
    assert head_rate / backbone_rate == pytest.approx(50)
