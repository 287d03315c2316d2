"""`modelzoo bench`: a model's speed through the engine, beside the floor that the device's measured rates set."""

from collections.abc import Sequence
from typing import Any

from modelzoo.models import CausalLM
from modelzoo.platforms.clock import seconds
from modelzoo.runtime import Engine
from modelzoo.runtime.protocol import check_runnable
from modelzoo.runtime.requests.options import Options
from modelzoo.throughput import tables
from modelzoo.throughput.floor import floor_seconds
from modelzoo.throughput.timing import Ceilings, Timing
from modelzoo.throughput.workloads import Workload

#: Decoding is timed as a difference, which beyond this would be mostly noise.
_MAX_PREFILL_SHARE = 0.95


def engine_seconds(model: CausalLM, workload: Workload, **settings: Any) -> float:
    """By the wall clock, once kernels are compiled. `settings` are the engine's."""
    prompts, device = workload.prompts(model.config.vocab_size), model.device
    settings["progress"] = False
    engine = Engine(model, **settings)

    def run(engine: Engine, new_tokens: int) -> None:
        options: Options = {**workload.sampling, "max_new_tokens": new_tokens, "ignore_eos": True, "stop": []}
        if any(len(result.token_ids) < new_tokens for result in engine.generate(prompts, **options)):
            raise ValueError(f"The {workload.label} workload does not fit in the model's context or the cache.")

    if workload.kind == "offline":
        # A new engine each time, so that taking the cache and recording graphs count.
        settings["tokenizer"] = engine.tokenizer
        return seconds(lambda: run(Engine(model, **settings), workload.new_tokens), device, 1)
    if workload.kind == "scoring":
        return seconds(lambda: engine.score(prompts), device, 3)
    whole = seconds(lambda: run(engine, workload.new_tokens), device)
    prefill = seconds(lambda: run(engine, 1), device) if workload.kind == "decode" else 0
    if prefill > _MAX_PREFILL_SHARE * whole:
        raise ValueError("Decoding is too short to time beside the prompts' prefill. Raise --new-tokens.")
    return whole - prefill


def print_report(model: CausalLM, workloads: Sequence[Workload], settings: dict[str, Any]) -> None:
    """A row for each workload, as soon as it is known. `settings` are the engine's."""
    check_runnable(model)
    if settings.get("keep_prefix_cache"):
        raise ValueError("With keep_prefix_cache, a repeated workload would time only the cache.")
    ceilings = Ceilings.measure(model.device, model.dtype)
    tables.machine(model.device, ceilings)
    tables.model_header(())
    for workload in workloads:
        taken, tokens = engine_seconds(model, workload, **settings), workload.counted_tokens
        floor = floor_seconds(workload, model, ceilings)
        tables.model_row(Timing(f"{workload.label}: {workload.sizes}", taken / tokens, {}, floor / tokens), ())
