"""Grad-CAM, on a synthetic lesion whose place is known."""

import numpy as np
import pytest
from helpers import TINY, TINY_FINETUNE, save, texture, trainer_for

import demur
from demur.data.case import View
from demur.data.policy import Scaling
from demur.io.loading import load_view
from demur.training.crossval import train_members
from demur.training.freeze import network_of
from demur.training.nets.network import Network
from demur.training.partitions import partition
from demur.workers import parallel_map

FINE_TUNED = TINY_FINETUNE | {"finetune.frozen_epochs": 0, "finetune.epochs": 5, "finetune.batch": 16, "members": 1}
DINOV2 = {"backbone": "dinov2-small", "weights": "", "crop.size": 70}


def test_explanations_stay_inside_their_folder(model, rows, tmp_path):
    rows[:3].assign(id=["../up", "a/b", "a_b"]).to_csv(tmp_path / "m.csv", index=False)
    demur.predict(model, tmp_path / "m.csv", out=tmp_path / "p.csv", explain=tmp_path / "maps", explain_with="member")
    assert len(list((tmp_path / "maps").iterdir())) == len(list(tmp_path.rglob("*.png"))) == 3


def plant(seed, lesion):
    """Two bright patches: both of level stripes, or the first a lesion of upright ones. Returns its corner too."""
    rng, pixels = np.random.default_rng(seed), texture(seed, (64, 64)) // 2
    corners = rng.permutation([(0, 0), (0, 32), (32, 0), (32, 32)])[:2] + rng.integers(4, 13, (2, 2))
    upright = np.tile(np.uint8([[255, 255, 150, 150]]), (16, 4))
    for (top, left), patch in zip(corners, (upright if lesion else upright.T, upright.T), strict=True):
        pixels[top : top + 16, left : left + 16] = patch
    return pixels, corners[0]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    for seed in range(200):
        save(folder / f"{seed % 2}/{seed}.png", plant(seed, seed % 2)[0])
    return folder


def trained_network(cohort, settings, scratch):
    trainer = trainer_for(cohort, "fast", settings, scratch)
    ((fitted,),) = train_members(trainer, [[partition(trainer.cases, trainer.recipe, "all", np.arange(0))]])
    return Network(network_of(fitted.jobs), trainer.runtime), fitted.jobs[0].history[-1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"crop.size": 64, "heads.min_steps": 200},
        TINY | DINOV2 | {"heads.layers": [2, 4], "heads.learning_rate": 1e-3},
        FINE_TUNED | {"crop.size": 128, "finetune.backbone_learning_rate": 3e-3},
        FINE_TUNED | DINOV2 | {"finetune.epochs": 3, "finetune.backbone_learning_rate": 2e-5, "finetune.batch": 8},
    ],
    ids=["frozen convolutional", "frozen transformer", "fine-tuned convolutional", "fine-tuned transformer"],
)
def test_gradcam_finds_a_planted_lesion(settings, planted, tmp_path, request, monkeypatch):
    for module in ("jobs", "trunks"):  # Grad-CAM runs in torch, and an export takes longer than the training.
        monkeypatch.setattr(f"demur.training.{module}.save_graph", lambda *_: None)
    if not settings["weights"]:
        request.getfixturevalue("dinov2_file")
    network, loss = trained_network(planted, settings | {"protocol": "holdout"}, tmp_path)
    assert loss < 0.5, "a network that has learnt nothing has nothing to show"

    crop = network.trunks[0].spec.crop

    def heat_of(seed):
        view = View(save(tmp_path / f"{seed}.png", plant(seed, True)[0]))
        return network.gradcam(
            load_view(view, [crop])[1][crop],
            [1],
            dict.fromkeys(range(len(network.members)), Scaling(scale=[1, 1], bias=[0, 0])),
        )

    seeds, hits = range(1000, 1040), []
    for seed, heat in zip(seeds, parallel_map(heat_of, seeds), strict=True):  # In threads, as `predict` does.
        peak = np.argwhere(heat > 0.9).mean(axis=0) * 64 / len(heat)  # At the border, a peak is a plateau.
        hits.append(np.abs(peak - plant(seed, True)[1] - 8).max() <= 13)
    assert sum(hits) >= 28  # A peak on either bright patch, at random, would pass less than once in a hundred.
