"""The stack that every family shares: embedding, blocks and a final norm."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from modelzoo.layers import PaddedBatch, RaggedBatch, RotaryEmbedding, Rotation


class Decoder(nn.Module):
    def __init__(
        self, embed_tokens: nn.Module, layers: Iterable[nn.Module], norm: nn.Module, rotary_emb: RotaryEmbedding
    ) -> None:
        super().__init__()
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.rotary_emb = rotary_emb

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool = False,
        *,
        batch: RaggedBatch | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """The last hidden state and, if asked for, each block's input followed by that last state."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        layout: RaggedBatch | PaddedBatch | None = batch
        if batch is None:
            positions, layout = _padded_layout(hidden, attention_mask, position_ids)
            rotation = Rotation(self.rotary_emb, positions)
        elif attention_mask is None and position_ids is None:
            rotation = Rotation(self.rotary_emb, batch.positions, batch.rope_lengths)
        else:
            raise ValueError("A RaggedBatch carries its own positions: pass no attention_mask or position_ids with it.")

        block_inputs = []
        for block in self.layers:
            if output_hidden_states:
                block_inputs.append(hidden)
            hidden = block(hidden, rotation, layout)
        hidden = self.norm(hidden)
        return hidden, (*block_inputs, hidden) if output_hidden_states else None


def _padded_layout(hidden: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, PaddedBatch | None]:
    if hidden.ndim != 3:
        raise ValueError(f"input_ids must be [batch, tokens], not {list(hidden.shape[:-1])}.")
    sequences, tokens = hidden.shape[:2]
    if mask is not None and mask.shape != (sequences, tokens):
        raise ValueError(f"attention_mask must be [batch, tokens] = {[sequences, tokens]}, not {list(mask.shape)}.")
    if positions is not None and positions.shape not in ((sequences, tokens), (1, tokens)):
        raise ValueError(f"position_ids must be [batch, tokens] = {[sequences, tokens]}, not {list(positions.shape)}.")

    layout = None
    if mask is not None:
        layout = PaddedBatch(mask.to(hidden.device).bool().int() - 1)
    elif positions is not None:
        # With no mask, a position that does not follow the one before it starts a new packed document.
        restarts = positions.diff(prepend=positions[:, :1] - 1) != 1
        layout = PaddedBatch(restarts.cumsum(-1, dtype=torch.int32).to(hidden.device).expand(sequences, tokens))
    if positions is None:
        positions = torch.arange(tokens, device=hidden.device)[None]
    return positions.to(hidden.device), layout
