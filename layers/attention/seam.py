"""All that comes between attention's two projections, which in a decode step is one launch."""

from typing import Any

from torch import Tensor

from modelzoo.layers.attention.cache_write import CacheWrite, pages_of
from modelzoo.layers.attention.causal import Attention, Batch, check_inputs, spec_of, update_cache
from modelzoo.layers.distributed.reductions import on_share
from modelzoo.layers.fusion.step import Fusion, as_written, current
from modelzoo.layers.norm.norms import BuiltInNorm, LayerNorm, fused_norm
from modelzoo.layers.rope.rotary import RotaryEmbedding, Rotation
from modelzoo.layers.state.batch import RaggedBatch
from modelzoo.platforms.fused import NewToken, Rotary


def attend(
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    *,
    norms: tuple[Any, Any] | None = None,
    rotation: Rotation | None = None,
    group: Any = None,
) -> Tensor:
    """`attention(*rotation(norms[0](q), norms[1](k)), v, batch)`, for the heads that this rank of `group` holds."""
    ragged: Any = batch if isinstance(batch, RaggedBatch) else None
    fusion = None if ragged is None else current()
    if fusion is not None and not ragged.is_decode and (ragged.all_logits or not fusion.drops_rows):
        if rotation is not None and fusion.sealed is not None:  # Code of its own would end the seal.
            fusion.joins(attention, rotation.rope if type(rotation) is Rotation else rotation, RotaryEmbedding)
        fusion = None
    # A launch can take on a stage only with all those after it.
    attends = fusion is not None and _takes_attention(fusion, attention, q, k, v, ragged)
    rotates = fusion is not None and (rotation is None or _takes_rotation(fusion, attention, rotation, q))
    decodes = attends and rotates and ragged.is_decode
    if norms is not None and not (fusion and decodes and all(_takes_norm(fusion, attention, each) for each in norms)):
        q, k = as_written(on_share(norms[0], group), q), as_written(on_share(norms[1], group), k)
        return attend(attention, q, k, v, batch, rotation=rotation, group=group)
    if rotation is not None and not decodes:
        q, k = rotation(q, k) if group is None else rotation.on_share(group)(q, k)
        if not rotates and fusion is not None:
            return attend(attention, q, k, v, batch, group=group)
    if fusion is None or not attends:
        return on_share(attention, group)(q, k, v, batch)

    check_inputs(attention, q, k, v, batch)
    if not decodes:  # Every token is cached, but only the last of each sequence attends.
        pages = pages_of(update_cache(attention, k, v, ragged), ragged)
        rows = fusion.rows = ragged.last_rows()
        pages = pages._replace(sequences=pages.sequences[rows], positions=pages.positions[rows])
        return fusion.fenced().attend(q[rows], None, pages, spec_of(attention))
    q_norm, k_norm = (None, None) if norms is None else map(fused_norm, norms)
    for norm in filter(None, (q_norm, k_norm)):
        norm.check(q)
    rotary = None if rotation is None else Rotary(rotation.cos, rotation.sin, rotation.rope.interleaved)
    cache = ragged.cache.visit(attention)
    new = NewToken(k, v, ragged.group_slots[cache.group], q_norm, k_norm, rotary)
    return fusion.fenced().attend(q, new, pages_of(cache, ragged), spec_of(attention))


def _takes_attention(fusion: Fusion, attention: Any, q: Tensor, k: Tensor, v: Tensor, batch: RaggedBatch) -> bool:
    cache = batch.cache
    fits = all(fusion.takes(x) and (x.dtype, x.device) == (cache.dtype, cache.device) for x in (q, k, v))
    misfit = None if fits else "is given tensors unlike its cache"
    if isinstance(attention, Attention) and not fusion.joins(attention, attention.cache_write, CacheWrite):
        misfit = "has a changed cache_write"
    return fusion.joins(attention, attention, Attention, misfit)


def _takes_rotation(fusion: Fusion, attention: Any, rotation: Any, q: Tensor) -> bool:
    if type(rotation) is not Rotation:
        return fusion.joins(attention, rotation, Rotation)
    rope, fits = rotation.rope, False
    if isinstance(rope, RotaryEmbedding) and rope.rotary_dim <= rope.head_dim == q.shape[-1]:
        shape, tables = (len(q), rope.rotary_dim // 2), (rotation.cos, rotation.sin)
        fits = all(fusion.takes(table) and table.shape == shape and table.is_contiguous() for table in tables)
    return fusion.joins(attention, rope, RotaryEmbedding, None if fits else "gives angles of another shape or dtype")


def _takes_norm(fusion: Fusion, attention: Any, norm: Any) -> bool:
    return fusion.joins(attention, norm, BuiltInNorm, "is a LayerNorm" if isinstance(norm, LayerNorm) else None)
