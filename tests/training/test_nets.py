"""Backbones, dropout, augmentation and the training schedule."""

import numpy as np
import pytest
import timm
import torch
from helpers import texture
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from demur.data.crop import Crop
from demur.data.recipe import Finding, Finetune, Heads
from demur.data.settings import load_recipe
from demur.errors import InputError, WeightsError
from demur.model.runtime import Runtime
from demur.model.specs import FinderSpec, HeadSpec
from demur.studies.screen import PAPER_BACKBONES
from demur.training.finder import fit_finder
from demur.training.members import head_spec
from demur.training.nets import backbones
from demur.training.nets.finetune import (
    Checkpoint,
    Finetuner,
    augment,
    best_epoch,
    epoch_order,
    rate_factor,
    should_stop,
)
from demur.training.nets.heads import Examples, TokenReader, fit_heads, logits_together, new_head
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
    with pytest.raises(WeightsError, match=r"closed network.*weights.*FILE"):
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


@pytest.mark.parametrize("grid", [7, 8])
def test_a_head_computes_in_training_what_it_computes_in_service(grid):
    spec = HeadSpec(kind="tokens", channels=12, grid=grid, classes=2, width=5, hidden=6, dropout=(0, 0), aspect=True)
    steps, aspect = torch.randint(-127, 128, (3, grid, grid, 12)).float(), torch.tensor([-0.3, 0, 0.4])
    heads = [new_head(spec, seed) for seed in range(3)]
    served = torch.stack([head(steps / 16, aspect)[:, 0] for head in heads])
    assert torch.allclose(logits_together([head.train() for head in heads], steps, aspect), served, atol=1e-5)


def fitted_heads(steps, seeds=(0,), **settings):
    rng, rows = np.random.default_rng(0), np.arange(50)
    spec = HeadSpec(kind="tokens", channels=4, grid=3, classes=2, width=4, hidden=4, dropout=(0.1, 0.1))
    examples = Examples(rng.integers(-9, 9, (50, 2, 3, 3, 4), np.int8), np.zeros(50, "f"), rows, rows % 2, [], [], [])
    return fit_heads(spec, examples, Heads(batch=10, **settings), seeds, CPU, steps)


def test_a_head_learns_in_a_team_what_it_would_learn_alone():
    (alone,), (first, second) = fitted_heads(15), fitted_heads(15, seeds=(0, 1))
    for name, weights in alone.head.state_dict().items():
        assert torch.allclose(first.head.state_dict()[name].float(), weights.float(), atol=1e-5), name
    assert [own["loss"] for own in first.history] == pytest.approx([own["loss"] for own in alone.history])
    assert not torch.allclose(first.head.reduce.weight, second.head.reduce.weight, atol=0.01)


def test_a_flipped_map_has_its_columns_reversed():
    tokens, both = np.arange(12, dtype=np.int8).reshape(1, 1, 2, 3, 2), np.zeros(2, int)
    plain, flipped = TokenReader(tokens, 2, CPU)(both, both, np.array([False, True]))
    assert np.array_equal(plain, tokens[0, 0]) and torch.equal(flipped, plain.flip(1))


def fitted_finder(steps):
    tokens = np.random.default_rng(0).integers(-9, 9, (50, 1, 3, 3, 4), np.int8)
    boxes = np.tile([0, 0, 0.5, 1], (50, 1, 1, 1))
    return fit_finder(FinderSpec(channels=4, grid=3, width=4), tokens, boxes, Finding(batch=10), 0, CPU, steps)


@pytest.mark.parametrize("fit", [fitted_heads, fitted_finder])
def test_a_light_head_fits_its_whole_schedule_into_the_steps_that_it_is_given(fit):
    def learning_rates(steps):
        rates = []
        with register_optimizer_step_post_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
            fit(steps)
        return rates

    own, shortened = learning_rates(15), learning_rates(12)
    assert (len(own), len(shortened)) == (15, 12)
    assert shortened[::4] == pytest.approx(own[::5])
