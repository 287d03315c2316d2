import functools

import pytest

from tests.families import FAMILIES, save_family


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def checkpoint(family, checkpoint_of):
    return checkpoint_of(family)
