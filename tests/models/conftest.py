import functools

import pytest

from modelzoo.conformance.families import FAMILY_OPTIONS
from tests.families import save_family


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILY_OPTIONS)
def family(request):
    return request.param


@pytest.fixture
def checkpoint(family, checkpoint_of):
    return checkpoint_of(family)
