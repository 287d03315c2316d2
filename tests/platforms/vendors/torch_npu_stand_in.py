"""Stands in for torch_npu: what the vendor documents for each operator, within the limits that it documents.

It shares no code with the library, and refuses what the documents leave undefined.
"""

import functools
import itertools
from collections import Counter

import torch

calls = Counter()
#: Called with each operator's name, arguments, keywords and result.
observers = []

NARROW = (torch.float16, torch.bfloat16)
FLOAT = (*NARROW, torch.float32)
INDEX = (torch.int32, torch.int64)


def operator(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert len({x.device for x in tensors}) == 1
        assert not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)), "for inference only"
        calls[function.__name__] += 1
        result = function(*args, **kwargs)
        for observe in observers:
            observe(function.__name__, args, kwargs, result)
        return result

    return call


def _normalize(x, gamma, epsilon, offset=0):
    assert gamma.dtype in FLOAT and 2 <= x.ndim <= 8 and x.numel() and gamma.shape == x.shape[-1:]
    rstd = 1 / (x.float().pow(2).mean(-1, keepdim=True) + epsilon).sqrt()
    return (x.float() * rstd * (offset + gamma.float())).to(gamma.dtype), rstd


@operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert self.dtype == gamma.dtype
    return _normalize(self, gamma, epsilon)


@operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.dtype == x2.dtype == gamma.dtype and x1.shape == x2.shape
    return *_normalize(x1.float() + x2.float(), gamma, epsilon), x1 + x2


@operator
def npu_gemma_rms_norm(self, gamma, epsilon=1e-6):
    assert self.dtype == gamma.dtype and self.is_contiguous() and gamma.is_contiguous()
    return _normalize(self, gamma, epsilon, offset=1)


def _halves(x, dim):
    assert x.dtype in FLOAT and 1 <= x.ndim <= 8 and x.shape[dim] % 2 == 0
    return x.float().chunk(2, dim)


@operator
def npu_swiglu(self, dim=-1):
    first, second = _halves(self, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


@operator
def npu_geglu(self, dim=-1, approximate=1, activate_left=False):
    activated, other = _halves(self, dim)[:: 1 if activate_left else -1]
    inner = (2 / torch.pi) ** 0.5 * (activated + 0.044715 * activated**3)
    gelu = activated / 2 * (1 + {0: (activated / 2**0.5).erf(), 1: inner.tanh()}[approximate])
    return (gelu * other).to(self.dtype), gelu.to(self.dtype)


@operator
def npu_mrope(positions, query, key, cos_sin_cache, head_size, *, rotary_mode="half"):
    width, multiple = cos_sin_cache.shape[-1], 16 if query.dtype == torch.float32 else 32
    assert query.dtype == key.dtype == cos_sin_cache.dtype in FLOAT
    assert query.ndim == key.ndim == cos_sin_cache.ndim == 2
    assert positions.dtype in INDEX and positions.shape == query.shape[:1] == key.shape[:1]
    assert 0 <= positions.min() <= positions.max() < len(cos_sin_cache)
    assert width <= head_size and width % multiple == head_size % multiple == 0
    left, right = {
        "half": (slice(0, width // 2), slice(width // 2, width)),
        "interleave": (slice(0, width, 2), slice(1, width, 2)),
    }[rotary_mode]
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)

    def turned(x):
        heads = x.reshape(len(x), -1, head_size)
        out = heads.clone(memory_format=torch.contiguous_format)
        out[..., left] = heads[..., left] * cos - heads[..., right] * sin
        out[..., right] = heads[..., right] * cos + heads[..., left] * sin
        return out.flatten(1)

    return turned(query), turned(key)


@operator
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    assert cache_mode == "Norm", "the default is a tiled layout"
    assert all(x.is_contiguous() for x in (key, value, key_cache, value_cache, slot_mapping))
    assert key.dtype == value.dtype == key_cache.dtype == value_cache.dtype and slot_mapping.dtype in INDEX
    blocks, block_size = key_cache.shape[:2]
    slots = slot_mapping.tolist()
    assert len(set(slots)) == len(slots) and 0 <= min(slots) <= max(slots) < blocks * block_size
    for new, cache in ((key, key_cache), (value, value_cache)):
        assert cache.ndim == 4 and new.shape == (len(slots), *cache.shape[2:])
        cache[slot_mapping // block_size, slot_mapping % block_size] = new


@functools.cache
def _check_mask(mask):
    assert mask.dtype in (torch.bool, torch.int8, torch.uint8) and mask.is_contiguous()
    assert torch.equal(mask.bool().cpu(), torch.ones(2048, 2048, dtype=torch.bool).triu(1))


@operator
def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, actual_seq_lengths=None, actual_seq_lengths_kv=None, block_table=None,
    num_heads=1, scale=1.0, input_layout="BSH", num_key_value_heads=0, sparse_mode=0, block_size=0,
):  # fmt: skip
    kv_heads, ends, kv_lengths = num_key_value_heads or num_heads, actual_seq_lengths, actual_seq_lengths_kv
    tokens, heads, head_size = query.shape
    assert input_layout == "TND" and head_size in (64, 128) and key.shape == value.shape
    assert query.dtype == key.dtype == value.dtype in NARROW and all(x.is_contiguous() for x in (query, key, value))
    assert heads == num_heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64
    for lengths in (ends, kv_lengths):
        assert type(lengths) is list and all(type(n) is int and n > 0 for n in lengths)
    assert len(ends) == len(kv_lengths) <= 4096 and ends[-1] == tokens
    assert sparse_mode in (0, 2, 3) and (atten_mask is None) == (sparse_mode == 0)
    if atten_mask is not None:
        _check_mask(atten_mask)

    if block_table is None:
        assert key.shape == (kv_lengths[-1], kv_heads, head_size)
        contexts = [(key[a:b], value[a:b]) for a, b in itertools.pairwise([0, *kv_lengths])]
    else:
        assert block_size == 128 and key.shape[1:] == (block_size, kv_heads * head_size) and key.shape[2] <= 65535
        assert block_table.dtype == torch.int32 and block_table.is_contiguous()
        assert block_table.shape[1] * block_size >= max(kv_lengths)
        needed = sum(-(-n // block_size) for n in kv_lengths)
        assert len(key) >= needed, f"the sequences add up to {needed} blocks, and the cache has {len(key)}"
        contexts = [
            [cache[blocks[: -(-n // block_size)]].view(-1, kv_heads, head_size)[:n] for cache in (key, value)]
            for blocks, n in zip(block_table, kv_lengths, strict=True)
        ]

    out = torch.empty_like(query)
    for (start, end), context in zip(itertools.pairwise([0, *ends]), contexts, strict=True):
        keys, values = (x.float().repeat_interleave(heads // kv_heads, 1).transpose(0, 1) for x in context)
        scores = query[start:end].float().transpose(0, 1) @ keys.mT * scale
        rows, columns = scores.shape[1:]
        assert 0 < rows <= columns
        if sparse_mode and rows > 1:
            hidden = torch.ones_like(scores[0], dtype=torch.bool).triu(1 + (columns - rows) * (sparse_mode == 3))
            scores = scores.masked_fill(hidden, -torch.inf)
        out[start:end] = (scores.softmax(-1).to(query.dtype).float() @ values).transpose(0, 1)
    return out, query.new_empty(0, dtype=torch.float32)


@operator
def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    assert x.dtype in FLOAT and x.ndim == 2 and finished is None and 0 < k <= min(x.shape[1], 1024)
    weights, experts = x.float().softmax(-1).topk(k)
    rows = torch.arange(k * len(x), dtype=torch.int32, device=x.device).view(k, -1).T.contiguous()
    return weights.to(x.dtype), experts.int(), rows


@operator
def npu_moe_init_routing_v2(
    x, expert_idx, *, active_num=-1, expert_num=-1, expert_tokens_num_type=0, expert_tokens_num_flag=False,
    active_expert_range=(),
):  # fmt: skip
    assert x.dtype in FLOAT and x.ndim == expert_idx.ndim == 2 and len(x) == len(expert_idx)
    assert expert_idx.dtype == torch.int32 and 0 <= expert_idx.min() <= expert_idx.max() < expert_num <= 10240
    assert active_num in (-1, 0, expert_idx.numel()), "it counts rows, not tokens"
    assert expert_tokens_num_flag is True and expert_tokens_num_type == 1
    assert list(active_expert_range) in ([], [0, expert_num])
    order = expert_idx.flatten().argsort(stable=True)
    counts = expert_idx.flatten().bincount(minlength=expert_num)
    scales = x.new_full(order.shape, torch.nan, dtype=torch.float32)
    return x[order // expert_idx.shape[1]], order.argsort().int(), counts, scales


@operator
def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    (rows,), (matrices,) = x, weight
    assert split_item in (2, 3) and group_type == 0 and rows.dtype == matrices.dtype in FLOAT and rows.is_contiguous()
    assert matrices.is_contiguous() or matrices.mT.is_contiguous()
    assert matrices.shape[1] == rows.shape[1] and max(matrices.shape[1:]) < 65536 and len(matrices) <= 1024
    assert group_list.dtype == torch.int64 and group_list.shape == matrices.shape[:1]
    assert group_list_type == 0 or len(matrices) > 1
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    assert ends[-1] == len(rows)
    groups = zip(itertools.pairwise([0, *ends]), matrices, strict=True)
    return [torch.cat([rows[a:b].float() @ matrix.float() for (a, b), matrix in groups]).to(rows.dtype)]


@operator
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    assert permuted_tokens.dtype in FLOAT and probs.dtype in FLOAT and probs.ndim == 2 and probs.shape[1] <= 512
    assert sorted_indices.dtype == torch.int32 and sorted(sorted_indices.tolist()) == list(range(probs.numel()))
    terms = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape) * probs[..., None]
    return terms.sum(1).to(permuted_tokens.dtype)


OPERATORS = sorted(name for name in globals() if name.startswith("npu_"))
