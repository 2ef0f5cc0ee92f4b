"""Pretrained weights load whole or are refused; hub names, normalisation and the crop's fit to the patch."""

import json

import pytest
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

from demur.data.crop import Crop
from demur.errors import InputError, WeightsError
from demur.model.runtime import Runtime
from demur.model.specs import TrunkSpec
from demur.progress import Notices
from demur.training.nets import backbones
from demur.training.nets.backbones import create_backbone, locate_weights
from demur.training.nets.trunk import Trunk, fitted_size, pretrained_trunk
from demur.training.nets.weights import save_tensors

VIT = "test_vit"
"""timm's smallest transformer: patches of 16 px, and LayerScale."""
SMALL = Crop(size=64)


def weights_of(name, **arguments):
    """Every tensor differs from what a new network starts with."""
    generator = torch.Generator().manual_seed(1)
    tensors = timm.create_model(name, **arguments).state_dict()
    return {
        key: tensor + 0.01 * torch.rand(tensor.shape, generator=generator) if tensor.is_floating_point() else tensor
        for key, tensor in tensors.items()
    }


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def trunk_from(name, content, folder, crop=SMALL):
    torch.save(content, folder / "weights.pth")
    return pretrained_trunk(name, str(folder / "weights.pth"), crop, None)


def assert_holds(trunk, tensors):
    for name, tensor in trunk.backbone.state_dict().items():
        assert name == "pos_embed" or torch.equal(tensor, tensors[name]), name


def picture(size):
    return 255 * torch.rand(1, size, size, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet():
    return weights_of("test_resnet")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: prefixed("backbone.", own), r"Missing: conv1\.0\.weight.*Unexpected: .*begin with 'backbone\.'"),
        (lambda own: {"state_dict": prefixed("module.encoder_q.", own)}, r"begin with 'encoder_q\.'"),
        (lambda own: {"teacher": own, "student": own, "epoch": 3}, r"several parts \(teacher, student\)"),
        (lambda own: weights_of(VIT), r"Missing: conv1.*Unexpected: cls_token.*another backbone"),
        (lambda own: {k: v for k, v in own.items() if k != "bn1.running_var"}, r"Missing: bn1\.running_var\. "),
        (lambda own: own | {"layer4.1.conv1.weight": torch.ones(1)}, r"Unexpected: layer4\.1\.conv1\.weight\. "),
        (lambda own: own | {"bn1.bias": own["bn1.bias"] * torch.nan}, r"NaNs in bn1\.bias"),
        (lambda own: {}, "no tensors"),
        (lambda own: [1, 2], "does not hold weights"),
    ],
)
def test_a_file_that_is_not_the_whole_network_is_refused(resnet, tmp_path, change, message):
    with pytest.raises(WeightsError, match=message):
        trunk_from("test_resnet", change(resnet), tmp_path)


def test_layer_scale_is_not_dropped_and_patches_are_not_resampled(tmp_path):
    with pytest.raises(WeightsError, match=r"Unexpected: blocks\.0\.ls1\.gamma.*LayerScale"):
        trunk_from("vit_tiny_patch16_224", weights_of("vit_tiny_patch16_224", init_values=0.1), tmp_path)
    with pytest.raises(WeightsError, match="patches are 32 px"):
        trunk_from(VIT, weights_of(VIT, patch_size=32), tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda own: {"state_dict": prefixed("module.", own), "epoch": 3},
        lambda own: {name: tensor for name, tensor in own.items() if not name.startswith("fc.")},
        lambda own: {name: tensor for name, tensor in own.items() if "num_batches" not in name},
        lambda own: own | {"fc.1.weight": torch.ones(2, 5)},
        lambda own: own | {"head_dist.bn.weight": torch.ones(5)},
    ],
)
def test_wrappers_and_any_classifier_are_accepted(resnet, tmp_path, change):
    assert_holds(trunk_from("test_resnet", change(resnet), tmp_path), resnet)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_published_weights_load(name):
    try:
        file, source = locate_weights(name, "")
    except WeightsError:
        pytest.skip(f"{name} can't be downloaded here")
    trunk = pretrained_trunk(name, "", SMALL, None)
    assert_holds(trunk, load_file(file))
    assert trunk.spec.source == source and source.startswith(f"timm/{trunk.spec.architecture}.")


def test_metas_own_dinov2_file_loads(tmp_path):
    own = weights_of("vit_small_patch14_dinov2")
    assert_holds(trunk_from("dinov2-small", own | {"mask_token": torch.zeros(1, 384)}, tmp_path, Crop(size=28)), own)


def test_timm_still_converts_another_publishers_names(tmp_path):
    own = weights_of("convnext_atto")
    theirs = {
        name.replace("stem.", "downsample_layers.0.").replace("head.norm", "norm").replace("head.fc", "head"): tensor
        for name, tensor in own.items()
    }
    assert_holds(trunk_from("convnext_atto", {"model": theirs}, tmp_path), own)


def test_a_given_mean_and_std_normalise_the_pixels():
    given = pretrained_trunk(VIT, "random", SMALL, None, mean=[0.1, 0.2, 0.3], std=[0.9, 0.8, 0.7])
    usual = pretrained_trunk(VIT, "random", SMALL, None)
    assert usual.spec.mean == usual.spec.std == [0.5] * 3
    normalised = (picture(64) / 255 - torch.tensor([0.1, 0.2, 0.3])) / torch.tensor([0.9, 0.8, 0.7])
    torch.testing.assert_close(given(picture(64)), usual(255 * (normalised / 2 + 0.5)), atol=1e-4, rtol=0)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands a folder in for the hub's repository lab/model."""

    def download(repository, file, revision):
        if repository != "lab/model" or not (tmp_path / file).exists():
            raise EntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(backbones, "hf_hub_download", download)
    return lambda **config: (tmp_path / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("file", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_a_hub_repository_is_built_as_its_config_says_and_reloads_without_it(publish, tmp_path, file, save):
    arguments = {"img_size": 96, "depth": 3, "init_values": 1e-5, "reg_tokens": 2, "qkv_bias": False, "num_classes": 0}
    preprocessing = {"mean": [0.7, 0.6, 0.7], "std": [0.2, 0.25, 0.2]}
    publish(architecture="vit_tiny_patch16_224", model_args=arguments, pretrained_cfg=preprocessing)
    own = weights_of("vit_tiny_patch16_224", **arguments)
    save(own, tmp_path / file)
    trunk = pretrained_trunk("hf-hub:lab/model", "", SMALL, None)
    assert_holds(trunk, own)
    assert trunk.spec.model_dump(include={"mean", "std", "source"}) == preprocessing | {"source": "lab/model"}
    save_tensors(trunk.state_dict(), tmp_path / "trunk.safetensors")
    (tmp_path / "config.json").unlink()
    loaded = Trunk.load(TrunkSpec.model_validate_json(trunk.spec.model_dump_json()), tmp_path / "trunk.safetensors")
    assert torch.equal(loaded(picture(64)), trunk(picture(64)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": VIT, "model_args": {"mlp_ratio": 5.3375}}, "mlp_ratio=5.3375"),
        ({"architecture": VIT, "model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"architecture": VIT, "model_args": {"in_chans": 1}}, "takes 1 channels"),
        ({"architecture": VIT, "pretrained_cfg": {"mean": [0.5]}}, "mean"),
        ({"architecture": "vit_of_next_year"}, "does not have"),
        ({"architectures": ["Dinov2Model"]}, "does not describe a timm network"),
    ],
)
def test_a_hub_repository_that_a_model_folder_cannot_describe_is_refused(publish, config, message):
    publish(**config)
    with pytest.raises(InputError, match=message):
        pretrained_trunk("hf-hub:lab/model", "random", SMALL, None)


def test_a_dinov2_with_other_arguments_keeps_timms_kernels(publish):
    publish(architecture="vit_small_patch14_dinov2", model_args={"reg_tokens": 4, "depth": 2})
    trunk = pretrained_trunk("hf-hub:lab/model", "random", Crop(size=28), [1, 2])
    plain = trunk(picture(28))
    torch.testing.assert_close(trunk.freeze(Runtime("cpu", "fp32"))(picture(28)), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("backbone", "asked", "fitted"),
    [
        ("vit_tiny_patch16_224", 126, 128),
        (VIT, 100, 96),
        (VIT, 64, 64),
        ("convnext_atto", 126, 128),
        ("test_resnet", 63, 63),
    ],
)
def test_the_crop_is_fitted_to_the_patch_so_that_its_last_pixel_counts(backbone, asked, fitted):
    notices = Notices()
    trunk = pretrained_trunk(backbone, "random", Crop(size=asked, margin=0.3), None, notices=notices)
    assert trunk.spec.crop == Crop(size=fitted, margin=0.3)
    assert [f"{fitted} px instead" in notice for notice in notices] == ([] if asked == fitted else [True])
    changed = picture(fitted)
    changed[0, -1, -1] += 100
    assert not torch.equal(trunk(changed), trunk(picture(fitted)))


def test_a_fitted_size_is_one_that_a_crop_may_have():
    assert (fitted_size(28, 24), fitted_size(2048, 12)) == (48, 2040)


def test_a_saved_trunk_whose_patch_does_not_divide_its_crop_loads_as_it_is(tmp_path):
    fitted = pretrained_trunk("vit_tiny_patch16_224", "random", Crop(size=112), None).spec
    spec = fitted.model_copy(update={"arguments": {"img_size": 126}, "crop": Crop(size=126)})
    saved = Trunk(spec, create_backbone(spec.architecture, spec.arguments))
    save_tensors(saved.state_dict(), tmp_path / "trunk.safetensors")
    assert torch.equal(Trunk.load(spec, tmp_path / "trunk.safetensors")(picture(126)), saved(picture(126)))
