import pytest
import torch

from modelzoo.runtime.execution.sampler import Draw, uniforms
from modelzoo.runtime.requests.options import SamplingParams
from tests.support import DEVICE, ON_GPU, native, randn

pytestmark = pytest.mark.also_on_cpu

UNFILTERED = SamplingParams(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0)


def draws(logits, count, **rules):
    seeds = torch.randint(1 << 62, (count,), device=DEVICE)
    positions = torch.randint(1 << 20, (count,), device=DEVICE, dtype=torch.int32)
    arguments = (logits.expand(count, -1), seeds, positions, UNFILTERED._replace(**rules))
    return Draw()(*arguments), native(Draw(), *arguments)


@pytest.mark.parametrize(
    "rules",
    [
        {"temperature": 0.5},
        {"temperature": 1e-300},
        {"top_k": 5},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"temperature": 1e30, "top_k": 2},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_the_same_numbers_draw_the_same_tokens(kernel_set, dtype, rules):
    logits = 2 * randn(1, 2100, dtype=dtype) - 4
    logits[0, ::7] = -torch.inf
    actual, expected = draws(logits, 500 if ON_GPU or kernel_set == "cpu" else 3, **rules)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("rules", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_equal_logits_pass_together(rules):
    logits = torch.tensor([[-0.01, 0.0, -0.0, 0.01, 0.0, -0.02]], device=DEVICE, dtype=torch.float16)
    for tokens in draws(logits, 24, **rules):
        assert set(tokens.tolist()) == {1, 2, 3, 4}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token_of_the_vocabulary(value):
    tokens, _ = draws(torch.full((1, 1030), value, device=DEVICE, dtype=torch.float16), 1, top_k=3, top_p=0.5)
    assert 0 <= int(tokens) < 1030


@pytest.mark.gpu
def test_a_real_vocabulary(dtype):
    actual, expected = draws(randn(1, 151_936, dtype=dtype) * 3, 256, top_p=0.9, temperature=0.8)
    # The two sum the probabilities in different orders, which can move the cut by one very unlikely token.
    assert (actual == expected).float().mean() > 0.9


def test_the_random_numbers_are_splitmix64s_and_even():
    positions = torch.arange(1, 100_001, device=DEVICE)
    numbers = uniforms(torch.zeros_like(positions), positions)
    assert int(numbers[0]) == 0xE220A8397B1DCDAF >> 33
    assert (numbers.float().histc(10, 0, 2**31) - 10_000).abs().max() < 400
