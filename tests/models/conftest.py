import functools
import shutil

import pytest

from modelzoo.conformance.families import FAMILY_OPTIONS
from tests.families import save_family


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILY_OPTIONS)
def family(request):
    return request.param


@pytest.fixture
def checkpoint(family, checkpoint_of):
    return checkpoint_of(family)
