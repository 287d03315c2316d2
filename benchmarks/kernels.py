"""Single layers on an NVIDIA GPU, in microseconds per call. Liger and FlashInfer join in when they are installed."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import Ceilings, microseconds_in_graph, seconds
from modelzoo.layers import Attention, Experts, PagedKVCache, RaggedBatch, RMSNorm

WIDTH, HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 4096, 32, 8, 128, 16
#: Inputs rotate through about this much memory, so that the L2 cache does not serve them.
_ROTATED_BYTES = 256 << 20


class Timing(NamedTuple):
    label: str
    ours: float
    peers: dict[str, float]
    floor: float | None


def all_timings(ceilings: Ceilings, with_peers: bool) -> Iterator[Timing]:
    with torch.no_grad():
        yield from _add_and_norm(ceilings, with_peers)
        for sequences, length in ((1, 8192), (17, 1025), (64, 1024)):
            yield _decode_attention(sequences, length, ceilings, with_peers)
        yield _prefill_attention(4, 2048, ceilings, with_peers)
        for tokens in (1, 32, 8160):
            yield _experts(tokens, ceilings, with_peers)


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _copies(bytes_each: int) -> range:
    return range(min(max(_ROTATED_BYTES // bytes_each, 2), 64))


def _norm_peers(norm: RMSNorm) -> dict[str, Callable[[Tensor, Tensor], object]]:
    weight, eps = norm.weight, norm.variance_epsilon
    peers: dict[str, Callable[[Tensor, Tensor], object]] = {
        "add, F.rms_norm": lambda x, residual: F.rms_norm(x + residual, (WIDTH,), weight, eps),
        "torch.compile": torch.compile(norm.forward_native, dynamic=False),
    }
    if find_spec("liger_kernel"):
        from liger_kernel.transformers.fused_add_rms_norm import LigerFusedAddRMSNorm

        peers["Liger"] = LigerFusedAddRMSNorm(WIDTH, eps).to("cuda", torch.bfloat16)
    if find_spec("flashinfer"):
        import flashinfer

        peers["FlashInfer, in place"] = lambda x, residual: flashinfer.fused_add_rmsnorm(x, residual, weight, eps)
    return peers


def _add_and_norm(ceilings: Ceilings, with_peers: bool) -> Iterator[Timing]:
    norm = RMSNorm(WIDTH).to("cuda", torch.bfloat16)
    contenders: dict[str, Callable[[Tensor, Tensor], object]] = {
        "ours": norm,
        **(_norm_peers(norm) if with_peers else {}),
    }
    for rows in (1, 256, 16384):
        inputs = [(_random(rows, WIDTH), _random(rows, WIDTH)) for _ in _copies(4 * rows * WIDTH)]
        times = {name: microseconds_in_graph([partial(f, *pair) for pair in inputs]) for name, f in contenders.items()}
        # A graph reuses the outputs' memory, so small ones never leave the cache and no floor is known.
        floor = 1e6 * ceilings.least_seconds(8 * rows * WIDTH) if 4 * rows * WIDTH >= _ROTATED_BYTES else None
        yield Timing(f"Add + RMSNorm, {rows:,} x {WIDTH:,}", times.pop("ours"), times, floor)

    x, residual = _random(1, WIDTH), _random(1, WIDTH)

    def eager_call(function: Callable[[Tensor, Tensor], object]) -> float:
        return 1e3 * seconds(lambda: sum(function(x, residual) is None for _ in range(1000)))

    times = {name: eager_call(function) for name, function in contenders.items()}
    yield Timing("Add + RMSNorm, eager call", times.pop("ours"), times, None)


def _paged(layer: Attention, sequences: int, cached: int, new: int) -> tuple[Tensor, Tensor, Tensor, RaggedBatch]:
    blocks = -(-(cached + new) // BLOCK_SIZE)
    cache = PagedKVCache([layer], sequences * blocks, BLOCK_SIZE, device="cuda", dtype=torch.bfloat16)
    cache[layer].keys.normal_()
    cache[layer].values.normal_()
    batch = RaggedBatch(cache, sequences * new, sequences, cached + new)
    for table in torch.randperm(sequences * blocks).view(sequences, blocks).tolist():
        batch.insert_sequence([0] * new, [table], cached_length=cached)
    batch.finalize()
    q, k, v = (_random(sequences * new, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return q, k, v, batch


def _decode_attention(sequences: int, length: int, ceilings: Ceilings, with_peers: bool) -> Timing:
    layer = Attention(HEADS, KV_HEADS, HEAD_DIM)
    cache_bytes = 4 * sequences * length * KV_HEADS * HEAD_DIM
    steps = [_paged(layer, sequences, length - 1, 1) for _ in _copies(cache_bytes)]
    ours = microseconds_in_graph([partial(layer, *step) for step in steps])
    peers = {}
    if with_peers and find_spec("flashinfer"):
        peers["FlashInfer, no cache write"] = microseconds_in_graph(
            [_flashinfer_decode(layer, q, batch, length) for q, _, _, batch in steps]
        )
    return Timing(
        f"Paged decode attention, {sequences} x {length:,}", ours, peers, 1e6 * ceilings.least_seconds(cache_bytes)
    )


def _flashinfer_decode(layer: Attention, q: Tensor, batch: RaggedBatch, length: int) -> Callable[[], object]:
    import flashinfer

    tables = batch.block_tables[0, : len(q)]
    starts = torch.arange(len(q) + 1, dtype=torch.int32, device="cuda") * tables.shape[1]
    last_lengths = torch.full_like(starts[1:], (length - 1) % BLOCK_SIZE + 1)
    scratch = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    # Its automatic back end is several times slower on these shapes.
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch, "NHD", use_tensor_cores=True, backend="fa2")
    shape = (HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE)
    wrapper.plan(starts, tables.flatten(), last_lengths, *shape, q_data_type=q.dtype, kv_data_type=q.dtype)
    stored = batch.cache[layer]
    return partial(wrapper.run, q, tuple(part.unflatten(0, (-1, BLOCK_SIZE)) for part in (stored.keys, stored.values)))


def _prefill_attention(sequences: int, length: int, ceilings: Ceilings, with_peers: bool) -> Timing:
    layer = Attention(HEADS, KV_HEADS, HEAD_DIM)
    steps = [_paged(layer, sequences, 0, length) for _ in range(3)]
    ours = microseconds_in_graph([partial(layer, *step) for step in steps], 12)
    dense = [[tensor.unflatten(0, (sequences, length)).transpose(1, 2) for tensor in step[:3]] for step in steps]
    backends = {"cuDNN, no cache": SDPBackend.CUDNN_ATTENTION, "torch flash, no cache": SDPBackend.FLASH_ATTENTION}
    peers = {}
    for name, backend in backends.items() if with_peers else ():
        with sdpa_kernel(backend):
            calls = [
                partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True) for q, k, v in dense
            ]
            peers[name] = microseconds_in_graph(calls, 12)
    floor = 1e6 * ceilings.least_seconds(0, 2 * sequences * length**2 * HEADS * HEAD_DIM)
    return Timing(f"Causal prefill attention, {sequences} x {length:,}", ours, peers, floor)


def _experts(tokens: int, ceilings: Ceilings, with_peers: bool) -> Timing:
    """Qwen1.5-MoE's: each token picks 4 of 60 experts of 2,048 x 1,408."""
    with torch.device("cuda"):
        layer = Experts(60, 2048, 1408).bfloat16()
    inputs = [(_random(tokens, 2048), *_random(tokens, 60).float().softmax(-1).topk(4)) for _ in range(8)]

    def with_grouped_mm(x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(60, device="cuda"), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // 4], layer.gate_up_proj.mT, ends).chunk(2, -1)
        results = torch._grouped_mm(F.silu(gate) * up, layer.down_proj.mT, ends)
        return (results[order.argsort()].view(tokens, 4, -1) * weights[..., None].to(x.dtype)).sum(1)

    ours = microseconds_in_graph([partial(layer, *arguments) for arguments in inputs], 8)
    peers = {}
    if with_peers:
        peers["torch._grouped_mm, with its sort"] = microseconds_in_graph(
            [partial(with_grouped_mm, *a) for a in inputs], 8
        )
    per_expert, in_use = 3 * 2048 * 1408, sum(len(chosen.unique()) for _, _, chosen in inputs) / len(inputs)
    floor = 1e6 * ceilings.least_seconds(2 * per_expert * in_use, 2 * per_expert * 4 * tokens)
    return Timing(f"Experts, {tokens:,} x 4 of 60", ours, peers, floor)
