"""A split model computes what the whole one does."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import modelzoo
from modelzoo import Engine, layers
from modelzoo.checkpoint import reading
from modelzoo.platforms import collectives, strict, use_platform
from modelzoo.runtime.graphs import steps as graphs
from tests.families import MOE_FAMILIES, fields_of
from tests.models.loading.test_adapters import save_adapter
from tests.models.parallel.ranks import assert_same_on_all_ranks, counted_sums, noting, on_ranks
from tests.runtime.test_invariance import assert_invariant
from tests.support import (
    DEVICE,
    ON_GPU,
    assert_close,
    assert_follows,
    error_ratios,
    ids_tensor,
    native,
    noisy,
    posing_as,
    randn,
    random_prompts,
    reference,
    token_logprobs,
)


def layouts(checkpoints):
    """Each checkpoint's name and folder, and the options for each way of splitting it."""
    for name, folder in checkpoints.items():
        for by_expert in (False, True)[: 1 + (name in MOE_FAMILIES)]:
            yield name, folder, {"tensor_parallel": dist.get_world_size(), "expert_parallel": by_expert}


def weight_bytes(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


@torch.no_grad()
def assert_same_results(split, whole, new_tokens=6):
    prompts = random_prompts(1, 19, 7)
    ids = ids_tensor(prompts[1], prompts[1][::-1])
    torch.testing.assert_close(split(ids).logits, whole(ids).logits, atol=1e-4, rtol=1e-4)
    engine = Engine(split, max_batch_tokens=16)
    for batch in (prompts, prompts[:1]):
        assert_follows(whole, batch, engine.generate(batch, max_new_tokens=new_tokens))
    for prompt, score in zip(prompts, engine.score(prompts), strict=True):
        assert score.logprobs == pytest.approx(token_logprobs(whole, prompt), abs=1e-4)
    return engine


def every_family(checkpoints):
    for name, folder, options in layouts(checkpoints):
        with noting((name, options)), strict(ON_GPU):
            split, whole = modelzoo.from_pretrained(folder, **options), modelzoo.from_pretrained(folder)
            engine = assert_same_results(split, whole)
            explanation = modelzoo.explain(split)
            assert not any(explanation.fusion_obstacles.values()) and not explanation.kept_whole
            no_graphs = "gloo cannot be recorded on the cuda platform" if ON_GPU else None
            assert (engine._core.runner.graphs.obstacle or [None])[0] == no_graphs


@pytest.mark.parametrize("size", [2, 4])
def test_every_family(size, checkpoints):
    on_ranks(size, every_family, checkpoints)


def with_adapters(checkpoints, adapters):
    for name, folder, options in layouts(checkpoints):
        split, whole = (modelzoo.from_pretrained(folder, adapter=adapters / name, **how) for how in (options, {}))
        with noting((name, options)):
            assert_same_results(split, whole, 2)


def test_an_adapter_is_merged_into_each_share(checkpoints, tmp_path):
    options = {
        "biased": {"target_modules": ["k_proj", "o_proj", "up_proj", "embed_tokens", "lm_head"], "use_dora": True},
        "gpt2": {"target_modules": "all-linear", "bias": "all"},
        "qwen2_moe": {"target_modules": "all-linear", "target_parameters": ["gate_up_proj", "down_proj"]},
    }
    for name in options:
        save_adapter(reference(checkpoints[name]), tmp_path / name, **options[name])
    on_ranks(4, with_adapters, {name: checkpoints[name] for name in options}, tmp_path)


def in_the_interpreter(checkpoints):
    from tests.interpreter import speed_up

    speed_up()
    for _, folder, options in layouts(checkpoints):
        split, prompts = modelzoo.from_pretrained(folder, **options), [[1, 100, 3]]
        with use_platform(posing_as("cuda")), strict():
            results = Engine(split).generate(prompts, max_new_tokens=2)
        assert_follows(modelzoo.from_pretrained(folder), prompts, results)


@pytest.mark.skipif(ON_GPU, reason="every other test runs Triton's kernels")
def test_tritons_kernels(checkpoints):
    on_ranks(2, in_the_interpreter, {name: checkpoints[name] for name in ("biased", "qwen2_moe")})


def in_bfloat16(checkpoints):
    for name, folder, options in layouts(checkpoints):
        engine = Engine.from_pretrained(folder, dtype=torch.bfloat16, **options)
        peers = reference(folder, torch.bfloat16), reference(folder)
        ratios = error_ratios(engine, *peers, random_prompts(*range(3, 35)), 12, has_graphs=not ON_GPU)
        assert max(ratios.values()) <= 1.5, (name, ratios)


def test_the_error_in_bfloat16(checkpoints):
    on_ranks(4, in_bfloat16, {name: checkpoints[name] for name in ("biased", "gemma2", "gpt2")})


def shares_of_the_weights(folder):
    size, slices, opened = dist.get_world_size(), [], reading.StoredWeights._open

    class Counted:
        def __init__(self, stored):
            self.stored = stored

        def __getitem__(self, index):
            slices.append(self.stored[index])
            return slices[-1]

    def counting(self, names):
        return ((name, Counted(stored)) for name, stored in opened(self, names))

    whole = weight_bytes(modelzoo.from_pretrained(folder))
    for by_expert in (False, True):
        slices.clear()
        with mock.patch.object(reading.StoredWeights, "_open", counting):
            split = modelzoo.from_pretrained(folder, tensor_parallel=size, expert_parallel=by_expert)
        assert sum(part.nbytes for part in slices) <= weight_bytes(split) <= 1.05 * whole / size


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_reads_and_holds_only_its_share(size, tmp_path):
    sizes = {"vocab_size": 1001, "num_key_value_heads": 4, "num_experts": 8, "moe_intermediate_size": 64}
    modelzoo.from_config(fields_of("qwen2_moe", **sizes)).save_pretrained(tmp_path)
    on_ranks(size, shares_of_the_weights, tmp_path)


@torch.no_grad()
def sums_per_step(checkpoints):
    for name, folder, options in layouts(checkpoints):
        engine = Engine.from_pretrained(folder, **options)
        with counted_sums() as fused:
            engine.generate([1, 2, 3], max_new_tokens=1)
        with counted_sums() as as_modules:
            native(engine.model, ids_tensor([1, 2, 3]))
        # Two for each block and one for the embedding. Run as a module, a shared expert has its own.
        assert (fused["sums"], as_modules["sums"]) == (5, 5 + (name == "qwen2_moe")), name


def test_each_share_is_summed_once(checkpoints):
    on_ranks(2, sums_per_step, checkpoints)


def norms_that_sum():
    rank = dist.get_rank()
    shares, residual = randn(3, 2, 8), randn(3, 8)
    kept = shares.clone()

    class Doubled(layers.RMSNorm):
        def forward_native(self, x, *terms):
            return super().forward_native(2 * x, *terms)

    for cls in (layers.RMSNorm, layers.GemmaRMSNorm, Doubled):
        norm = noisy(cls(8, group=dist.group.WORLD)).to(DEVICE)
        for route in (nullcontext(), torch.no_grad(), use_platform("native")):
            for terms in ((), (residual,), (residual, residual)):
                with route, counted_sums() as counts:
                    assert_close(
                        norm.forward_with_allreduce_fusion(shares[:, rank], *terms), norm(shares.sum(1), *terms)
                    )
                assert counts["sums"] == 1
    with torch.no_grad():
        assert_close(norm.forward_with_allreduce_fusion(shares[:, rank], inplace=True), norm(shares.sum(1)))
    assert torch.equal(shares, kept)


def test_forward_with_allreduce_fusion():
    on_ranks(2, norms_that_sum)


def alike_everywhere(folder):
    rank, prompts = dist.get_rank(), random_prompts(*range(20, 32))
    whole = modelzoo.from_pretrained(folder)
    engine = Engine.from_pretrained(folder, tensor_parallel=2, keep_prefix_cache=True)
    torch.manual_seed(rank)
    sampled = engine.generate(prompts, n=2, temperature=1.0, max_new_tokens=8)
    assert_same_on_all_ranks(sampled)
    torch.manual_seed(0)
    expected = Engine(whole).generate(prompts, n=2, temperature=1.0, max_new_tokens=8)
    assert [result.token_ids for result in sampled] == [result.token_ids for result in expected]
    assert_same_on_all_ranks(
        [chunk.token_ids for chunk in engine.stream(prompts[0], temperature=1.0, max_new_tokens=5)]
    )

    # Only rank 1 holds these rows, so only it can notice that the kept prefixes are stale.
    whole.model.layers[0].mlp.down_proj.weight.data[:, 36:] *= 2
    engine.model.model.layers[0].mlp.down_proj.weight.data *= 1 + rank
    assert_follows(whole, prompts, engine.generate(prompts, max_new_tokens=4))

    # With unlike amounts of memory, they must still preempt the same requests.
    engine.reset_cache()
    block = engine._core.pool.cache.bytes_per_block(0)
    with mock.patch.object(
        type(modelzoo.platforms.current_platform()), "free_memory", lambda *_: block * (16 + 9 * rank)
    ):
        assert_follows(whole, prompts, engine.generate(prompts, max_new_tokens=20))
    assert engine._core.pool.cache.num_blocks == [6]


def test_ranks_schedule_and_sample_alike(checkpoints):
    on_ranks(2, alike_everywhere, checkpoints["llama"])


def over_a_mesh(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(mesh["dp"].get_local_rank())  # Each replica has prompts of its own.
    for given in (mesh, mesh["tp"]):
        split = modelzoo.from_pretrained(folder, mesh=given, device=DEVICE)
        assert split.lm_head.weight.shape == (56, 48)
        assert_same_results(split, modelzoo.from_pretrained(folder))


def test_two_replicas_on_a_mesh(checkpoints):
    on_ranks(4, over_a_mesh, checkpoints["llama"])


def invariant_when_split(folder):
    model = modelzoo.from_pretrained(folder, dtype=torch.bfloat16, tensor_parallel=4)
    assert_invariant(model, compositions=2, longest=40, count=5)


def test_batch_invariance(checkpoints):
    on_ranks(4, invariant_when_split, checkpoints["qwen2_moe"])


def inside_a_graph(checkpoints):
    mesh, all_reduce, recorded = init_device_mesh("cuda", (1,)), dist.all_reduce, []

    def doubling(x, group):
        """With one rank a plain sum changes nothing, so a graph without it would go unnoticed."""
        recorded.append(torch.cuda.is_current_stream_capturing())
        all_reduce(x, dist._make_nccl_premul_sum(2.0), group=group)

    for name, folder in checkpoints.items():
        split, prompts = modelzoo.from_pretrained(folder, mesh=mesh), random_prompts(5, 9)
        with noting(name):
            assert_same_results(split, modelzoo.from_pretrained(folder), new_tokens=20)
            assert not any(modelzoo.explain(split).fusion_obstacles.values())
            with mock.patch.object(dist, "all_reduce", doubling):
                recorded.clear()
                results = Engine(split).generate(prompts, max_new_tokens=30)
                # The prompts, the first decode step, and the one that is recorded. All later ones are replays.
                assert recorded == [False] * 10 + [True] * 5
                with mock.patch.object(
                    graphs, "obstacle_to_graphs", lambda *_: graphs.Obstacle("they are switched off")
                ):
                    unrecorded = Engine(split).generate(prompts, max_new_tokens=30)
            for result, expected in zip(results, unrecorded, strict=True):
                assert result.token_ids == expected.token_ids
                assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
            assert results != Engine(split).generate(prompts, max_new_tokens=30)


@pytest.mark.gpu
def test_nccl_collectives_are_recorded_in_the_graph(checkpoints):
    chosen = {name: checkpoints[name] for name in ("biased", "qwen2_moe", "gemma2", "gpt2")}
    on_ranks(1, inside_a_graph, chosen, backend="nccl")


def test_a_step_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(collectives, "TIMEOUT", collectives.TIMEOUT * 0)
    event, group = mock.Mock(**{"query.return_value": False}), mock.Mock(spec=dist.ProcessGroup)
    with pytest.raises(collectives.CollectiveError, match="another rank has stopped"):
        collectives.wait_for(event, group)
    group.abort.assert_called_once()
