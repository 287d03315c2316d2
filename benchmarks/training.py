"""One training step on a GPU, with AdamW in bf16: modelzoo, transformers, and transformers with Liger if installed."""

import gc
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from benchmarks.contenders import our_model, transformers_model
from modelzoo.platforms.clock import seconds

SEQUENCES, TOKENS = 4, 2048


class Step(NamedTuple):
    contender: str
    seconds: float
    peak_bytes: int


def training_steps(shape: str, device: torch.device, with_peers: bool) -> Iterator[Step]:
    """Run it last: Liger patches transformers for the rest of the process."""

    def peer(liger: bool) -> Any:
        model = transformers_model(shape, device, torch.bfloat16)
        model.config.use_cache = False
        if liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model=model)
        return model

    yield _step("modelzoo", lambda: our_model(shape, device))
    if with_peers:
        yield _step("transformers", lambda: peer(liger=False))
    if with_peers and find_spec("liger_kernel"):
        yield _step("transformers with Liger", lambda: peer(liger=True))


def _step(contender: str, build: Callable[[], Any]) -> Step:
    gc.collect()
    torch.accelerator.empty_cache()
    before = torch.accelerator.memory_allocated()
    model = build().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (SEQUENCES, TOKENS), device=model.device)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.accelerator.reset_peak_memory_stats()
    return Step(contender, seconds(step, model.device, 9), torch.accelerator.max_memory_allocated() - before)
