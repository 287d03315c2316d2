"""The pieces of a decoder block. They take `[batch, tokens, hidden]` and `[tokens, hidden]` alike."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modelzoo.layers import Attention, GeluAndMul, Linear, Packing, Rotation, SiluAndMul, Swappable
from modelzoo.layers.attention import Batch

#: By their names in `config.json`.
GATED_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": SiluAndMul,
    "swish": SiluAndMul,
    "gelu": GeluAndMul,
    "gelu_new": lambda: GeluAndMul("tanh"),
    "gelu_pytorch_tanh": lambda: GeluAndMul("tanh"),
}


class GatedMLP(Swappable):
    slot = "mlp"

    def __init__(self, hidden_size: int, intermediate_size: int, activation: str = "silu", bias: bool = False) -> None:
        super().__init__()
        if activation not in GATED_ACTIVATIONS:
            raise ValueError(f"Unsupported hidden_act '{activation}'. Supported: {', '.join(GATED_ACTIVATIONS)}.")
        self.packings = {"gate_up_proj": Packing.gate_up(intermediate_size)}
        self.gate_up_proj = Linear(hidden_size, 2 * intermediate_size, bias=bias)
        self.act_fn = GATED_ACTIVATIONS[activation]()
        self.down_proj = Linear(intermediate_size, hidden_size, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(hidden)))


class SelfAttention(Swappable):
    """The projections around an `Attention` layer, which gets the remaining keyword arguments."""

    def __init__(
        self, hidden_size: int, num_heads: int, num_kv_heads: int, head_dim: int, bias: bool = False, **options: Any
    ) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.packings = {"qkv_proj": Packing.qkv(num_heads, num_kv_heads, head_dim)}
        self.qkv_proj = Linear(hidden_size, self.packings["qkv_proj"].width, bias=bias)
        self.attn = Attention(num_heads, num_kv_heads, head_dim, **options)
        self.o_proj = Linear(num_heads * head_dim, hidden_size, bias=bias)

    def forward(self, hidden: Tensor, rotation: Rotation, batch: Batch = None) -> Tensor:
        projections = self.packings["qkv_proj"].split(self.qkv_proj(hidden))
        q, k, v = (projection.unflatten(-1, (-1, self.head_dim)) for projection in projections)
        q, k = rotation(q, k)
        return self.o_proj(self.attn(q, k, v, batch).flatten(-2))


class DecoderBlock(Swappable):
    """A pre-norm block. A family's subclass creates the four modules."""

    slot = "block"
    input_layernorm: nn.Module
    self_attn: nn.Module
    post_attention_layernorm: nn.Module
    mlp: nn.Module

    def forward(self, hidden: Tensor, rotation: Rotation, batch: Batch = None) -> Tensor:
        """Takes and returns the residual stream."""
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotation, batch)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))
