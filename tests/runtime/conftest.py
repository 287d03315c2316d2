import pytest

import modelzoo


@pytest.fixture
def model(tiny):
    return modelzoo.from_pretrained(tiny)


@pytest.fixture
def engine(model):
    return modelzoo.Engine(model)
