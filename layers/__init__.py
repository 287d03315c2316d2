"""Layers that run a platform's kernels where they can, and plain PyTorch where they cannot."""

from modelzoo.layers.activation import GeluAndMul, SiluAndMul
from modelzoo.layers.attention import Attention
from modelzoo.layers.batch import PaddedBatch, RaggedBatch
from modelzoo.layers.embedding import Embedding
from modelzoo.layers.experts import Experts
from modelzoo.layers.kv_cache import CacheWrite, PagedKVCache
from modelzoo.layers.linear import Linear, Packing
from modelzoo.layers.logits import LogitsProcessor
from modelzoo.layers.mlp import MLP, GatedMLP
from modelzoo.layers.moe import MoE, TopKRouter
from modelzoo.layers.norm import Gemma3RMSNorm, GemmaRMSNorm, LayerNorm, RMSNorm
from modelzoo.layers.op import FallbackError, MultiPlatformOp, kernel
from modelzoo.layers.parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear, VocabParallelEmbedding
from modelzoo.layers.rope import RotaryEmbedding, Rotation
from modelzoo.layers.slot_table import SlotTable
from modelzoo.layers.split import Split
from modelzoo.layers.swappable import Swappable
from modelzoo.layers.token_attention import TokenAttention

__all__ = [
    "MLP",
    "Attention",
    "CacheWrite",
    "ColumnParallelLinear",
    "Embedding",
    "Experts",
    "FallbackError",
    "GatedMLP",
    "GeluAndMul",
    "Gemma3RMSNorm",
    "GemmaRMSNorm",
    "LayerNorm",
    "Linear",
    "LogitsProcessor",
    "MoE",
    "MultiPlatformOp",
    "Packing",
    "PaddedBatch",
    "PagedKVCache",
    "ParallelExperts",
    "RMSNorm",
    "RaggedBatch",
    "RotaryEmbedding",
    "Rotation",
    "RowParallelLinear",
    "SiluAndMul",
    "SlotTable",
    "Split",
    "Swappable",
    "TokenAttention",
    "TopKRouter",
    "VocabParallelEmbedding",
    "kernel",
]
