"""Attention, and apart from it the write to the cache, which no peer's attention includes."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.kernels.case import DEVICE, HAS_FLASHINFER, Call, Case, Contender, calling, compiled, random
from benchmarks.kernels.rowwise import ROWS
from modelzoo.layers import Attention, PagedKVCache, RaggedBatch, SlotTable, TokenAttention
from modelzoo.layers.attention.causal import spec_of

if HAS_FLASHINFER:
    import flashinfer

_BLOCK_SIZE = 16
_DECODES = ((1, 8192), (17, 1025), (64, 1024))


class Step(NamedTuple):
    """A step whose keys and values are already in the cache, in scattered blocks."""

    layer: Attention
    batch: RaggedBatch
    q: Tensor
    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor


def cache_writes() -> Iterator[Case]:
    def ours(step: Step) -> Tensor:
        step.layer.cache_write(step.k, step.v, step.batch.cache[step.layer], step.batch)
        return step.keys

    def indexed(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> Tensor:
        values.index_copy_(0, slots, v)
        return keys.index_copy_(0, slots, k)

    def with_slots(function: Any) -> Contender:
        return Contender(lambda s: partial(function, s.keys, s.values, s.batch.slots[0].long(), s.k, s.v))

    peers = {"torch": with_slots(indexed), "torch.compile": with_slots(torch.compile(indexed, dynamic=False))}
    if HAS_FLASHINFER:
        peers["FlashInfer"] = Contender(_flashinfer_append)
    for rows in ROWS:
        size, make_inputs = 4 * rows * 8 * 128, partial(_step, Attention(8, 8, 128), [rows], 0)
        yield Case(f"Cache write, {rows:,} x 8 x 128", make_inputs, calling(ours), peers, size, size)


def decodes() -> Iterator[Case]:
    peers = _unpaged_peers() | ({"FlashInfer": Contender(_flashinfer_decode)} if HAS_FLASHINFER else {})
    for sequences, length in _DECODES:
        make_inputs = partial(_step, Attention(32, 8, 128), [1] * sequences, length - 1)
        label, size = f"Decode attention, {sequences} x {length:,}", 4 * sequences * length * 8 * 128
        yield Case(label, make_inputs, calling(_decode), peers, size)


def prefills() -> Iterator[Case]:
    rng, plain = Random(0), Attention(32, 8, 128)
    gemma = Attention(8, 4, 256, soft_cap=50.0, sliding_window=4096)
    for label, layer, lengths, cached in (
        ("1 x 128", plain, [128], 0),
        ("16 of 100 to 1,024", plain, [rng.randint(100, 1024) for _ in range(16)], 0),
        ("4 x 2,048", plain, [2048] * 4, 0),
        ("4 x 2,048, head size 64", Attention(32, 8, 64), [2048] * 4, 0),
        ("8 x 256 after 2,048 cached", plain, [256] * 8, 2048),
        ("1 x 8,192, Gemma 2", gemma, [8192], 0),
    ):
        peers = {} if cached else {"torch.compile": Contender(_flex)}
        if layer.soft_cap is None and not cached:
            peers |= _unpaged_peers() if len(set(lengths)) == 1 else {"torch, flash": Contender(_torch_ragged)}
        if HAS_FLASHINFER:
            peers["FlashInfer"] = Contender(_flashinfer_prefill)
        pairs = sum(min(cached + i + 1, layer.sliding_window or cached + n) for n in lengths for i in range(n))
        size = 2 * layer.head_dim * sum(n * layer.num_heads + 2 * (n + cached) * layer.num_kv_heads for n in lengths)
        make_inputs, operations = partial(_step, layer, lengths, cached), 4 * pairs * layer.num_heads * layer.head_dim
        yield Case(f"Prefill attention, {label}", make_inputs, calling(_prefill), peers, size, operations=operations)


def token_stages() -> Iterator[Case]:
    layer = TokenAttention(32, 8, 128)
    stages = (layer.score_stage, layer.softmax_stage, layer.value_stage)

    def attend(stages: Sequence[Any], q: Tensor, keys: Tensor, values: Tensor, table: SlotTable) -> Tensor:
        return stages[2](stages[1](stages[0](q, keys, table, layer.scale), table), values, table)

    def make_inputs(sequences: int, length: int) -> tuple[Any, ...]:
        (step,) = _step(layer, [1] * sequences, length - 1)
        table = SlotTable.for_decode(torch.stack(step.batch.context_slots(0)), torch.full((sequences,), length))
        return step.q, step.keys, step.values, table

    peers = compiled(partial(attend, [stage.forward_native for stage in stages]))
    for sequences, length in _DECODES:
        label, size = f"Token attention's stages, {sequences} x {length:,}", 4 * sequences * length * 8 * 128
        yield Case(label, partial(make_inputs, sequences, length), calling(partial(attend, stages)), peers, size)


def _step(layer: Attention, lengths: list[int], cached: int) -> tuple[Step]:
    q, k, v = (random(sum(lengths), n, layer.head_dim) for n in (layer.num_heads, *[layer.num_kv_heads] * 2))
    blocks = -(-(cached + max(lengths)) // _BLOCK_SIZE)
    pages = PagedKVCache([layer], len(lengths) * blocks, _BLOCK_SIZE, device=q.device, dtype=torch.bfloat16)
    batch = RaggedBatch(pages, sum(lengths), len(lengths), cached + max(lengths))
    for length, table in zip(lengths, torch.randperm(len(lengths) * blocks).view(-1, blocks).tolist(), strict=True):
        batch.insert_sequence([0] * length, [table], cached_length=cached)
    batch.finalize()
    keys, values = pages[layer].keys.normal_(), pages[layer].values.normal_()
    layer.cache_write(k, v, pages[layer], batch)
    return (Step(layer, batch, q, k, v, keys, values),)


def _decode(step: Step) -> Tensor:
    from modelzoo.platforms.triton.decode_attention import decode_attention

    layer, batch, q, _, _, keys, values = step
    out, rows = torch.empty_like(q), (batch.token_to_sequence, batch.positions, batch.counters)
    decode_attention(q, keys, values, out, batch.block_tables[0], *rows, _BLOCK_SIZE, len(q), spec_of(layer))
    return out


def _prefill(step: Step) -> Tensor:
    from modelzoo.platforms.triton.prefill_attention import prefill_attention

    layer, batch, q, k, v, keys, values = step
    out = torch.empty_like(q)
    k, v, tables = (k, v, None) if batch.num_fresh else (keys, values, batch.block_tables[0])
    prefill_attention(
        q, k, v, out, tables, batch.starts, batch.new_lengths, batch.cached_lengths, None, None, _BLOCK_SIZE, 0,
        batch.num_sequences, batch.max_new_length, spec_of(layer),
    )  # fmt: skip
    return out


def _unpaged_peers() -> dict[str, Contender]:
    def prepare(backend: SDPBackend, step: Step) -> Call:
        slots = torch.stack(step.batch.context_slots(0))
        queries = step.q.unflatten(0, (len(slots), -1))
        q, k, v = (x.transpose(1, 2) for x in (queries, step.keys[slots], step.values[slots]))

        def attend() -> Tensor:
            with sdpa_kernel(backend):
                out = F.scaled_dot_product_attention(q, k, v, is_causal=not step.batch.is_decode, enable_gqa=True)
            return out.transpose(1, 2)

        return attend

    backends = {"torch, cuDNN": SDPBackend.CUDNN_ATTENTION, "torch, flash": SDPBackend.FLASH_ATTENTION}
    return {name: Contender(partial(prepare, backend)) for name, backend in backends.items()}


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def _torch_ragged(step: Step) -> Call:
    bounds, longest = _bounds(step.batch.new_lengths.tolist()), step.batch.max_new_length
    arguments = (step.q, step.k, step.v, bounds, bounds, longest, longest, 0.0, True, False)
    return partial(torch.ops.aten._flash_attention_forward, *arguments)


def _flex(step: Step) -> Call:
    owners, window, cap = step.batch.token_to_sequence.clone(), step.layer.sliding_window, step.layer.soft_cap
    lengths = step.batch.new_lengths.tolist()
    rows = len(lengths) if len(set(lengths)) == 1 else 1

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = query >= key if rows == len(lengths) else (query >= key) & (owners[query] == owners[key])
        return visible if window is None else visible & (query - key < window)

    dense = [x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (step.q, step.k, step.v)]
    mask = create_block_mask(sees, None, None, len(owners) // rows, len(owners) // rows, owners.device)
    capped = None if cap is None else lambda score, *_: cap * torch.tanh(score / cap)
    attend: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: attend(*dense, capped, mask, enable_gqa=True).transpose(1, 2)


@cache
def _scratch() -> Tensor:
    return torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)


def _flashinfer_pages(step: Step) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, ...]]:
    """The block tables, and the cache, in its layouts."""
    spans = step.batch.sequences
    blocks = torch.tensor([block for span in spans for block in span.blocks[0]], dtype=torch.int32)
    last_lengths = torch.tensor([(span.length - 1) % _BLOCK_SIZE + 1 for span in spans], dtype=torch.int32)
    tables = (_bounds([len(span.blocks[0]) for span in spans]), blocks, last_lengths)
    return tables, tuple(stored.unflatten(0, (-1, _BLOCK_SIZE)) for stored in (step.keys, step.values))


def _flashinfer_append(step: Step) -> Call:
    (bounds, blocks, last_lengths), pages = _flashinfer_pages(step)
    arguments = (
        step.k,
        step.v,
        step.batch.token_to_sequence,
        step.batch.positions,
        pages,
        blocks,
        bounds,
        last_lengths,
    )
    return lambda: flashinfer.append_paged_kv_cache(*arguments) or step.keys


def _flashinfer_decode(step: Step) -> Call:
    (tables, pages), layer = _flashinfer_pages(step), step.layer
    shape = (layer.num_heads, layer.num_kv_heads, layer.head_dim, _BLOCK_SIZE)
    with torch.device("cpu"):  # Its planning assumes the usual default.
        # Its automatic back end is several times slower on these shapes.
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_scratch(), use_tensor_cores=True, backend="fa2")
        wrapper.plan(*tables, *shape, q_data_type=step.q.dtype, kv_data_type=step.q.dtype)
    return partial(wrapper.run, step.q, pages)


def _flashinfer_prefill(step: Step) -> Call:
    (tables, pages), layer, batch = _flashinfer_pages(step), step.layer, step.batch
    bounds, shape = _bounds(batch.new_lengths.tolist()), (layer.num_heads, layer.num_kv_heads, layer.head_dim)
    options = {"causal": True, "q_data_type": step.q.dtype, "logits_soft_cap": layer.soft_cap}
    options["window_left"] = (layer.sliding_window or 0) - 1
    with torch.device("cpu"):
        if batch.num_fresh:
            wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_scratch(), backend="fa3")
            wrapper.plan(bounds, bounds, *shape, **options)
            return partial(wrapper.run, step.q, step.k, step.v)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_scratch(), backend="fa3")
        wrapper.plan(bounds, *tables, *shape, _BLOCK_SIZE, **options)
    return partial(wrapper.run, step.q, pages)
