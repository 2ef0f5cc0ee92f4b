"""Small builders that several test files use."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from demur.apps.cli.main import main
from demur.data.checked import training_cases
from demur.data.settings import load_recipe
from demur.io.reading import Purpose, read_cohort
from demur.io.rows import ReadOptions
from demur.model.cache import Cache
from demur.progress import Notices
from demur.training.crop_table import crop_cohort
from demur.training.crossval import train_members, with_given_boxes
from demur.training.members import Trainer
from demur.training.trunks import store_trunks

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("DEMUR_DATA", ROOT.parent / "shared" / "data"))
ORDER_SEED = int(os.environ.get("DEMUR_ORDER_SEED", "0"))
"""Seeds the random order in which a workspace adds its cases. Tests must pass with any."""
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the real data is absent; set DEMUR_DATA")

TINY = {
    "backbone": "resnet10t",
    "weights": "random",
    "crop.size": 48,
    "heads.layers": [1, 2],
    "heads.loose_boxes": 0,
    "heads.width": 16,
    "heads.hidden": 16,
    "heads.epochs": 4,
    "heads.min_steps": 60,
    "heads.learning_rate": 4e-3,
    "members": 2,
    "folds": 3,
    "policy.rule_out.target": 0.9,
    "policy.rule_out.ceiling": 0.25,
    "policy.rule_in.target": 0.8,
}
TWO_FOLDS = TINY | {"folds": 2}
TINY_FINDER = TINY | {
    "find_lesions": True,
    "heads.loose_boxes": 2,
    "finder.size": 64,
    "finder.varied_frames": 0,
    "finder.channel_dropout": 0.0,
    "finder.epochs": 12,
    "finder.width": 16,
    "finder.min_steps": 200,
    "finder.learning_rate": 8e-3,
}
TINY_FINETUNE = TINY | {
    "method": "finetune",
    "backbone": "test_resnet",
    "protocol": "holdout",
    "run_folds": 1,
    "crop.size": 32,
    "finetune.epochs": 3,
    "finetune.frozen_epochs": 1,
    "finetune.hidden": 16,
    "finetune.backbone_learning_rate": 1e-3,
}


def without_figures():
    """Drawing takes most of a small report's time."""
    return mock.patch("demur.report.page.save_chart", lambda chart, folder: "data:,")


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def run(*arguments):
    """The command line, in this process. Returns its exit status."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code


def read(source, mask_components=False, **options):
    return read_cohort([Path(source)], ReadOptions(**options), Notices(), Purpose(mask_components=mask_components))


def trainer_for(source, recipe_name, settings, scratch, cache=None):
    recipe, store, cohort = load_recipe(recipe_name, settings), Cache(cache), read(source)
    trunks = store_trunks(recipe, store, Notices())
    checks, table = crop_cohort(cohort, [trunk.spec.crop for trunk in trunks], recipe.slides, scratch)
    return Trainer(training_cases(cohort, checks, [], recipe.seed, False, Notices()), table, recipe, trunks, store)


def cross_validated(trainer, parts):
    """The last of `parts` is the final model's."""
    return with_given_boxes(trainer, train_members(trainer, [parts])[0], trainer.runtime)


def calibrated(cases, seed=0, spread=2.0):
    """Labels, and the probabilities that they were drawn from."""
    rng = np.random.default_rng(seed)
    probability = expit(rng.normal(0, spread, cases))
    return rng.random(cases) < probability, probability


def texture(seed=0, shape=(96, 128), grain=2.0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), grain)
    return (128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(texture() if pixels is None else pixels).save(path, **options)
    return path


def save_dicom(path, pixels, photometric="MONOCHROME2", bits=8, compress=None, **elements):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(elements)
    if compress:
        dataset.compress(compress)
    dataset.save_as(path, enforce_file_format=True)
    return path


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def empty_phantom(rng):
    """The phantoms' speckle, with no nodule in it."""
    speckle = np.hypot(*(gaussian_filter(rng.normal(size=(176, 224)), (0.7, 1.4)) for _ in range(2)))
    shown = 135 * (speckle / speckle.mean()) ** 0.55 * np.exp(-np.arange(176)[:, None] / 900)
    return Image.fromarray(shown.clip(0, 255).astype(np.uint8))
