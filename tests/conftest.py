import gc
import json
import random
import shutil
from contextlib import closing, nullcontext

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import ORDER_SEED, ROOT, TINY, TINY_FINDER, empty_phantom, without_figures
from hypothesis import settings
from PIL import Image

import demur
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.data.crop import Crop
from demur.errors import WeightsError
from demur.files import file_digest
from demur.io.images.crops import region
from demur.io.phantoms import SECOND_SCANNER, write_phantoms
from demur.model.loaded import predictor_of
from demur.stats.metrics import RESAMPLES

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The finder takes long to train, so only one of the two runs does it."""
    for item in items:
        if "finding" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # The longest test starts first, so that no worker is left waiting for it at the end.
    items.sort(key=lambda item: not item.name.startswith("test_the_demo_the_tutorial"))


def pytest_collection_finish():
    """The libraries are loaded by now, and the garbage collector would search them again in every test."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEMUR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def _seeded_order():
    random.seed(ORDER_SEED)


@pytest.fixture(autouse=True)
def _figures_only_where_marked(request):
    """Wider fixtures are built first, and so draw theirs."""
    with nullcontext() if request.node.get_closest_marker("draws") else without_figures():
        yield


@pytest.fixture(scope="session", autouse=True)
def _few_resamples():
    """A small run would spend most of its time on intervals and forecasts that its test does not read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("demur.stats.metrics.RESAMPLES", 200)
        patch.setattr("demur.stats.policy._REPEATS", 3)
        yield


@pytest.fixture
def all_resamples(monkeypatch):
    monkeypatch.setattr("demur.stats.metrics.RESAMPLES", RESAMPLES)


@pytest.fixture
def workspace(model, tmp_path):
    with closing(Workspace(predictor_of(model), tmp_path / "work")) as own:
        yield own


@pytest.fixture(scope="module")
def chromium():
    from browsing import browsers

    yield from browsers()


@pytest.fixture
def visit(chromium):
    from browsing import pages

    yield from pages(chromium)


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 360)


@pytest.fixture(scope="session")
def like_phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("like"), 120, seed=5)


@pytest.fixture(scope="session")
def shifted_phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("shifted"), 240, SECOND_SCANNER, seed=2)


@pytest.fixture
def rows(phantoms):
    """The phantoms' manifest with absolute paths, to change and save anywhere."""
    table = pd.read_csv(phantoms)
    return table.assign(image=[str(phantoms.parent / image) for image in table.image])


@pytest.fixture
def new_rows(like_phantoms):
    """Like `rows`, of 120 images that `model` has not seen."""
    table = pd.read_csv(like_phantoms)
    return table.assign(image=[str(like_phantoms.parent / image) for image in table.image])


@pytest.fixture(scope="session")
def trained(phantoms, tmp_path_factory):
    return demur.train(phantoms, tmp_path_factory.mktemp("run"), recipe="thyroid", overrides=TINY)


@pytest.fixture(scope="session")
def model(trained):
    return demur.load(trained.out / "model")


@pytest.fixture(scope="session")
def dinov2_file():
    from demur.training.nets.backbones import locate_weights

    try:
        return locate_weights("dinov2-small", "")[0]
    except WeightsError:
        pytest.skip("DINOv2's weights can't be downloaded here")


@pytest.fixture(scope="session")
def stored_dinov2(dinov2_file, tmp_path_factory):
    """A folder of the stored DINOv2 models. A trunk is too large to keep, so only its position embedding is."""
    from demur.training.nets.trunk import pretrained_trunk

    stored = ROOT / "tests" / "formats" / "2-dinov2"
    root, pretrained = tmp_path_factory.mktemp("stored"), pretrained_trunk("dinov2-small", "", Crop(size=56), [2])
    blocks = {name: tensor.contiguous().numpy() for name, tensor in pretrained.state_dict().items()}
    for card in stored.glob("*/model.json"):
        folder = shutil.copytree(card.parent, root / card.parent.name)
        for name, digest in json.loads(card.read_text())["checksums"].items():
            kept = stored / "weights" / f"{digest[:12]}.safetensors"
            if "trunk" in name:
                safetensors.numpy.save_file(blocks | safetensors.numpy.load_file(kept), folder / name)
            else:
                shutil.copy(kept, folder / name)
            assert file_digest(folder / name) == digest
    return root


@pytest.fixture(scope="session")
def lesion_crop(model, like_phantoms, tmp_path_factory):
    """A lesion that the model decides, cut out with the model's own margin."""
    table, listed = model.predict(like_phantoms), pd.read_csv(like_phantoms)
    row = listed.loc[table.unfamiliarity[table.probability > 0.9].idxmin()]
    image, path = Image.open(like_phantoms.parent / row.image), tmp_path_factory.mktemp("crop") / "crop.png"
    image.crop(region(Box(row.xmin, row.ymin, row.xmax, row.ymax), model.card.trunks[0].crop, image.size)).save(path)
    return path


@pytest.fixture(scope="session")
def empty_frames(tmp_path_factory):
    """Phantoms' tissue, with no nodule."""
    folder, rng = tmp_path_factory.mktemp("empty"), np.random.default_rng(0)
    for number in range(66):
        empty_phantom(rng).save(folder / f"empty-{number}.png")
    return folder


@pytest.fixture(scope="session")
def finding(phantoms, empty_frames, tmp_path_factory):
    out = tmp_path_factory.mktemp("finding")
    return demur.train(phantoms, out, recipe="thyroid", overrides=TINY_FINDER, no_lesion=empty_frames)


@pytest.fixture(scope="session")
def finder_model(finding):
    return demur.load(finding.out / "model")
