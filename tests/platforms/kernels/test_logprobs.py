from contextlib import nullcontext

import pytest
import torch

from modelzoo.layers.logits import Logprobs
from tests.support import DEVICE, assert_close, native, randn

pytestmark = pytest.mark.also_on_cpu


@pytest.mark.parametrize("shape", [(3, 1), (5, 101), (2, 4096), (3, 20001), (0, 7)])
def test_strided_logits(shape, dtype):
    logits = (10 * randn(shape[0], shape[1] + 3, dtype=dtype))[:, 2:-1]
    for targets in (None, torch.randint(shape[1], shape[:1], device=DEVICE)):
        assert_close(Logprobs()(logits, targets), native(Logprobs(), logits, targets))


def test_ties_go_to_the_first_token_and_whole_tiles_may_be_banned(dtype):
    logits = torch.full((1, 20000), -torch.inf, dtype=dtype, device=DEVICE)
    logits[0, [5000, 5001, 9000, 19999]] = 3
    assert_close(Logprobs()(logits), (-torch.tensor([4.0], device=DEVICE).log(), torch.tensor([5000], device=DEVICE)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [slice(7, 8), slice(4096, None), slice(None)], ids=str)
def test_a_value_that_is_not_finite_shows_and_still_gives_a_valid_token(value, columns):
    logits = randn(1, 5000)
    logits[:, columns] = value
    logprob, token = Logprobs()(logits)
    assert logprob.isnan()
    assert 0 <= token < 5000


def test_a_target_outside_the_row_is_not_read(kernel_set, dtype):
    logits, targets = randn(3, 50, dtype=dtype), torch.tensor([50, 3, -1], device=DEVICE)
    with pytest.raises(IndexError, match="outside the vocabulary") if kernel_set == "cpu" else nullcontext():
        assert Logprobs()(logits, targets)[0].isnan().tolist() == [True, False, True]
    with pytest.raises(ValueError, match="one target per row"):
        Logprobs()(logits, torch.tensor([1], device=DEVICE))
