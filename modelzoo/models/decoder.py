"""The stack that every family shares: embedding, blocks and a final norm."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from modelzoo.layers import PaddedBatch, RaggedBatch, RotaryEmbedding, Rotation
from modelzoo.layers.dispatch.gradients import recomputed
from modelzoo.layers.fusion.stack import call_blocks
from modelzoo.layers.fusion.step import as_written
from modelzoo.models.checks import can_read


class Decoder(nn.Module):
    def __init__(
        self, embed_tokens: nn.Module, layers: Iterable[nn.Module], norm: nn.Module, rotary_emb: RotaryEmbedding | None
    ) -> None:
        super().__init__()
        self.gradient_checkpointing = False
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList(layers)
        self.norm = norm
        self.rotary_emb = rotary_emb

    def add_positions(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """The first block's input. A family with position embeddings adds them here."""
        return hidden

    def rotations(self, positions: Tensor, lengths: Tensor | None) -> Sequence[Rotation | None]:
        """What each block rotates its queries and keys with."""
        return [None if self.rotary_emb is None else Rotation(self.rotary_emb, positions, lengths)] * len(self.layers)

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
        layout: RaggedBatch | PaddedBatch | None
        if batch is None:
            positions, layout = _padded_layout(hidden, attention_mask, position_ids)
        elif attention_mask is None and position_ids is None:
            positions, layout = batch.positions, batch
        else:
            raise ValueError("A RaggedBatch carries its own positions: pass no attention_mask or position_ids with it.")
        hidden = self.add_positions(hidden, positions)
        rotations = self.rotations(positions, None if batch is None else batch.rope_lengths)

        recomputes = self.gradient_checkpointing and batch is None and torch.is_grad_enabled()
        block_inputs = []
        if recomputes or output_hidden_states:
            for block, rotation in zip(self.layers, rotations, strict=True):
                block_inputs += [hidden] if output_hidden_states else []
                hidden = recomputed(block, hidden, rotation, layout) if recomputes else block(hidden, rotation, layout)
        else:
            hidden = call_blocks(self.layers, hidden, rotations, layout)
        hidden = as_written(self.norm, hidden)
        return hidden, (*block_inputs, hidden) if output_hidden_states else None


def _padded_layout(hidden: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, PaddedBatch | None]:
    if hidden.ndim != 3:
        raise ValueError(f"input_ids must be [batch, tokens], not {list(hidden.shape[:-1])}.")
    sequences, tokens = hidden.shape[:2]
    if mask is not None and mask.shape != (sequences, tokens):
        raise ValueError(f"attention_mask must be [batch, tokens] = {[sequences, tokens]}, not {list(mask.shape)}.")
    if positions is not None and positions.shape not in ((sequences, tokens), (1, tokens)):
        raise ValueError(f"position_ids must be [batch, tokens] = {[sequences, tokens]}, not {list(positions.shape)}.")
    # An additive mask, with 0 for the tokens to keep, would otherwise be read the wrong way round.
    if mask is not None and can_read(mask) and (mask != mask.bool()).any():
        raise ValueError("attention_mask must hold only 0 and 1: 1 for a token, 0 for padding.")

    documents = None
    if mask is not None:
        documents = mask.bool().int() - 1
    elif positions is not None:
        # With no mask, a position that does not follow the one before it starts a new packed document.
        restarts = positions.diff(prepend=positions[:, :1] - 1) != 1
        documents = restarts.cumsum(-1, dtype=torch.int32).expand(sequences, tokens)
    positions = torch.arange(tokens, device=hidden.device)[None] if positions is None else positions.to(hidden.device)
    if documents is None or (can_read(documents) and not documents.any()):
        return positions, None  # Plain causal attention has the fastest kernels.
    return positions, PaddedBatch(documents.to(hidden.device))
