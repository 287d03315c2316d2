"""Compiles every kernel for a GPU that need not be present, and prints what each needs as JSON.

    python -m tests.platforms.kernels.compile_ahead gfx942 [--every-shape | --every-size]

Published shapes run on the meta device. By default a few do, and each kernel is compiled for its largest tiles. With
`--every-shape`, a launch is compiled if it brings a new tiling, a new set of operands or a new value of an option. With
`--every-size`, each distinct one is. It runs as its own process, because kernels defined under Triton's interpreter
cannot be compiled.
"""

import json
import math
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import modelzoo
from benchmarks.shapes import SHAPES
from modelzoo import layers
from modelzoo.conformance.inputs import Inputs
from modelzoo.conformance.layer_cases import LAYER_CASES
from modelzoo.layers.fusion.step import Fusion
from modelzoo.platforms import batch_invariant, current_platform, strict, use_platform
from modelzoo.platforms import triton as kernel_set
from modelzoo.platforms.fused import AttentionSpec
from modelzoo.platforms.triton import target
from modelzoo.platforms.triton.attention_backward import dense_attention_backward
from modelzoo.runtime.execution.advance import Advance
from modelzoo.runtime.execution.sampler import Sampler
from modelzoo.runtime.protocol import empty_cache_for
from modelzoo.runtime.requests.options import SamplingParams
from tests.support import posing_as

META = torch.device("meta")


def nvidia(major, multiprocessors, shared_memory):
    properties = SimpleNamespace(
        major=major, multi_processor_count=multiprocessors, shared_memory_per_block_optin=shared_memory
    )
    return replace(target.Target.nvidia(properties), direct_launch=False)


H100, A100, RTX_3090 = nvidia(9, 132, 232448), nvidia(8, 108, 166912), nvidia(8, 82, 101376)
T4 = nvidia(7, 40, 65536)
MI300X = target.Target.amd(SimpleNamespace(multi_processor_count=304, warp_size=64))
#: The platform, Triton's target, and its cards. Triton's wheel has no compiler for Intel, whose launches are listed.
TARGETS = {
    "sm_90": ("cuda", GPUTarget("cuda", 90, 32), [H100]),
    "sm_80": ("cuda", GPUTarget("cuda", 80, 32), [A100, RTX_3090]),
    "sm_75": ("cuda", GPUTarget("cuda", 75, 32), [T4]),
    "gfx942": ("hip", GPUTarget("hip", "gfx942", 64), [MI300X]),
    "intel": ("xpu", None, [target.Target.intel(SimpleNamespace(gpu_subslice_count=64))]),
}
#: Between them they have wide heads, a window, a soft cap, biases and experts.
SAMPLED_SHAPES = ("gemma-2-2b", "Qwen1.5-MoE-A2.7B")
#: A model's own numbers. Where one decides what a kernel keeps in shared memory, that is a constant of its own.
SIZES = {
    "INPUTS", "OUTPUTS", "WIDTH", "VARIANCE_WIDTH", "HEADS", "Q_HEADS", "K_HEADS", "KV_HEADS", "NUM_HEADS", "GROUP",
    "EXPERTS", "TILES", "WINDOW", "NORM_OFFSET", "WEIGHT_OFFSET", "Q_OFFSET", "K_OFFSET", "ACTIVATION", "INPUT_STRIDE",
    "OUTPUT_STRIDE", "PACKED_HEADS", "MERGED_HEADS", "SPLIT_TILE", "PAIRS_PER_ROW", "EXPERT_LANES", "TOP_K",
}  # fmt: skip
#: Beside those named `*TILE`, what decides how much a kernel keeps in shared memory.
TILING = {"LINES", "SLICES", "EARLY", "num_warps", "num_stages", "maxnreg"}
#: Each sequence's cached and new tokens: a step with prompts, and decode steps of each class of sizes.
STEPS = ([(9, 1), (40, 100), (0, 4000)], *([(9, 1)] * rows for rows in (1, 8, 16, 32, 256)))


def serve(shape):
    fields = SHAPES[shape].get("text_config", SHAPES[shape])
    fields = {name: value for name, value in fields.items() if name != "layer_types"} | {"num_hidden_layers": 1}
    model = modelzoo.from_config(fields, device=META, dtype=torch.bfloat16)
    cache, sampler = empty_cache_for(model, 16, num_blocks=1), Sampler(META, 256)
    for spans in STEPS:
        batch = layers.RaggedBatch(cache, 8192, 256, 4096)
        for cached, new in spans:
            batch.insert_sequence([0] * new, [[0] * 256], cached_length=cached)
        batch.finalize()
        logits = Fusion(model, META).run(batch).logits
    with batch_invariant():
        model(batch.token_ids, batch=batch)
    tokens, logprobs = sampler.choose(logits, batch.positions, SamplingParams(0.7, 5, 0.9, 0.1, 1.0))
    Advance()(logprobs, tokens, batch)
    return model


def train(model):
    """Packed documents, whose attention no back end leaves to PyTorch."""
    ids = torch.zeros(1, 4096, dtype=torch.long, device=META)
    with torch.enable_grad():
        model(ids, position_ids=ids, labels=ids).loss.backward()


def run_what_no_published_shape_does():
    for case in LAYER_CASES:
        if case.name.startswith(("LayerNorm", "TokenAttention, ", "RotaryEmbedding, ", "RMSNorm, every")):
            call = case.build(Inputs(torch.device("cpu"), torch.float16))
            call.layer.to(META)(*(arg.to(META) if isinstance(arg, torch.Tensor) else arg for arg in call.args))
    with batch_invariant():
        for dtype, rows, outputs in product((torch.bfloat16, torch.float32), (1, 256, 4096), (60, 2048, 16384)):
            x, weight = (torch.zeros(count, 1024, device=META, dtype=dtype) for count in (rows, outputs))
            current_platform().fused_kernels().matmul(x, weight)
    layers.LayerNorm(20000).to(META)(torch.zeros(2, 20000, device=META))
    attend_paged(256, torch.float32)


def attend_paged(head_dim, dtype):
    layer, inputs = layers.Attention(2, 2, head_dim), Inputs(META, dtype)
    batch = layers.RaggedBatch(layers.PagedKVCache([layer], 1, device=META, dtype=dtype), 3, 2, 16)
    batch.insert_sequence([0], [[0]])
    batch.insert_sequence([0, 0], [[0]], cached_length=1)
    batch.finalize()
    layer(*inputs.heads(layer, 3), batch)


def run_everything(shapes):
    for shape in shapes:
        train(serve(shape))
    run_what_no_published_shape_does()


def run_tightest():
    """The few launches that come nearest to 64 KiB of shared memory."""
    attend_paged(256, torch.bfloat16)
    for dtype in (torch.bfloat16, torch.float32):
        x, log_masses = torch.zeros(1, 64, 2, 256, device=META, dtype=dtype), torch.zeros(1, 64, 2, device=META)
        dense_attention_backward(x, x, x, x, x, log_masses, None, x, x, x, AttentionSpec(1.0))


def traits_of(args, options, every_size):
    """What makes a launch worth compiling. The first decides its shared memory."""
    operands = [getattr(arg, "dtype", None) for arg in args]
    if every_size:
        return [(operands, options)]
    settings = {name: value for name, value in options.items() if name not in SIZES}
    tiling = {name: value for name, value in settings.items() if name.endswith("TILE") or name in TILING}
    is_paged = options.get("BLOCK_SIZE") != 1
    return [(operands[0], is_paged, tiling), operands, *settings.items()]


def pretend_to_have(gpu, launcher_cls):
    current = {"get_current_target": lambda: gpu, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**current, launcher_cls=launcher_cls))


def footprint(args, options):
    """A rough guess at a launch's shared memory, good enough to choose the likeliest to exceed it."""
    tiles = [size for name, size in options.items() if name.endswith("TILE") or name == "LINES"]
    return math.prod(tiles) * options.get("num_stages", 1) * args[0].dtype.itemsize


def main(name, every_shape=False, every_size=False):
    platform, gpu, cards = TARGETS[name]
    pretend_to_have(gpu, launcher_cls=lambda *_: None)
    if gpu is None:
        kernel_set._TARGETS_INTEL, kernel_set._build_failure = True, [None]
    torch.is_autocast_enabled = lambda _: False  # It refuses the meta device.
    is_sampled, is_turing = not (every_shape or every_size), name == "sm_75"
    launches, seen, limits = [], set(), {}

    def note(kernel, grid, *args, **options):
        traits = [(kernel.fn.__name__, repr(trait)) for trait in traits_of(args, options, every_size)]
        if not seen.issuperset(traits):
            launches.append((footprint(args, options), kernel, grid, args, options, traits[0]))
            seen.update(traits)
        limits[traits[0]] = target.target_of(META).shared_memory  # The smallest card comes last.

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(note, kernel, grid)
    for card in cards[-1:] if is_sampled else cards:
        target._detect = lambda _, card=card: card
        target.target_of.cache_clear()
        with use_platform(posing_as(platform, "meta")), strict(), torch.no_grad():
            run_tightest() if is_turing else run_everything(SAMPLED_SHAPES if is_sampled else SHAPES)

    report, compiled = [], set()
    for _, kernel, grid, args, options, tiling in sorted(launches, key=lambda launch: -launch[0]):
        needs = {"kernel": kernel.fn.__name__, "options": sorted(options.keys() - set(kernel.arg_names))}
        if gpu is not None and not (is_sampled and kernel in compiled):
            built = kernel.warmup(*args, grid=grid, **options).metadata
            needs |= {"shared": built.shared, "threads": built.num_warps * gpu.warp_size}
            compiled.add(kernel)
        report.append(needs | {"constants": repr(options), "shared_limit": limits[tiling]})
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], "--every-shape" in sys.argv, "--every-size" in sys.argv)
