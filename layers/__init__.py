"""Layers that run a platform's kernels where they can, and plain PyTorch where they cannot."""

from modelzoo.layers.activation import GeluAndMul, SiluAndMul
from modelzoo.layers.attention.cache_write import CacheWrite
from modelzoo.layers.attention.causal import Attention
from modelzoo.layers.attention.seam import attend
from modelzoo.layers.attention.slot_table import SlotTable
from modelzoo.layers.attention.staged import TokenAttention
from modelzoo.layers.dispatch.op import FallbackError, MultiPlatformOp, kernel
from modelzoo.layers.dispatch.swappable import Swappable
from modelzoo.layers.distributed.split import Split
from modelzoo.layers.embedding import Embedding
from modelzoo.layers.fusion.seams import add_branch, project
from modelzoo.layers.linear import Linear, Packing
from modelzoo.layers.logits import LogitsProcessor
from modelzoo.layers.mlp import MLP, GatedMLP
from modelzoo.layers.moe.experts import Experts
from modelzoo.layers.moe.mixture import MoE, TopKRouter
from modelzoo.layers.norm.norms import Gemma3RMSNorm, GemmaRMSNorm, LayerNorm, RMSNorm
from modelzoo.layers.parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear, VocabParallelEmbedding
from modelzoo.layers.rope.rotary import RotaryEmbedding, Rotation
from modelzoo.layers.state.batch import PaddedBatch, RaggedBatch
from modelzoo.layers.state.kv_cache import PagedKVCache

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
    "add_branch",
    "attend",
    "kernel",
    "project",
]
