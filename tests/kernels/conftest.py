import pytest

from tests.support import DTYPES


@pytest.fixture(autouse=True)
def _only_kernels(kernels):
    pass


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param
