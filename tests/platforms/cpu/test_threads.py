"""The kernels run on PyTorch's threads, from any Python thread or forked worker."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import modelzoo
from modelzoo.layers import GatedMLP, Linear, RMSNorm
from modelzoo.platforms import cpu
from tests.families import fields_of
from tests.support import assert_close, native, noisy, random_prompts, threads


@pytest.fixture
def layers():
    return torch.nn.Sequential(noisy(RMSNorm(512)), GatedMLP(512, 700)).requires_grad_(False)


@pytest.mark.parametrize("rows", [1, 7])
def test_the_number_of_threads_changes_no_bit(layers, rows):
    x, results = torch.randn(rows, 512), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(layers(x))
    assert all(torch.equal(result, results[0]) for result in results)


def test_there_is_no_second_pool(layers):
    with threads(3):
        torch.ones(1 << 20).sum()
        before = {thread.id for thread in psutil.Process().threads()}
        layers(torch.randn(7, 512))
        assert {thread.id for thread in psutil.Process().threads()} <= before


def test_python_threads_share_layers(layers):
    inputs = [torch.randn(1 + index % 3, 512) for index in range(200)]
    with threads(2), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(layers, inputs))
        assert all(map(torch.equal, results, map(layers, inputs)))


def test_engines_in_several_threads_record_their_own_graphs():
    model, prompts = noisy(modelzoo.from_config(fields_of("qwen2_moe"), device="cpu")), random_prompts(*range(1, 9))

    def generate(prompt):
        return modelzoo.Engine(model).generate(prompt, max_new_tokens=20)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, prompts)) == list(map(generate, prompts))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers_forked_after_the_threads_have_run(layers):
    rows = list(torch.randn(8, 512))
    with threads(2):
        expected = native(layers, torch.stack(rows))
        layers(torch.stack(rows))
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        loader = DataLoader(rows, 2, collate_fn=lambda batch: layers(torch.stack(batch)), **options)
        assert_close(torch.cat(list(loader)), expected)


def test_the_number_of_threads_does_not_decide_which_kernel_multiplies(monkeypatch):
    monkeypatch.setattr(cpu, "has_feature", lambda _: False)
    layer, x, results = Linear(512, 1100, dtype=torch.float16), torch.randn(64, 512).half(), []
    for count in (1, 5):
        with threads(count):
            results.append(layer(x))
    assert torch.equal(*results)
