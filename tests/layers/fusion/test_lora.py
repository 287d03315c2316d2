"""peft's live LoRA layers in the engine give what their own forward gives."""

import pytest
import torch

import modelzoo
from modelzoo import Engine
from modelzoo.platforms import current_platform, use_platform
from modelzoo.platforms.fused import Epilogue, LowRank, Norm
from tests.families import tiny_model
from tests.support import DEVICE, ON_GPU, assert_follows, random_prompts

peft = pytest.importorskip("peft")
on_the_cpu = pytest.mark.skipif(ON_GPU, reason="only the CPU has a kernel for adapters")
PROJECTIONS = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]


def adapted(family="llama", **options):
    options = {"target_modules": PROJECTIONS, "r": 4, "lora_alpha": 2, "init_lora_weights": False} | options
    return peft.get_peft_model(tiny_model(family), peft.LoraConfig(**options)).eval()


def check(engine):
    for prompts in (random_prompts(5), random_prompts(40, 2, 3)):
        results = engine.generate(prompts, max_new_tokens=4)
        with use_platform("native"):
            assert_follows(engine.model, prompts, results)


def unfused(model):
    return {name for name, obstacle in modelzoo.explain(model).fusion_obstacles.items() if obstacle}


@on_the_cpu
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_every_projection_stays_fused_and_in_one_graph(family):
    engine = Engine(adapted(family, lora_dropout=0.5))
    check(engine)
    assert not unfused(engine.model) and engine._core.runner.graphs.obstacle is None


def test_the_engine_follows_pefts_switches():
    model = adapted()
    engine = Engine(model)
    check(engine)
    with model.disable_adapter():
        check(engine)
    model.add_adapter("other", peft.LoraConfig(target_modules=["o_proj"], r=3, init_lora_weights=False))
    layer = model.base_model.model.model.layers[0].self_attn.o_proj
    for change in (
        lambda: model.eval().set_adapter("other"),
        lambda: layer.set_scale("other", 3.0),
        lambda: layer.lora_B["other"].weight.data.neg_(),
        lambda: model.base_model.set_adapter(["default", "other"]),
        model.merge_adapter,
        model.unmerge_adapter,
    ):
        change()
        check(engine)


@pytest.mark.parametrize("kind", ["use_dora", "lora_bias", "hook"])
def test_any_other_adapter_runs_as_it_is_written(kind):
    model = adapted("qwen2", target_modules=["qkv_proj"], **({} if kind == "hook" else {kind: True}))
    if kind == "hook":
        layer = model.base_model.model.model.layers[0].self_attn.qkv_proj
        layer.lora_A["default"].register_forward_hook(lambda _, args, out: -out)
    check(Engine(model))
    assert unfused(model)


@on_the_cpu
@pytest.mark.parametrize("ending", ["gated", "residual"])
@pytest.mark.parametrize(("rows", "rank"), [(1, 16), (1, 3), (5, 16), (20, 40), (70, 16), (1, 130)])
def test_the_kernel_with_an_adapter_in_fp32(ending, rows, rank):
    dtype, inputs, lines = torch.float16, 300, 36
    x, weight, bias, scales, residual = (
        torch.randn(shape, device=DEVICE).to(dtype)
        for shape in ((rows, inputs), (lines, inputs), lines, inputs, (rows, lines))
    )
    weight /= inputs**0.5
    down, up = (
        torch.randn(rank, inputs, device=DEVICE) / inputs**0.5,
        torch.randn(lines, rank, device=DEVICE) / rank**0.5,
    )
    whole, kernels = weight.float() + 1.5 * up @ down, current_platform().fused_kernels()
    if ending == "gated":
        operands = bias, Norm(scales, 1e-6), Epilogue("silu", gated=True)
        first, second = (torch.rms_norm(x.float(), [inputs], scales.float(), 1e-6) @ whole.T + bias).chunk(2, -1)
        expected = torch.nn.functional.silu(first) * second
    else:
        operands, expected = (None, None, Epilogue(residual=residual)), residual + x.float() @ whole.T
    actual = kernels.adapted_matmul(x, weight, *operands, LowRank(down, up, 1.5))
    assert actual.dtype == dtype and (actual - expected).norm() < 2 * torch.finfo(dtype).eps * expected.norm()
