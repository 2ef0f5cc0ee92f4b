import pandas as pd
import pytest
from helpers import TINY
from hypothesis import settings

import demur
from demur.cohorts.phantoms import SECOND_SCANNER, write_phantoms
from demur.errors import WeightsError

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEMUR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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


@pytest.fixture(scope="session")
def trained(phantoms, tmp_path_factory):
    return demur.train(phantoms, tmp_path_factory.mktemp("run"), recipe="thyroid", overrides=TINY)


@pytest.fixture(scope="session")
def model(trained):
    return demur.load(trained.out / "model")


@pytest.fixture(scope="session")
def dinov2_file():
    from demur.nets.backbones import locate_weights

    try:
        return locate_weights("dinov2-small", "")[0]
    except WeightsError:
        pytest.skip("DINOv2's weights can't be downloaded here")
