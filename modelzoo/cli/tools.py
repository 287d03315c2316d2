"""The commands that examine a model or a device."""

import json
import sys
from argparse import Namespace
from importlib.util import find_spec
from unittest import mock

import modelzoo
from modelzoo.cli.job import Job


def explain(arguments: Namespace) -> None:
    print(modelzoo.explain(Job(arguments).model()))


def compare(arguments: Namespace) -> int:
    job, prompt = Job(arguments), arguments.prompt
    job.settings["model"].setdefault("dtype", "float32")
    if prompt is not None and job.has_random_weights:
        prompt = job.stand_in_tokenizer().encode(prompt)
    print(comparison := modelzoo.compare(job.model(), prompt))
    return int(comparison.first is not None)


def bench(arguments: Namespace) -> None:
    job = Job(arguments)
    from modelzoo.throughput import print_report
    from modelzoo.throughput.workloads import USUAL_KINDS, Workload

    model, sizes = job.model(), (arguments.prompts, arguments.prompt_tokens, arguments.new_tokens)
    workloads = [
        Workload.standard(kind, model.device.type == "cpu").resized(model.config.context_length, *sizes)
        for kind in dict.fromkeys(arguments.workload or USUAL_KINDS)
    ]
    print_report(model, [workload.sampled(job.settings["sampling"]) for workload in workloads], job.settings["engine"])


def evaluate(arguments: Namespace) -> None:
    if find_spec("lm_eval") is None:
        raise ValueError("This needs lm-evaluation-harness: run `pip install lm-eval`, or install the eval extra.")
    job = Job(arguments)
    if job.has_random_weights:
        raise ValueError("eval needs a checkpoint, with its tokenizer, and this model has random weights.")
    if any(word.lstrip("+~").startswith("sampling") for word in arguments.words):
        raise ValueError("In eval, each task sets its own sampling. To change that, use --gen_kwargs.")
    from lm_eval.__main__ import cli_evaluate

    from modelzoo import evaluation
    from modelzoo.platforms import resolve_device

    model = {name: value for name, value in job.settings["model"].items() if name != "_target_"}
    # The harness would otherwise ask for cuda:0.
    device = model.pop("device", None) or resolve_device(None).type
    keywords = {"pretrained": model.pop("source"), **model, **job.settings["engine"]}
    chosen = ["--model", evaluation.NAME, "--model_args", json.dumps(keywords), "--device", device]
    with mock.patch.object(sys, "argv", ["lm-eval", "run", *chosen, *arguments.rest]):
        cli_evaluate()


def check(arguments: Namespace) -> int:
    import torch

    from modelzoo.conformance import DTYPES, names_matching
    from modelzoo.conformance.report import print_report
    from modelzoo.platforms import resolve_device

    if settings := [word for word in arguments.words if "=" in word]:
        raise ValueError(
            f"check loads no model, so it takes no setting such as '{settings[0]}'. Use --device or --dtype."
        )
    if (device := resolve_device(arguments.device)).type == "meta":
        raise ValueError("The meta device holds no values to check.")
    dtypes = [getattr(torch, name) for name in dict.fromkeys(arguments.dtype or ())] or DTYPES
    return int(not print_report(names_matching(arguments.words), device, dtypes, arguments.traceback))
