"""The token embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelzoo.layers.dispatch.op import MultiPlatformOp


class Embedding(MultiPlatformOp, nn.Embedding):
    """`nn.Embedding` as a dispatched layer, with an optional `scale` on its output."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, scale: float | None = None
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)
        self.scale = scale

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # Drawing meta numbers would import the compiler stack, which takes a second.
            super().reset_parameters()

    def forward_native(self, token_ids: Tensor) -> Tensor:
        embedded = F.embedding(token_ids, self.weight, self.padding_idx)
        if self.scale is None:
            return embedded
        # Gemma was trained with the scale rounded to the weights' dtype first.
        return embedded * torch.full((), self.scale, dtype=embedded.dtype, device=embedded.device)
