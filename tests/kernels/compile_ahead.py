"""Compiles every kernel for a GPU that need not be present, and prints what each needs as JSON.

It runs as its own process, because kernels defined under Triton's interpreter cannot be compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo.layers import (
    Attention,
    GeluAndMul,
    LayerNorm,
    MoE,
    PaddedBatch,
    PagedKVCache,
    RaggedBatch,
    RMSNorm,
    RotaryEmbedding,
    SiluAndMul,
    TokenAttention,
)
from modelzoo.layers.logits import Logprobs
from modelzoo.platforms import current_platform, strict, use_platform
from modelzoo.platforms.triton import launch
from modelzoo.runtime.advance import Advance
from modelzoo.runtime.fusion import plans_for
from modelzoo.runtime.options import Rules
from modelzoo.runtime.sampler import Draw
from tests.support import InterpreterPlatform, decode_batch

TARGETS = {
    "sm_90": (GPUTarget("cuda", 90, 32), launch.Target(132, 232448, dependent_launch=True, tile_copies=True)),
    "sm_86": (GPUTarget("cuda", 86, 32), launch.Target(82, 101376)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), launch.Target(304)),
}


def attend(layer, dtype):
    cache = PagedKVCache([layer], 4, device="cpu", dtype=dtype)
    batch = RaggedBatch(cache, 8, 3, 32)
    batch.insert_sequence([0], [[0]])
    batch.insert_sequence([0, 0], [[2]], cached_length=1)
    batch.insert_sequence([0, 0], [[1]])
    batch.finalize()
    q, k = (torch.zeros(5, heads, layer.head_dim, dtype=dtype) for heads in (layer.num_heads, layer.num_kv_heads))
    layer(q, k, k, batch)
    return q[None], k[None], k[None]


def decode_fused():
    """Published shapes, cut to one block, so that the tiles are those of real models."""
    small = {
        "num_hidden_layers": 1,
        "vocab_size": 2048,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    for shape, changes, sizes in (
        ("Llama-3.2-1B", {}, (1, 8, 32, 256)),
        ("gemma-3-1b", {"final_logit_softcapping": 30.0}, (1, 33)),
        ("Qwen1.5-MoE-A2.7B", {"num_experts": 6}, (1,)),
    ):
        model = modelzoo.from_config(SHAPES[shape] | small | changes, device="meta", dtype=torch.bfloat16)
        model.to_empty(device="cpu")
        for rows in sizes:
            batch = decode_batch(model, [0] * rows)
            batch.plans = plans_for(model, current_platform().fused_kernels())
            logits = model(batch.token_ids, batch=batch).logits
    tokens = Draw()(logits, torch.zeros(1, dtype=torch.int64), batch.positions, Rules(0.7, 5, 0.9, 0.1, 1.0))
    Advance()(torch.zeros(1), tokens, batch)


def run_every_kernel():
    x = torch.zeros(3, 4096, dtype=torch.bfloat16)
    with torch.enable_grad():
        tracked = x.clone().requires_grad_()
        heads = tracked.view(1, 3, 16, 256)
        experts = MoE(64, 128, 8, 2).bfloat16()
        outputs = [
            RMSNorm(4096, cast_x_before_out_mul=True)(tracked, x, x)[0],
            LayerNorm(4096)(tracked),
            Logprobs()(tracked, torch.zeros(3, dtype=torch.int64))[0],
            Attention(16, 16, 256, soft_cap=50.0)(heads, heads, heads),
            Attention(32, 32, 128, sliding_window=2)(
                *[heads.view(1, 3, 32, 128)] * 3, PaddedBatch(x[None, :, 0].int())
            ),
            *(experts(tracked.view(-1, 64)[:tokens].repeat(2, 1)[1:]) for tokens in (1, 4, 32, 192)),
        ]
        torch.autograd.grad(sum(output.sum() for output in outputs), tracked)
    LayerNorm(20000)(torch.zeros(2, 20000))
    for activation in (SiluAndMul(), GeluAndMul(), GeluAndMul("tanh")):
        activation(x)
    for rope in (RotaryEmbedding(128), RotaryEmbedding(128, rotary_dim=48, interleaved=True)):
        rope(x.view(3, 32, 128), x.view(3, 32, 128), *rope.cos_sin(torch.arange(3)))
    decode_fused()
    attend(TokenAttention(8, 2, 128), torch.float16)
    attend(Attention(32, 8, 128), torch.bfloat16)
    attend(Attention(2, 2, 256), torch.float32)
    attend(Attention(8, 4, 256, sliding_window=4096, soft_cap=50.0), torch.bfloat16)
    layer = Attention(9, 3, 64)
    layer(*attend(layer, torch.bfloat16), PaddedBatch(torch.zeros(1, 5, dtype=torch.int32)))


def main(name):
    gpu, target = TARGETS[name]
    driver = SimpleNamespace(
        get_current_target=lambda: gpu, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    launch.Target = lambda: target
    torch.Tensor.new_empty = torch.Tensor.new_zeros  # No kernel runs, and some results are used as indices.
    needs = []

    def compile_only(kernel, grid):
        def call(*args, **kwargs):
            built = kernel.warmup(*args, grid=grid, **kwargs).metadata
            needs.append({"kernel": built.name, "shared": built.shared, "threads": built.num_warps * gpu.warp_size})

        return call

    triton.JITFunction.__getitem__ = compile_only
    with use_platform(InterpreterPlatform()), strict(), torch.no_grad():
        run_every_kernel()
    print(json.dumps({"shared_limit": target.shared_memory, "kernels": needs}))


if __name__ == "__main__":
    main(sys.argv[1])
