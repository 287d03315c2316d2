"""The end of a graphed decode step: its tokens become the next step's input, with no word from the host."""

from array import array

import torch
from torch import Tensor

from modelzoo.layers import RaggedBatch
from modelzoo.layers.dispatch.op import KernelOp
from modelzoo.platforms import cpu, triton


def report_of(tokens: Tensor, logprobs: Tensor) -> Tensor:
    """`[2, rows]`: the tokens and the bits of their log-probabilities, so that one copy takes both to the host."""
    return torch.stack((tokens.int(), logprobs.float().view(torch.int32)))


def read_report(report: Tensor) -> tuple[list[int], list[float]]:
    tokens, bits = report.tolist()
    return tokens, array("f", array("i", bits).tobytes()).tolist()


class Advance(KernelOp):
    """Moves each sequence of a decode batch on by its new token, and returns their report.

    Only the batch's device tensors change, and a sequence that enters a new block must still be given it.
    """

    _float_inputs = 1

    def forward_native(self, logprobs: Tensor, tokens: Tensor, batch: RaggedBatch) -> Tensor:
        is_real = batch.token_to_sequence >= 0
        batch.token_ids.copy_(tokens * is_real)
        for field in (batch.positions, batch.cached_lengths, batch.slots):
            field += is_real
        batch.rope_lengths.clamp_(min=batch.positions + is_real)
        return report_of(tokens, logprobs)

    def forward_cuda(self, logprobs: Tensor, tokens: Tensor, batch: RaggedBatch) -> Tensor:
        report = batch.token_ids.new_empty((2, len(tokens)))
        triton.advance.advance(tokens, logprobs, report, *_fields(batch))
        return report

    def forward_cpu(self, logprobs: Tensor, tokens: Tensor, batch: RaggedBatch) -> Tensor:
        return cpu.kernels.advance(tokens, logprobs, *_fields(batch))


def _fields(batch: RaggedBatch) -> tuple[Tensor, ...]:
    lengths = (batch.rope_lengths, batch.cached_lengths)
    return batch.token_to_sequence, batch.token_ids, batch.positions, *lengths, batch.slots
