"""The pieces of a decoder block. They take `[batch, tokens, hidden]` and `[tokens, hidden]` alike."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from modelzoo.layers import Attention, Linear, Packing, Rotation, Swappable, add_branch, attend, project
from modelzoo.layers.attention.causal import Batch
from modelzoo.layers.fusion.seams import Layer
from modelzoo.layers.fusion.step import Branch, sealing
from modelzoo.models.config import DecoderConfig


class SelfAttention(Branch):
    """The projections around an `Attention` layer, which gets the remaining keyword arguments.

    `qk_norm` builds, from the head size, a norm for each head of the queries and of the keys.
    """

    #: The ranks that share its heads between them, if it is split.
    group: "dist.ProcessGroup | None" = None
    _beside_seams = ("attend", "split_heads")

    def __init__(
        self,
        config: DecoderConfig,
        layer_index: int,
        *,
        qk_norm: Callable[[int], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        heads = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        options.setdefault("sliding_window", config.window_of(layer_index))
        options.setdefault("dropout", config.attention_dropout or 0.0)
        self.head_dim = config.head_dim
        self.packings = {"qkv_proj": Packing.qkv(*heads)}
        self.qkv_proj = Linear(config.hidden_size, self.packings["qkv_proj"].width, bias=config.qkv_bias)
        self.q_norm = self.k_norm = None
        if qk_norm is not None:
            self.q_norm, self.k_norm = qk_norm(config.head_dim), qk_norm(config.head_dim)
        self.attn = Attention(*heads, **options)
        self.o_proj = Linear(config.num_attention_heads * config.head_dim, config.hidden_size, bias=config.o_proj_bias)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "prepare_heads" in vars(cls) and not {"attend", "forward"} & set(vars(cls)):
            raise TypeError(f"Nothing calls {cls.__name__}.prepare_heads. Override attend, or split_heads.")

    def split_heads(self, packed: Tensor) -> list[Tensor]:
        """The queries, keys and values in `qkv_proj`'s output, each `[..., heads, head_dim]`."""
        return [part.unflatten(-1, (-1, self.head_dim)) for part in self.packings["qkv_proj"].split(packed)]

    @sealing
    def forward(
        self,
        hidden: Tensor,
        rotation: Rotation | None,
        batch: Batch = None,
        *,
        norm: Layer | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        packed = project(self.qkv_proj, hidden, norm=norm)
        return project(self.o_proj, self.attend(packed, rotation, batch), residual=residual)

    def attend(self, packed: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        """All that comes between the two projections."""
        q, k, v = self.split_heads(packed)
        norms = None if self.q_norm is None or self.k_norm is None else (self.q_norm, self.k_norm)
        return attend(self.attn, q, k, v, batch, norms=norms, rotation=rotation, group=self.group).flatten(-2)


class DecoderBlock(Swappable):
    """A pre-norm block. A family's subclass takes `(config, layer_index)` and creates the four modules."""

    slot = "block"
    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def __init__(self, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index

    @sealing
    def forward(self, hidden: Tensor, rotation: Rotation | None, batch: Batch = None) -> Tensor:
        """Takes and returns the residual stream."""
        hidden = add_branch(hidden, self.self_attn, rotation, batch, norm=self.input_layernorm)
        return add_branch(hidden, self.mlp, norm=self.post_attention_layernorm)
