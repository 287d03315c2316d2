"""lm-evaluation-harness on small local tasks, through our back end and through its transformers one."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from lm_eval import simple_evaluate
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from modelzoo import evaluation
from modelzoo.platforms.cpu import has_matmul_for

#: The harness's model name and arguments for each column.
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "modelzoo": (evaluation.NAME, {}),
    "transformers": ("hf", {}),
    "transformers, batches of 8": ("hf", {"batch_size": 8}),
}
_NAMES = ("Ada", "Bashir", "Chen", "Dagny", "Émile", "Farah", "Goran", "Hana")
_THINGS = ("apples", "books", "coins", "eggs", "marbles", "pencils", "stamps", "tickets")
_PLACES = ("market", "library", "station", "harbour", "school fair", "corner shop")
_SCORED = {"output_type": "multiple_choice", "doc_to_target": "answer", "metric_list": [{"metric": "acc"}]}
#: Shaped like MMLU, HellaSwag, GSM8K and WikiText.
_TASKS: dict[str, dict[str, Any]] = {
    "letters": {
        **_SCORED,
        "doc_to_text": "{{story}} How many are there now?\n{{options}}\nAnswer:",
        "doc_to_choice": list("ABCD"),
        "num_fewshot": 5,
    },
    "endings": {**_SCORED, "doc_to_text": "story", "doc_to_choice": "endings"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "Question: {{story}} How many are there now?\nAnswer:",
        "doc_to_target": "{{endings[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 32, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
        "num_fewshot": 3,
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "essay",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def _document(rng: random.Random) -> dict[str, Any]:
    def story(name: str, things: str, had: int, bought: int) -> str:
        return f"{name} had {had} {things}, walked to the {rng.choice(_PLACES)} and came home with {bought} more."

    def facts() -> tuple[str, str, int, int]:
        return rng.choice(_NAMES), rng.choice(_THINGS), rng.randint(2, 60), rng.randint(2, 30)

    name, things, had, bought = facts()
    totals = rng.sample(range(had + bought - 1, had + bought + 3), 4)
    return {
        "story": story(name, things, had, bought),
        "options": "\n".join(f"{letter}. {total}" for letter, total in zip("ABCD", totals, strict=True)),
        "endings": [f"Counting them all, {name} found {total} {things}." for total in totals],
        "answer": totals.index(had + bought),
        "essay": " ".join(story(*facts()) for _ in range(rng.randint(4, 16))),
    }


def task(name: str, documents: int) -> dict[str, Any]:
    rng = random.Random(0)
    splits = {split: [_document(rng) for _ in range(count)] for split, count in (("train", 8), ("test", documents))}
    data = DatasetDict({split: Dataset.from_list(rows) for split, rows in splits.items()})
    source = {"custom_dataset": lambda **_: data, "test_split": "test", "fewshot_split": "train"}
    return {"task": name, **source, "fewshot_config": {"sampler": "first_n"}, **_TASKS[name]}


def run_task(model: Any, name: str, documents: int, **options: Any) -> dict[str, Any]:
    manager = TaskManager(include_defaults=False)
    return simple_evaluate(model, tasks=[task(name, documents)], task_manager=manager, bootstrap_iters=0, **options)


def time_tasks(checkpoint: str, device: torch.device) -> Iterator[tuple[str, list[float]]]:
    """Each contender's seconds for each task, with the model loaded. Each has a process, and they take turns."""
    with ExitStack() as stack:
        processes = {who: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for who in CONTENDERS}
        wait([process.submit(_load, who, checkpoint, device.type) for who, process in processes.items()])
        for name in _TASKS:
            calls = (pool.submit(_seconds, who, checkpoint, device.type, name) for who, pool in processes.items())
            yield f"{name}, {_documents(name, device.type)} documents", [call.result() for call in calls]


def _load(contender: str, checkpoint: str, device: str) -> None:
    _loaded(contender, checkpoint, device)


@cache
def _loaded(contender: str, checkpoint: str, device: str) -> Any:
    name, arguments = CONTENDERS[contender]
    if name == "hf" and device == "cpu" and not has_matmul_for(torch.bfloat16):
        arguments = {**arguments, "dtype": "float32"}  # In the checkpoint's bf16, it would take an hour.
    model = get_model(name)(pretrained=checkpoint, device=device, **arguments)
    for task_name in _TASKS:  # To compile kernels. Ours depend on the number of rows.
        run_task(model, task_name, _documents(task_name, device) if name == evaluation.NAME else 2)
    return model


def _documents(name: str, device: str) -> int:
    return 16 if device == "cpu" or name == "generation" else 128


def _seconds(contender: str, checkpoint: str, device: str, name: str) -> float:
    model, start = _loaded(contender, checkpoint, device), time.perf_counter()
    run_task(model, name, _documents(name, device))
    return time.perf_counter() - start
