"""`modelzoo bench`: a model's speed through the engine, beside the floor that the device's measured rates set."""

from collections.abc import Callable, Sequence
from functools import partial

from modelzoo.benchmark import tables
from modelzoo.benchmark.floor import floor_seconds
from modelzoo.benchmark.timing import Ceilings, Timing, seconds
from modelzoo.benchmark.workloads import Workload
from modelzoo.models import CausalLM
from modelzoo.runtime import Engine
from modelzoo.runtime.options import Options


def engine_seconds(new_engine: Callable[[], Engine], workload: Workload, vocab_size: int) -> float:
    """By the wall clock, once kernels are compiled."""
    prompts = workload.prompts(vocab_size)

    def run(engine: Engine, new_tokens: int) -> None:
        options: Options = {**workload.sampling, "max_new_tokens": new_tokens, "ignore_eos": True, "stop": []}
        if any(len(result.token_ids) < new_tokens for result in engine.generate(prompts, **options)):
            raise ValueError(f"The {workload.label} workload does not fit in the model's context or the cache.")

    if workload.kind == "offline":
        # A new engine each time, so that taking the cache and recording graphs count.
        return seconds(lambda: run(new_engine(), workload.new_tokens), 1)
    engine = new_engine()
    if workload.kind == "scoring":
        return seconds(lambda: engine.score(prompts), 3)
    whole = seconds(lambda: run(engine, workload.new_tokens))
    return whole - seconds(lambda: run(engine, 1)) if workload.kind == "decode" else whole


def print_report(model: CausalLM, workloads: Sequence[Workload], settings: dict[str, object]) -> None:
    """A row for each workload, as soon as it is known. `settings` are the engine's."""
    if settings.get("keep_prefix_cache"):
        raise ValueError("With keep_prefix_cache, a repeated workload would time only the cache.")
    new_engine = partial(Engine, model, **settings | {"progress": False})  # type: ignore[arg-type]
    new_engine = partial(new_engine, tokenizer=new_engine().tokenizer)
    ceilings = Ceilings.measure(model.device, model.dtype)
    tables.machine(model.device, ceilings)
    tables.model_header(())
    for workload in workloads:
        taken, tokens = engine_seconds(new_engine, workload, model.config.vocab_size), workload.counted_tokens
        floor = floor_seconds(workload, model, ceilings)
        tables.model_row(Timing(f"{workload.label}: {workload.sizes}", taken / tokens, {}, floor / tokens), ())
