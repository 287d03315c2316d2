"""Noticing edits that PyTorch does not count: those through `.data` or numpy, and a fused optimiser's steps."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

#: A prime, so that the sums run across a matrix's own rows and columns.
_WIDTH = 4093
_WORD = 8


@torch.no_grad()
def checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Bytes that change with any one bit of `tensors`, and when values trade places. It reads them twice.

    Their bits are laid out in rows of `_WIDTH` words. Each row and each column is summed as integers, which is exact.
    """
    parts = [torch.empty(0, dtype=torch.uint8, device=device)]
    for tensor in (plain for each in tensors for plain in _plain_parts(each) if plain.numel()):
        data = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        if rows := len(data) // (_WIDTH * _WORD):
            is_aligned = torch.compiler.is_compiling() or data.storage_offset() % _WORD == 0
            whole, data = data[: rows * _WIDTH * _WORD], data[rows * _WIDTH * _WORD :]
            words = (whole if is_aligned else whole.clone()).view(torch.int64).view(rows, _WIDTH)
            parts += (words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8))
        parts.append(data)
    return torch.cat([part.to(device) for part in parts])


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a quantized weight.
        for inner in (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]):
            yield from _plain_parts(inner) if isinstance(inner, Tensor) else ()
    elif tensor.is_quantized:
        yield tensor.dequantize()
    elif not tensor.is_meta:
        yield tensor.detach().to_dense().resolve_conj().resolve_neg()
