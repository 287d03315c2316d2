"""Timing a workload through modelzoo's engine and through transformers, by the wall clock."""

import copy
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.shapes import SHAPES
from benchmarks.variants import Variant
from modelzoo import Engine, from_config, from_pretrained
from modelzoo.models import CausalLM
from modelzoo.platforms.clock import now, seconds
from modelzoo.platforms.cpu import has_matmul_for
from modelzoo.runtime.requests.options import Options
from modelzoo.throughput import engine_seconds

COMPILED, IN_FP32 = "transformers, compiled", "transformers, fp32"
#: Padded `generate` holds every prompt's activations at once, and 256 long ones do not fit beside a large model.
_PEER_BATCH_ELEMENTS = 1 << 19


@contextmanager
def _subclassed(model: CausalLM, workload: Variant) -> Iterator[None]:
    """Within the block, the family, blocks and norms are empty subclasses, if the workload says so."""
    parts = [model, *(each for each in model.modules() if getattr(each, "slot", None) in ("norm", "block"))]
    classes: dict[Any, type] = {each: type(each) for each in parts if workload.empty_subclasses}
    subclasses = {builtin: type("Mine", (builtin,), {}) for builtin in set(classes.values())}
    for module, builtin in classes.items():
        module.__class__ = subclasses[builtin]
    yield
    for module, builtin in classes.items():
        module.__class__ = builtin


def our_model(shape: str, device: torch.device) -> CausalLM:
    if shape in SHAPES:
        return from_config(SHAPES[shape], device=device, dtype=torch.bfloat16)
    return from_pretrained(shape, device=device, dtype=torch.bfloat16)


def our_seconds(model: CausalLM, workload: Variant) -> float:
    if workload.streams:
        return _stream_seconds(model, workload)
    with _subclassed(model, workload):
        return engine_seconds(model, workload, batch_invariant=workload.batch_invariant)


def _stream_seconds(model: CausalLM, workload: Variant) -> float:
    engine, (prompt,) = Engine(model.eval()), workload.prompts(model.config.vocab_size)

    def taken(new_tokens: int) -> float:
        options: Options = {**workload.sampling, "max_new_tokens": new_tokens, "ignore_eos": True}
        return seconds(lambda: list(engine.stream(prompt, **options)), model.device)

    return taken(workload.new_tokens) - taken(1)


def scoring_bytes(shape: str, device: torch.device) -> int:
    """The most device memory that the scoring workload takes for its activations and logits together."""
    engine = Engine(our_model(shape, device), progress=False)
    prompts = Variant.named("scoring", on_cpu=False)[0].prompts(engine.model.config.vocab_size)
    torch.cuda.reset_peak_memory_stats()
    engine.score(prompts)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def transformers_model(shape: str, device: torch.device, dtype: torch.dtype) -> Any:
    model: Any
    if shape in SHAPES:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(SHAPES[shape])).get_text_config()
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(shape, dtype=dtype)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model.to(device).eval()


def peer_timer(name: str, shape: str, device: torch.device) -> Callable[[Variant], float | None]:
    """It gives None where this kind of transformers has no part in a workload, or does not fit in memory."""
    model = transformers_model(shape, device, torch.float32 if name == IN_FP32 else torch.bfloat16)
    # Without instructions for the dtype, one long prompt would take over a minute.
    only_decodes = name == COMPILED or (device.type == "cpu" and not has_matmul_for(model.dtype))

    def measure(workload: Variant) -> float | None:
        if workload.has_peers and (not only_decodes or workload.label == "decode"):
            with suppress(torch.OutOfMemoryError):
                return transformers_seconds(model, workload, compiled=name == COMPILED)
        return None

    return measure


def transformers_seconds(model: Any, workload: Variant, *, compiled: bool = False) -> float:
    prompts = workload.prompts(model.config.vocab_size)
    batch_size = _PEER_BATCH_ELEMENTS // model.config.hidden_size
    first_token_at: list[float] = []

    def note_first_token(input_ids: Tensor, scores: Tensor) -> Tensor:
        if not first_token_at:
            first_token_at.append(now(model.device))
        return scores

    def run() -> float:
        first_token_at.clear()
        start = now(model.device)
        for index in range(0, len(prompts), batch_size):
            rows = [torch.tensor(prompt) for prompt in prompts[index : index + batch_size]]
            ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(model.device)
            model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=workload.new_tokens,
                do_sample=False,
                logits_processor=[note_first_token],
                cache_implementation="static" if compiled else None,
            )
        return now(model.device) - (first_token_at[0] if workload.kind == "decode" else start)

    @torch.no_grad()
    def score() -> None:
        for ids in torch.tensor(prompts, device=model.device).split(4):
            logits = model(ids, use_cache=False).logits[:, :-1]
            logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids[:, 1:, None]).tolist()

    if workload.kind == "scoring":
        return seconds(score, model.device, 3)
    if workload.kind == "offline":
        # cuDNN attention builds a plan for each new length, which only slows a call that sees each length once.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return run()
    return statistics.median(
        [run() for _ in range(5 if compiled else 4 if workload.kind == "prefill" else 2)][2 if compiled else 1 :]
    )
