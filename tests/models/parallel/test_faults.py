"""Splits that cannot work, ranks that disagree, and ranks that die."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import modelzoo
from modelzoo import Engine
from modelzoo.platforms.collectives import CollectiveError
from tests.families import fields_of
from tests.models.parallel.ranks import as_rank, on_ranks
from tests.processes import CONTEXT
from tests.support import TINY, assert_follows, ids_tensor


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2}, "torchrun --nproc-per-node 2"),
        ({"tensor_parallel": 0}, "at least 1"),
        ({"tensor_parallel": 1.5}, "an integer"),
        ({"mesh": [0, 1]}, "must be a DeviceMesh"),
    ],
)
def test_arguments_that_make_no_sense(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        modelzoo.from_config(TINY, **options)
    assert not dist.is_initialized()


def impossible_splits():
    for config, options, message in (
        (fields_of("llama", num_attention_heads=6), {}, r"6 heads and 2 KV heads can be split between \[1, 2, 6\]"),
        (fields_of("llama", num_attention_heads=12, num_key_value_heads=3), {}, "self_attn does not fit"),
        (fields_of("llama", intermediate_size=3), {}, "mlp does not fit tensor_parallel=4. A size of 3"),
        (fields_of("mixtral", num_local_experts=3), {"expert_parallel": True}, "experts does not fit"),
        (TINY, {"expert_parallel": True}, "has none"),
        (TINY, {"tensor_parallel": 2}, "pass mesh="),
        (TINY, {"mesh": init_device_mesh("cpu", (2, 2))}, "one named 'tp'"),
        (TINY, {"mesh": init_device_mesh("cpu", (4,)), "tensor_parallel": 2}, "the mesh has 4 ranks"),
        (TINY, {"dtype": "float16" if dist.get_rank() == 2 else None}, "Ranks 0 and 2 differ in the model's"),
    ):
        with pytest.raises(ValueError, match=message):
            modelzoo.from_config(config, device="meta", **{"tensor_parallel": 4} | options)


def test_a_split_that_cannot_work_is_refused_at_once():
    on_ranks(4, impossible_splits)


def disagreements(folder):
    rank, engine = dist.get_rank(), Engine.from_pretrained(folder, tensor_parallel=2)
    for call, message in (
        (lambda: engine.generate([1, 2, rank]), "differ in the prompts"),
        (lambda: engine.generate([1], max_new_tokens=3 + rank), "differ in the prompts or the options"),
        (lambda: engine.score([1, 2, rank]), "differ in the prompts"),
        (lambda: engine.model(ids_tensor([1, rank])), "differ in the model's inputs"),
        (lambda: Engine(engine.model, block_size=4 + rank).score([1, 2]), "differ in the engine's settings"),
        (lambda: engine.score([1, 2]) if rank else engine.model(ids_tensor([1])), "must make the same calls"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()
    hooks = [engine.model.model.norm.register_forward_hook(lambda *_: None) for _ in range(rank)]
    with pytest.raises(ValueError, match="the model's hooks"):
        engine.generate([1])
    for hook in hooks:
        hook.remove()
    assert_follows(modelzoo.from_pretrained(folder), [[1, 2]], engine.generate([1, 2], max_new_tokens=5))


def test_ranks_that_disagree_all_raise_and_stay_usable(checkpoints):
    on_ranks(2, disagreements, checkpoints["llama"])


def one_dies(folder, moment):
    engine = Engine.from_pretrained(folder, tensor_parallel=4)

    def reach(now):
        if now == moment and dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        reach("between calls")
        for count, _ in enumerate(engine.stream([1, 2], max_new_tokens=50)):
            reach("decoding" if count == 10 else None)
        loss = engine.model(ids := ids_tensor([1, 2, 3]), labels=ids).loss
        reach("training")
        loss.backward()
    except CollectiveError:
        os._exit(3)


@pytest.mark.parametrize("moment", ["between calls", "decoding", "training"])
def test_when_a_rank_dies_the_others_raise(moment, checkpoints, tmp_path):
    """With no launcher to stop them, and sooner than the group's timeout of 120 seconds."""
    arguments = (4, tmp_path, "gloo", one_dies, (checkpoints["llama"], moment))
    processes = [CONTEXT.Process(target=as_rank, args=(rank, *arguments)) for rank in range(4)]
    try:
        for process in processes:
            process.start()
        processes[2].join(300)
        for process in processes:
            process.join(20)
        assert [process.exitcode for process in processes] == [3, 3, -signal.SIGKILL, 3]
    finally:
        for process in processes:
            process.kill()


def test_a_machine_with_too_few_devices(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="runs 2 ranks and has 1 of the cuda devices"):
        modelzoo.platforms.ranks.join(2, torch.device("cuda"))
