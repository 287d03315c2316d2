"""A model that is just an `nn.Module` over modelzoo's layers. It trains as usual, and the engine runs it."""

import torch
from torch import nn

from modelzoo import Engine
from modelzoo.layers import Attention, Embedding, GatedMLP, Linear, RMSNorm, RotaryEmbedding


class OneBlock(nn.Module):
    def __init__(self, vocab_size=256, width=64, heads=4):
        super().__init__()
        self.heads = heads
        self.embedding = Embedding(vocab_size, width)
        self.norm = RMSNorm(width)
        self.qkv = Linear(width, 3 * width)
        self.rope = RotaryEmbedding(width // heads)
        self.attention = Attention(heads, heads, width // heads)
        self.mlp = GatedMLP(width, 2 * width)
        self.head = Linear(width, vocab_size)

    def forward(self, input_ids, batch=None):
        """`input_ids` is `[batch, tokens]`, or `[tokens]` with the engine's `batch`."""
        positions = torch.arange(input_ids.shape[-1], device=input_ids.device) if batch is None else batch.positions
        hidden = self.embedding(input_ids)
        normed = self.norm(hidden)
        q, k, v = self.qkv(normed).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        q, k = self.rope(q, k, *self.rope.cos_sin(positions))
        return self.head(hidden + self.attention(q, k, v, batch).flatten(-2) + self.mlp(normed))


if __name__ == "__main__":
    print(Engine(OneBlock()).generate([1, 2, 3], max_new_tokens=8)[0].token_ids)
