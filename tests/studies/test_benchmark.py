"""`benchmark`, with tiny random networks on phantoms."""

import numpy as np
import pandas as pd
import pytest
from helpers import save
from PIL import Image
from sklearn.linear_model import LogisticRegression

import demur
from demur.data.boxes import Box
from demur.data.crop import Crop
from demur.errors import InputError
from demur.io.images.crops import region
from demur.training.nets.few_shot import Episode, episode_logits

SUITE = """
test = 0.15
[train]
cohort = '{train}'
[[shifts]]
name = "site"
cohort = '{site}'
kind = "in-distribution"
[[shifts]]
name = "subtypes"
cohort = "subtypes"
positive = ["a", "b"]
kind = "out-of-distribution"
[settings]
backbone = "test_resnet"
weights = "random"
crop.size = 32
finetune.epochs = 1
heads.min_steps = 40
few_shot = {{ episodes = 4, validate_every = 2, validation_episodes = 3, queries = 3 }}
policy.kind = "empirical"
[recipes.ensemble]
members = 2
[recipes.histology]
members = 2
"""


@pytest.fixture
def suite(phantoms, shifted_phantoms, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        stripes = np.tile(np.repeat(np.uint8([0, 230]), 4 * (1 + number % 2)), (64, 8))[:, :64]
        # Each band is shifted at random, or the pictures of a class would be near copies, and so one patient's.
        stripes = np.concatenate([np.roll(band, rng.integers(16), axis=1) for band in np.split(stripes, 8)])
        save(
            tmp_path / f"subtypes/{'ab'[number % 2]}/{number}.png",
            stripes + rng.integers(20, size=(64, 64), dtype=np.uint8),
        )
    (tmp_path / "suite.toml").write_text(SUITE.format(train=phantoms, site=shifted_phantoms))
    return tmp_path / "suite.toml"


@pytest.fixture
def right_by_colour(phantoms, shifted_phantoms):
    """The share of each class at the second scanner that scikit-learn gets right from the crop's mean alone."""

    def means(manifest):
        table = pd.read_csv(manifest)
        images = [Image.open(manifest.parent / name) for name in table.image]
        boxes = map(Box._make, table[list(Box._fields)].to_numpy())
        crops = (image.crop(region(box, Crop(), image.size)) for image, box in zip(images, boxes, strict=True))
        return [[np.mean(crop)] for crop in crops], table.label

    colours, truth = means(shifted_phantoms)
    return (truth == LogisticRegression().fit(*means(phantoms)).predict(colours)).groupby(truth).mean()


@pytest.mark.slow
def test_every_method_on_every_shift(right_by_colour, suite, tmp_path, capsys):
    demur.benchmark(suite, tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/results.csv")
    assert list(table) == ["method", "cohort", "subset", "metric", "value", "low", "high"]
    assert list(table.method.unique()) == ["baseline", "mc_dropout", "ensemble", "few_shot", "histology", "mean_colour"]
    value = table.set_index(["method", "cohort", "subset", "metric"]).value.sort_index()
    assert value["histology", "internal", "all", "auroc"] > 0.85
    assert value["histology", "subtypes", "a", "ood_auroc_unfamiliarity"] > 0.95
    assert np.isnan(value["histology", "subtypes", "all", "auroc"])
    for subset, rate in {"malignant": "sensitivity", "benign": "specificity"}.items():
        assert value["mean_colour", "site", subset, rate] == pytest.approx(right_by_colour[subset], abs=0.06)
    assert (
        value["histology", "subtypes", "all", "wrong_unreviewed_count"]
        == 0
        < value["histology", "site", "all", "wrong_unreviewed_count"]
    )
    assert value["few_shot", "subtypes", "all", "accuracy"] > 0.9 and "internal" not in value["few_shot"]
    assert "ood_auroc_mutual_information" in value["mc_dropout", "site", "all"]
    assert "Few-shot saw 5 labelled cases" in (tmp_path / "out/report.html").read_text()
    capsys.readouterr()
    fewer = {
        "methods": ["ensemble"],
        "shifts": [{"name": "new", "cohort": "subtypes", "positive": "a", "kind": "in-distribution"}],
    }
    demur.benchmark(suite, tmp_path / "again", overrides=fewer)
    assert "Reusing 2 of 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "message"),
    [("methods=ensembel", "Did you mean ensemble"), ("data_root=nowhere", "do not exist.*subtypes")],
)
def test_mistakes_are_reported_before_anything_trains(suite, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        demur.benchmark(suite, tmp_path / "out", overrides=[setting], cache=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/members/*"))


def test_prototype_logits_are_minus_the_euclidean_distance():
    embeddings = np.float32([[0, 0], [0, 2], [3, 4], [3, 6], [0, 1]])
    episode = Episode(np.arange(2), np.array([[0, 1], [2, 3]]), np.array([4]), np.array([0]))
    assert episode_logits(embeddings, episode).tolist() == [[0, -5]]
